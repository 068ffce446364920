//! Write coalescing: larger writes for streams that are spread over many connections.
//!
//! A write and its acknowledgement cost as much as hundreds of short messages. A daemon that does
//! nothing but write to many connections also takes the processor from the senders, so that each
//! write stays small. Once that has gone on for a while, a **hold** begins: connections with
//! streams are corked, and a few are uncorked at each **tick**. Between ticks the streaming sockets
//! **rest**, so that each drain of them makes long segments. A socket that waits for an answer to
//! each message does not cork anything.

use std::time::Duration;

use rds_proto::Time;

use super::MANY_CONNECTIONS;
use crate::clock::Clock;
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::Txn;
use crate::table::{ConnId, SocketId, Worklist};

/// A pass of the engine that writes to many connections is **wide**. After this long of nothing but
/// wide passes, streams are held.
const ONSET: Duration = Duration::from_millis(20);
/// The shortest time between ticks,
const TICK: Duration = Duration::from_millis(1);
/// and the longest.
const LONGEST_TICK: Duration = Duration::from_millis(16);
/// Between those bounds, ticks are several times as far apart as the drains after a tick will take.
/// That comes to this much for each connection that is held,
const REST_PER_CONNECTION: Duration = Duration::from_micros(4);
/// or this much for each resting socket, which also has an application to wake.
const REST_PER_SOCKET: Duration = Duration::from_micros(16);
/// One connection is uncorked in each period of this length,
const PER_CONNECTION: Duration = Duration::from_micros(60);
/// or faster, so that all have had their turn within this time.
const LONGEST_HOLD: Duration = Duration::from_millis(60);
/// A log with this many bytes has enough for a write.
const ENOUGH: usize = 128 << 10;

/// When streams are held, and for how long.
#[derive(Debug, Default)]
struct Schedule {
    /// When the latest row of wide passes began, and when it ends unless another follows.
    wide: Option<(Time, Time)>,
    /// The last tick of the present hold, and the next.
    hold: Option<(Time, Time)>,
}

impl Schedule {
    fn note_wide_pass(&mut self, start: Time, end: Time) {
        let unbroken = self.wide.filter(|&(_, until)| start <= until);
        // Reading the acknowledgements takes about as long as the pass did.
        let until = end + TICK.max(2 * (end - start));
        self.wide = Some((unbroken.map_or(start, |(since, _)| since), until));
    }

    #[inline]
    fn is_on(&self, now: Time) -> bool {
        let lasting = |(since, until): (Time, Time)| since + ONSET <= now && now <= until;
        self.hold.is_some() || self.wide.is_some_and(lasting)
    }

    /// At a tick: returns how many of the `held` connections to uncork. A few at a time keeps the
    /// peers and the senders busy together. The hold ends unless the streams are still `flowing`.
    fn release(&mut self, now: Time, held: usize, rested: usize, flowing: bool) -> usize {
        let Some((last, _)) = self.hold.take() else { return held };
        if !flowing || held < MANY_CONNECTIONS {
            self.wide = self.wide.map(|(since, _)| (since, now + TICK));
            return held;
        }
        let rest =
            (REST_PER_CONNECTION * held.min(1000) as u32).max(REST_PER_SOCKET * rested as u32);
        self.hold = Some((now, now + rest.clamp(TICK, LONGEST_TICK)));
        let interval = PER_CONNECTION.min(LONGEST_HOLD / held as u32);
        held.min(((now - last).as_nanos() / interval.as_nanos()) as usize)
    }
}

#[derive(Debug)]
pub(crate) struct Coalescer {
    enabled: bool,
    schedule: Schedule,
    resting: Worklist<SocketId>,
    held: Worklist<ConnId>,
}

impl Coalescer {
    pub(super) fn new(enabled: bool) -> Self {
        let (resting, held) = Default::default();
        Self { enabled, schedule: Schedule::default(), resting, held }
    }

    /// Whether to leave a socket alone. It is watched again at the next tick.
    #[inline]
    pub(crate) fn is_resting(&self, socket: SocketId) -> bool {
        self.resting.contains(socket)
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.schedule.hold.map(|(_, tick)| tick)
    }

