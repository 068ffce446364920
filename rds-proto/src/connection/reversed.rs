//! A base over TCP when only one end can dial, or the two disagree on whose address is lower, as
//! they can across NAT.
//!
//! Linux keeps only links from the lower address, and the higher one asks to be dialled back. So
//! that is tried first. If nothing comes, the higher address dials a **reversed** link and greets on
//! it. An rdsd keeps such a link, unless it has a better one. A kernel closes it unread.

use std::time::Duration;

use super::timers::Timer;
use super::{Action, Connection, Link, Peer, Role, Verdict};
use crate::transport::LinkId;
use crate::wire::Identity;
use crate::{DropReason, Failure, Reason, Time};

/// The part of an attempt's time that passes before the other end's dialling is tried as well. By
/// default that is 250 ms, as in Happy Eyeballs (RFC 8305).
const FALLBACK_DIVISOR: u32 = 12;

/// What the higher address knows of its reversed links.
#[derive(Debug, Default)]
pub(super) struct Reversal {
    /// The next link to be dialled is one, and not a request.
    is_next: bool,
    /// How the present attempt's has failed.
    failure: Option<Failure>,
}

impl Connection {
    pub(super) fn fallback_delay(&self) -> Duration {
        self.settings.attempt_timeout / FALLBACK_DIVISOR
    }

    /// Whether a link that is being dialled only asks the peer to dial back.
    pub(super) fn dials_request(&mut self) -> bool {
        let is_reversed = std::mem::take(&mut self.reversal.is_next);
        self.may_meet_tcp_kernel() && !self.key.is_lower() && !is_reversed
    }

    /// Whether this end has dialled it as a reversed link.
    pub(super) fn is_reversed(&self, link: &Link) -> bool {
        let lasting = matches!(link.role, Role::Opening | Role::Greeting | Role::Primary);
        link.dialled && lasting && self.may_meet_tcp_kernel() && !self.key.is_lower()
    }

    /// What has worked once is tried first after a drop.
    pub(super) fn remember_direction(&mut self, index: usize) {
        self.reversal.is_next = self.is_reversed(&self.links[index]);
    }

    /// The peer's TCP has taken a request to dial back.
    pub(super) fn await_dial_back(&mut self, now: Time) {
        self.reversal.failure = None;
        self.timers.set(Timer::DialBack, now + self.settings.attempt_timeout);
        self.timers.set(Timer::Fallback, now + self.fallback_delay());
    }

    pub(super) fn dial_reversed(&mut self) {
        let is_waiting = self.timers.is_set(Timer::DialBack) && !self.is_branch();
        if is_waiting && self.links.iter().all(|link| link.role == Role::Extra) {
            self.reversal.is_next = true;
            self.actions.push_back(Action::Dial);
        }
    }

    /// A reversed link has failed, and there is no other that works.
    pub(super) fn reversed_link_failed(&mut self, failure: Failure, now: Time) {
        use Reason::{ConnConnectFail, ReconnectTimeout, TcpSendFail, TcpStateClose};
        let says_little = matches!(
            failure.cause().0,
            ConnConnectFail | ReconnectTimeout | TcpSendFail | TcpStateClose
        );
        if !(says_little && self.timers.is_set(Timer::DialBack)) {
            self.timers.stop(Timer::DialBack);
            return self.attempt_failed(failure, now);
        }
        self.reversal.failure = Some(failure);
        // A kernel may yet dial back. An rdsd that closes it has a link that it thinks is alive, and
        // is now finding out.
        if self.durable.peer == Peer::Rdsd {
            self.dial_back_missed(now);
        }
    }

    pub(super) fn dial_back_missed(&mut self, now: Time) {
        self.timers.stop(Timer::DialBack);
        let unanswered = self.links.iter().find(|link| self.is_reversed(link)).map(|link| link.id);
        let second_try = match self.reversal.failure.take() {
            Some(failure) => format!(", nor keep a link from here ({})", failure.cause().1),
            None if unanswered.is_some() => ", nor answer on a link from here".into(),
            None => String::new(),
        };
        unanswered.into_iter().for_each(|id| self.retire(id, false, now));
        let detail = "the peer, which has the lower address, did not connect back";
        self.attempt_failed(Reason::NoDialBack.with(format_args!("{detail}{second_try}")), now);
    }

    /// A kernel has kept a reversed link, so NAT shows it a lower address than its own. It would
    /// wait for this end to dial its other paths, and this end for it.
    pub(super) fn refuse_reversed_kernel(&mut self, id: LinkId, now: Time) -> Verdict {
        let detail = "the peer is a kernel that waits to be dialled too: NAT has changed which \
                      address is the lower";
        self.handle_link_failed(id, Reason::NoDialBack.with(detail), now);
        Verdict::Abandon
    }

    /// The other side of that: a link from a lower address has ended without a frame.
    pub(super) fn note_misdirected_request(&mut self, now: Time) {
        if self.session.is_none() && self.durable.peer == Peer::Unknown {
            let detail = "the peer connected and closed, which asks for that, but it has the lower \
                          address; NAT may hide its own, or this was a port scan";
            self.report(Reason::DialBackFailed.with(detail), false, now);
        }
    }

    /// An rdsd with the higher address has greeted on a link that it dialled.
    pub(super) fn take_reversed(&mut self, id: LinkId, identity: Identity, now: Time) -> Verdict {
        // The peer takes a link from here that has got as far as a greeting. But if one has failed
        // already, what answers may be a gateway, and not the peer.
        let is_own_attempt = |link: &&Link| link.dialled && link.role != Role::Extra;
        let own = self.links.iter().find(is_own_attempt).copied();
        let ours_wins = own.is_some_and(|link| link.role == Role::Greeting) && self.attempts <= 1;
        // A link that works is never given up for it. One that does not has been sent a heartbeat.
        if self.session.is_some() || ours_wins || self.suspended {
            self.note_rival(identity, now);
            self.retire(id, false, now);
            return Verdict::Abandon;
        }
        own.into_iter().for_each(|link| self.retire(link.id, false, now));
        let Some(index) = self.index(id) else { return Verdict::Abandon };
        self.assign(index, Role::Greeting, now);
        Verdict::Defer
    }

    fn note_rival(&mut self, identity: Identity, now: Time) {
        let is_other = ![0, identity.generation].contains(&self.durable.peer_generation);
        if is_other && self.session.is_some() {
            let detail = "an rdsd with other state dialled from this address while the link was up; \
                          if that goes on, two hosts share the address behind NAT";
            let failure = DropReason::PeerRefused.with(detail);
            self.history.note(failure.clone(), now);
            self.actions.push_back(Action::Report { failure, was_up: false });
        }
    }
}
