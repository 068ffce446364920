//! Telling a silent peer from an idle one.

use std::time::Duration;

use super::timers::Timer;
use super::{Connection, Peer};
use crate::wire::{Header, IDLE_INTERVAL};
use crate::{DropReason, Time};

/// How old the round trip to another rdsd may get, in heartbeat intervals.
const INTERVALS_PER_TIMING: u32 = 4;
/// Idle links send their heartbeats at this many moments in each interval, and so share wake-ups.
const IDLE_STEPS: u32 = 5;
/// The longest that a peer can make an idle connection's heartbeat interval.
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(60);

/// A host with thousands of idle connections spaces their heartbeats out, and tells its peers to do
/// the same. The first message in either direction brings back the ordinary interval.
#[derive(Clone, Copy, Debug)]
pub(super) struct Idleness {
    busy_at: Time,
    /// The interval that this end wants while idle. `None` if it must keep the ordinary one.
    own: Option<Duration>,
    /// The one that the peer wants.
    peers: Duration,
    /// The heartbeat's timer is set for a longer interval than the ordinary one.
    stretched: bool,
}

impl Idleness {
    pub(super) fn new(now: Time) -> Self {
        Self { busy_at: now, own: None, peers: Duration::ZERO, stretched: false }
    }

    /// Messages are moving. Returns whether the heartbeat's timer must be set again.
    #[inline]
    pub(super) fn end(&mut self, now: Time) -> bool {
        self.busy_at = now;
        std::mem::take(&mut self.stretched)
    }

    /// The interval to use, if the link is idle. `settled` says that no answer is awaited.
    fn stretch(&mut self, ordinary: Duration, settled: bool, now: Time) -> Option<Duration> {
        let idle = self.own.filter(|_| settled && now - self.busy_at >= ordinary);
        let interval = idle.map(|own| own.max(self.peers).max(ordinary));
        self.stretched = interval > Some(ordinary);
        interval
    }

    pub(super) fn write(&self, heartbeat: &mut Header, ordinary: Duration) {
        if let Some(own) = self.own.filter(|&own| own > ordinary) {
            let millis = own.min(MAX_IDLE_INTERVAL).as_millis() as u32;
            heartbeat.set_extension(IDLE_INTERVAL, &millis.to_be_bytes());
        }
    }

    pub(super) fn read(&mut self, heartbeat: &Header) {
        let body = heartbeat.extension(IDLE_INTERVAL).and_then(<[u8]>::first_chunk);
        let millis = body.map_or(0, |&body| u32::from_be_bytes(body));
        self.peers = Duration::from_millis(millis.into()).min(MAX_IDLE_INTERVAL);
    }
}

/// What is known of a TCP link that is not being read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PausedLink {
    /// Bytes that the peer's TCP had acknowledged at the last look.
    acknowledged: u64,
    /// Since when it has left bytes unacknowledged, and taken none.
    stuck_since: Option<Time>,
    probed_at: Option<Time>,
}

impl Connection {
    /// Sets the heartbeat interval for times without messages. It is never shorter than the
    /// ordinary one. With `None`, a peer that asks for a longer one does not get it either.
    pub fn set_idle_interval(&mut self, interval: Option<Duration>, now: Time) {
        let Some(session) = &mut self.session else { return };
        session.idleness.own = interval;
        if interval.is_none() && std::mem::take(&mut session.idleness.stretched) {
            self.timers.set_by(Timer::Heartbeat, now);
        }
    }

    /// The heartbeat of a paused TCP link, whose only signs of life are TCP's acknowledgements.
    /// Call it often, with the bytes `written` in all and those still `in_flight`. Returns whether
    /// to write something for TCP to acknowledge: a congestion map, which any peer takes at any time.
    pub fn handle_paused_link(&mut self, written: u64, in_flight: usize, now: Time) -> bool {
        let (interval, timeout) =
            (self.settings.heartbeat_interval, self.settings.heartbeat_timeout);
        let Some(link) = self.session.as_mut().map(|session| &mut session.paused_link) else {
            return false;
        };
        let acknowledged = written.saturating_sub(in_flight as u64);
        let moved = std::mem::replace(&mut link.acknowledged, acknowledged) != acknowledged;
        let since = link.stuck_since.filter(|_| !moved).unwrap_or(now);
        link.stuck_since = (in_flight > 0).then_some(since);
        if in_flight > 0 && now - since >= timeout {
            let waited = (now - since).as_secs_f64();
            let detail = format!("while paused, TCP acknowledged nothing for {waited:.1} s");
            self.reset(DropReason::HbTimeout.with(detail), now);
            return false;
        }
        let due = in_flight == 0 && now - *link.probed_at.get_or_insert(now) >= interval;
        link.probed_at.take_if(|_| due).is_some()
    }

