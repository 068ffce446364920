//! Keeping the registry right while libc closes and copies descriptors.

use libc::c_int;
use rustix::io::Errno;

use crate::registry::{self, Descriptor};
use crate::{Result, cancel, errno};

/// `next` closes the descriptor.
#[inline]
pub fn close(descriptor: Descriptor, next: impl FnOnce() -> c_int) -> Result<c_int> {
    // Cancellation between the two steps would leave an open socket unregistered.
    cancel::pthread_testcancel();
    descriptor.closing();
    match cancel::uncancellable(|| (next(), errno::get())) {
        (0, _) => Ok(0),
        (_, errno) => Err(Errno::from_raw_os_error(errno)),
    }
}

/// `next` returns a copy of `fd`.
#[inline]
pub fn duplicate(fd: c_int, next: impl FnOnce() -> c_int) -> c_int {
    let copy = next();
    if let Some(original) = registry::find(fd).filter(|_| copy >= 0) {
        original.duplicated(copy);
    }
    copy
}

/// `next` turns `target` into a copy of `fd`.
#[inline]
pub fn duplicate_onto(fd: c_int, target: c_int, next: impl FnOnce() -> c_int) -> c_int {
    if fd == target {
        return next();
    }
    let replaced = registry::find(target).map(Descriptor::closing).is_some();
    let copy = duplicate(fd, next);
    if copy < 0 && replaced {
        registry::examine(target);
    }
    copy
}
