use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Decides whether to yield in a loop before sleeping.
///
/// Waking an idle core costs more than a whole round trip, so a short spin pays while traffic is
/// dense. It backs off when the waits are longer than the limit. It also backs off when an
/// unrelated busy process takes a whole time slice for a yield, since a sleeper would preempt that.
#[derive(Debug)]
pub struct Spinner {
    backoff: Backoff,
    origin: Instant,
    /// Nanoseconds after `origin` at which the time lost to long yields is paid for.
    repaid_at: AtomicU64,
}

impl Default for Spinner {
    fn default() -> Self {
        Self { backoff: Backoff::default(), origin: Instant::now(), repaid_at: 0.into() }
    }
}

/// How the spins for one kind of wait have gone.
#[derive(Debug, Default)]
pub struct Backoff {
    /// Spins that have failed lately.
    misses: AtomicU32,
    /// Waits left to sleep through before the next try.
    skip: AtomicU32,
}

impl Backoff {
    /// Failed spins before the backoff starts, since dense traffic has pauses too.
    const FREE_MISSES: u32 = 3;
    /// At worst, one wait in 2^8 spins.
    const MAX_SHIFT: u32 = 8;

    /// Counts a wait, and says whether it should spin. If it does, call [`Backoff::record`].
    pub fn should_spin(&self) -> bool {
        let left = self.skip.load(Relaxed);
        self.skip.store(left.saturating_sub(1), Relaxed);
        left == 0
    }

    /// Notes whether a spin saw its event.
    pub fn record(&self, hit: bool) {
        let before = self.misses.load(Relaxed);
        if hit {
            self.misses.store(before.saturating_sub(1), Relaxed);
        } else {
            let misses = (before + 2).min(2 * (Self::FREE_MISSES + Self::MAX_SHIFT));
            self.misses.store(misses, Relaxed);
            self.skip.store((1 << (misses / 2).saturating_sub(Self::FREE_MISSES)) - 1, Relaxed);
        }
    }
}

impl Spinner {
    /// A longer yield means that an unrelated process had the core: the daemon and its clients give
    /// it back sooner.
    const LONG_YIELD: Duration = Duration::from_millis(1);
    /// A long yield is paid for by not yielding for this many times its length.
    const PENALTY_FACTOR: u32 = 20;
    /// Time that may be lost to long yields before that penalty starts.
    const LOSS_BURST: Duration = Duration::from_millis(10);

    /// How long the next wait may spin. Follow anything but zero with [`Spinner::record`].
    pub fn budget(&self, limit: Duration, now: Instant) -> Duration {
        if self.backoff.should_spin() && self.may_yield(now) { limit } else { Duration::ZERO }
    }

    /// Notes whether a spin saw its event.
    pub fn record(&self, hit: bool) {
        self.backoff.record(hit);
    }

    /// Whether the next wait would spin.
    #[inline]
    pub fn pays(&self, now: Instant) -> bool {
        self.backoff.skip.load(Relaxed) == 0 && self.may_yield(now)
    }

    /// Whether yields have lately given the core back in good time.
    #[inline]
    pub fn may_yield(&self, now: Instant) -> bool {
        self.repaid_at.load(Relaxed) <= self.clock(now + Self::LOSS_BURST * Self::PENALTY_FACTOR)
    }

    /// Yields once, and returns the time afterwards.
    #[inline]
    pub fn yield_core(&self, now: Instant) -> Instant {
        rustix::thread::sched_yield();
        let back = Instant::now();
        self.note_yield(now, back);
        back
    }

    #[inline]
    fn note_yield(&self, start: Instant, back: Instant) {
        if back - start > Self::LONG_YIELD {
            // The cap keeps a process that was suspended from paying for all that time.
            let debt = (back - start).min(Self::LOSS_BURST) * Self::PENALTY_FACTOR;
            let from = self.repaid_at.load(Relaxed).max(self.clock(back));
            self.repaid_at.store(from + debt.as_nanos() as u64, Relaxed);
        }
    }

    #[inline]
    fn clock(&self, at: Instant) -> u64 {
        (at - self.origin).as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(50);

    fn spins(spinner: &Spinner, waits: usize, hit: bool) -> usize {
        let spun = |_: &usize| !spinner.budget(LIMIT, spinner.origin).is_zero();
        (0..waits).filter(spun).inspect(|_| spinner.record(hit)).count()
    }

    #[test]
    fn backs_off_under_sparse_traffic_and_returns_under_dense() {
        let spinner = Spinner::default();
        assert!(spins(&spinner, 10_000, false) < 60);
        assert!(spins(&spinner, 10_000, true) > 9_700);
    }

    #[test]
    fn loses_little_time_to_a_busy_neighbour_and_returns_when_it_has_gone() {
        let (spinner, slice) = (Spinner::default(), Duration::from_millis(3));
        let (mut now, mut lost) = (spinner.origin, Duration::ZERO);
        while now < spinner.origin + Duration::from_secs(10) {
            if !spinner.budget(LIMIT, now).is_zero() {
                spinner.note_yield(now, now + slice);
                spinner.record(true);
                (now, lost) = (now + slice, lost + slice);
            }
            now += LIMIT;
        }
        assert!((400..600).contains(&lost.as_millis()), "{lost:?}");
        assert_eq!(spinner.budget(LIMIT, now + slice * Spinner::PENALTY_FACTOR), LIMIT);
    }
}
