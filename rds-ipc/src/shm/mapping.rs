//! Files mapped with a typed page at their start.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::{Page, Preamble, QueuePage, Ring, unlocked};

/// What a mapping may do to its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Loads only. Prefer a [`ReadOnlyMapping`](super::ReadOnlyMapping), whose type says so.
    ///
    /// A [`Mapping`] cannot keep its user from storing, so this one is copy-on-write. Loads follow
    /// the file. A store never reaches the file: it goes to a private copy of that page of memory,
    /// which no longer follows it. The ring has no room for a producer.
    Read,
    /// Loads and stores.
    Write,
}

/// A file that is shared through memory. As with any mapping, touching it beyond the file's end
/// raises `SIGBUS`.
#[derive(Debug)]
pub struct Mapping<P: Page> {
    base: NonNull<u8>,
    access: Access,
    page: PhantomData<P>,
}

// SAFETY: the memory belongs to no thread, and `P` is `Sync`.
unsafe impl<P: Page> Send for Mapping<P> {}
// SAFETY: as above.
unsafe impl<P: Page> Sync for Mapping<P> {}

impl<P: Page> Mapping<P> {
    /// Maps a file without looking at it. The descriptor is not kept.
    pub fn new(file: BorrowedFd<'_>, access: Access) -> io::Result<Self> {
        let sharing = match access {
            Access::Read => MapFlags::PRIVATE | MapFlags::NORESERVE,
            Access::Write => MapFlags::SHARED,
        };
        Self::map(file, access, ProtFlags::READ | ProtFlags::WRITE, sharing)
    }

    /// Maps a file so that a store would fault. The result must not reach code that could store.
    pub(super) fn write_protected(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(file, Access::Read, ProtFlags::READ, MapFlags::SHARED)
    }

    fn map(
        file: BorrowedFd<'_>,
        access: Access,
        protection: ProtFlags,
        sharing: MapFlags,
    ) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let base = unsafe {
            unlocked::map(P::MAPPED, |len| {
                mm::mmap(ptr::null_mut(), len, protection, sharing, file, 0)
            })
        };
        let base = base.map_err(|errno| explain(errno, P::MAPPED))?;
        // SAFETY: advice about this mapping, which changes no contents. A core dump would
        // otherwise walk every hole.
        let _ = unsafe { mm::madvise(base, P::MAPPED, Advice::LinuxDontDump) };
        // SAFETY: as above. On a disk's file system, read-ahead would fill the holes.
        let _ = unsafe { mm::madvise(base, P::MAPPED, Advice::Random) };
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { base, access, page: PhantomData })
    }

    /// The magic number and layout version.
    #[inline]
    pub fn preamble(&self) -> &Preamble {
        // SAFETY: every `Page` starts with one.
        unsafe { self.base.cast().as_ref() }
    }

    /// The addresses that it occupies.
    pub fn span(&self) -> Range<usize> {
        self.base.addr().get()..self.base.addr().get() + P::MAPPED
    }

    /// The offset in the file of something inside the page.
    #[inline]
    pub fn offset_of<T>(&self, field: &T) -> usize {
        let offset = ptr::from_ref(field).addr().wrapping_sub(self.base.addr().get());
        assert!(offset < P::MAPPED, "the field lies in another mapping");
        offset
    }

    /// The bytes of the file that something inside the page occupies.
    pub fn range_of<T>(&self, field: &T) -> Range<usize> {
        self.offset_of(field)..self.offset_of(field) + size_of::<T>()
    }

    /// The word at an offset, if that is aligned and inside the mapping.
    pub fn word(&self, offset: usize) -> Option<&std::sync::atomic::AtomicU64> {
        let fits = offset.is_multiple_of(8) && offset <= P::MAPPED - 8;
        // SAFETY: the word is aligned and mapped, and any bytes are a valid atomic.
        fits.then(|| unsafe { self.base.add(offset).cast().as_ref() })
    }

    /// Gives pages to part of a sparse file, so that a full file system is an error, not a signal.
    pub fn populate(&self, range: Range<usize>) -> bool {
        match self.access {
            // Populating for writes would make private copies of the pages.
            Access::Read => self.populate_to_read(range),
            Access::Write => self.fault_in(range, Advice::LinuxPopulateWrite),
        }
    }

    /// The same through a read-only mapping: on tmpfs, reading a hole takes a page too.
    pub fn populate_to_read(&self, range: Range<usize>) -> bool {
        self.fault_in(range, Advice::LinuxPopulateRead)
    }

    fn fault_in(&self, range: Range<usize>, advice: Advice) -> bool {
        let start = range.start & !(rustix::param::page_size() - 1);
        assert!(start <= range.end && range.end <= P::MAPPED);
        // SAFETY: the range is inside the mapping, and its contents do not change.
        let done = unsafe {
            let at = self.base.as_ptr().add(start).cast();
            mm::madvise(at, range.end - start, advice)
        };
        // Before Linux 5.14, or where a seccomp filter refuses the call, the pages come on first
        // touch instead.
        matches!(done, Ok(()) | Err(Errno::INVAL | Errno::PERM | Errno::ACCESS | Errno::NOSYS))
    }

    /// Frees the file's pages from `offset` on. They read as zeros afterwards.
    /// With [`Access::Read`] it does nothing.
    pub fn discard_from(&self, offset: usize) {
        if self.access == Access::Read {
            return;
        }
        let start = offset.next_multiple_of(rustix::param::page_size()).min(P::MAPPED);
        // SAFETY: the range is inside the mapping, whose contents are valid as zeros.
        let _ = unsafe {
            let at = self.base.as_ptr().add(start).cast();
            mm::madvise(at, P::MAPPED - start, Advice::LinuxRemove)
        };
    }

    /// Drops the private copies that stores have made, so that every page follows the file again.
    pub(crate) fn forget_stores(&self) {
        // SAFETY: the range is the mapping. Its contents revert to the file's, and are all atomics
        // that another process may change at any time anyway.
        let _ = unsafe { mm::madvise(self.base.as_ptr().cast(), P::MAPPED, Advice::LinuxDontNeed) };
    }
}

