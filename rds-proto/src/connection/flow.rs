//! A connection's part in [flow control](crate::grants): its room at the peer's ports, and the
//! frames that go each way. A same-host connection is its own peer.

use std::collections::VecDeque;

use super::{Connection, Peer, State};
use crate::TransportKind;
use crate::grants::{Event, Frame, Windows};
use crate::wire::PING_PORT;

/// A peer has one request at a time for each port, so only a broken one makes more frames wait.
const MAX_UNSENT: usize = 3 << 16;

#[derive(Debug, Default)]
pub(super) struct Flow {
    windows: Windows,
    /// Grants are at the front.
    pub(super) unsent: VecDeque<Frame>,
    events: VecDeque<Event>,
}

impl Flow {
    pub(super) fn receive(&mut self, frame: Frame) {
        self.events.extend(match frame {
            Frame::Ask(port, ask) => Some(Event::Asked(port, ask)),
            Frame::Grant(port, bytes) => {
                self.windows.take_grant(port, bytes).then_some(Event::Granted(port))
            }
            Frame::Release(port) => Some(Event::Released(port)),
        });
    }

    /// The next frame to write. Messages from an earlier link are covered by no grant on this one,
    /// so a request waits until they are `resent`. The peer then counts them before it answers.
    pub(super) fn next_frame(&mut self, resent: bool) -> Option<Frame> {
        self.unsent.front().filter(|frame| resent || matches!(frame, Frame::Grant(..)))?;
        self.unsent.pop_front()
    }

    pub(super) fn link_up(&mut self) {
        self.events.push_back(Event::Renewed);
    }

    pub(super) fn link_down(&mut self) {
        self.windows.void();
        self.unsent.clear();
        self.events.clear();
        self.events.push_back(Event::Void);
    }
}

impl Connection {
    /// Whether it is up, with a peer that gives and takes grants.
    #[inline]
    pub fn has_grants(&self) -> bool {
        self.transport == TransportKind::Loop || self.session.is_some() && self.offer.grants
    }

    /// While it is down, any peer but a kernel may turn out to want grants.
    #[inline]
    fn counts_room(&self, port: u16) -> bool {
        let unsure = self.session.is_none() && self.durable.peer != Peer::Kernel;
        port != PING_PORT && (self.has_grants() || unsure)
    }

    /// Bytes of frames for a port of the peer's that may be given sequences now.
    #[inline]
    pub fn room(&self, port: u16) -> usize {
        if self.counts_room(port) { self.flow.windows.room(port) } else { usize::MAX }
    }

    /// Frames of this many bytes for a port have just been given their sequences.
    #[inline]
    pub fn spend_room(&mut self, port: u16, bytes: usize) {
        if self.counts_room(port) {
            let (last, may_ask) = (self.durable.next_tx - 1, self.has_grants());
            if let Some(frame) = self.flow.windows.spend(port, bytes, last, may_ask) {
                self.flow.unsent.push_back(frame);
            }
        }
    }

    /// Frames from the sequence `first` on were discarded before any of their bytes was written to
    /// the present link.
    pub fn refund_room(&mut self, port: u16, first: u64, bytes: usize) {
        let this_link = self.session.as_ref().is_none_or(|session| first >= session.stale_below);
        if self.has_grants() && this_link {
            self.flow.windows.refund(port, bytes);
        }
    }

    /// Whether it takes grants, and has no request for this port unanswered.
    pub fn may_ask_for_room(&self, port: u16) -> bool {
        self.has_grants() && !self.flow.windows.is_asking(port)
    }

    /// Frames of this many bytes wait for a port. [`Event::Granted`] or [`Event::Renewed`] follows.
    pub fn ask_for_room(&mut self, port: u16, bytes: usize) {
        if self.has_grants() {
            self.flow.unsent.extend(self.flow.windows.ask(port, bytes));
        }
    }

    /// An earlier daemon left messages waiting for this port, so it had used the standing grant.
    pub fn recall_no_room(&mut self, port: u16) {
        self.flow.windows.exhaust(port);
    }

    /// Gives back the room that was hardly used since the last call, a few seconds ago. Every
    /// message up to the sequence `written` has been written or discarded.
    pub fn review_room(&mut self, written: u64, is_congested: impl Fn(u16) -> bool) {
        // While it is down, nothing says that the port has been read.
        if self.state() != State::Up {
            return;
        }
        let Flow { windows, unsent, .. } = &mut self.flow;
        windows.review(written, is_congested, |frame| unsent.push_back(frame));
    }

    /// Answers an [`Event::Asked`].
    pub fn grant(&mut self, port: u16, bytes: u32) {
        // An event that is still to come will void the request, which an earlier link brought.
        let outdated = self.flow.events.front() == Some(&Event::Void);
        if self.has_grants() && !outdated && self.flow.unsent.len() < MAX_UNSENT {
            self.flow.unsent.push_front(Frame::Grant(port, bytes));
        }
    }

    /// Whether [`Self::poll_grant_event`] may have something.
    #[inline]
    pub fn has_grant_events(&self) -> bool {
        let looped = self.transport == TransportKind::Loop && !self.flow.unsent.is_empty();
        looped || !self.flow.events.is_empty()
    }

    /// The next thing that flow control needs of the driver.
    pub fn poll_grant_event(&mut self) -> Option<Event> {
        while self.transport == TransportKind::Loop
            && let Some(frame) = self.flow.unsent.pop_front()
        {
            self.flow.receive(frame);
        }
        self.flow.events.pop_front()
    }
}
