//! `errno`: reading it, setting it, and choosing one for an error of the daemon's.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;
use rds_client::ControlError;
use rustix::io::Errno;

/// Whether the present run of failures has been explained.
static EXPLAINED: AtomicBool = AtomicBool::new(false);

/// This thread's `errno`.
#[inline]
pub fn get() -> c_int {
    // SAFETY: libc gives each thread a valid location.
    unsafe { *libc::__errno_location() }
}

/// Sets it.
#[inline]
pub fn set(value: c_int) {
    // SAFETY: libc gives each thread a valid location.
    unsafe { *libc::__errno_location() = value };
}

/// What a failed request to the daemon looks like to the program. Where that is no answer of the
/// daemon's, standard error gets the cause.
pub fn errno_of(error: &ControlError) -> Errno {
    if let Some(shortage) = descriptor_shortage(error) {
        return shortage;
    }
    if !matches!(error, ControlError::Refused(_)) {
        explain(&error.to_string());
    }
    Errno::from_raw_os_error(error.errno())
}

/// `EMFILE` or `ENFILE`, which need no explaining.
pub fn descriptor_shortage(error: &ControlError) -> Option<Errno> {
    let shortage = |error: &std::io::Error| {
        Errno::from_io_error(error).filter(|&errno| matches!(errno, Errno::MFILE | Errno::NFILE))
    };
    match error {
        ControlError::NoDaemon(tried) => tried.iter().find_map(|(_, error)| shortage(error)),
        ControlError::Io(error) => shortage(error),
        _ => None,
    }
}

/// Says on standard error what an errno cannot, once for a run of failures. It does not allocate.
pub fn explain(reason: &str) {
    const PREFIX: &str = "librds_preload: ";
    if EXPLAINED.swap(true, Relaxed) {
        return;
    }
    let (mut line, mut len) = ([0; 1024], 0);
    let shown = reason.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c });
    for character in PREFIX.chars().chain(shown) {
        if len + character.len_utf8() >= line.len() {
            break;
        }
        len += character.encode_utf8(&mut line[len..]).len();
    }
    line[len] = b'\n';
    // SAFETY: at worst standard error is closed, and the write fails.
    let stderr = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
    let _ = rustix::io::write(stderr, &line[..=len]);
}

/// A run of failures has ended, so the next one is explained again.
pub fn note_success() {
    EXPLAINED.store(false, Relaxed);
}
