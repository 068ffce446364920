//! Starting up, which means finding the RDS sockets that came through `exec`.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::time::{ClockId, clock_gettime};

use super::hazard;
use crate::{Result, cancel, process};

/// How far to look where `/proc` is missing.
const SCAN_LIMIT: i32 = 1024;

static STARTED: AtomicBool = AtomicBool::new(false);

/// Any call may be the first: the constructors of other libraries run before this one's.
#[inline]
pub fn ensure_started() {
    if !STARTED.load(Acquire) {
        start();
    }
}

#[cold]
fn start() {
    static HOOKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_fork_child() {
        process::take_over();
        hazard::forget_other_threads();
    }
    // Threads that race here all search, since none can wait for another.
    process::take_over();
    // The first reading of the clock looks a symbol up, which is unsafe in a signal handler.
    let _ = clock_gettime(ClockId::Monotonic);
    find_sockets();
    STARTED.store(true, Release);
    if !HOOKED.swap(true, SeqCst) {
        hazard::watch_for_thread_exit();
        // SAFETY: the handler is safe in a child, and libc forgets it if the library is unloaded.
        cancel::uncancellable(|| unsafe { libc::pthread_atfork(None, None, Some(in_fork_child)) });
    }
}

/// Registers every open RDS socket that is not known yet.
pub fn find_sockets() {
    if search_proc().is_err() {
        (0..SCAN_LIMIT).for_each(super::examine);
    }
}

fn search_proc() -> Result<()> {
    use std::os::fd::IntoRawFd;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(c"/proc/self/fd", flags, Mode::empty())?.into_raw_fd();
    let mut space = [MaybeUninit::uninit(); 1024];
    let mut names = RawDir::new(super::borrow(folder), &mut space);
    let mut outcome = Ok(());
    while outcome.is_ok()
        && let Some(name) = names.next()
    {
        outcome = name.map(|name| {
            let fd = name.file_name().to_str().ok().and_then(|text| text.parse().ok());
            fd.into_iter().for_each(super::examine);
        });
    }
    // SAFETY: it was opened above. Dropping it would call the library's own `close`.
    unsafe { rustix::io::close(folder) };
    outcome
}
