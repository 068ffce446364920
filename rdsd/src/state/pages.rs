//! Giving a file its pages before they are used, so that a full file system is a refusal and not a
//! `SIGBUS`.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use rds_ipc::shm::{Mapping, Page};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

/// Whether the kernel has `MADV_POPULATE_WRITE`, which came with Linux 5.14.
#[allow(unsafe_code)]
static CAN_POPULATE: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the range is empty, so only the advice is looked at.
    unsafe { madvise(std::ptr::null_mut(), 0, Advice::LinuxPopulateWrite) }.is_ok()
});

/// Returns whether the file at `path`, which is long enough, now has pages in `range`.
pub(super) fn reserve<P: Page>(mapping: &Mapping<P>, path: &Path, range: Range<usize>) -> bool {
    if *CAN_POPULATE {
        return mapping.populate(range);
    }
    // This is the second choice because it takes a descriptor, and the daemon may have none left.
    File::options().write(true).open(path).is_ok_and(|file| {
        let (offset, len) = (range.start as u64, range.len() as u64);
        let done = fallocate(file, FallocateFlags::empty(), offset, len);
        matches!(done, Ok(()) | Err(Errno::OPNOTSUPP))
    })
}
