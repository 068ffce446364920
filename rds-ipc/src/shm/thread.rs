//! What a thread needs in order to hold a [bias](super::bias): a name that no thread of another
//! process has, and a way to have the kernel report its death.
//!
//! When a thread ends, or calls `exec`, Linux looks at the **pending** entry of its robust list. If
//! the lock word there holds the thread's id, it stores `FUTEX_OWNER_DIED` instead. Naming a word in
//! that entry takes one plain store.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use rustix::mm::{self, Advice};
use rustix::time::{ClockId, clock_gettime};

use super::map_anonymous;

/// A name has this many low bits free, then the thread's id, and then its process's mark.
const FREE_BITS: u32 = 3;
const ID_BITS: u32 = 22;
const MARK_SHIFT: u32 = FREE_BITS + ID_BITS;
/// Where glibc keeps a 64-bit mutex's list entry, and just before that its link to the previous.
const ENTRY_OFFSET: usize = 32;
/// glibc's block for a thread, which holds the list's head, is smaller than this.
const THREAD_BLOCK: usize = 4096;

/// The process's mark, on a page that every kind of `fork` clears.
static MARK: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    static CURRENT: Cell<Option<Thread>> = const { Cell::new(None) };
}

/// The kernel's `struct robust_list_head`.
#[repr(C)]
struct RobustList {
    first: usize,
    /// From an entry to its lock word.
    word_offset: isize,
    pending: AtomicUsize,
}

/// The calling thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct Thread {
    pub(super) name: u64,
    mark: &'static AtomicU64,
    list: NonNull<RobustList>,
}

/// The calling thread's pending entry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pending(NonNull<RobustList>);

impl Thread {
    /// `None` until [`Thread::identify`] has worked in this process.
    #[inline(always)]
    pub(super) fn current() -> Option<Self> {
        CURRENT.get().filter(|thread| thread.name >> MARK_SHIFT == thread.mark.load(Relaxed))
    }

    /// A number that tells the threads of one process apart, and needs no set-up.
    #[inline]
    pub(super) fn nickname() -> u64 {
        (CURRENT.with(ptr::from_ref).addr() as u64) << FREE_BITS
    }

    /// Finds the thread's id and its list in a robust mutex, which takes no system call that a
    /// sandbox might forbid. `None` if the C library or the kernel is not as expected.
    ///
    /// # Safety
    /// The thread holds `mutex`.
    #[cold]
    pub(super) unsafe fn identify(mutex: *const libc::pthread_mutex_t) -> Option<Self> {
        if !cfg!(all(target_env = "gnu", target_pointer_width = "64")) {
            return None;
        }
        // SAFETY: both words are inside the mutex, and the call only reads the thread pointer.
        let (id, list, block) = unsafe {
            let link = mutex.byte_add(ENTRY_OFFSET - size_of::<usize>()).cast::<*mut RobustList>();
            let word = AtomicU32::from_ptr(mutex.cast_mut().cast()).load(Relaxed);
            (word & libc::FUTEX_TID_MASK, NonNull::new(link.read())?, libc::pthread_self())
        };
        if list.addr().get().wrapping_sub(block as usize) >= THREAD_BLOCK || id >> ID_BITS != 0 {
            return None;
        }
        // SAFETY: it lies in this thread's own block.
        let RobustList { first, word_offset, .. } = unsafe { list.as_ref() };
        if (*first, -*word_offset) != (mutex.addr() + ENTRY_OFFSET, ENTRY_OFFSET as isize) {
            return None;
        }
        let mark = process_mark()?;
        let name = mark.load(Relaxed) << MARK_SHIFT | u64::from(id) << FREE_BITS;
        CURRENT.set(Some(Self { name, mark, list }));
        CURRENT.get()
    }

    /// As the kernel knows it.
    #[inline(always)]
    pub(super) fn id(self) -> u32 {
        (self.name >> FREE_BITS) as u32 & ((1 << ID_BITS) - 1)
    }

    /// Whether the thread with this name is in the calling process.
    pub(super) fn is_sibling(name: u64) -> bool {
        // SAFETY: null, or a page that is never unmapped.
        let mark = unsafe { MARK.load(Acquire).as_ref() };
        mark.is_some_and(|mark| mark.load(Relaxed) == name >> MARK_SHIFT)
    }

    #[inline(always)]
    pub(super) fn pending(self) -> Pending {
        Pending(self.list)
    }

    /// Runs a call on a robust mutex, which clears the pending entry, and puts the entry back. A
    /// signal handler must leave it as it was.
    #[inline]
    pub(super) fn keeping_pending<R>(call: impl FnOnce() -> R) -> R {
        let before = Self::current().map(|thread| (thread.pending(), thread.pending().get()));
        let result = call();
        before.inspect(|&(pending, entry)| pending.set(entry));
        result
    }
}

impl Pending {
    #[inline(always)]
    fn entry(&self) -> &AtomicUsize {
        // SAFETY: the list lasts as long as the thread, which a `Pending` cannot leave.
        unsafe { &(*self.0.as_ptr()).pending }
    }

    #[inline(always)]
    fn get(self) -> usize {
        self.entry().load(Relaxed)
    }

    #[inline(always)]
    fn set(self, entry: usize) {
        compiler_fence(SeqCst);
        self.entry().store(entry, Relaxed);
        compiler_fence(SeqCst);
    }

    #[inline(always)]
    pub(super) fn is_free(self) -> bool {
        self.get() == 0
    }

    /// Has the kernel mark `word` if the thread dies with its id there.
    #[inline(always)]
    pub(super) fn watch(self, word: &AtomicU32) {
        self.set(word.as_ptr().addr() + ENTRY_OFFSET);
    }

    #[inline(always)]
    pub(super) fn clear(self) {
        self.set(0);
    }
}

/// The word with the process's mark, which is never zero. Process ids would not do, as they repeat
/// between namespaces.
fn process_mark() -> Option<&'static AtomicU64> {
    if MARK.load(Acquire).is_null() {
        let len = size_of::<AtomicU64>();
        let page = map_anonymous(len).ok()?;
        // SAFETY: nothing else knows of the page unless the exchange succeeds.
        unsafe {
            if mm::madvise(page, len, Advice::LinuxWipeOnFork).is_err()
                || MARK.compare_exchange(ptr::null_mut(), page.cast(), AcqRel, Acquire).is_err()
            {
                let _ = mm::munmap(page, len);
            }
        }
    }
    // SAFETY: null, or a page that is never unmapped.
    let mark = unsafe { MARK.load(Acquire).as_ref()? };
    let now = clock_gettime(ClockId::Monotonic);
    let fresh = (now.tv_sec as u64) << 30 | now.tv_nsec as u64;
    let _ = mark.compare_exchange(0, fresh & (u64::MAX >> MARK_SHIFT) | 1, Relaxed, Relaxed);
    Some(mark)
}
