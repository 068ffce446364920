//! Every timer of a connection, and the heartbeat.

use std::time::Duration;

use strum::{EnumCount, EnumIter, IntoEnumIterator};

use super::{Action, Connection, Peer};
use crate::{DropReason, Time};

/// How old the round trip to another rdsd may get, in heartbeat intervals.
const INTERVALS_PER_TIMING: u32 = 4;
/// A timer that runs this late shows that the driver was not running.
const FROZEN: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter)]
pub(super) enum Timer {
    /// The next attempt.
    Redial,
    /// The lower address took a dial-back request, and should have dialled by now.
    DialBack,
    /// Some link has been opening, greeting or draining for too long.
    Links,
    /// An acknowledgement has waited long enough for a message to ride on.
    Ack,
    /// Time to ping a kernel, whose answer acknowledges what was written.
    PingAck,
    /// Time to look at what a kernel's TCP has acknowledged.
    Measure,
    /// The next step in bringing a kernel down to one path.
    Paths,
    /// The link may have been silent too long, in either direction.
    Heartbeat,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Timers([Option<Time>; Timer::COUNT]);

impl Timers {
    #[inline]
    pub(super) fn set(&mut self, timer: Timer, at: Time) {
        self.0[timer as usize] = Some(at);
    }

    /// Sets it, unless it is due sooner already.
    #[inline]
    pub(super) fn set_by(&mut self, timer: Timer, at: Time) {
        self.set(timer, self.0[timer as usize].map_or(at, |old| old.min(at)));
    }

    #[inline]
    pub(super) fn stop(&mut self, timer: Timer) {
        self.0[timer as usize] = None;
    }

    pub(super) fn is_set(&self, timer: Timer) -> bool {
        self.0[timer as usize].is_some()
    }
}

impl Connection {
    /// When [`Connection::handle_timeout`] is next needed.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timers.0.iter().flatten().min().copied()
    }

    /// Runs the timers that are due. Present whatever has arrived first, or a driver that was
    /// held up blames the peer for it.
    pub fn handle_timeout(&mut self, now: Time) {
        for timer in Timer::iter() {
            let Some(due) = self.timers.0[timer as usize].take_if(|at| *at <= now) else {
                continue;
            };
            match (timer, &mut self.session) {
                (Timer::Redial, _) => self.dial(now),
                (Timer::DialBack, _) => self.dial_back_missed(now),
                (Timer::Links, _) => self.expire_links(now),
                (Timer::Ack, Some(session)) => session.owe_ack |= session.ack != session.ack_sent,
                (Timer::PingAck, Some(session)) => session.owe_ping = true,
                (Timer::Measure, Some(session)) => {
                    self.actions.push_back(Action::Measure(session.link))
                }
                (Timer::Paths, Some(_)) => self.advance_paths(now),
                (Timer::Heartbeat, Some(session)) => {
                    // What froze this end may have frozen the peer too, so its time to answer
                    // starts again.
                    session.silence_pinged_at.take_if(|_| now - due >= FROZEN);
                    self.heartbeat(now);
                }
                (_, None) => {}
            }
        }
    }

    /// Says whether the driver has stopped reading. While it has, the heartbeat does not time out.
    pub fn set_paused(&mut self, paused: bool, now: Time) {
        self.paused = paused;
        if let Some(session) = &mut self.session {
            session.end_silence(now);
        }
    }

    fn heartbeat(&mut self, now: Time) {
        let (interval, timeout) =
            (self.settings.heartbeat_interval, self.settings.heartbeat_timeout);
        let kernel_over_tcp = self.is_kernel_over_tcp();
        let Some(session) = &mut self.session else { return };
        if self.paused {
            session.end_silence(now);
        }
        let silence = now - session.last_received;
        // Counted from the ping, so that the peer has time to answer one that was sent late.
        let give_up_at =
            session.silence_pinged_at.map(|pinged| pinged + timeout.saturating_sub(interval));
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
        if let Some(pinged) = session.silence_pinged_at.filter(|_| session.answers_heartbeats) {
            next = next.min(
                (pinged + timeout.saturating_sub(interval)).max(session.last_received + timeout),
            );
        }
        self.timers.set(Timer::Heartbeat, next);
    }

    /// The wait before the next attempt: from half to all of a delay that doubles each time.
    pub(super) fn next_delay(&mut self) -> Duration {
        let (least, most) = (self.settings.min_delay, self.settings.max_delay);
        let delay = least.saturating_mul(1 << self.backoff.min(30)).min(most);
        self.backoff = self.backoff.saturating_add(1);
        // One step of SplitMix64.
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (delay * (512 + (mixed >> 55) as u32) / 1024).max(least)
    }
}
