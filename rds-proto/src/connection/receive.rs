//! What to do with each frame that arrives.

use std::time::Duration;

use super::timers::Timer;
use super::{Action, Connection, HELLO_SEQUENCE, Link, Peer, PeerFeatures, Role};
use crate::grants::Frame;
use crate::transport::LinkId;
use crate::wire::{
    Extensions, Form, HEADER_LEN, Header, Identity, Offer, PING_PORT, PROBE_PORT, flag,
};
use crate::{DropReason, Time, TransportKind};

/// How long an acknowledgement waits for a message going the other way.
const ACK_DELAY: Duration = Duration::from_millis(1);
/// Unasked, acknowledge after this many bytes.
const ACK_BYTES: usize = 256 << 10;

/// What the driver must do with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Deliver or discard it, then call [`Connection::handle_consumed`]. If there is no room,
    /// present it again later.
    Deliver,
    /// Add the [`Connection::answer`] to the log, then call [`Connection::handle_consumed`].
    Answer,
    /// It replaces the peer's congestion map.
    Map,
    /// It was received before.
    Duplicate,
    /// It has been dealt with.
    Done,
    /// Carry out the actions, then present it again.
    Defer,
    /// Read no more from this link.
    Abandon,
}

impl Connection {
    /// Bytes arrived, whether or not they complete a frame. Call it after presenting the frames,
    /// and again after presenting some that had to wait.
    #[inline]
    pub fn handle_activity(&mut self, link: LinkId, bytes: usize, now: Time) {
        let (acks, over_tcp) = (!self.is_kernel_over_tcp(), self.transport == TransportKind::Tcp);
        let extra = over_tcp && self.index(link).is_some_and(|i| self.links[i].role == Role::Extra);
        let Some(session) = self.session.as_mut().filter(|s| s.link == link || extra) else {
            return;
        };
        session.end_silence(now);
        // Two heartbeats can arrive together.
        if bytes > 2 * HEADER_LEN && session.idleness.end(now) {
            self.timers.set_by(Timer::Heartbeat, now);
        }
        if acks && session.ack != session.ack_sent {
            session.unacknowledged_bytes += bytes;
            session.owe_ack |= session.unacknowledged_bytes >= ACK_BYTES;
            self.timers.set_by(Timer::Ack, now + ACK_DELAY);
        }
    }

    /// Whether a frame is a [bundle](crate::wire::bundle), whose messages are each judged instead.
    #[inline]
    pub fn is_bundle(&self, header: &Header) -> bool {
        header.is_bundle() && self.durable.peer == Peer::Rdsd
    }

    /// Judges a whole frame whose header has passed [`Header::check`].
    #[inline]
    pub fn handle_frame(&mut self, link: LinkId, header: &Header, now: Time) -> Verdict {
        let Some(index) = self.index(link) else { return Verdict::Abandon };
        let Some(expected) = self.links[index].expected else {
            return self.first_frame(index, header, now);
        };
        if header.ack != 0 && !self.is_kernel_over_tcp() {
            self.acknowledge(header.ack.get());
        }
        if header.is_map() {
            return self.judge_map();
        }
        if header.is_bare() {
            self.bare_frame(link, header, now);
            return Verdict::Done;
        }
        if expected == 0 {
            self.first_sequence(header, now);
        }
        let repeatable = header.has(flag::RETRANSMITTED) || self.durable.peer == Peer::Rdsd;
        if header.sequence.get() < expected && repeatable && !self.is_from_new_kernel(header) {
            self.note_for_ack(header);
            return Verdict::Duplicate;
        }
        let is_for_socket = header.destination.get() > PROBE_PORT && header.source != PING_PORT;
        if is_for_socket || self.is_operation(header) {
            return Verdict::Deliver;
        }
        self.reserved_port(link, header, now)
    }

    /// Whether a frame has nothing to tell the connection, and is to be delivered just like the one
    /// `before` it. In a segment of such frames (the fast path), only the last needs
    /// [`Connection::handle_consumed`].
    #[inline]
    pub fn continues(before: &Header, header: &Header) -> bool {
        (before.flags | header.flags) & !flag::REPORT == 0
            && header.ack == 0
            && header.has_no_extensions()
            && (header.source, header.destination) == (before.source, before.destination)
            && header.sequence.get() == before.sequence.get().wrapping_add(1)
            && header.destination.get() > PROBE_PORT
            && header.source != PING_PORT
    }

