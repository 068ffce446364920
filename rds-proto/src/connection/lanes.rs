//! Lanes and paths: one connection for each ToS, and over TCP for each path of it. Path 0 of lane 0
//! is the **base**, which speaks for the network that they share. Over TCP the rest are **branches**.
//!
//! On RDMA the handshake names a link's lane. On TCP only its greeting names a branch, so an rdsd's
//! link starts as the base's, and may be greeted as such. Once its first frame has named a branch,
//! the driver moves it to that connection, which greets it again.

use super::{Action, Connection, Link, Peer, Role, State, Verdict};
use crate::transport::LinkId;
use crate::wire::{Header, MAX_PATHS, Offer};
use crate::{ConnKey, DropReason, PathKey, Time, TransportKind};

/// The branches that a peer has over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fanout {
    /// It takes a link for each lane.
    pub lanes: bool,
    /// How many paths new messages are spread over.
    pub paths: u8,
    /// How many it takes links for. Those beyond [`Self::paths`] only finish what they have.
    pub open_paths: u8,
}

impl Connection {
    /// Asked of lane 0 over TCP: whether its peer takes other lanes, going by its last greeting.
    /// `None` if that is not known.
    pub fn takes_lanes(&self) -> Option<bool> {
        self.fanout().map(|fanout| fanout.lanes)
    }

    /// Asked of the base: the branches that its peer has shown. `None` if that is not known.
    pub fn fanout(&self) -> Option<Fanout> {
        let (paths, open_paths) = match self.durable.peer {
            Peer::Kernel => {
                let offered = self.features.kernel_paths.max(1);
                (if self.has_wrong_path_count() { 1 } else { offered }, offered)
            }
            _ if self.connected_at.is_none() => return None,
            _ if self.offer.paths == 0 => (1, 1),
            _ => (self.offer.paths.min(self.wanted_paths), MAX_PATHS),
        };
        Some(Fanout { lanes: self.offer.lanes, paths, open_paths })
    }

    /// Sets how many TCP paths this end wants. Another rdsd hears of that only in a greeting, so the
    /// base's link to it is replaced.
    pub fn set_wanted_paths(&mut self, count: u8, now: Time) {
        let count = count.clamp(1, MAX_PATHS);
        let changed = std::mem::replace(&mut self.wanted_paths, count) != count;
        if !changed || self.transport != TransportKind::Tcp || self.is_branch() {
            return;
        }
        self.path_news = true;
        self.settle_path_count();
        let is_greeting = |link: &Link| link.role == Role::Greeting && link.greeted.is_some();
        if self.session.is_some() && self.offer.paths > 0 || self.links.iter().any(is_greeting) {
            self.reset(DropReason::Reconfigured.with("tcp.paths changed"), now);
        }
    }

    /// Tells a branch whether the peer is there, and takes it. It dials only then, as any other peer
    /// would take its link for a new base.
    pub fn set_base_lane_ready(&mut self, ready: bool, now: Time) {
        let was_waiting = std::mem::replace(&mut self.awaits_base_lane, !ready);
        if was_waiting && ready && self.wanted && !self.dormant && self.session.is_none() {
            self.backoff = 0;
            self.dial(now);
        }
    }

    /// Asked of the base, about an incoming link's first frame: the branch that it is for.
    pub fn other_branch(&self, first_frame: &Header) -> Option<PathKey> {
        let (tos, path) = named_branch(first_frame).filter(|&(_, path)| path < MAX_PATHS)?;
        let key = PathKey { conn: ConnKey { tos, ..self.key }, path };
        (key != key.base() && self.path == 0 && self.may_meet_tcp_kernel()).then_some(key)
    }

    /// Lets go of a link that is for an [other branch](Self::other_branch), without closing it.
    pub fn hand_over(&mut self, id: LinkId, now: Time) {
        self.handle_finished(id, now);
    }

    /// The lane and the path.
    pub(super) fn branch_in_greeting(&self) -> (u8, u8) {
        if self.is_branch() { (self.key.tos, self.path) } else { (0, 0) }
    }

    /// Deals with a first frame that is not for this lane and path.
    pub(super) fn check_branch(
        &mut self,
        link: Link,
        first: &Header,
        now: Time,
    ) -> Option<Verdict> {
        let (named, own) = (named_branch(first), self.branch_in_greeting());
        match named {
            None if self.may_meet_tcp_kernel() && Offer::read(first).is_none() => None,
            _ if named.unwrap_or_default() == own => None,
            Some((0, 0)) if link.dialled => Some(Verdict::Done),
            _ => {
                let (lane, path) = own;
                let detail =
                    format!("expected a greeting for lane {lane}, path {path}, got {first:?}");
                self.handle_link_failed(link.id, DropReason::PeerRefused.with(detail), now);
                Some(Verdict::Abandon)
            }
        }
    }

    /// Lane 0 to the same peer has dropped, so this lane may be broken too.
    pub fn handle_base_lane_drop(&mut self, cause: DropReason, now: Time) {
        if let Some(session) = &mut self.session {
            session.owe_ping = true;
        } else if self.state() == State::Connecting && !self.is_branch() {
            self.reset(DropReason::ZeroLaneDown.with(format_args!("lane 0 had {cause}")), now);
        }
    }

