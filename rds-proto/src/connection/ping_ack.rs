//! Ping acknowledgement: learning from a kernel's answer to a ping which messages it has taken.
//!
//! Over TCP a kernel never acknowledges, and it can discard bytes that its TCP has acknowledged.
//! But its answer to a ping proves that it took everything before the ping, so one follows the
//! messages. Answers carry no id, and those of an earlier link can still turn up. So each link's
//! first ping comes from an unused port: answers are in order, and once that port has its answer
//! no older one is left. After that there is one ping at a time, from the probe port.
//!
//! A kernel with `ping_enable` off gives no ping acknowledgement, and TCP's acknowledgement has to
//! do. If pings are turned off on a live link, the kernel's refusal of a probe link shows that it
//! still runs. A kernel that numbers its paths would park that link, so it is only written to.

use std::time::Duration;

use super::timers::Timer;
use super::{Connection, Paths, Peer};
use crate::Time;
use crate::wire::{Header, PING_PORT, PROBE_PORT, flag};

/// How long after a ping has arrived a kernel counts as not answering, if it never has.
const PING_TIMEOUT: Duration = Duration::from_secs(1);
/// The same, for one that has answered before and is more likely just slow.
const LONG_PING_TIMEOUT: Duration = Duration::from_secs(10);
/// How often TCP is asked while its acknowledgement is what frees messages, and how often
/// otherwise.
const MIN_MEASURE_INTERVAL: Duration = Duration::from_millis(1);
const MAX_MEASURE_INTERVAL: Duration = Duration::from_millis(100);

/// What the peer's TCP has acknowledged on the primary link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flight {
    /// Every message up to this sequence, or 0.
    pub through: u64,
    /// This many bytes in all.
    pub bytes: u64,
    /// Everything that was given to the link.
    pub all: bool,
}

#[derive(Clone, Copy, Debug)]
struct Ping {
    sequence: u64,
    port: u16,
    sent: Time,
    /// When TCP was seen to have delivered it.
    delivered: Option<Time>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct PingAck {
    awaited: Option<Ping>,
    /// No answer to an earlier ping can still come.
    fenced: bool,
    /// Another ping is due as soon as this one is answered.
    again: bool,
    /// [`Flight::bytes`] at the last measurement.
    tcp_acknowledged: u64,
    /// The session's `silence_pinged_at` when a probe link was last dialled, so that each silence
    /// gets only one.
    probed_silence: Option<Time>,
}

impl Connection {
    /// The answer to [`Action::Measure`](super::Action::Measure).
    pub fn handle_flight(&mut self, flight: Flight, now: Time) {
        let Some(session) = &mut self.session else { return };
        // Until a frame arrives, this may be a listener's queue and not a kernel at all.
        // But a kernel may have nothing to say on a path, which it is known to have.
        let spoken = self.path > 0 && self.answers_pings != Some(true)
            || self.links.iter().any(|link| link.id == session.link && link.expected.is_some());
        let through = if flight.all { session.written } else { flight.through };
        self.durable.synchronised |= flight.all;

        let ping_ack = &mut session.ping_ack;
        let advanced =
            std::mem::replace(&mut ping_ack.tcp_acknowledged, flight.bytes) < flight.bytes;
        if let Some(ping) = ping_ack.awaited.as_mut().filter(|ping| through >= ping.sequence) {
            let timeout =
                if self.answers_pings == Some(true) { LONG_PING_TIMEOUT } else { PING_TIMEOUT };
            // The answer may be among what is held.
            ping.delivered.take_if(|_| self.holds_input);
            if now - *ping.delivered.get_or_insert(now) >= timeout
                || self.answers_pings == Some(false)
            {
                self.answers_pings = Some(false).filter(|_| spoken || self.answers_pings.is_some());
                ping_ack.fenced = false;
                ping_ack.awaited = None;
            }
        } else if advanced {
            // The ping is still behind a backlog. TCP is delivering that, so the peer is alive.
            session.end_silence(now);
        }
        let grace =
            self.settings.heartbeat_timeout.saturating_sub(self.settings.heartbeat_interval);
        let ignored =
            session.silence_pinged_at.filter(|&pinged| flight.all && now - pinged >= grace / 2);
        if session.answers_heartbeats && ignored.is_some() {
            let first = std::mem::replace(&mut session.ping_ack.probed_silence, ignored) != ignored;
            match (first, self.features.numbers_paths) {
                (true, false) => self.dial_probe_links(1),
                (true, true) => session.owe_pong = true,
                (false, true) if advanced => self.ping_was_ignored(now),
                (false, _) => {}
            }
        }
        if self.answers_pings == Some(false) && spoken {
            self.acknowledge(through);
            self.advance_barrier_unanswered(through);
        }
        self.schedule_measure(now);
    }

