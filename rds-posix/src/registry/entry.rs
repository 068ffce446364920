//! One socket in this process, shared by its descriptors and freed after the last call on it.

use std::cell::UnsafeCell;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use rds_client::ipc::Endpoint;
use rustix::io::Errno;

use super::borrow;
use super::pool::{Pool, Pooled};

static ENTRIES: Pool<Entry> = Pool::new();

/// Never an open descriptor.
pub const CLOSED: RawFd = RawFd::MAX;
/// Keeps a spare descriptor away from the numbers that a program expects to get next.
const SPARE_FLOOR: RawFd = 512;

pub struct Entry {
    endpoint: UnsafeCell<Option<Endpoint>>,
    /// Odd from the last close until the endpoint is freed. It never repeats.
    retirement: AtomicU64,
    /// A `vfork` child, which shares this memory, has opened or closed a descriptor of the socket.
    /// The table may then be wrong for one of the two processes, so each call checks its
    /// descriptor.
    pub needs_verifying: AtomicBool,
    descriptors: AtomicU32,
    /// A duplicate for calls whose descriptor another thread has closed. As in the kernel, they
    /// carry on, and the socket lives as long as they do.
    spare: AtomicI32,
    inode: AtomicU64,
}

// SAFETY: `endpoint` is written only while no descriptor or hazard leads to the entry.
unsafe impl Sync for Entry {}

impl Default for Entry {
    fn default() -> Self {
        Self {
            endpoint: None.into(),
            retirement: 0.into(),
            needs_verifying: false.into(),
            descriptors: 0.into(),
            spare: CLOSED.into(),
            inode: 0.into(),
        }
    }
}

impl Entry {
    /// An entry that counts one descriptor.
    pub fn create(endpoint: Endpoint) -> &'static Pooled<Self> {
        let entry = ENTRIES.claim();
        entry.inode.store(endpoint.daemon_page().inode().load(Relaxed), Relaxed);
        // SAFETY: it is newly claimed, so nothing leads to it.
        unsafe { *entry.endpoint.get() = Some(endpoint) };
        entry.needs_verifying.store(false, Relaxed);
        entry.descriptors.store(1, SeqCst);
        entry
    }

    /// # Safety
    /// A hazard holds the entry, which was registered after that began, while the result is used.
    #[inline]
    pub unsafe fn endpoint(&self) -> &Endpoint {
        // SAFETY: by the above, it is present and nobody writes it.
        unsafe { (*self.endpoint.get()).as_ref().unwrap_unchecked() }
    }

    /// Whether `fd` really is this socket. One system call.
    pub fn is_behind(&self, fd: RawFd) -> bool {
        match rustix::fs::fstat(borrow(fd)) {
            Ok(file) => {
                file.st_mode & libc::S_IFMT == libc::S_IFSOCK
                    && file.st_ino == self.inode.load(Relaxed)
            }
            // A seccomp filter's refusal says nothing about the descriptor.
            Err(errno) => errno != Errno::BADF,
        }
    }

    /// Counts one more descriptor, unless the last has gone.
    pub fn add_descriptor(&self) -> bool {
        self.descriptors.fetch_update(SeqCst, SeqCst, |n| (n > 0).then_some(n + 1)).is_ok()
    }

    /// Counts one fewer. Returns whether it was the last, which retires the entry.
    pub fn remove_descriptor(&self) -> bool {
        let last = self.descriptors.fetch_sub(1, SeqCst) == 1;
        if last {
            self.retirement.fetch_add(1, SeqCst);
        }
        last
    }

    /// Makes the spare from `fd`, which is about to be closed.
    pub fn keep_open(&self, fd: BorrowedFd<'_>) {
        let duplicate = |floor| rustix::io::fcntl_dupfd_cloexec(fd, floor);
        if self.spare() == CLOSED
            && let Ok(spare) = duplicate(SPARE_FLOOR).or_else(|_| duplicate(3))
        {
            self.replace_spare(spare.into_raw_fd());
        }
    }

    /// The spare, if there is one and the program has not closed it.
    #[cold]
    pub fn spare(&self) -> RawFd {
        Some(self.spare.load(SeqCst))
            .filter(|&fd| fd != CLOSED && self.is_behind(fd))
            .unwrap_or(CLOSED)
    }

    fn replace_spare(&self, new: RawFd) {
        let old = self.spare.swap(new, SeqCst);
        if old != CLOSED && old != new && self.is_behind(old) {
            // SAFETY: it is the library's own duplicate, and the swap has made it this thread's.
            unsafe { rustix::io::close(old) };
        }
    }

    /// While the entry waits to be freed, a number that tells this retirement from later ones.
    #[inline]
    pub fn retirement(&self) -> Option<u64> {
        Some(self.retirement.load(SeqCst)).filter(|retirement| retirement % 2 == 1)
    }

    /// Frees the socket, unless another thread has done so for this retirement.
    ///
    /// # Safety
    /// Since [`Entry::retirement`] gave that number, no hazard was seen to hold the entry.
    pub unsafe fn free(entry: &Pooled<Self>, retirement: u64) {
        if entry.retirement.compare_exchange(retirement, retirement + 1, SeqCst, SeqCst).is_err() {
            return;
        }
        // SAFETY: nothing leads to the entry, and the exchange chose this thread alone.
        let endpoint = unsafe { (*entry.endpoint.get()).take() };
        if let Some(endpoint) = endpoint.filter(|_| entry.spare() != CLOSED) {
            endpoint.announce_close(borrow(entry.spare()));
        }
        entry.replace_spare(CLOSED);
        ENTRIES.release(entry);
    }
}