/// Names the limit that `mmap` ran into.
fn explain(errno: Errno, len: usize) -> io::Error {
    let cause = match errno {
        Errno::AGAIN => "all the memory that ulimit -l allows is locked".to_owned(),
        Errno::NOMEM => match getrlimit(Resource::As).current {
            Some(limit) => {
                format!("the address space is limited to {} MiB (ulimit -v)", limit >> 20)
            }
            None => "the process has reached vm.max_map_count or ulimit -d".to_owned(),
        },
        _ => return errno.into(),
    };
    let text = format!("cannot map {} MiB of shared memory: {cause}", len.div_ceil(1 << 20));
    io::Error::new(io::ErrorKind::OutOfMemory, text)
}

impl<P: Page> Deref for Mapping<P> {
    type Target = P;

    #[inline]
    fn deref(&self) -> &P {
        // SAFETY: the mapping is page-aligned and large enough, and any bytes are a valid `P`.
        unsafe { self.base.cast().as_ref() }
    }
}

impl<P: Page> Drop for Mapping<P> {
    fn drop(&mut self) {
        // SAFETY: this is the range from `new`, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), P::MAPPED) };
    }
}

/// A mapped file with a ring in it.
pub trait QueueFile {
    /// The ring.
    fn ring(&self) -> Ring<'_>;
}

impl<P: QueuePage> QueueFile for Mapping<P> {
    #[inline]
    fn ring(&self) -> Ring<'_> {
        const { assert!(size_of::<P>() <= P::RING_OFFSET && P::FILE_LEN == P::MAPPED) };
        // SAFETY: by the assertion the ring's space lies inside the mapping, clear of the page.
        let ring = unsafe { Ring::new(self.base.add(P::RING_OFFSET), self.starts(), P::MAX_ORDER) };
        ring.writable_if(self.access == Access::Write)
    }
}
