//! From a descriptor to its socket, and from a result to a value and `errno`.

use libc::c_int;
use rds_posix::cause::because;
use rds_posix::errno::{self, Returned};
use rds_posix::registry::{self, Descriptor, Socket};
use rds_posix::{Result, cancel};
use rustix::io::Errno;

use crate::last_error;

/// Runs a call that may wait, and so is a cancellation point. It makes no system call of its own.
#[inline(always)]
pub fn transfer<R>(fd: c_int, call: impl FnOnce(Socket<'_>) -> Result<R>) -> Result<R> {
    cancel::pthread_testcancel();
    let descriptor = registry::known(fd).or_else(|| discover(fd));
    descriptor.and_then(|found| found.with(call)).unwrap_or_else(|| Err(not_a_socket(fd)))
}

/// Runs any other call, after checking that the descriptor is still the socket that it was.
pub fn control<R>(fd: c_int, call: impl FnOnce(Socket<'_>) -> Result<R>) -> Result<R> {
    cancel::uncancellable(|| {
        let descriptor =
            registry::known(fd).and_then(Descriptor::verified).or_else(|| discover(fd));
        descriptor.and_then(|found| found.with(call)).unwrap_or_else(|| Err(not_a_socket(fd)))
    })
}

/// Finds a socket that came from libc's `dup`, through `exec` or from another process.
#[cold]
fn discover(fd: c_int) -> Option<Descriptor> {
    last_error::watch();
    registry::examine(fd);
    registry::find(fd)
}

#[cold]
fn not_a_socket(fd: c_int) -> Errno {
    // SAFETY: it only reads the descriptor's flags.
    match unsafe { libc::fcntl(fd, libc::F_GETFD) } {
        0.. => because(Errno::NOTSOCK, format_args!("descriptor {fd} is not an RDS socket")),
        _ => because(Errno::BADF, format_args!("descriptor {fd} is not open")),
    }
}

/// The result of a libc function.
pub fn from_libc(value: c_int) -> Result<c_int> {
    if value < 0 { Err(Errno::from_raw_os_error(errno::get())) } else { Ok(value) }
}

/// What the function called `name` returns.
#[inline(always)]
pub fn finish<R: Returned>(name: &'static str, result: Result<R>) -> R {
    errno::finish(result.inspect_err(|&errno| last_error::record(name, errno)))
}