    /// Corks or uncorks the connections that a drain has just added to, before the commit.
    /// `emptied` is the socket, if its ring has nothing left.
    #[inline]
    pub(crate) fn after_drain(
        &mut self,
        peers: &mut Peers,
        txn: &Txn,
        streaming: bool,
        emptied: Option<SocketId>,
        now: Time,
    ) {
        let hold = streaming && self.schedule.is_on(now);
        for id in txn.conns().iter() {
            let conn = &mut peers[id];
            if hold
                && (conn.corked || conn.is_all_written())
                && conn.log().queued() < ENOUGH
                && !conn.is_same_host()
            {
                conn.corked = true;
                self.held.add(id);
                emptied.inspect(|&socket| _ = self.resting.add(socket));
                self.schedule.hold.get_or_insert((now, now + TICK));
            } else if conn.corked {
                peers.uncork(id);
            }
        }
    }

    /// A pass that began at `start` has just written messages to this many connections. Returns the
    /// time, which is read afresh only after a wide pass.
    #[inline]
    pub(crate) fn after_pass(&mut self, written: usize, start: Time, clock: &dyn Clock) -> Time {
        if written < MANY_CONNECTIONS || !self.enabled {
            return start;
        }
        let end = clock.now();
        self.schedule.note_wide_pass(start, end);
        end
    }

    #[inline]
    pub(crate) fn tick_if_due(&mut self, sockets: &mut Sockets, peers: &mut Peers, now: Time) {
        if self.deadline().is_none_or(|due| now < due) {
            return;
        }
        let mut flowing = sockets.watched().iter().any(|id| sockets[id].has_unsent());
        let (held, rested) = (self.held.len(), self.resting.len());
        while let Some(id) = self.resting.pop() {
            if let Some(socket) = sockets.get(id) {
                flowing |= socket.has_unsent();
                sockets.watch(id, now);
            }
        }
        for _ in 0..self.schedule.release(now, held, rested, flowing) {
            self.held.pop().inspect(|&id| peers.uncork(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::heuristics::Heuristic;
    use crate::sim::burst::Burst;

    #[test]
    fn lasting_streams_to_many_peers_take_fewer_writes_and_all_of_them_arrive() {
        let streams = Burst { destinations: 64, repeats: 200, ..Burst::of(3, 64) };
        let writes = |without| Burst { without, ..streams }.run()["link_writes"];
        let (with, without) = (writes(None), writes(Some(Heuristic::WriteCoalescing)));
        assert!(3 * with < 2 * without, "{with} against {without}");
    }

    fn at(micros: u64) -> Time {
        Time::from_nanos(micros * 1000)
    }

    fn after_passes(period: u64) -> Schedule {
        let mut schedule = Schedule::default();
        for start in (0..=30_000).step_by(period as usize) {
            schedule.note_wide_pass(at(start), at(start + 500));
        }
        schedule
    }

    #[test]
    fn only_wide_passes_in_a_row_hold_streams() {
        assert!(after_passes(1000).is_on(at(31_000)));
        assert!(!after_passes(1000).is_on(at(32_000)));
        assert!(!after_passes(2000).is_on(at(31_000)));
    }

    #[test]
    fn every_connection_has_its_turn_within_a_time_that_follows_their_number() {
        for (held, rested, limit) in [(32, 1, 2000), (500, 1, 32_000), (16_000, 1000, 65_000)] {
            let mut schedule = Schedule { wide: None, hold: Some((at(0), at(1000))) };
            let (mut gone, mut now, mut ticks) = (0, at(0), 0);
            while gone < held {
                (now, ticks) = (schedule.hold.unwrap().1, ticks + 1);
                gone += schedule.release(now, held, rested, true);
            }
            assert!(ticks > 1 && now <= at(limit), "{held} took {ticks} ticks, until {now:?}");
        }
    }

    #[test]
    fn a_hold_ends_with_its_streams_or_when_few_are_left() {
        for (held, flowing) in [(1000, false), (MANY_CONNECTIONS - 1, true)] {
            let mut schedule = Schedule { wide: None, hold: Some((at(0), at(1000))) };
            assert_eq!(schedule.release(at(1000), held, 1, flowing), held);
            assert!(!schedule.is_on(at(1000)));
        }
    }
}
