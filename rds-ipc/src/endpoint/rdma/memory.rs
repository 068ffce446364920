//! The memory that operations work on.
//!
//! A C program gives addresses, which it may unmap or protect at any time. Linux would have pinned
//! the pages. Here the thread copies with `preadv` and `pwrite` on the service socket's files, so
//! that a bad address is an error and not a signal.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rds_proto::operation::{Atomic, WORD};
use rustix::mm::Advice;

use super::error::RdmaError;
use super::kept::Kept;
use crate::shm::patch::Patch;
use crate::shm::service::{MAX_REGION, PAGE};

/// The most entries in one I/O vector.
const UIO_MAXIOV: usize = 1024;

/// Nothing that a panic could leave half done here matters to the next holder.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A range of this process's addresses, laid out as an `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    address: usize,
    len: usize,
}

/// Bytes of a shared file, both as mapped and as its descriptor reaches them.
#[derive(Debug)]
pub(super) struct Shared<'a, B> {
    pub(super) bytes: B,
    pub(super) file: &'a Kept,
    pub(super) position: usize,
}

/// The memory was not there, or did not allow the access.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fault;

impl Span {
    /// # Safety
    /// Whatever is mapped there may be read and written at any time, for as long as the region or
    /// the operation that is given this lasts.
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    /// Its length.
    pub fn size(self) -> usize {
        self.len
    }

    fn part(self, range: Range<usize>) -> Self {
        Self { address: self.address + range.start, len: range.len() }
    }

    fn start(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Whether all of it is mapped, and can be read.
    pub fn is_readable(self) -> bool {
        self.allows(Advice::LinuxPopulateRead, can_read)
    }

    /// Whether all of it is mapped, and can be written.
    pub fn is_writable(self) -> bool {
        self.allows(Advice::LinuxPopulateWrite, can_write)
    }

    fn allows(self, populate: Advice, probe: fn(usize) -> bool) -> bool {
        let Some(end) = self.address.checked_add(self.len) else { return false };
        let first = self.address & !(rustix::param::page_size() - 1);
        // SAFETY: it changes no contents.
        let advised = unsafe {
            rustix::mm::madvise(ptr::with_exposed_provenance_mut(first), end - first, populate)
        };
        // A lack of permission gives the same error as a kernel before 5.14 does.
        advised.is_ok() || (self.address & !3..end).step_by(PAGE).chain([(end - 1) & !3]).all(probe)
    }
}

/// A futex call on the word at an address that wakes nobody. Returns whether it reached the word.
fn touches(address: usize, operation: i32, argument: u32) -> bool {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address, and both callers leave the word as it is.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, address, operation, 0, 0, address, argument) };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}

fn can_read(address: usize) -> bool {
    touches(address, libc::FUTEX_CMP_REQUEUE, 0)
}

fn can_write(address: usize) -> bool {
    const ADD_ZERO: u32 = (libc::FUTEX_OP_ADD as u32) << 28;
    touches(address, libc::FUTEX_WAKE_OP, ADD_ZERO)
}

/// Copies shared bytes to spans that are as long in all.
pub(super) fn scatter(from: &Shared<'_, &[u8]>, spans: &[Span]) -> Result<(), Fault> {
    let (file, mut position) = (from.file.get().ok_or(Fault)?.as_raw_fd(), from.position);
    for spans in spans.chunks(UIO_MAXIOV) {
        let len: usize = spans.iter().map(|span| span.len).sum();
        // SAFETY: the kernel checks the addresses, which `Span::new` allows writing to. libc's
        // `preadv` would lead back into the preload library.
        let copied = unsafe {
            libc::syscall(libc::SYS_preadv, file, spans.as_ptr(), spans.len(), position, 0usize)
        };
        (copied == len as libc::c_long).then_some(()).ok_or(Fault)?;
        position += len;
    }
    Ok(())
}

/// Bytes that a Rust program shares with the thread. Each access takes a lock, so no operation is
/// ever seen half done.
#[derive(Clone, Debug, Default)]
pub struct Buffer(Arc<Mutex<Vec<u8>>>);

impl Buffer {
    /// Takes the bytes.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(bytes)))
    }

    /// Shows the bytes to `work`, which must be brief and must not use the socket.
    pub fn with<R>(&self, work: impl FnOnce(&mut [u8]) -> R) -> R {
        work(&mut lock(&self.0))
    }

    /// Takes the bytes back, and leaves none.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.0))
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn with_range<R>(
        &self,
        range: Range<usize>,
        work: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R, Fault> {
        self.with(|bytes| bytes.get_mut(range).map(work).ok_or(Fault))
    }
}

/// What a region consists of.
#[derive(Clone, Debug)]
pub enum Memory {
    /// Addresses that the program vouches for.
    Span(Span),
    /// Bytes that the library shares the ownership of.
    Buffer(Buffer),
}

impl Memory {
    /// The addresses that operations reach it by.
    pub(super) fn addresses(&self) -> Range<usize> {
        match self {
            Self::Span(span) => span.address % PAGE..span.len.saturating_add(span.address % PAGE),
            Self::Buffer(buffer) => 0..buffer.with(|bytes| bytes.len()),
        }
    }