    /// The log has no room left for messages that TCP has delivered, up to the sequence `through`,
    /// and whose acknowledgements are behind a pause. A kernel's TCP is taken at its word, as by
    /// another kernel. An rdsd gets a new link, whose greeting says what it has.
    pub fn handle_log_full_while_paused(&mut self, through: u64, now: Time) {
        if self.durable.peer == Peer::Kernel {
            self.acknowledge(through);
        } else {
            let detail = "the log is full, and its acknowledgements are behind a pause";
            self.reset(DropReason::HbTimeout.with(detail), now);
        }
    }

    /// Says whether the driver has stopped reading. While it has, the peer cannot be heard, and
    /// [`Connection::handle_paused_link`] takes the heartbeat's place.
    pub fn set_paused(&mut self, paused: bool, now: Time) {
        self.paused = paused;
        let Some(session) = &mut self.session else { return };
        session.end_silence(now);
        // No write may wait for a kernel's answer, which would be behind the pause. A queue pair
        // that has lasted this long has delivered its greeting.
        session.writes_held &= !paused;
        let lasting = self.connected_at.is_some_and(|at| now - at >= self.settings.attempt_timeout);
        self.durable.synchronised |= paused && lasting && self.transport.is_rdma();
    }

    pub(super) fn heartbeat(&mut self, now: Time) {
        let (interval, timeout) =
            (self.settings.heartbeat_interval, self.settings.heartbeat_timeout);
        let kernel_over_tcp = self.is_kernel_over_tcp();
        let Some(session) = &mut self.session else { return };
        if self.paused {
            session.end_silence(now);
        }
        let (grace, settled) =
            (timeout.saturating_sub(interval), self.acknowledged + 1 >= self.transmitted);
        let idle =
            session.idleness.stretch(interval, settled && session.silence_pinged_at.is_none(), now);
        let (step, interval) = (interval / IDLE_STEPS, idle.unwrap_or(interval));
        let silence = now - session.last_received;
        // Counted from the ping, so that the peer has time to answer one that was sent late.
        let give_up_at = session.silence_pinged_at.map(|pinged| pinged + grace);
        if session.answers_heartbeats
            && silence >= timeout
            && give_up_at.is_some_and(|give_up_at| now >= give_up_at)
        {
            let detail = format!("nothing received for {:.1} s", silence.as_secs_f64());
            return self.reset(DropReason::HbTimeout.with(detail), now);
        }
        if silence >= interval {
            session.silence_pinged_at.get_or_insert(now);
            session.owe_ping = true;
            if kernel_over_tcp {
                self.timers.set_by(Timer::Measure, now);
            }
        }
        // A busy link needs no heartbeat, but gets one now and then to measure its round trip.
        let untimed = session.timed.is_none_or(|at| now - at >= interval * INTERVALS_PER_TIMING);
        session.owe_ping |= untimed && self.durable.peer == Peer::Rdsd;
        // An acknowledgement keeps the peer from timing out while its own pings are stuck behind a
        // long message, or are not being read.
        let acks = !kernel_over_tcp;
        session.owe_ack |= acks && now - session.last_sent >= interval;

        let after =
            |last: Time| if now - last >= interval { now + interval } else { last + interval };
        let mut next = after(session.last_received);
        if acks {
            next = next.min(after(session.last_sent));
        }
        if idle.is_some() {
            next =
                Time::from_nanos(next.as_nanos().next_multiple_of(step.as_nanos().max(1) as u64));
        }
        if let Some(pinged) = session.silence_pinged_at.filter(|_| session.answers_heartbeats) {
            next = next.min((pinged + grace).max(session.last_received + timeout));
        }
        self.timers.set(Timer::Heartbeat, next);
    }
}
