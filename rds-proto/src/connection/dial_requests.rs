//! Branches to an rdsd that cannot be dialled: the base carries a request that the peer dial them.

use std::collections::BTreeSet;

use super::{Connection, Link, Role};
use crate::wire::{DIAL_REQUEST, Header, MAX_PATHS};
use crate::{ConnKey, PathKey};

/// A lane and a path. There are few enough for a set of them to need no limit.
pub(super) type Branch = (u8, u8);

#[derive(Debug, Default)]
pub(super) struct DialRequests {
    /// A branch's: its own attempt has failed or is slow, and the driver has not heard of that.
    is_due: bool,
    /// A branch's: that has happened since it last came up by its own dialling.
    has_asked: bool,
    /// The base's: those that have come from the peer.
    received: BTreeSet<Branch>,
}

impl Connection {
    /// Asked of a branch: whether to call [`Self::request_dial`] for it.
    pub fn take_dial_request_due(&mut self) -> bool {
        std::mem::take(&mut self.dial_requests.is_due)
    }

    /// Has the base ask its peer to dial a branch. The request is lost with the link, and an older
    /// rdsd ignores it.
    pub fn request_dial(&mut self, branch: PathKey) {
        if let Some(session) = self.session.as_mut().filter(|_| self.offer.lanes) {
            session.dial_requests.insert((branch.conn.tos, branch.path));
        }
    }

    /// Asked of the base, after [path news](Self::take_path_news): a branch that the peer wants
    /// dialled. Pass that on with [`Self::handle_dial_request`].
    pub fn poll_dial_request(&mut self) -> Option<PathKey> {
        let (tos, path) = self.dial_requests.received.pop_first()?;
        Some(PathKey { conn: ConnKey { tos, ..self.key }, path })
    }

    /// The peer wants this branch dialled.
    pub fn handle_dial_request(&mut self) {
        match &mut self.session {
            // The peer may have lost a link that still looks fine here. Writing to it will tell.
            Some(session) => session.owe_ping = true,
            None => self.was_asked_to_dial = true,
        }
    }

    /// Whether the peer waits for it to dial.
    pub fn is_asked_to_dial(&self) -> bool {
        self.was_asked_to_dial
    }

    pub(super) fn doubt_own_dialling(&mut self) {
        if self.is_tcp_lane() && self.session.is_none() {
            (self.dial_requests.is_due, self.dial_requests.has_asked) = (true, true);
        }
    }

    pub(super) fn trust_own_dialling(&mut self) {
        self.dial_requests.has_asked = false;
    }

    /// Whether a link of its own is so unlikely to be answered that the peer's takes its place.
    pub(super) fn has_given_up_on(&self, link: &Link) -> bool {
        self.dial_requests.has_asked && link.role == Role::Opening
    }

    pub(super) fn read_dial_request(&mut self, header: &Header) {
        if let Some(&[lane, path @ 0..MAX_PATHS]) = header.extension(DIAL_REQUEST)
            && (lane, path) != (0, 0)
            && self.may_meet_tcp_kernel()
            && self.offer.lanes
        {
            self.dial_requests.received.insert((lane, path));
            self.path_news = true;
        }
    }
}

pub(super) fn write((lane, path): Branch, header: &mut Header) {
    header.set_extension(DIAL_REQUEST, &[lane, path]);
}
