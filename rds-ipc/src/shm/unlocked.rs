//! Mappings that `mlockall(MCL_FUTURE)` does not apply to.
//!
//! The library maps far more than it uses. Locked, each mapping would get all its pages at once,
//! and count in full against `ulimit -l`.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

/// Zeroed private memory, which has pages only where it is touched. It does not allocate.
pub fn map_anonymous(len: usize) -> Result<*mut c_void> {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks the address, so the mapping is new.
    unsafe {
        map(len, |len| mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE))
    }
}

/// Makes a mapping of `len` bytes. `mmap` has no flag that opts out of locking, but a mapping that
/// has been unlocked stays so as it grows.
///
/// # Safety
/// `mmap` returns a new mapping of the length that it is given.
pub(super) unsafe fn map(
    len: usize,
    mmap: impl Fn(usize) -> Result<*mut c_void>,
) -> Result<*mut c_void> {
    let page = rustix::param::page_size();
    let first = mmap(page.min(len))?;
    if len <= page {
        return Ok(first);
    }
    // SAFETY: nothing else knows of the page, and nothing has been stored in it.
    unsafe {
        // Only a locked page refuses this advice. Asking spares other programs two kinds of system
        // call, which their seccomp filters may not allow.
        if mm::madvise(first, page, Advice::LinuxDontNeed) != Err(Errno::INVAL) {
            let _ = mm::munmap(first, page);
            return mmap(len);
        }
        mm::munlock(first, page)
            .and_then(|()| mm::mremap(first, page, len, MremapFlags::MAYMOVE))
            .inspect_err(|_| _ = mm::munmap(first, page))
    }
}
