//! Links: dialling, accepting, races, coming up and going down.

use std::collections::BTreeSet;
use std::time::Duration;

use super::timers::Timer;
use super::{
    Action, Barrier, Connection, Idleness, Link, PausedLink, Peer, PingAck, Role, Session,
};
use crate::transport::{Greeting, LinkId};
use crate::{DropReason, Failure, Reason, Time, TransportKind};

/// How long a half-closed link may take to end.
const DRAIN: Duration = Duration::from_secs(1);
/// The lower address yields to the peer's request once its own attempt is this old.
const STALE_ATTEMPT: Duration = Duration::from_secs(2);
/// After a drop the higher address waits this long, so that the two seldom race.
const HEAD_START: Duration = Duration::from_millis(50);
/// A link that lasts this long ends the backoff, even if it carried nothing.
const STABLE: Duration = Duration::from_secs(1);
/// A kernel may send nothing on a new link. If the peer was a kernel before, a link that stays
/// silent this long is taken to be from one.
const SILENT_KERNEL: Duration = Duration::from_millis(500);
/// A kernel has at most eight paths. The rest is room for links on their way in and out.
const MAX_LINKS: usize = 24;

impl Connection {
    /// There are messages to send, now or from before a restart. From here on it redials, until
    /// [`let_rest`](Self::let_rest).
    #[inline]
    pub fn want(&mut self, now: Time) {
        if !self.redials() {
            (self.wanted, self.dormant, self.backoff) = (true, false, 0);
            if self.transport == TransportKind::Loop {
                self.history.recover(now);
                self.connected_at = Some(now);
            } else {
                self.dial(now);
            }
        }
    }

    /// Nothing needs this connection, which is down. It stops redialling until it is
    /// [wanted](Self::want) again, and still answers its peer.
    pub fn let_rest(&mut self) {
        if self.wanted && self.session.is_none() && self.transport != TransportKind::Loop {
            self.dormant = true;
            self.timers.stop(Timer::Redial);
        }
    }

    #[inline]
    fn redials(&self) -> bool {
        self.wanted && !self.dormant
    }

    /// Records that the connection was up in an earlier daemon.
    pub fn recall_drop(&mut self, failure: Failure, now: Time) {
        self.report(failure, true, now);
    }

    /// Drops the connection, or abandons its attempt, and tries again.
    pub fn reset(&mut self, failure: Failure, now: Time) {
        if self.transport == TransportKind::Loop {
            self.report(failure, true, now);
            self.history.recover(now);
            self.connected_at = Some(now);
            return;
        }
        // An orderly close needs a peer that is there, and a stream that can still be parsed.
        let orderly = !matches!(failure.reason, DropReason::HbTimeout | DropReason::TcpBadFrame);
        let deliberate = matches!(failure.reason, DropReason::UserReset | DropReason::Reconfigured);
        if self.session.is_some() {
            self.go_down(failure, now);
        } else {
            self.report(failure, false, now);
        }
        for link in self.links.clone() {
            self.retire(link.id, orderly, now);
        }
        self.timers.stop(Timer::DialBack);
        if deliberate {
            self.backoff = 0;
        }
        self.retry(now);
    }

    /// Like [`reset`](Self::reset), but dials again only after [`wake`](Self::wake).
    pub fn suspend(&mut self, failure: Failure, now: Time) {
        self.suspended = true;
        self.reset(failure, now);
    }

    /// The local address is usable in a new place, so earlier failures say nothing of the next try.
    pub fn wake(&mut self, now: Time) {
        (self.suspended, self.backoff) = (false, 0);
        if self.redials() && self.session.is_none() && self.transport != TransportKind::Loop {
            self.dial(now);
        }
    }

    /// Ends every link for good. The connection has no [`links`](Self::links) once that is done.
    pub fn shut_down(&mut self, failure: Failure, now: Time) {
        if self.session.is_some() {
            self.go_down(failure, now);
        }
        for link in self.links.clone() {
            self.retire(link.id, true, now);
        }
        self.timers.stop(Timer::Redial);
        self.timers.stop(Timer::DialBack);
        self.stopped = true;
    }

