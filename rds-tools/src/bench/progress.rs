//! Progress on standard error: one changing line on a terminal, else a line a second.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::Scope;
use std::time::{Duration, Instant};

use super::cli::Test;
use crate::text::short;

/// Messages sent, or round trips made.
#[derive(Default)]
pub(super) struct Progress(AtomicU64);

impl Progress {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    /// Shows the count until the result is dropped.
    pub fn show<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, test: Test) -> impl Sized {
        const ERASE: &str = "\r\x1b[K";
        let (guard, dropped) = mpsc::channel::<()>();
        let what = if test == Test::Stream { "messages" } else { "round trips" };
        let (every, before, after) = match io::stderr().is_terminal() {
            true => (Duration::from_millis(250), ERASE, ""),
            false => (Duration::from_secs(1), "", "\n"),
        };
        scope.spawn(move || {
            let (start, mut last) = (Instant::now(), (0, 0.0));
            while dropped.recv_timeout(every) == Err(RecvTimeoutError::Timeout) {
                let (count, time) = (self.0.load(Ordering::Relaxed), start.elapsed().as_secs_f64());
                let rate = short((count - last.0) as f64 / (time - last.1));
                let line = format!("{before}{test}: {time:.1}s, {count} {what}, {rate}/s{after}");
                let _ = io::stderr().write_all(line.as_bytes());
                last = (count, time);
            }
            let _ = io::stderr().write_all(before.as_bytes());
        });
        guard
    }
}