    /// The kernel has dealt with something that came well after a ping, so it is alive, and is not
    /// going to answer. One queue of its work both answers pings and refuses links.
    pub(super) fn ping_was_ignored(&mut self, now: Time) {
        let Some(session) = &mut self.session else { return };
        if session.silence_pinged_at.is_some()
            && session.ping_ack.probed_silence == session.silence_pinged_at
        {
            (session.answers_heartbeats, self.answers_pings) = (false, Some(false));
            self.timers.set_by(Timer::Measure, now);
        }
    }

    pub(super) fn schedule_measure(&mut self, now: Time) {
        let Some(session) = &self.session else { return };
        let unacknowledged = self.acknowledged + 1 < self.transmitted;
        let decisive =
            !self.durable.synchronised || (unacknowledged && self.answers_pings == Some(false));
        if decisive || unacknowledged || session.ping_ack.awaited.is_some() {
            // The longer the silence, the less likely that the next millisecond ends it.
            let interval = ((now - session.last_received) / 8)
                .clamp(MIN_MEASURE_INTERVAL, MAX_MEASURE_INTERVAL);
            self.timers.set_by(
                Timer::Measure,
                now + if decisive { interval } else { MAX_MEASURE_INTERVAL },
            );
        }
    }

    /// A ping for a kernel, unless one is on its way already.
    pub(super) fn ping_kernel(
        &mut self,
        free_port: impl FnOnce() -> u16,
        now: Time,
    ) -> Option<Header> {
        let (over_tcp, mute) = (self.is_kernel_over_tcp(), self.answers_pings == Some(false));
        let session = self.session.as_mut()?;
        let closing = self.paths == Paths::Closing;
        let pointless =
            mute && session.silence_pinged_at.is_none() && session.written != 0 && !closing;
        if over_tcp && (session.ping_ack.awaited.is_some() || pointless) {
            session.ping_ack.again |= !mute;
            return None;
        }
        session.writes_held |= closing;
        let sequence = self.own_sequence();
        let session = self.session.as_mut()?;
        let port = if over_tcp && !session.ping_ack.fenced { free_port() } else { PROBE_PORT };
        session.ping_ack.awaited = Some(Ping { sequence, port, sent: now, delivered: None });

        let mut ping = Header { sequence: sequence.into(), ..Header::new(port, PING_PORT, 0) };
        if !over_tcp {
            ping.flags = flag::ACK_REQUIRED;
        } else {
            if port == PROBE_PORT {
                ping = self.offering_paths(ping);
            }
            self.timers.stop(Timer::PingAck);
            self.schedule_measure(now);
        }
        Some(ping)
    }

    /// An empty message from port 0. Returns whether it answers a ping of the connection's own.
    pub(super) fn handle_pong(&mut self, port: u16, now: Time) -> bool {
        let over_tcp = self.is_kernel_over_tcp();
        let Some(session) = self.session.as_mut().filter(|_| self.durable.peer == Peer::Kernel)
        else {
            return port == PROBE_PORT;
        };
        let Some(ping) = session.ping_ack.awaited.take_if(|ping| ping.port == port) else {
            return port == PROBE_PORT;
        };
        session.answers_heartbeats = true;
        (self.answers_pings, self.round_trip) = (Some(true), Some(now - ping.sent));
        if over_tcp {
            session.owe_ping |= std::mem::take(&mut session.ping_ack.again);
            session.ping_ack.fenced = true;
            self.acknowledge(ping.sequence);
            self.advance_barrier(port, ping.sequence);
        }
        true
    }
}
