//! Giving a file its pages before they are used, so that a full file system is a refusal and not a
//! `SIGBUS`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use rds_ipc::shm::{Mapping, Page};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

use super::descriptors::DescriptorReserve;

/// Whether the kernel has `MADV_POPULATE_WRITE`, which came with Linux 5.14.
#[allow(unsafe_code)]
static CAN_POPULATE: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the range is empty, so only the advice is looked at.
    unsafe { madvise(std::ptr::null_mut(), 0, Advice::LinuxPopulateWrite) }.is_ok()
});

/// Gives the file at `path`, which is long enough, pages in `range`.
pub(super) fn reserve<P: Page>(
    mapping: &Mapping<P>,
    path: &Path,
    range: Range<usize>,
    descriptors: &DescriptorReserve,
) -> io::Result<()> {
    let (offset, len) = (range.start as u64, range.len() as u64);
    if *CAN_POPULATE {
        return if mapping.populate(range) { Ok(()) } else { Err(why_no_pages(path, len)) };
    }
    let file = descriptors.open(|| File::options().write(true).open(path))?;
    match fallocate(&*file, FallocateFlags::empty(), offset, len) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// `madvise` says only that touching the pages would have raised `SIGBUS`.
fn why_no_pages(path: &Path, len: u64) -> io::Error {
    let has_room = statvfs(path).is_ok_and(|fs| fs.f_bavail.saturating_mul(fs.f_frsize) > len);
    if has_room {
        io::Error::new(io::ErrorKind::OutOfMemory, "memory or a quota has run out")
    } else {
        Errno::NOSPC.into()
    }
}
