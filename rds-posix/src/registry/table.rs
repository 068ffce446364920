//! What each descriptor number is. A program with no RDS socket never touches a page of it.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::entry::Entry;
use super::pool::Pooled;
use crate::heap;

const LEAF_LEN: usize = 1 << 16;
const LEAF_COUNT: usize = (RawFd::MAX as usize + 1) / LEAF_LEN;
type Leaf = [Slot; LEAF_LEN];

static LEAVES: [AtomicPtr<Leaf>; LEAF_COUNT] =
    [const { AtomicPtr::new(ptr::null_mut()) }; LEAF_COUNT];
/// No descriptor from this number on has ever been an RDS socket.
static LIMIT: AtomicU32 = AtomicU32::new(0);

/// What a descriptor is.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Not an RDS socket.
    Other,
    /// An RDS socket that came through `exec` or from another process, and is not mapped yet.
    Inherited,
    /// An RDS socket.
    Mapped(&'static Pooled<Entry>),
}

impl Kind {
    #[inline]
    fn pack(self) -> *mut Pooled<Entry> {
        match self {
            Self::Other => ptr::null_mut(),
            Self::Inherited => ptr::without_provenance_mut(1),
            Self::Mapped(entry) => ptr::from_ref(entry).cast_mut(),
        }
    }

    #[inline]
    fn unpack(word: *mut Pooled<Entry>) -> Self {
        match word.addr() {
            0 => Self::Other,
            1 => Self::Inherited,
            // SAFETY: `pack` made it from a static reference.
            _ => Self::Mapped(unsafe { &*word }),
        }
    }
}

/// The [`Kind`] of one number.
#[repr(transparent)]
pub struct Slot(AtomicPtr<Pooled<Entry>>);

impl Slot {
    /// `None` for a number that has always been [`Kind::Other`].
    #[inline]
    pub fn of(fd: RawFd) -> Option<&'static Self> {
        if fd as u32 >= LIMIT.load(Acquire) {
            return None;
        }
        // SAFETY: null, or pages that are never unmapped and whose zeros are valid slots.
        let leaf = unsafe { LEAVES.get(fd as usize / LEAF_LEN)?.load(Acquire).as_ref()? };
        Some(&leaf[fd as usize % LEAF_LEN])
    }

    /// Makes room for an open descriptor. `None` without memory.
    pub fn create(fd: RawFd) -> Option<&'static Self> {
        let leaf = LEAVES.get(fd as usize / LEAF_LEN)?;
        if leaf.load(Acquire).is_null() {
            // The loser of a race leaves pages that it never touched.
            let new = heap::map(size_of::<Leaf>()).cast();
            let _ = leaf.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire);
        }
        LIMIT.fetch_max(fd as u32 + 1, AcqRel);
        Self::of(fd)
    }

    #[inline]
    pub fn get(&self) -> Kind {
        Kind::unpack(self.0.load(SeqCst))
    }

    #[inline]
    pub fn is(&self, kind: Kind) -> bool {
        self.0.load(SeqCst) == kind.pack()
    }

    pub fn swap(&self, new: Kind) -> Kind {
        Kind::unpack(self.0.swap(new.pack(), SeqCst))
    }

    /// Whether it was still `old`.
    pub fn change(&self, old: Kind, new: Kind) -> bool {
        self.0.compare_exchange(old.pack(), new.pack(), SeqCst, SeqCst).is_ok()
    }
}

/// The numbers in `range` that are RDS sockets.
pub fn within(range: RangeInclusive<u32>) -> impl Iterator<Item = RawFd> {
    let numbers = *range.start()..LIMIT.load(Acquire).min(range.end().saturating_add(1));
    numbers
        .map(|fd| fd as RawFd)
        .filter(|&fd| Slot::of(fd).is_some_and(|slot| !slot.is(Kind::Other)))
}
