//! The sleep of a blocked call, from which the thread may be cancelled or `longjmp` away.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use libc::c_int;
use rds_client::ipc::shm::ReadOnly;
use rustix::io::Errno;
use rustix::thread::futex::{self, Wait, WaitFlags, WaitPtr, WaitvFlags};
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::hazard;
use crate::Result;

const CANCEL_ASYNCHRONOUS: c_int = 1;

thread_local! {
    /// A second futex in every sleep, which a signal handler sets to end the sleep beneath it. It
    /// needs no wake-up, because the kernel compares it again when it restarts the call.
    static INTERRUPTED: AtomicU32 = const { AtomicU32::new(0) };
}

/// Room for libc's `struct _pthread_cleanup_buffer`.
type Cleanup = MaybeUninit<[usize; 4]>;

unsafe extern "C-unwind" {
    fn pthread_setcanceltype(kind: c_int, before: &mut c_int) -> c_int;
    fn _pthread_cleanup_push(at: *mut Cleanup, run: extern "C" fn(*mut c_void), with: *mut c_void);
    fn _pthread_cleanup_pop(at: *mut Cleanup, run: c_int);
}

/// Waits on a futex as a blocked socket call would.
#[inline(never)]
pub fn sleep(word: &ReadOnly<AtomicU32>, seen: u32, timeout: Option<&Timespec>) -> Result<()> {
    extern "C" fn abandon(_: *mut c_void) {
        hazard::abandon_call();
    }
    let mut cleanup = Cleanup::uninit();
    // SAFETY: the buffer outlives its registration: glibc also removes it, and runs `abandon`, when
    // cancellation or `longjmp` leaves this frame.
    unsafe { _pthread_cleanup_push(&raw mut cleanup, abandon, ptr::null_mut()) };
    // SAFETY: it has no destructor, and so lasts as long as this thread.
    let interrupted = unsafe { &*INTERRUPTED.with(ptr::from_ref) };
    let result = match interrupted.load(Relaxed) {
        0 => sleep_cancellably(word, seen, interrupted, timeout),
        _ => Err(Errno::AGAIN),
    };
    interrupted.store(0, Relaxed);
    // SAFETY: it is the latest one pushed.
    unsafe { _pthread_cleanup_pop(&raw mut cleanup, 0) };
    result
}

/// From a signal handler: ends the sleep that the call beneath it will restart, or is about to begin.
pub fn interrupt_sleep() {
    INTERRUPTED.with(|interrupted| interrupted.store(1, Relaxed));
}

/// Unwinding may start at any instruction here, so it must stay a function with no landing pad.
#[inline(never)]
fn sleep_cancellably(
    word: &ReadOnly<AtomicU32>,
    seen: u32,
    interrupted: &AtomicU32,
    timeout: Option<&Timespec>,
) -> Result<()> {
    static HAS_WAITV: AtomicBool = AtomicBool::new(true);
    let end = timeout.and_then(|&timeout| clock_gettime(ClockId::Monotonic).checked_add(timeout));
    let waits = [
        wait_on(word.as_ptr(), seen, WaitFlags::empty()),
        wait_on(interrupted.as_ptr(), 0, WaitFlags::PRIVATE),
    ];
    let mut kind = 0;
    // SAFETY: until the type is restored, the thread holds no lock and makes only system calls.
    unsafe { pthread_setcanceltype(CANCEL_ASYNCHRONOUS, &mut kind) };
    // Linux's RDS honours `SA_RESTART` even with a timeout, and of the futex calls only this does.
    let result = if HAS_WAITV.load(Relaxed) {
        futex::waitv(&waits, WaitvFlags::empty(), end.as_ref(), ClockId::Monotonic).map(drop)
    } else {
        word.wait(seen, timeout)
    };
    // SAFETY: it is the caller's own type.
    unsafe { pthread_setcanceltype(kind, &mut 0) };
    // It came with Linux 5.16, and seccomp filters refuse it with any errno. The caller tries again.
    if !matches!(result, Ok(()) | Err(Errno::AGAIN | Errno::INTR | Errno::TIMEDOUT)) {
        HAS_WAITV.store(false, Relaxed);
    }
    result
}

fn wait_on(word: *const u32, seen: u32, flags: WaitFlags) -> Wait {
    let mut wait = Wait::new();
    wait.val = seen.into();
    wait.uaddr = WaitPtr::new(word.cast_mut().cast());
    wait.flags = flags | WaitFlags::SIZE_U32;
    wait
}
