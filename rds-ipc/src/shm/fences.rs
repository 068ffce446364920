//! A pair of fences, of which the frequent one costs nothing where `membarrier` works.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, NanosleepRelativeResult, membarrier, nanosleep};
use rustix::time::Timespec;

/// `membarrier` has not been tried.
const UNTRIED: u8 = 0;
/// It works, so a light fence binds only the compiler.
const ASYMMETRIC: u8 = 1;
/// It has stopped working, and some thread may still be relying on it.
const WITHDRAWN: u8 = 2;
/// Both fences are real ones.
const SYMMETRIC: u8 = 3;

/// Far longer than a processor keeps a store to itself.
pub const STORE_DELAY: Duration = Duration::from_millis(10);

static MODE: AtomicU8 = AtomicU8::new(UNTRIED);

/// Makes light fences free. Call it before the first of them, or never: it can take some
/// milliseconds in a process that has threads. A `fork` child inherits the effect.
pub fn prepare() {
    if MODE.load(SeqCst) == UNTRIED {
        let works = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let mode = if works { ASYMMETRIC } else { SYMMETRIC };
        let _ = MODE.compare_exchange(UNTRIED, mode, SeqCst, SeqCst);
    }
}

/// A full fence, as far as a thread that calls [`heavy`] can tell.
#[inline]
pub fn light() {
    if MODE.load(Relaxed) == ASYMMETRIC { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

/// Call after a full fence, to make the light fences of other threads count as full ones.
pub fn heavy() {
    match MODE.load(SeqCst) {
        ASYMMETRIC if membarrier(MembarrierCommand::PrivateExpedited).is_ok() => {}
        // A seccomp filter has been installed since the first socket.
        ASYMMETRIC | WITHDRAWN => {
            MODE.store(WITHDRAWN, SeqCst);
            sleep(STORE_DELAY);
            MODE.store(SYMMETRIC, SeqCst);
        }
        _ => {}
    }
}

/// Sleeps through signals, and is no cancellation point.
pub(super) fn sleep(time: Duration) {
    let mut left = Timespec::try_from(time).unwrap_or_default();
    while let NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left) {
        left = rest;
    }
}
