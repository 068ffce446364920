//! A descriptor that the library keeps in a program that does not know of it.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Once, OnceLock};

/// Keeps it away from the numbers that a program expects to get next.
const FLOOR: i32 = 512;
const CLOSED: i32 = -1;

/// A place in the process's list of these. The list only grows, so that a forked child can walk it
/// with no lock.
#[derive(Debug)]
struct Place {
    is_taken: AtomicBool,
    fd: AtomicI32,
    identity: [AtomicU64; 2],
    next: OnceLock<Box<Place>>,
}

static FIRST: Place = Place::new();

fn identity(fd: BorrowedFd<'_>) -> io::Result<[u64; 2]> {
    Ok(rustix::fs::fstat(fd).map(|file| [file.st_dev, file.st_ino])?)
}

impl Place {
    const fn new() -> Self {
        Self {
            is_taken: AtomicBool::new(false),
            fd: AtomicI32::new(CLOSED),
            identity: [const { AtomicU64::new(0) }; 2],
            next: OnceLock::new(),
        }
    }

    fn get(&self) -> Option<BorrowedFd<'_>> {
        let fd = Some(self.fd.load(Acquire)).filter(|&fd| fd != CLOSED)?;
        // SAFETY: it is not -1, and at worst it is closed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let expected = self.identity.each_ref().map(|word| word.load(Relaxed));
        identity(fd).is_ok_and(|found| found == expected).then_some(fd)
    }

    fn close(&self) {
        let is_ours = self.get().is_some();
        let fd = self.fd.swap(CLOSED, Relaxed);
        if is_ours {
            // SAFETY: it is still the library's own. libc's `close` would lead back into the preload
            // library.
            unsafe { rustix::io::close(fd) };
        }
    }
}

/// A child has no thread to serve the socket. If it kept the descriptor, the daemon would not see its
/// parent exit, and would wait for that thread for ever.
extern "C" fn close_all_in_child() {
    std::iter::successors(Some(&FIRST), |place| place.next.get().map(|next| &**next))
        .for_each(Place::close);
}

/// The program may close it, as `closefrom` does, and reuse its number. So each use checks that it
/// is still the same file. It is closed in a forked child.
#[derive(Debug)]
pub(super) struct Kept(&'static Place);

impl Kept {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler makes only system calls that a signal handler could.
            _ = unsafe { libc::pthread_atfork(None, None, Some(close_all_in_child)) }
        });
        let fd = rustix::io::fcntl_dupfd_cloexec(&fd, FLOOR).unwrap_or(fd);
        let (identity, mut place) = (identity(fd.as_fd())?, &FIRST);
        while place.is_taken.swap(true, Acquire) {
            place = place.next.get_or_init(|| Box::new(Place::new()));
        }
        place.identity.iter().zip(identity).for_each(|(word, value)| word.store(value, Relaxed));
        place.fd.store(fd.into_raw_fd(), Release);
        Ok(Self(place))
    }

    /// `None` once it has been closed, by whomever.
    pub(super) fn get(&self) -> Option<BorrowedFd<'_>> {
        self.0.get()
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.close();
        self.0.is_taken.store(false, Release);
    }
}
