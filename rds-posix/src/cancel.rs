//! Calls that never return: `pthread_cancel`, and `longjmp` out of a signal handler.
//!
//! Cancellation unwinds the stack, which Rust allows only through frames without destructors. So a
//! thread can be cancelled in three places alone: on entering a call, while a blocked call sleeps
//! (`registry/sleep.rs`), and inside the libc function that a call is passed on to.

use libc::c_int;

use crate::errno;

const CANCEL_DISABLE: c_int = 1;

unsafe extern "C-unwind" {
    /// Ends the thread if it has been cancelled.
    pub safe fn pthread_testcancel();
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

/// Runs work that owns things or uses libc: it cannot be cancelled, and leaves `errno` alone.
pub fn uncancellable<R>(work: impl FnOnce() -> R) -> R {
    let (errno, mut state) = (errno::get(), 0);
    pthread_setcancelstate(CANCEL_DISABLE, &mut state);
    let result = work();
    pthread_setcancelstate(state, &mut 0);
    errno::set(errno);
    result
}