    /// Whether [`Connection::handle_frame`] would have this delivered as a message or an operation
    /// for a socket, and whether it would come again if the link were closed before that.
    #[inline]
    pub fn is_next_message(&self, link: LinkId, header: &Header) -> bool {
        let expected = self.index(link).and_then(|index| self.links[index].expected);
        self.durable.peer == Peer::Rdsd
            && self.primary() == Some(link)
            && expected.is_some_and(|expected| header.sequence.get() >= expected.max(1))
            && !header.has(flag::MAP | flag::UNDELIVERED)
            && header.has_no_extensions()
            && header.destination.get() > PROBE_PORT
            && header.source != PING_PORT
    }

    /// The frame has been delivered, discarded or answered.
    #[inline]
    pub fn handle_consumed(&mut self, link: LinkId, header: &Header) {
        let next = header.sequence.get().wrapping_add(1);
        if let Some(index) = self.index(link) {
            self.links[index].expected = Some(next);
            self.durable.next_rx = next;
            self.note_for_ack(header);
        }
    }

    /// On a same-host connection, delivering a message is also its acknowledgement.
    #[inline]
    pub fn handle_looped(&mut self, sequence: u64) {
        self.acknowledged = sequence;
        self.durable.next_rx = self.durable.next_rx.max(sequence.saturating_add(1));
    }

    #[inline]
    fn note_for_ack(&mut self, header: &Header) {
        let acks = !self.is_kernel_over_tcp();
        if let Some(session) = &mut self.session {
            session.ack = session.ack.max(header.sequence.get());
            session.owe_ack |= acks && header.has(flag::ACK_REQUIRED);
            session.made_progress |=
                header.destination.get() > PROBE_PORT && header.source != PING_PORT;
        }
    }

    /// Takes an acknowledgement. One for a sequence that was never sent refers to state that this
    /// end has lost, and is ignored.
    #[inline]
    pub(super) fn acknowledge(&mut self, sequence: u64) {
        if sequence == HELLO_SEQUENCE && self.session.is_some() {
            self.durable.synchronised = true;
        }
        if sequence > self.acknowledged && sequence < self.transmitted {
            self.acknowledged = sequence;
            if let Some(session) = self.session.as_mut().filter(|_| self.durable.peer == Peer::Rdsd)
            {
                session.made_progress = true;
            }
        }
    }

    /// The operator hears of a peer's congestion only after hearing that it is up.
    #[cold]
    fn judge_map(&self) -> Verdict {
        match self.connected_at {
            // The link is being given up. The next one brings a map of its own.
            None => Verdict::Done,
            _ if self.actions.iter().any(|action| matches!(action, Action::Up { .. })) => {
                Verdict::Defer
            }
            _ => Verdict::Map,
        }
    }

    fn bare_frame(&mut self, link: LinkId, header: &Header, now: Time) {
        let rdsd = self.durable.peer == Peer::Rdsd;
        let Some(session) = self.session.as_mut().filter(|_| rdsd) else { return };
        session.owe_pong |= header.has(flag::HEARTBEAT_PING);
        if let Some(sent) = session.ping_sent.take_if(|_| header.has(flag::HEARTBEAT_PONG)) {
            (self.round_trip, session.timed) = (Some(now - sent), Some(now));
        }
        if header.has(flag::HEARTBEAT_PING | flag::HEARTBEAT_PONG) {
            session.idleness.read(header);
        } else if let Some(frame) = Frame::read(header)
            && session.link == link
            && self.offer.grants
        {
            self.flow.receive(frame);
        } else if !header.has_no_extensions() {
            self.read_dial_request(header);
        }
    }

