//! `errno`: reading it, setting it, and choosing one for an error of the daemon's.

use libc::c_int;
use rds_client::ControlError;
use rustix::io::Errno;

use crate::Result;
use crate::cause::{because, explain};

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

/// What a libc function returns.
pub trait Returned {
    fn failure() -> Self;
}

macro_rules! minus_one {
    ($($kind:ty),*) => {$(
        impl Returned for $kind {
            #[inline]
            fn failure() -> Self {
                -1
            }
        }
    )*};
}

minus_one!(i32, i64, isize);

impl Returned for () {
    fn failure() {}
}

/// Turns a result into a value and `errno`.
#[inline]
pub fn finish<R: Returned>(result: Result<R>) -> R {
    result.unwrap_or_else(|errno| {
        set(errno.raw_os_error());
        R::failure()
    })
}

/// What a failed request to the daemon looks like to the program.
pub(crate) fn errno_of(error: &ControlError) -> Errno {
    if let Some(shortage) = descriptor_shortage(error) {
        return shortage;
    }
    let errno = Errno::from_raw_os_error(error.errno());
    match error {
        ControlError::Refused(refusal) => because(errno, refusal),
        _ => explain(errno, &error.to_string()),
    }
}

/// `EMFILE` or `ENFILE`, which need no explaining.
pub(crate) fn descriptor_shortage(error: &ControlError) -> Option<Errno> {
    let shortage = |error: &std::io::Error| {
        Errno::from_io_error(error).filter(|&errno| matches!(errno, Errno::MFILE | Errno::NFILE))
    };
    match error {
        ControlError::NoDaemon(tried) => tried.iter().find_map(|(_, error)| shortage(error)),
        ControlError::Io(error) => shortage(error),
        _ => None,
    }
}
