//! Owning wrappers around verbs and the RDMA CM. All of the crate's `unsafe` is beneath this module.
//!
//! Each object keeps alive what it was made from, so they are destroyed in the right order.

pub mod bounce;
pub mod cm;
pub mod completion;
pub mod destroyer;
pub mod device;
pub mod dial;
pub mod faults;
pub mod memory;
pub mod path;
pub mod queue_pair;
pub mod resolver;
mod setup;

use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rds_rdma_sys::LoadError;
use rds_rdma_sys::cm::Cm;
use rds_rdma_sys::verbs::Verbs;

/// The loaded libraries.
#[derive(Clone, Copy)]
pub struct Libraries {
    verbs: &'static Verbs,
    cm: &'static Cm,
}

impl Libraries {
    pub fn load() -> Result<Self, LoadError> {
        Ok(Self { verbs: rds_rdma_sys::verbs()?, cm: rds_rdma_sys::cm()? })
    }
}

/// A call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{call}: {cause}")]
pub struct Error {
    call: &'static str,
    cause: io::Error,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub fn new(call: &'static str, errno: c_int) -> Self {
        Self { call, cause: io::Error::from_raw_os_error(errno) }
    }

    fn last(call: &'static str) -> Self {
        Self { call, cause: io::Error::last_os_error() }
    }

    pub fn errno(&self) -> c_int {
        self.cause.raw_os_error().unwrap_or(0)
    }
}

/// Checks a call that returns 0, an errno, or -1 with `errno` set. The libraries do both.
fn check(call: &'static str, returned: c_int) -> Result<()> {
    match returned {
        0 => Ok(()),
        -1 => Err(Error::last(call)),
        errno => Err(Error::new(call, errno.saturating_abs())),
    }
}

/// Checks a call that returns a new object, or null with `errno` set.
fn check_pointer<T>(call: &'static str, returned: *mut T) -> Result<NonNull<T>> {
    NonNull::new(returned).ok_or_else(|| Error::last(call))
}

/// Checks a call that takes an event from a descriptor: `false` means that there was none.
fn check_event(call: &'static str, returned: c_int) -> Result<bool> {
    match check(call, returned) {
        Err(error) if matches!(error.errno(), libc::EAGAIN | libc::EINTR) => Ok(false),
        other => other.map(|()| true),
    }
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    let set = fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK));
    set.map(drop).map_err(|errno| Error::new("fcntl", errno as c_int))
}

/// # Safety
/// `string` ends with a zero byte.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