    /// Asked of lane 0: whether it has just dropped, and should be back before any other lane.
    ///
    /// Never with a kernel, since Linux has no base lane. Never for long, so that a fault on lane 0
    /// alone cannot keep the others down.
    pub fn holds_back_other_lanes(&self, now: Time) -> bool {
        let recent = |since| now - since < self.settings.attempt_timeout;
        self.durable.peer == Peer::Rdsd
            && self.session.is_none()
            && self.connected_at.is_some()
            && self.history.down_since().is_some_and(recent)
    }

    /// In place of [`Connection::handle_incoming`], while lane 0 holds back the others.
    pub fn handle_incoming_before_base_lane(&mut self, id: LinkId, now: Time) {
        // The old link has to go either way, and its drop is the first cause.
        if self.session.is_some() {
            return self.handle_incoming(id, now);
        }
        self.actions.push_back(Action::Close(id));
        let detail = "the peer asked for this lane just after lane 0 had dropped";
        self.report(DropReason::IbBaseConnDown.with(detail), false, now);
        self.resume(now);
    }
}

/// The lane and the path that a greeting is for, unless its sender knows of neither.
fn named_branch(greeting: &Header) -> Option<(u8, u8)> {
    Offer::read(greeting).filter(|offer| offer.lanes).map(|offer| (offer.lane, offer.path))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{Durable, Settings};
    use super::*;
    use crate::transport::Greeting;
    use crate::wire::flag;

    const START: Time = Time::from_nanos(0);
    const SECOND: Duration = Duration::from_secs(1);

    fn dialling(tos: u8) -> Connection {
        dialling_over(TransportKind::Ib, tos)
    }

    fn dialling_over(transport: TransportKind, tos: u8) -> Connection {
        let key = ConnKey { local: [10, 0, 0, 1].into(), remote: [10, 0, 0, 2].into(), tos };
        let settings = Settings {
            heartbeat_interval: SECOND,
            heartbeat_timeout: 3 * SECOND,
            min_delay: SECOND,
            max_delay: SECOND,
            attempt_timeout: 3 * SECOND,
        };
        let mut lane = Connection::new(key, transport, settings, Durable::new(1), 1);
        lane.set_base_lane_ready(true, START);
        lane.want(START);
        assert_eq!(lane.poll_action(), Some(Action::Dial));
        lane.handle_dialled(Ok(LinkId(1)), START);
        lane
    }

    fn up(tos: u8, peer: Peer) -> Connection {
        let mut lane = dialling(tos);
        lane.handle_established(LinkId(1), Greeting::Kernel { ack: 0 }, START);
        lane.durable.peer = peer;
        while lane.poll_control(true, || 2, START).is_some() || lane.poll_action().is_some() {}
        lane
    }

    #[test]
    fn a_lane_that_is_up_asks_for_a_sign_of_life() {
        let mut lane = up(4, Peer::Rdsd);
        lane.handle_base_lane_drop(DropReason::HbTimeout, START);
        assert!(lane.poll_control(true, || 2, START).unwrap().has(flag::HEARTBEAT_PING));
        assert_eq!(lane.state(), State::Up);
    }

    #[test]
    fn a_tcp_link_that_lost_the_race_does_not_replace_the_winner() {
        let mut lane = dialling_over(TransportKind::Tcp, 4);
        lane.come_up(LinkId(1), 1, START);
        while lane.poll_control(true, || 2, START).is_some() || lane.poll_action().is_some() {}
        lane.handle_incoming(LinkId(2), START);
        assert_eq!(lane.poll_action(), Some(Action::Close(LinkId(2))));
        assert_eq!(lane.primary(), Some(LinkId(1)));
        assert!(lane.owes_control());

        lane.handle_incoming(LinkId(3), START + 2 * SECOND);
        assert_eq!(lane.primary(), None);
    }

    #[test]
    fn a_lane_that_is_connecting_starts_again() {
        let mut lane = dialling(4);
        lane.handle_base_lane_drop(DropReason::HbTimeout, START);
        let failure = DropReason::ZeroLaneDown.with("lane 0 had hb_timeout");
        assert_eq!(lane.poll_action(), Some(Action::Report { failure, was_up: false }));
        assert_eq!(lane.poll_action(), Some(Action::Close(LinkId(1))));
        lane.handle_timeout(START + SECOND);
        assert_eq!(lane.poll_action(), Some(Action::Dial));
    }

    #[test]
    fn only_an_rdsd_is_held_back_and_not_for_long() {
        assert!(!dialling(0).holds_back_other_lanes(START));
        for (peer, held) in [(Peer::Rdsd, true), (Peer::Kernel, false)] {
            let mut base = up(0, peer);
            assert!(!base.holds_back_other_lanes(START));
            base.reset(DropReason::UserReset.with("test"), START);
            assert_eq!(base.holds_back_other_lanes(START + SECOND), held);
            assert!(!base.holds_back_other_lanes(START + 3 * SECOND));
        }
    }
}