    /// Whether nothing stands in the way of a new attempt.
    pub fn may_dial(&self) -> bool {
        let barred = self.stopped || self.suspended || self.awaits_base_lane;
        let pending = self.actions.contains(&Action::Dial) || self.timers.is_set(Timer::DialBack);
        // A kernel refuses a new link while it has the old one, so that must end first.
        !(barred || pending || self.links.iter().any(|link| link.role != Role::Extra))
    }

    pub(super) fn dial(&mut self, now: Time) {
        self.timers.stop(Timer::Redial);
        if self.may_dial() {
            self.attempts = if self.history.down_since().is_some() { self.attempts + 1 } else { 1 };
            self.dialled_at = Some(now);
            self.actions.push_back(Action::Dial);
        }
    }

    /// The answer to [`Action::Dial`].
    pub fn handle_dialled(&mut self, result: Result<LinkId, Failure>, now: Time) {
        if self.is_tcp_lane() {
            self.timers.set(Timer::Fallback, now + self.fallback_delay());
        }
        let role = if self.dials_request() { Role::DialBackRequest } else { Role::Opening };
        let is_probe_link = self.session.is_some() && self.is_kernel_over_tcp();
        match result {
            Ok(id) if is_probe_link => self.add(id, Role::Extra, true, now),
            Err(_) if is_probe_link => {}
            Ok(id) => self.add(id, role, true, now),
            Err(failure) => self.attempt_failed(failure, now),
        }
    }

    /// The peer wants a link.
    pub fn handle_incoming(&mut self, id: LinkId, now: Time) {
        if self.transport.is_rdma() || self.is_tcp_lane() {
            return self.handle_request(id, now);
        }
        if self.links.len() >= MAX_LINKS {
            let mute = self.links.iter().find(|link| {
                link.expected.is_none() && !link.dialled && link.role != Role::Primary
            });
            let Some(oldest) = mute.map(|link| link.id) else {
                return self.actions.push_back(Action::Close(id));
            };
            self.retire(oldest, false, now);
        }
        let is_dial_back_request = self.key.is_lower();
        self.add(id, if is_dial_back_request { Role::Extra } else { Role::Opening }, false, now);
        self.actions.push_back(Action::Accept(id));
        if self.stopped {
            self.retire(id, false, now);
        } else if let Some(session) = &mut self.session {
            // The peer may have lost a link that still looks fine here. Writing to it will tell.
            session.owe_ping = true;
        } else if is_dial_back_request {
            self.was_asked_to_dial = true;
            let soonest = self.dialled_at.map(|last| last + self.settings.min_delay);
            match soonest.filter(|&soonest| soonest > now) {
                Some(soonest) => self.timers.set_by(Timer::Redial, soonest),
                None => self.dial(now),
            }
        }
    }

    /// On RDMA, and for a lane over TCP, either side may dial, and there is one link at a time.
    fn handle_request(&mut self, id: LinkId, now: Time) {
        let current = self.links.first().copied();
        let ours_wins = |ours: Link| {
            // Over TCP, the greeting on the link that lost can arrive after the winner is up.
            let racing = ours.dialled && (ours.role != Role::Primary || self.is_tcp_lane());
            // Linux never yields, so if this end did not either, both attempts would fail.
            let has_right_of_way = self.key.is_lower() && !self.is_kernel_over_rdma();
            let is_hopeful = now - ours.since < STALE_ATTEMPT && !self.has_given_up_on(&ours);
            racing && has_right_of_way && is_hopeful
        };
        if self.stopped || current.is_some_and(ours_wins) {
            // Or the peer has lost that link already. Writing to it will tell.
            self.session.iter_mut().for_each(|session| session.owe_ping = true);
            return self.actions.push_back(Action::Close(id));
        }
        if let Some(old) = current {
            let detail = "the peer asked for a new link";
            if self.is_tcp_lane() {
                self.go_down(DropReason::TcpReplaced.with(detail), now);
            } else if old.role == Role::Primary {
                self.go_down(DropReason::IbReqWhileConnUp.with(detail), now);
            } else if self.transport == TransportKind::Iwarp {
                self.report(DropReason::IwReqWhileConnecting.with(detail), false, now);
            } else {
                self.report(DropReason::IbReqWhileConnecting.with(detail), false, now);
            }
            self.retire(old.id, false, now);
        }
        self.timers.stop(Timer::Redial);
        self.add(id, Role::Opening, false, now);
        self.actions.push_back(Action::Accept(id));
    }

