//! The host's clocks.

use std::cell::Cell;
use std::time::{Duration, Instant, SystemTime};

use rds_proto::Time;
use rustix::time::{ClockId, clock_gettime};

use crate::clock::Clock;

#[derive(Debug)]
pub(super) struct HostClock {
    origin: Instant,
    skipped: Cell<Duration>,
}

impl HostClock {
    pub(super) fn new() -> Self {
        Self { origin: Instant::now(), skipped: Cell::default() }
    }
}

impl Clock for HostClock {
    #[inline]
    fn now(&self) -> Time {
        Time::default() + (self.origin.elapsed() + self.skipped.get())
    }

    fn uptime(&self) -> Duration {
        clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
    }

    fn wall(&self) -> SystemTime {
        SystemTime::now()
    }

    fn boot_id(&self) -> u128 {
        let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0)
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }

    fn skip(&self, time: Duration) {
        self.skipped.set(self.skipped.get() + time);
    }
}
