//! `errno`: reading it, setting it, and choosing one for an error of the daemon's.

use libc::c_int;
use rds_client::ControlError;
use rustix::io::Errno;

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

/// What a failed request to the daemon looks like to the program.
pub fn errno_of(error: &ControlError) -> Errno {
    let out_of_descriptors = |(_, error): &(_, std::io::Error)| {
        Errno::from_io_error(error).filter(|&errno| matches!(errno, Errno::MFILE | Errno::NFILE))
    };
    let shortage = match error {
        ControlError::NoDaemon(tried) => tried.iter().find_map(out_of_descriptors),
        _ => None,
    };
    shortage.unwrap_or(Errno::from_raw_os_error(error.errno()))
}