    /// A link can now carry frames.
    pub fn handle_established(&mut self, id: LinkId, greeting: Greeting, now: Time) {
        let Some(index) = self.index(id) else { return };
        match (self.links[index].role, greeting) {
            (Role::DialBackRequest, _) => {
                self.retire(id, false, now);
                if self.session.is_none() {
                    self.await_dial_back(now);
                }
            }
            (Role::Opening, Greeting::Kernel { ack }) => {
                self.meet_kernel(now);
                if self.durable.synchronised {
                    self.acknowledge(ack);
                } else {
                    self.actions.push_back(Action::Greet(id, self.kernel_hello()));
                }
                self.come_up(id, self.durable.next_rx, now);
            }
            (Role::Opening, _) => self.start_greeting(index, now),
            (Role::Primary | Role::Greeting, _) => {
                self.handle_link_failed(
                    id,
                    DropReason::InvConnState.with("established twice"),
                    now,
                );
            }
            (Role::Extra | Role::Draining | Role::Closing, _) => {}
        }
    }

    /// A link died, or sent something that cannot be parsed.
    pub fn handle_link_failed(&mut self, id: LinkId, failure: Failure, now: Time) {
        let Some(index) = self.index(id) else { return };
        let link = self.links[index];
        let garbage = failure.reason == DropReason::TcpBadFrame && !link.garbled;
        self.links[index].garbled |= garbage;
        if link.role == Role::Primary {
            self.go_down(failure, now);
            self.retire(id, false, now);
            let successor = |link: &Link| link.role == Role::Extra && link.expected.is_some();
            match self.links.iter().position(successor).filter(|_| !self.key.is_lower()) {
                Some(index) => {
                    self.greet(index, self.expected_form());
                    let Link { id, expected, .. } = self.links[index];
                    self.come_up(id, expected.unwrap_or(0), now);
                }
                None => self.retry(now),
            }
            return;
        }
        if link.is_probe_link() && failure.reason == DropReason::TcpStateClose {
            self.ping_was_ignored(now);
        } else if link.role == Role::Extra && !link.dialled && link.expected.is_none() {
            // A kernel asks to be dialled back when it lacks path 0, so the link that it has may be
            // another path.
            self.suspect_other_paths(now);
        }
        let is_unheard = matches!(link.role, Role::Opening | Role::Greeting) && !link.dialled;
        self.links[index].closed_empty |= is_unheard && failure.reason == DropReason::TcpStateClose;
        self.retire(id, false, now);
        let attempt = matches!(link.role, Role::Opening | Role::DialBackRequest | Role::Greeting);
        // Anyone can connect and close, which says nothing about the connection.
        let stray = self.transport == TransportKind::Tcp && !link.dialled;
        if self.session.is_none() && self.is_reversed(&link) {
            self.reversed_link_failed(failure, now);
        } else if self.session.is_none() && (attempt && !stray || garbage) {
            self.attempt_failed(failure, now);
        } else if garbage {
            self.report(failure, false, now);
            self.history.recover(now);
        } else {
            self.resume(now);
        }
    }

    /// [`Action::Finish`] is done.
    pub fn handle_finished(&mut self, id: LinkId, now: Time) {
        if self.index(id).is_some_and(|index| self.links.remove(index).closed_empty) {
            self.note_misdirected_request(now);
        }
        self.resume(now);
    }

    pub(super) fn expire_links(&mut self, now: Time) {
        for link in self.links.clone() {
            let Some(end) = self.expiry(&link) else { continue };
            if now < end {
                self.timers.set_by(Timer::Links, end);
            } else if let Some(index) = self.index(link.id).filter(|_| link.awaits_own_greeting()) {
                self.greet(index, self.expected_form());
                self.assign(index, Role::Greeting, now);
            } else if self.is_silent_kernel(&link) {
                self.come_up(link.id, self.durable.next_rx, now);
                // The first frame is still checked, in case the peer is an rdsd after all.
                self.links.iter_mut().filter(|l| l.id == link.id).for_each(|l| l.expected = None);
            } else {
                let waited = (now - link.since).as_secs_f64();
                let detail = match link.role {
                    Role::Greeting => format!("connected, but no RDS frame came in {waited:.1} s"),
                    _ => format!("no answer in {waited:.1} s"),
                };
                self.handle_link_failed(link.id, DropReason::ReconnectTimeout.with(detail), now);
            }
        }
    }

