//! The points in a commit or a replay at which tests kill the daemon.

/// In a debug build, `RDSD_CRASH_AT=N` kills the process at the Nth of these calls.
#[inline]
pub(super) fn point() {
    #[cfg(test)]
    simulated::point();
    #[cfg(debug_assertions)]
    {
        use std::sync::LazyLock;
        use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
        static LEFT: LazyLock<Option<AtomicU64>> =
            LazyLock::new(|| std::env::var("RDSD_CRASH_AT").ok()?.parse().ok().map(AtomicU64::new));
        if LEFT.as_ref().is_some_and(|left| left.fetch_sub(1, Relaxed) == 1) {
            let _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL);
        }
    }
}

/// The simulator's daemons share a process, so they die by unwinding. No destructor of the engine
/// writes to a file, which makes that the same as `kill -9`.
#[cfg(test)]
pub(crate) mod simulated {
    use std::cell::Cell;
    use std::panic::{self, AssertUnwindSafe};

    thread_local! {
        static LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
    }

    struct Killed;

    pub(super) fn point() {
        match LEFT.get().checked_sub(1) {
            Some(left) => LEFT.set(left),
            None => panic::resume_unwind(Box::new(Killed)),
        }
    }

    /// Runs `work`, which passes `points` crash points and is killed at the next, giving `None`.
    /// Those that it passed are taken off `points`.
    pub(crate) fn run<R>(points: &mut u64, work: impl FnOnce() -> R) -> Option<R> {
        LEFT.set(*points);
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        *points = LEFT.replace(u64::MAX);
        match outcome {
            Ok(result) => Some(result),
            Err(cause) if cause.is::<Killed>() => None,
            Err(cause) => panic::resume_unwind(cause),
        }
    }
}
