//! Larger writes for streams that are spread over many connections.
//!
//! A write and its acknowledgement cost as much as hundreds of short messages. A daemon that does
//! nothing but write to a crowd of connections also takes the processor from the senders, so that
//! each write stays small. Once that has gone on for a while, streams gather in their logs for a
//! few times as long as writing them will take. Requests that wait for an answer are never held.

use std::time::Duration;

use rds_proto::{Time, TransportKind};

use super::{Engine, Worklist};

/// A pass that writes messages to this many connections is crowded.
pub(super) const CROWD: usize = 32;
/// How long passes must have been crowded before streams are held.
const PATIENCE: Duration = Duration::from_millis(20);
/// The shortest rest between two drains of a stream that is held,
const TICK: Duration = Duration::from_millis(1);
/// and the longest.
const LONGEST_TICK: Duration = Duration::from_millis(16);
/// A rest is several times what the next drains take for each connection,
const REST_PER_CONNECTION: Duration = Duration::from_micros(4);
/// or for each socket, which also has an application to wake.
const REST_PER_SOCKET: Duration = Duration::from_micros(16);
/// The time allowed for each connection that is held,
const PER_CONNECTION: Duration = Duration::from_micros(60);
/// and for all of them.
const LONGEST: Duration = Duration::from_millis(60);
/// A log with this many bytes has enough for a write.
const ENOUGH: usize = 128 << 10;

/// When streams are held, and for how long.
#[derive(Debug, Default)]
struct Schedule {
    /// When the latest series of crowded passes began, and when it ends unless another follows.
    crowded: Option<(Time, Time)>,
    /// The last tick of the present hold, and the next.
    hold: Option<(Time, Time)>,
}

impl Schedule {
    fn note_crowded_pass(&mut self, start: Time, end: Time) {
        let series = self.crowded.filter(|&(_, until)| start <= until);
        // Reading the acknowledgements takes about as long as the pass did.
        let until = end + TICK.max(2 * (end - start));
        self.crowded = Some((series.map_or(start, |(since, _)| since), until));
    }

    #[inline]
    fn is_on(&self, now: Time) -> bool {
        let lasting = |(since, until): (Time, Time)| since + PATIENCE <= now && now <= until;
        self.hold.is_some() || self.crowded.is_some_and(lasting)
    }

    /// At a tick: returns how many of the `held` connections go. `fed` says that the streams still
    /// flow. A few at a time keeps the peers and the senders busy together.
    fn release(&mut self, now: Time, held: usize, rested: usize, fed: bool) -> usize {
        let Some((last, _)) = self.hold.take() else { return held };
        if !fed || held < CROWD {
            self.crowded = self.crowded.map(|(since, _)| (since, now + TICK));
            return held;
        }
        let rest =
            (REST_PER_CONNECTION * held.min(1000) as u32).max(REST_PER_SOCKET * rested as u32);
        self.hold = Some((now, now + rest.clamp(TICK, LONGEST_TICK)));
        let interval = PER_CONNECTION.min(LONGEST / held as u32);
        held.min(((now - last).as_nanos() / interval.as_nanos()) as usize)
    }
}

/// Both lists may keep the index of something that has gone, which costs its heir one tick.
#[derive(Debug, Default)]
pub(super) struct Gather {
    schedule: Schedule,
    /// Sockets that are left alone until the next tick, so that each drain makes long runs.
    resting: Worklist,
    held: Worklist,
}

impl Gather {
    #[inline]
    pub(super) fn rests(&self, socket: usize) -> bool {
        self.resting.contains(socket)
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Time> {
        self.schedule.hold.map(|(_, tick)| tick)
    }
}

impl Engine {
    /// Holds or lets go the connections that a drain has added to. Call it before the commit.
    #[inline]
    pub(super) fn gather_after_drain(&mut self, socket: usize, streaming: bool, emptied: bool) {
        let Self { gather, conns, batch, pending, .. } = self;
        let hold = streaming && gather.schedule.is_on(self.now);
        for index in batch.conns.iter() {
            let conn = &mut conns[index];
            conn.writer.held = hold
                && (conn.writer.held || conn.writer.cursor == conn.log.end())
                && conn.log.queued() < ENOUGH
                && conn.protocol.transport() != TransportKind::Loop;
            if conn.writer.held {
                gather.held.add(index);
                if emptied {
                    gather.resting.add(socket);
                }
                gather.schedule.hold.get_or_insert((self.now, self.now + TICK));
            } else {
                pending.add(index);
            }
        }
    }

    /// A pass that began at `self.now` has written messages to this many connections.
    #[inline]
    pub(super) fn gather_after_pass(&mut self, written: usize) {
        if written >= CROWD {
            let (start, end) = (self.now, self.tick());
            self.gather.schedule.note_crowded_pass(start, end);
        }
    }

    pub(super) fn gather_if_due(&mut self) {
        if self.gather.deadline().is_none_or(|due| self.now < due) {
            return;
        }
        let mut fed = self.watched.iter().any(|index| self.sockets[index].has_unsent());
        let (held, rested) = (self.gather.held.len(), self.gather.resting.len());
        while let Some(index) = self.gather.resting.pop() {
            if let Some(socket) = self.sockets.get(index) {
                fed |= socket.has_unsent();
                self.watch(index);
            }
        }
        for _ in 0..self.gather.schedule.release(self.now, held, rested, fed) {
            let Some(index) = self.gather.held.pop() else { break };
            if let Some(conn) = self.conns.get_mut(index) {
                conn.writer.held = false;
                self.pending.add(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Time {
        Time::from_nanos(micros * 1000)
    }

    fn after_passes(period: u64) -> Schedule {
        let mut schedule = Schedule::default();
        for start in (0..=30_000).step_by(period as usize) {
            schedule.note_crowded_pass(at(start), at(start + 500));
        }
        schedule
    }

    #[test]
    fn only_an_unbroken_series_of_crowded_passes_holds_streams() {
        assert!(after_passes(1000).is_on(at(31_000)));
        assert!(!after_passes(1000).is_on(at(32_000)));
        assert!(!after_passes(2000).is_on(at(31_000)));
    }

    #[test]
    fn every_connection_has_its_turn_within_a_time_that_follows_their_number() {
        for (held, rested, limit) in [(32, 1, 2000), (500, 1, 32_000), (16_000, 1000, 65_000)] {
            let mut schedule = Schedule { crowded: None, hold: Some((at(0), at(1000))) };
            let (mut gone, mut now, mut ticks) = (0, at(0), 0);
            while gone < held {
                (now, ticks) = (schedule.hold.unwrap().1, ticks + 1);
                gone += schedule.release(now, held, rested, true);
            }
            assert!(ticks > 1 && now <= at(limit), "{held} took {ticks} ticks, until {now:?}");
        }
    }

    #[test]
    fn a_hold_ends_with_its_streams_or_its_crowd() {
        for (held, fed) in [(1000, false), (CROWD - 1, true)] {
            let mut schedule = Schedule { crowded: None, hold: Some((at(0), at(1000))) };
            assert_eq!(schedule.release(at(1000), held, 1, fed), held);
            assert!(!schedule.is_on(at(1000)));
        }
    }
}