    fn is_silent_kernel(&self, link: &Link) -> bool {
        let known = self.is_kernel_over_tcp() && self.durable.peer == Peer::Kernel;
        known && link.role == Role::Greeting && self.session.is_none() && !self.is_reversed(link)
    }

    fn expiry(&self, link: &Link) -> Option<Time> {
        let limit = match link.role {
            _ if link.awaits_own_greeting() => self.listening_time(),
            _ if self.is_silent_kernel(link) => SILENT_KERNEL,
            // Linux repeats a SYN after one second and then after two more, by which time a
            // new attempt would have found that the path is back.
            Role::Opening | Role::DialBackRequest
                if link.dialled && self.transport == TransportKind::Tcp =>
            {
                self.settings.attempt_timeout / 2
            }
            Role::Opening | Role::DialBackRequest | Role::Greeting => self.settings.attempt_timeout,
            // A kernel's other path may stay silent. It is closed when the paths are merged.
            Role::Extra if link.dialled && self.paths.are_mixed() => return None,
            Role::Extra if link.expected.is_none() && (self.key.is_lower() || link.dialled) => {
                self.settings.attempt_timeout
            }
            Role::Draining => DRAIN,
            Role::Primary | Role::Extra | Role::Closing => return None,
        };
        Some(link.since + limit)
    }

    fn add(&mut self, id: LinkId, role: Role, dialled: bool, now: Time) {
        self.links.push(Link {
            id,
            role,
            dialled,
            since: now,
            greeted: None,
            expected: None,
            unconfirmed_generation: None,
            garbled: false,
            closed_empty: false,
        });
        self.assign(self.links.len() - 1, role, now);
    }

    pub(super) fn assign(&mut self, index: usize, role: Role, now: Time) {
        (self.links[index].role, self.links[index].since) = (role, now);
        if let Some(end) = self.expiry(&self.links[index]) {
            self.timers.set_by(Timer::Links, end);
        }
    }

    /// Gives a link up, and first reads what a kernel sent on it: a kernel does not send again what
    /// TCP has acknowledged.
    pub(super) fn retire(&mut self, id: LinkId, orderly: bool, now: Time) {
        let Some(index) = self.index(id) else { return };
        let link = self.links[index];
        // A kernel may have sent on a link that has not been reported as established yet.
        let unheard = link.role == Role::Opening && self.durable.peer == Peer::Rdsd;
        let unopened = link.role == Role::DialBackRequest || (link.dialled && unheard);
        let resent = link.unconfirmed_generation.is_some()
            || (self.durable.peer == Peer::Rdsd && link.expected.is_some());
        if link.role == Role::Closing {
            return;
        }
        if !self.may_meet_tcp_kernel() || unopened || resent {
            self.links.remove(index);
            self.actions.push_back(Action::Close(id));
        } else if !orderly || link.expected.is_none() {
            self.assign(index, Role::Closing, now);
            self.actions.push_back(Action::Finish(id));
        } else if link.role != Role::Draining {
            self.assign(index, Role::Draining, now);
            self.actions.push_back(Action::HalfClose(id));
        }
    }

