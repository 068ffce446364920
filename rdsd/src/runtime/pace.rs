//! Deciding between turning the engine again, yielding the core and sleeping.
//!
//! After a message has moved, the daemon spins for up to `spin.max`, yielding between turns. The
//! application that the message was for may be waiting for this very core.

use std::time::{Duration, Instant};

use rds_ipc::Spinner;
use rds_proto::Time;

use crate::engine::Engine;

/// While the engine is busy, the daemon's other tasks get a turn this often.
const SLICE: Duration = Duration::from_micros(500);
/// A turn that moves this many bytes is part of a stream,
const STREAM_TURN: u64 = 16 << 10;
/// which keeps the core until it has moved this many.
const YIELD_AFTER: u64 = 512 << 10;

#[derive(Default)]
pub(super) struct Pace {
    spinner: Spinner,
    /// When the present spin gives up.
    spin_until: Option<Instant>,
    /// The bytes that the engine had moved after the last turn, and at the last yield.
    volume: u64,
    yielded_at: u64,
}

impl Pace {
    /// Works for one slice. Returns the time to sleep until, or `None` to come straight back.
    pub(super) fn work(&mut self, engine: &mut Engine) -> Option<Time> {
        let mut began = Instant::now();
        let end = began + SLICE;
        loop {
            let moved = engine.turn();
            // A spin fails only if a turn that began after its end still found nothing.
            if self.spin_until.take_if(|until| moved || began >= *until).is_some() {
                self.spinner.record(moved);
            }
            let (now, last) = (Instant::now(), began >= end);
            began = now;
            if moved {
                let budget = self.spinner.budget(engine.config().spin.max, now);
                self.spin_until = (!budget.is_zero()).then(|| now + budget);
            }
            if self.spin_until.is_some() {
                if !self.keeps_core(engine.counters().volume()) {
                    began = self.spinner.yield_core(now);
                }
            } else if !moved && let Some(deadline) = engine.prepare_to_sleep() {
                return Some(deadline);
            }
            if last {
                return None;
            }
        }
    }

    /// Whether a stream is flowing that has not had the core for long yet.
    fn keeps_core(&mut self, volume: u64) -> bool {
        let before = std::mem::replace(&mut self.volume, volume);
        let keeps = volume - before >= STREAM_TURN && volume - self.yielded_at < YIELD_AFTER;
        self.yielded_at = if keeps { self.yielded_at } else { volume };
        keeps
    }
}