    /// Pings, probes, Oracle's heartbeats, and the answers to all of them.
    #[cold]
    fn reserved_port(&mut self, link: LinkId, header: &Header, now: Time) -> Verdict {
        if self.is_kernel_over_tcp() && (header.is_probe() || header.is_probe_answer()) {
            self.read_kernel_probe(link, header, now);
        }
        match (header.source.get(), header.destination.get()) {
            (PING_PORT, PING_PORT) if header.has(flag::HEARTBEAT_PING) => return Verdict::Answer,
            (PING_PORT, PING_PORT) => {}
            (_, PING_PORT) => return Verdict::Answer,
            (PING_PORT, port) => {
                if !self.handle_pong(port, now) {
                    return Verdict::Deliver;
                }
            }
            _ => return Verdict::Deliver,
        }
        self.handle_consumed(link, header);
        Verdict::Done
    }

    /// The header that answers a ping, still without a sequence.
    pub fn answer(&self, ping: &Header) -> Header {
        let mut pong = Header::new(PING_PORT, ping.source.get(), 0);
        if ping.source == PING_PORT {
            pong.flags = flag::HEARTBEAT_PONG;
            pong.extensions =
                Extensions { capabilities: Some(1), ..Extensions::default() }.encode();
        } else if ping.source == PROBE_PORT {
            pong = self.offering_paths(pong);
        }
        pong
    }

    /// The first frame shows who is there, and so what the link is for.
    #[cold]
    fn first_frame(&mut self, index: usize, header: &Header, now: Time) -> Verdict {
        self.links[index].closed_empty = false;
        let link = self.links[index];
        if let Some(generation) = self.links[index].unconfirmed_generation.take() {
            self.adopt_generation(generation, now);
            self.links[index].expected = Some(0);
            return Verdict::Defer;
        }
        let identity = Extensions::parse(&header.extensions).rdsd.filter(|_| header.is_probe());
        if let Some(verdict) = self.check_branch(link, header, now) {
            return verdict;
        }
        self.greet_in_answer(index, header);
        match (link.role, identity) {
            (Role::Greeting, Some(identity)) => self.meet_rdsd(link.id, identity, header, now),
            (Role::Primary, Some(_)) => {
                let detail = "an rdsd has taken the kernel's place";
                self.go_down(DropReason::PeerRestart.with(detail), now);
                self.restart_peer(Peer::Rdsd, now);
                self.handle_link_failed(link.id, DropReason::PeerRestart.with(detail), now);
                Verdict::Abandon
            }
            (Role::Extra, Some(identity)) if !link.dialled && self.key.is_lower() => {
                self.take_reversed(link.id, identity, now)
            }
            // An rdsd sends everything again on its next link.
            (_, Some(_)) => Verdict::Abandon,
            (_, None) if self.transport.is_rdma() => {
                let detail = format!("expected a greeting, got {header:?}");
                self.handle_link_failed(link.id, DropReason::InvConnState.with(detail), now);
                Verdict::Abandon
            }
            (_, None) if self.is_reversed(&link) => self.refuse_reversed_kernel(link.id, now),
            (_, None) => self.kernel_link(link, now),
        }
    }

    fn meet_rdsd(&mut self, id: LinkId, identity: Identity, hello: &Header, now: Time) -> Verdict {
        self.go_down(DropReason::TcpReplaced.with("the old link still looked alive"), now);
        if self.retire_older(id, true, now) {
            return Verdict::Defer;
        }
        if self.durable.peer != Peer::Rdsd {
            self.restart_peer(Peer::Rdsd, now);
        }
        self.offer = Offer::read(hello).unwrap_or_default();
        self.features.reads_hidden = self.offer.reads_hidden;
        if identity.knows == self.durable.generation {
            self.acknowledge(hello.ack.get());
        }
        self.durable.synchronised = true;
        let known_generation = identity.generation == self.durable.peer_generation;
        self.peer_has_new_state = !known_generation && self.durable.peer_generation != 0;
        let expected = if known_generation { self.durable.next_rx } else { 0 };
        let Some(index) = self.index(id) else { return Verdict::Abandon };
        if self.links[index].greeted == Some(Form::Hidden) && !self.offer.reads_hidden {
            // The first release has taken this end for a kernel, and may free what TCP has
            // acknowledged. So that is delivered, and the next link gets the form that it knows.
            self.links[index].expected = Some(expected);
            self.remember_direction(index);
            self.timers.stop(Timer::DialBack);
            self.assign(index, Role::Closing, now);
            self.actions.push_back(Action::Finish(id));
            self.want(now);
        } else {
            self.come_up(id, expected, now);
        }
        // A greeting alone may come from an attempt that the peer has forgotten, or from a daemon
        // that has died since. A peer sends a second frame only once it has stored our greeting, so
        // that confirms its generation.
        if !known_generation {
            let link = &mut self.links[index];
            (link.expected, link.unconfirmed_generation) = (None, Some(identity.generation));
        }
        Verdict::Done
    }

