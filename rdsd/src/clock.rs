//! Time, as the engine sees it. The runtime passes in the host's clock, and the simulator its own.

use std::time::{Duration, SystemTime};

use rds_proto::Time;

pub(crate) trait Clock {
    /// The monotonic time that timers run on.
    fn now(&self) -> Time;

    /// A monotonic time that every daemon of this boot shares, so that it can be stored.
    fn uptime(&self) -> Duration;

    /// The date.
    fn wall(&self) -> SystemTime;

    /// Names this boot of the host. Zero if that is unknown.
    fn boot_id(&self) -> u128;

    /// Blocks. Only for start-up, before anything is served.
    fn sleep(&self, time: Duration);

    /// Moves [`now`](Self::now) on without waiting.
    fn skip(&self, time: Duration);
}

/// A one-shot timer. Starting it while it runs does not put it off.
#[derive(Debug, Default)]
pub(crate) struct OneShot(Option<Time>);

impl OneShot {
    #[inline]
    pub(crate) fn start(&mut self, due: Time) {
        self.0.get_or_insert(due);
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.0
    }

    /// Whether its time has come, which also stops it.
    #[inline]
    pub(crate) fn take_due(&mut self, now: Time) -> bool {
        self.0.take_if(|due| *due <= now).is_some()
    }
}
