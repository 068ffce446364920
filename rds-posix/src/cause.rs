//! Why a call failed, which an errno alone often cannot say.
//!
//! The C library observes every cause, and keeps it for the program to ask about. An unmodified
//! program cannot ask, so without an observer those that it could never guess go to standard error.

use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rds_client::{RecvError, SendError};
use rustix::io::Errno;

static OBSERVER: OnceLock<fn(Errno, Cause<'_>)> = OnceLock::new();
/// Whether the present run of failures has been explained on standard error.
static EXPLAINED: AtomicBool = AtomicBool::new(false);

/// The first two are left unformatted, because a non-blocking program meets them all the time.
#[derive(Clone, Copy)]
pub enum Cause<'a> {
    Send(SendError),
    Receive(RecvError),
    Other(&'a dyn Display),
}

/// Has `observer` called with each cause, on the thread that meets it. The call may yet succeed, or
/// fail with another errno.
pub fn observe(observer: fn(Errno, Cause<'_>)) {
    let _ = OBSERVER.set(observer);
}

/// Returns whether there is an observer.
#[inline]
pub(crate) fn report(errno: Errno, cause: Cause<'_>) -> bool {
    OBSERVER.get().map(|observer| observer(errno, cause)).is_some()
}

/// Gives `errno`, and tells the observer why.
#[cold]
#[inline(never)]
pub fn because(errno: Errno, cause: impl Display) -> Errno {
    report(errno, Cause::Other(&cause));
    errno
}

/// As [`because`], but without an observer standard error is told, once for a run of failures. That
/// does not allocate.
pub(crate) fn explain(errno: Errno, reason: &str) -> Errno {
    const PREFIX: &str = "librds_preload: ";
    if report(errno, Cause::Other(&reason)) || EXPLAINED.swap(true, Relaxed) {
        return errno;
    }
    let (mut line, mut len) = ([0; 1024], 0);
    for character in PREFIX.chars().chain(reason.chars().map(printable)) {
        if len + character.len_utf8() >= line.len() {
            break;
        }
        len += character.encode_utf8(&mut line[len..]).len();
    }
    line[len] = b'\n';
    // SAFETY: at worst standard error is closed, and the write fails.
    let stderr = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
    let _ = rustix::io::write(stderr, &line[..=len]);
    errno
}

/// A run of failures has ended, so the next one is explained again.
pub(crate) fn note_success() {
    EXPLAINED.store(false, Relaxed);
}

/// Replaces a control character, since a cause may quote a path or the daemon.
pub fn printable(character: char) -> char {
    if character.is_control() { char::REPLACEMENT_CHARACTER } else { character }
}