    fn adopt_generation(&mut self, generation: u32, now: Time) {
        if self.durable.peer_generation != 0 {
            self.report_restart(Peer::Rdsd, now);
        }
        (self.durable.peer_generation, self.durable.next_rx) = (generation, 0);
    }

    pub(super) fn meet_kernel(&mut self, now: Time) {
        if self.durable.peer != Peer::Kernel {
            self.restart_peer(Peer::Kernel, now);
        }
    }

    fn restart_peer(&mut self, peer: Peer, now: Time) {
        if self.durable.peer != Peer::Unknown {
            self.report_restart(peer, now);
        }
        let durable = &mut self.durable;
        (durable.peer, durable.peer_generation, durable.next_rx) = (peer, 0, 0);
        (durable.single_path, self.answers_pings, self.offer) = (false, None, Offer::default());
        (self.features, self.numbering_known) = (PeerFeatures::default(), false);
    }

    pub(super) fn report_restart(&mut self, peer: Peer, now: Time) {
        let detail = format!("it was {}, and is {peer} with new state", self.durable.peer);
        let failure = DropReason::PeerRestart.with(detail);
        if self.session.is_some() {
            self.history.note(failure.clone(), now);
            self.actions.push_back(Action::Report { failure, was_up: false });
        } else {
            self.report(failure, false, now);
        }
    }

    /// Gives a kernel's TCP link its role. What it sent on links that this one replaces is
    /// delivered first.
    fn kernel_link(&mut self, link: Link, now: Time) -> Verdict {
        let beside = self.session.is_some() && link.role != Role::Primary;
        if beside && self.durable.peer == Peer::Rdsd && link.role != Role::Greeting {
            return Verdict::Abandon;
        }
        let other_path = beside
            && (link.is_probe_link() || link.role == Role::Greeting && self.paths.may_be_many());
        if link.role == Role::Greeting && !other_path {
            self.go_down(DropReason::TcpReplaced.with("the old link still looked alive"), now);
        }
        if self.session.is_none() && self.retire_older(link.id, false, now) {
            return Verdict::Defer;
        }
        self.meet_kernel(now);
        let Some(index) = self.index(link.id) else { return Verdict::Abandon };
        if other_path {
            self.another_path(now);
        }
        // Each path has its own sequences, and a kernel never says which path a link is.
        let expected = if other_path || self.paths.are_mixed() { 0 } else { self.durable.next_rx };
        self.links[index].expected = Some(expected);
        match link.role {
            Role::Greeting if other_path => self.assign(index, Role::Extra, now),
            Role::Greeting => self.come_up(link.id, expected, now),
            _ => self.want(now),
        }
        Verdict::Defer
    }

    /// Retires the links that came before `id`, and returns whether one has yet to be finished.
    fn retire_older(&mut self, id: LinkId, all: bool, now: Time) -> bool {
        let older = self.links.iter().take_while(|link| link.id != id);
        let spent = |link: &&Link| all || matches!(link.role, Role::Primary | Role::Draining);
        let older: Vec<_> =
            older.filter(spent).filter(|l| l.role != Role::Closing).copied().collect();
        let newer_primary =
            self.links.iter().find(|l| l.role == Role::Primary && l.id != id).copied();
        for link in older.iter().chain(&newer_primary) {
            self.retire(link.id, false, now);
        }
        older.iter().chain(&newer_primary).any(|link| self.index(link.id).is_some())
    }
}