    pub(super) fn come_up(&mut self, id: LinkId, expected: u64, now: Time) {
        let Some(index) = self.index(id) else { return };
        self.assign(index, Role::Primary, now);
        self.links[index].expected = Some(expected);
        self.remember_direction(index);
        if self.links[index].dialled {
            self.trust_own_dialling();
        }
        let rdsd = self.durable.peer == Peer::Rdsd;
        self.session = Some(Session {
            link: id,
            last_received: now,
            last_sent: now,
            silence_pinged_at: None,
            answers_heartbeats: rdsd,
            ping_sent: None,
            timed: None,
            owe_ping: !rdsd,
            owe_pong: false,
            owe_ack: false,
            dial_requests: BTreeSet::new(),
            // A kernel may have started counting again, so it hears only of what it sends here.
            ack: if rdsd { expected.saturating_sub(1) } else { 0 },
            ack_sent: 0,
            unacknowledged_bytes: 0,
            written: 0,
            stale_below: self.durable.next_tx,
            made_progress: false,
            writes_held: false,
            ping_ack: PingAck::default(),
            barrier: Barrier::default(),
            merging: false,
            idleness: Idleness::new(now),
            paused_link: PausedLink::default(),
        });
        (self.wanted, self.dormant, self.was_asked_to_dial) = (true, false, false);
        self.flow.link_up();
        self.connected_at = Some(now);
        self.timers.stop(Timer::Redial);
        self.timers.stop(Timer::DialBack);
        self.timers.stop(Timer::Fallback);
        self.timers.set(Timer::Heartbeat, now + self.settings.heartbeat_interval);
        self.watch_paths(now);
        self.resume_numbered_paths();
        let after = self.history.recover(now);
        self.actions.push_back(Action::Up { link: id, after });
        if self.is_kernel_over_tcp() {
            self.actions.push_back(Action::Measure(id));
        }
    }

    /// Ends the session and records the cause. Every drop goes through here. The caller retires the
    /// link.
    pub(super) fn go_down(&mut self, failure: Failure, now: Time) {
        let Some(session) = self.session.take() else { return };
        if session.made_progress || self.connected_at.is_some_and(|since| now - since >= STABLE) {
            self.backoff = 0;
        }
        for timer in [Timer::Ack, Timer::PingAck, Timer::Measure, Timer::Heartbeat] {
            self.timers.stop(timer);
        }
        (self.attempts, self.paused, self.holds_input) = (0, false, false);
        self.flow.link_down();
        self.report(failure, true, now);
        self.leave_paths(now);
    }

    pub(super) fn report(&mut self, failure: Failure, was_up: bool, now: Time) {
        self.history.record(failure.clone(), was_up, now);
        self.actions.push_back(Action::Report { failure, was_up });
    }

    pub(super) fn attempt_failed(&mut self, failure: Failure, now: Time) {
        self.doubt_own_dialling();
        let was_asked = std::mem::take(&mut self.was_asked_to_dial);
        // The two ends have only found out whether to use TLS, and the peer still waits for a link.
        let is_owed = was_asked && failure.reason == DropReason::Reconfigured;
        let failure = match failure.cause() {
            (Reason::ConnConnectFail | Reason::ReconnectTimeout, detail) if was_asked => {
                Reason::DialBackFailed.with(detail)
            }
            _ => failure,
        };
        self.report(failure, false, now);
        if (self.redials() || is_owed) && !self.stopped {
            // An attempt that hung for longer than the delay has waited long enough already.
            let delay = self.next_delay();
            let start = self.dialled_at.filter(|&start| now - start >= delay).unwrap_or(now);
            self.timers.set(Timer::Redial, (start + delay).max(now + self.settings.min_delay));
        }
        self.resume(now);
    }

    fn retry(&mut self, now: Time) {
        if self.redials() && !self.stopped {
            let least = if self.key.is_lower() { Duration::ZERO } else { HEAD_START };
            let delay = self.next_delay().max(least.min(self.settings.max_delay));
            self.timers.set(Timer::Redial, now + delay);
        }
        self.resume(now);
    }

    /// After a link has gone: schedules a redial, or has an unwanted connection discarded, unless
    /// it is up or an attempt is due.
    pub(super) fn resume(&mut self, now: Time) {
        let waiting = self.timers.is_set(Timer::Redial) || self.timers.is_set(Timer::DialBack);
        if self.session.is_some() || self.stopped || waiting || self.actions.contains(&Action::Dial)
        {
            return;
        }
        if self.redials() {
            let delay = self.next_delay();
            self.timers.set(Timer::Redial, now + delay);
        } else if !self.wanted && self.links.is_empty() && !self.actions.contains(&Action::Forget) {
            self.actions.push_back(Action::Forget);
        }
    }
}
