//! Room held back in the state folder's file system.
//!
//! A message frees its queue only by moving to the next one. If queues could fill the file system
//! to the brim, nothing would ever move again. So a queue that is empty, and still too small for
//! its next message, may take its pages from here.

use std::cell::Cell;
use std::fs::File;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

/// The smallest ring that holds the largest message, and the first pages of some new logs. The
/// fuzzers and the simulator start daemons all the time, and would spend half of it on that.
const SIZE: u64 = if cfg!(any(fuzzing, test)) {
    4096
} else {
    2 * rds_proto::wire::MAX_PAYLOAD as u64 + (256 << 10)
};

/// The pages of a file that has no name.
#[derive(Debug)]
pub(super) struct Spare {
    file: File,
    held: Cell<u64>,
}

impl Spare {
    /// It holds nothing until it is refilled.
    pub(super) fn new(file: File) -> Self {
        Self { file, held: Cell::new(0) }
    }

    /// Makes up for what was spent. Returns `false` if the file system is too full for that.
    pub(super) fn refill(&self) -> bool {
        self.hold(SIZE) != Err(Errno::NOSPC)
    }

    fn hold(&self, size: u64) -> Result<(), Errno> {
        if self.held.get() < size {
            rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, size)?;
            self.held.set(size);
        }
        Ok(())
    }

    /// Frees up to `len` bytes for `take`, which says whether it got what it needed.
    pub(super) fn spend(&self, len: usize, take: impl FnOnce() -> bool) -> bool {
        let before = self.held.get();
        let left = before.saturating_sub(len as u64);
        if left == before || self.file.set_len(left).is_err() {
            return false;
        }
        self.held.set(left);
        let taken = take();
        if !taken {
            let _ = self.hold(before);
        }
        taken
    }
}
