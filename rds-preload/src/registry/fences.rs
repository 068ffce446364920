//! A pair of fences, of which the frequent one costs nothing where `membarrier` works.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence, fence};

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
const STORE_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

static MODE: AtomicU8 = AtomicU8::new(UNTRIED);

/// Call before registering a socket. A `fork` child inherits the effect.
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
            let mut left = STORE_DELAY;
            while let NanosleepRelativeResult::Interrupted(rest) = nanosleep(&left) {
                left = rest;
            }
            MODE.store(SYMMETRIC, SeqCst);
        }
        _ => {}
    }
}
