//! Every timer of a connection.

use std::time::Duration;

use strum::{EnumCount, EnumIter, IntoEnumIterator};

use super::{Action, Connection, Peer};
use crate::Time;

/// A timer that runs this late shows that the driver was not running.
const FROZEN: Duration = Duration::from_millis(500);
/// On RDMA, Linux dials as soon as it has torn a link down, and until then rejects every request.
/// It has this long before each attempt from here.
const KERNEL_HEAD_START: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter)]
pub(super) enum Timer {
    /// The next attempt.
    Redial,
    /// The lower address took a dial-back request, and should have dialled by now.
    DialBack,
    /// The end that should dial has not got through, so the other end tries as well.
    Fallback,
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
            let is_branch = self.is_branch();
            match (timer, &mut self.session) {
                (Timer::Redial, _) => self.dial(now),
                (Timer::DialBack, _) => self.dial_back_missed(now),
                (Timer::Fallback, _) if is_branch => self.doubt_own_dialling(),
                (Timer::Fallback, _) => self.dial_reversed(),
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

    /// The wait before the next attempt: from half to all of a delay that doubles each time.
    pub(super) fn next_delay(&mut self) -> Duration {
        let (least, most) = (self.settings.min_delay, self.settings.max_delay);
        let delay = least.saturating_mul(1 << self.backoff.min(30)).min(most);
        self.backoff = self.backoff.saturating_add(1);
        // One step of SplitMix64.
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let head_start = self.is_kernel_over_rdma().then(|| KERNEL_HEAD_START.min(most));
        (delay * (512 + (mixed >> 55) as u32) / 1024).max(least).max(head_start.unwrap_or_default())
    }

    pub(super) fn is_kernel_over_rdma(&self) -> bool {
        self.transport.is_rdma() && self.durable.peer == Peer::Kernel
    }
}
