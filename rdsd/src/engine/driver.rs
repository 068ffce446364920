//! Runs the engine in tokio: turn, spin for a moment, sleep.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rds_ipc::Spinner;
use tokio::io::Interest;
use tokio::sync::Notify;

use super::Engine;

/// While the engine is busy, the daemon's other tasks get a turn this often.
const SLICE: Duration = Duration::from_micros(500);
/// A turn that moves this many bytes is part of a stream,
const BULK: u64 = 16 << 10;
/// which keeps the core for this many.
const STRETCH: u64 = 512 << 10;

/// The engine, shared by the tasks of one thread.
#[derive(Clone)]
pub struct Handle(Rc<(RefCell<Engine>, Notify)>);

impl Handle {
    /// Wraps an engine. Nothing moves until [`Handle::drive`] is polled.
    pub fn new(engine: Engine) -> Self {
        Self(Rc::new((RefCell::new(engine), Notify::new())))
    }

    /// Calls the engine, and has it follow up on whatever that started.
    pub fn with<R>(&self, call: impl FnOnce(&mut Engine) -> R) -> R {
        let (engine, changed) = &*self.0;
        let mut engine = engine.borrow_mut();
        engine.tick();
        let result = call(&mut engine);
        engine.commit();
        changed.notify_one();
        result
    }

    /// Moves messages for as long as it is polled.
    pub async fn drive(&self) -> io::Result<std::convert::Infallible> {
        let (engine, changed) = &*self.0;
        let descriptor = engine.borrow().epoll.0.try_clone()?;
        let descriptor = rds_ipc::watch(descriptor, Interest::READABLE)?;
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        let mut pace = Pace::default();
        loop {
            let Some(deadline) = pace.work(&mut engine.borrow_mut()) else {
                tokio::task::yield_now().await;
                continue;
            };
            if timer.deadline() != deadline.into() || timer.is_elapsed() {
                timer.as_mut().reset(deadline.into());
            }
            tokio::select! {
                biased;
                ready = descriptor.readable() => ready?.clear_ready(),
                () = changed.notified() => {}
                () = &mut timer => {}
            }
        }
    }
}

/// Decides between turning again, yielding the core and sleeping.
#[derive(Default)]
struct Pace {
    spinner: Spinner,
    /// When the present spin gives up.
    spin_until: Option<rds_proto::Time>,
    /// The engine's volume after the last turn, and at the last yield.
    volume: u64,
    yielded_at: u64,
}

impl Pace {
    /// Whether a stream is flowing that has not had its stretch yet.
    fn goes_on(&mut self, volume: u64) -> bool {
        let before = std::mem::replace(&mut self.volume, volume);
        let goes_on = volume - before >= BULK && volume - self.yielded_at < STRETCH;
        self.yielded_at = if goes_on { self.yielded_at } else { volume };
        goes_on
    }

    /// Works for one slice. Returns the time to sleep until, or `None` to come straight back.
    fn work(&mut self, engine: &mut Engine) -> Option<Instant> {
        let end = engine.tick() + SLICE;
        loop {
            let moved = engine.turn();
            if self.spin_until.take_if(|until| moved || engine.now >= *until).is_some() {
                self.spinner.record(moved);
            }
            let now = Instant::now();
            if moved {
                let budget = self.spinner.budget(engine.config.spin.max, now);
                let from = rds_proto::Time::default() + (now - engine.origin);
                self.spin_until = (!budget.is_zero()).then(|| from + budget);
            }
            // Also after work: the application that it was for may be waiting for this core.
            if self.spin_until.is_some() {
                if !self.goes_on(engine.counters.volume()) {
                    self.spinner.yield_core(now);
                }
            } else if !moved && let Some(deadline) = engine.prepare_to_sleep() {
                engine.counters.sleeps += 1;
                return Some(deadline);
            }
            if engine.now >= end {
                return None;
            }
        }
    }
}
