//! A descriptor that the library keeps in a program that does not know of it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

/// Keeps it away from the numbers that a program expects to get next.
const FLOOR: i32 = 512;
const CLOSED: i32 = -1;

/// The program may close it, as `closefrom` does, and reuse its number. So each use checks that it
/// is still the same file.
#[derive(Debug)]
pub(super) struct Kept {
    fd: AtomicI32,
    identity: (u64, u64),
}

fn identity(fd: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    Ok(rustix::fs::fstat(fd).map(|file| (file.st_dev, file.st_ino))?)
}

impl Kept {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        let fd = rustix::io::fcntl_dupfd_cloexec(&fd, FLOOR).unwrap_or(fd);
        let identity = identity(std::os::fd::AsFd::as_fd(&fd))?;
        Ok(Self { fd: fd.into_raw_fd().into(), identity })
    }

    /// `None` once it has been closed, by whomever.
    pub(super) fn get(&self) -> Option<BorrowedFd<'_>> {
        let fd = Some(self.fd.load(Relaxed)).filter(|&fd| fd != CLOSED)?;
        // SAFETY: it is not -1, and at worst it is closed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        identity(fd).is_ok_and(|found| found == self.identity).then_some(fd)
    }

    /// For a forked child, which never drops what its parent's thread refers to.
    pub(super) fn close(&self) {
        if self.get().is_some()
            && let fd @ 0.. = self.fd.swap(CLOSED, Relaxed)
        {
            // SAFETY: it is still the library's own, and the swap has made it this thread's. libc's
            // `close` would lead back into the preload library.
            unsafe { rustix::io::close(fd) };
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.close();
    }
}
