//! Deciding between turning the engine again, yielding the core and sleeping.
//!
//! After a message has moved, the daemon spins for up to `spin.max`, yielding between turns. The
//! application that the message was for may be waiting for this very core.
//!
//! What the daemon waits for depends on which way the message went. On a quiet client's host a
//! message that has gone out is soon answered, and one that has come in is followed by a pause. On
//! the server's it is the other way round. So each way has a backoff of its own.

use std::time::{Duration, Instant};

use rds_ipc::{Backoff, Spinner};
use rds_proto::Time;

use crate::counters::Counters;
use crate::engine::Engine;

/// While the engine is busy, the daemon's other tasks get a turn this often.
const SLICE: Duration = Duration::from_micros(500);
/// A turn that moves this many bytes is part of a stream,
const STREAM_TURN: u64 = 16 << 10;
/// which keeps the core until it has moved this many.
const YIELD_AFTER: u64 = 512 << 10;
/// For this long after a message of a conversation, it keeps the core for no more than a turn.
const COURTESY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Pace {
    spinner: Spinner,
    /// For turns that have moved no message, some out, some in, and some each way.
    backoffs: [Backoff; 4],
    /// The messages that had been sent and received after the last turn that moved anything.
    counts: [u64; 2],
    /// When the present spin gives up, and which backoff it is for.
    spin: Option<(Instant, usize)>,
    /// The bytes that the engine had moved after the last turn, and at the last yield.
    volume: u64,
    yielded_at: u64,
    /// The count of lone reads, and when it last changed.
    conversation: Option<(u64, Instant)>,
}

impl Pace {
    /// Works for one slice. Returns the time to sleep until, or `None` to come straight back.
    pub(super) fn work(&mut self, engine: &mut Engine) -> Option<Time> {
        let mut began = Instant::now();
        let end = began + SLICE;
        loop {
            let moved = engine.turn();
            if engine.gives_way() {
                // Not through the spinner, which takes a long yield for a loss.
                std::thread::yield_now();
            }
            // A spin fails only if a turn that began after its end still found nothing.
            if let Some((_, way)) = self.spin.take_if(|(until, _)| moved || began >= *until) {
                self.backoffs[way].record(moved);
            }
            let (now, last) = (Instant::now(), began >= end);
            began = now;
            if moved {
                let (way, limit) = (self.way(engine.counters()), engine.config().spin.max);
                let spins = self.backoffs[way].should_spin() && self.spinner.may_yield(now);
                self.spin = (spins && !limit.is_zero()).then(|| (now + limit, way));
            }
            if self.spin.is_some() {
                if !self.keeps_core(engine.counters(), now) {
                    began = self.spinner.yield_core(now);
                }
            } else if !moved && let Some(deadline) = engine.prepare_to_sleep() {
                return Some(deadline);
            }
            if last || engine.has_active_proxies() {
                return None;
            }
        }
    }

    /// The index of the backoff for the turn that has just ended.
    fn way(&mut self, counters: &Counters) -> usize {
        let now = [counters.send_messages, counters.recv_messages];
        let before = std::mem::replace(&mut self.counts, now);
        usize::from(now[0] != before[0]) + 2 * usize::from(now[1] != before[1])
    }

    /// Whether a stream is flowing that has not had the core for long yet, with no conversation
    /// beside it.
    fn keeps_core(&mut self, counters: &Counters, now: Instant) -> bool {
        let (volume, lone) = (counters.volume(), counters.link_lone_reads);
        let before = std::mem::replace(&mut self.volume, volume);
        if self.conversation.map_or(0, |(seen, _)| seen) != lone {
            self.conversation = Some((lone, now));
        }
        let keeps = volume - before >= STREAM_TURN
            && volume - self.yielded_at < YIELD_AFTER
            && self.conversation.is_none_or(|(_, at)| now > at + COURTESY);
        self.yielded_at = if keeps { self.yielded_at } else { volume };
        keeps
    }
}
