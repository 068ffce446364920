//! What happens when a mapped file has been truncated, or a page of it cannot be had.
//!
//! A socket's files concern one application, which can even truncate one of them itself. There the
//! handler maps blank memory over the whole file, and the access that faulted carries on. The
//! file's magic number then reads as zero, so the engine cuts that socket off.
//!
//! Any other file holds what peers and applications have been promised. Going on with blank pages
//! would send wrong bytes or lose commits, so the daemon names the file and dies. The next one checks
//! each file before it relies on it, and sets aside whatever is damaged.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};

/// What a fault in a mapping leads to.
#[derive(Debug)]
enum OnFault {
    Blank,
    /// With the line to print, made in advance because the handler must not allocate.
    Die(String),
}

type Spans = BTreeMap<usize, (usize, OnFault)>;

/// The end of each guarded mapping, by its start.
static SPANS: Mutex<Spans> = Mutex::new(BTreeMap::new());

fn spans() -> MutexGuard<'static, Spans> {
    SPANS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Covers one mapping. Drop it before the mapping.
#[derive(Debug)]
pub(super) struct Guard(usize);

impl Guard {
    /// A fault blanks the mapping.
    pub(super) fn new(span: Range<usize>) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let flags = SaFlags::SA_ONSTACK;
            let action = SigAction::new(SigHandler::SigAction(handle), flags, SigSet::empty());
            // SAFETY: see `handle`.
            unsafe { signal::sigaction(Signal::SIGBUS, &action) }.expect("SIGBUS can be caught");
        });
        spans().insert(span.start, (span.end, OnFault::Blank));
        Self(span.start)
    }

    /// From now on a fault ends the daemon, with a line that names `file`.
    pub(super) fn make_fatal(&self, file: &Path) {
        let line = format!(
            "rdsd: cannot go on: {} was truncated, or its file system is full or failing\n",
            file.display()
        );
        spans().entry(self.0).and_modify(|(_, on_fault)| *on_fault = OnFault::Die(line));
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        spans().remove(&self.0);
    }
}

/// Taking the lock is safe here: a fault is synchronous, and no code touches a mapped file while it
/// holds the lock.
extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let (address, is_fault) = unsafe { ((*info).si_addr().addr(), (*info).si_code > 0) };
    if is_fault
        && let Some((&start, (end, on_fault))) = spans().range(..=address).next_back()
        && address < *end
    {
        match on_fault {
            OnFault::Blank if blank(start..*end) => return,
            OnFault::Blank => {}
            OnFault::Die(line) => print_without_waiting(line),
        }
    }
    // SAFETY: restoring the default action, and raising, are async-signal-safe.
    unsafe {
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        libc::raise(libc::SIGBUS);
    }
}

fn blank(span: Range<usize>) -> bool {
    // A private mapping would count against `ulimit -d`.
    let flags = libc::MAP_FIXED | libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the range is one live mapping, whose contents are valid as zeros.
    unsafe { libc::mmap(span.start as _, span.len(), protection, flags, -1, 0) != libc::MAP_FAILED }
}

/// A log reader that has stalled must not keep the daemon from dying and being restarted.
fn print_without_waiting(line: &str) {
    let mut stderr = libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: both calls are async-signal-safe, and get valid buffers.
    unsafe {
        if libc::poll(&mut stderr, 1, 0) == 1 {
            libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        }
    }
}
