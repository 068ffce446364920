//! Surviving a mapped file that someone has truncated.
//!
//! The handler maps blank memory over the whole file, and the access that faulted carries on. The
//! file's magic number then reads as zero, which is how the engine finds out.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};

/// The end of each guarded mapping, by its start.
static SPANS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

fn spans() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    SPANS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Covers one mapping. Drop it before the mapping.
#[derive(Debug)]
pub(super) struct Guard(usize);

impl Guard {
    pub(super) fn new(span: Range<usize>) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let flags = SaFlags::SA_ONSTACK;
            let action = SigAction::new(SigHandler::SigAction(on_fault), flags, SigSet::empty());
            // SAFETY: see `on_fault`.
            unsafe { signal::sigaction(Signal::SIGBUS, &action) }.expect("SIGBUS can be caught");
        });
        spans().insert(span.start, span.end);
        Self(span.start)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        spans().remove(&self.0);
    }
}

/// A fault is synchronous, and no code touches a mapped file while it holds the lock.
extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let (address, is_fault) = unsafe { ((*info).si_addr().addr(), (*info).si_code > 0) };
    let span =
        is_fault.then(|| spans().range(..=address).next_back().map(|(&a, &b)| a..b)).flatten();
    let mended = span.filter(|span| span.contains(&address)).is_some_and(|span| {
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the range is one live mapping, whose contents are valid as zeros.
        unsafe {
            libc::mmap(span.start as _, span.len(), protection, flags, -1, 0) != libc::MAP_FAILED
        }
    });
    if !mended {
        // SAFETY: restoring the default action, and raising, are async-signal-safe.
        unsafe {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::raise(libc::SIGBUS);
        }
    }
}