    /// Whether it can be a region.
    pub(super) fn check(&self) -> Result<(), RdmaError> {
        match self {
            Self::Span(span) if span.address.checked_add(span.len).is_none() => {
                Err(RdmaError::Empty)
            }
            _ if self.addresses().is_empty() => Err(RdmaError::Empty),
            _ if self.addresses().end > MAX_REGION => {
                Err(RdmaError::RegionTooLarge(self.addresses().end))
            }
            Self::Span(span) if !span.is_writable() => Err(RdmaError::Fault),
            _ => Ok(()),
        }
    }

    /// Copies shared bytes to a position in it. The caller has checked the range, here and below.
    pub(super) fn write(&self, at: usize, from: &Shared<'_, &[u8]>) -> Result<(), Fault> {
        let range = at..at + from.bytes.len();
        match self {
            Self::Span(span) => scatter(from, &[span.part(range)]),
            Self::Buffer(buffer) => buffer.with_range(range, |to| to.copy_from_slice(from.bytes)),
        }
    }

    /// Makes a patch's changes. `from` is the patch's bytes.
    pub(super) fn patch(&self, patch: Patch<'_>, from: &Shared<'_, &[u8]>) -> Result<(), Fault> {
        match self {
            Self::Span(span) => {
                scatter(from, &patch.runs().map(|run| span.part(run)).collect::<Vec<_>>())
            }
            Self::Buffer(buffer) => {
                let end = patch.runs().last().map_or(0, |run| run.end);
                buffer.with_range(0..end, |bytes| patch.apply(bytes))
            }
        }
    }

    /// Fills shared bytes from a position in it.
    pub(super) fn read(&self, at: usize, to: Shared<'_, &mut [u8]>) -> Result<(), Fault> {
        let range = at..at + to.bytes.len();
        match self {
            Self::Span(span) => {
                let (from, file) = (span.part(range), to.file.get().ok_or(Fault)?.as_raw_fd());
                // SAFETY: the kernel checks the address, and changes only the bytes of `to`.
                let copied = unsafe {
                    libc::syscall(libc::SYS_pwrite64, file, from.address, from.len, to.position)
                };
                (copied == from.len as libc::c_long).then_some(()).ok_or(Fault)
            }
            Self::Buffer(buffer) => buffer.with_range(range, |from| to.bytes.copy_from_slice(from)),
        }
    }

    /// A copy of all of it.
    pub(super) fn snapshot(&self, into: &mut Vec<u8>) -> Result<(), Fault> {
        into.clear();
        match self {
            Self::Span(span) if span.is_readable() => {
                into.reserve(span.len);
                // SAFETY: it was just found readable, and the vector has the room.
                unsafe {
                    ptr::copy_nonoverlapping(span.start(), into.as_mut_ptr(), span.len);
                    into.set_len(span.len);
                }
            }
            Self::Span(_) => return Err(Fault),
            Self::Buffer(buffer) => buffer.with(|bytes| into.extend_from_slice(bytes)),
        }
        Ok(())
    }

    /// Changes the word at a position, and returns what it was.
    pub(super) fn update(&self, at: usize, atomic: Atomic) -> Result<u64, Fault> {
        match self {
            Self::Span(span) => {
                let word = span.part(at..at + WORD);
                if !(word.address.is_multiple_of(WORD) && can_write(word.address)) {
                    return Err(Fault);
                }
                // SAFETY: it is aligned, and was just found writable. No system call can change a
                // word of 64 bits, so only unmapping it in this very instant is not caught.
                let word = unsafe { AtomicU64::from_ptr(word.start().cast()) };
                let change = |old| Some(atomic.apply(old)).filter(|&new| new != old);
                Ok(word.fetch_update(SeqCst, SeqCst, change).unwrap_or_else(|old| old))
            }
            Self::Buffer(buffer) => buffer.with(|bytes| {
                let word = bytes.get_mut(at..).filter(|_| at.is_multiple_of(WORD));
                let word = word.and_then(<[u8]>::first_chunk_mut).ok_or(Fault)?;
                let old = u64::from_ne_bytes(*word);
                *word = atomic.apply(old).to_ne_bytes();
                Ok(old)
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    use super::*;

    #[test]
    fn both_ways_to_check_memory_tell_writable_from_read_only_from_absent() {
        let page = rustix::param::page_size();
        // SAFETY: a new mapping, which only this test uses.
        let base = unsafe {
            let both = ProtFlags::READ | ProtFlags::WRITE;
            let base = mmap_anonymous(ptr::null_mut(), 3 * page, both, MapFlags::PRIVATE).unwrap();
            mprotect(base.byte_add(page), page, MprotectFlags::READ).unwrap();
            mprotect(base.byte_add(2 * page), page, MprotectFlags::empty()).unwrap();
            base.expose_provenance()
        };
        let starts = [base, base + page, base + 2 * page, 8];
        let expected = [(true, true), (true, false), (false, false), (false, false)];
        assert_eq!(starts.map(|at| (can_read(at), can_write(at))), expected);
        let access = |address, len| {
            (Span { address, len }.is_readable(), Span { address, len }.is_writable())
        };
        assert_eq!(starts.map(|at| access(at + 1, 100)), expected);
        assert_eq!([page, page + 1].map(|len| access(base + 1, len - 1)), expected[..2]);
    }
}
