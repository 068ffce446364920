//! Files mapped with a typed page at their start.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{Preamble, Ring, RingStarts};

/// What a mapping allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Loads only.
    Read,
    /// Loads and stores.
    Write,
}

/// The typed start of a mapped file.
///
/// # Safety
/// The type is `repr(C)`, starts with a [`Preamble`], is valid for any bytes, has only fields with
/// interior mutability, and is no larger than `MAPPED`.
pub unsafe trait Page: Sync {
    /// Tells this kind of file from the others.
    const MAGIC: [u8; 8];
    /// Bytes of address space. The file is usually far shorter.
    const MAPPED: usize;
}

/// A file that is shared through memory.
#[derive(Debug)]
pub struct Mapping<P: Page> {
    base: NonNull<u8>,
    page: PhantomData<P>,
}

// SAFETY: the memory belongs to no thread, and `P` is `Sync`.
unsafe impl<P: Page> Send for Mapping<P> {}
// SAFETY: as above.
unsafe impl<P: Page> Sync for Mapping<P> {}

impl<P: Page> Mapping<P> {
    /// Maps a file without looking at it. The descriptor is not kept.
    pub fn new(file: BorrowedFd<'_>, access: Access) -> io::Result<Self> {
        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::Write => ProtFlags::READ | ProtFlags::WRITE,
        };
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), P::MAPPED, protection, MapFlags::SHARED, file, 0)? };
        // SAFETY: advice about this mapping, which changes no contents. A core dump would
        // otherwise walk every hole.
        let _ = unsafe { mm::madvise(base, P::MAPPED, Advice::LinuxDontDump) };
        // SAFETY: as above. On a disk's file system, read-ahead would fill the holes.
        let _ = unsafe { mm::madvise(base, P::MAPPED, Advice::Random) };
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { base, page: PhantomData })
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
        self.fault_in(range, Advice::LinuxPopulateWrite)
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
        // Before Linux 5.14 the pages come on first touch instead.
        matches!(done, Ok(()) | Err(Errno::INVAL))
    }

    /// Frees the file's pages from `offset` on. They read as zeros afterwards.
    pub fn discard_from(&self, offset: usize) {
        let start = offset.next_multiple_of(rustix::param::page_size()).min(P::MAPPED);
        // SAFETY: the range is inside the mapping, whose contents are valid as zeros.
        let _ = unsafe {
            let at = self.base.as_ptr().add(start).cast();
            mm::madvise(at, P::MAPPED - start, Advice::LinuxRemove)
        };
    }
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

/// A [`Page`] that a [`Ring`] follows in the file.
pub trait QueuePage: Page {
    /// Where the ring's space begins.
    const RING_OFFSET: usize;
    /// The largest ring holds `4096 << MAX_ORDER` bytes.
    const MAX_ORDER: u8;
    /// What [`Page::MAPPED`] must be.
    const FILE_LEN: usize = Self::RING_OFFSET + Ring::span(Self::MAX_ORDER).end;
    /// The end of the smallest ring. An idle queue has no pages beyond it.
    const IDLE_LEN: usize = Self::RING_OFFSET + Ring::span(0).end;

    /// The ring's table.
    fn starts(&self) -> &RingStarts;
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
        unsafe { Ring::new(self.base.add(P::RING_OFFSET), self.starts(), P::MAX_ORDER) }
    }
}
