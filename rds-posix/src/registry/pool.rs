//! Objects that are reused but never freed, so that a stale reference still points at one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr};
use std::{iter, ops, ptr};

/// One object, with its place in the pool. It has its cache lines to itself.
#[repr(align(64))]
pub struct Pooled<T> {
    value: T,
    claimed: AtomicBool,
    next: AtomicPtr<Self>,
}

impl<T> ops::Deref for Pooled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

/// A lock-free list that only grows.
pub struct Pool<T> {
    first: AtomicPtr<Pooled<T>>,
    /// Roughly how many are unclaimed, which saves a search while the pool grows.
    idle: AtomicIsize,
}

impl<T: Default + Sync + 'static> Pool<T> {
    pub const fn new() -> Self {
        Self { first: AtomicPtr::new(ptr::null_mut()), idle: AtomicIsize::new(0) }
    }

    /// A new object, or one as its last user left it.
    pub fn claim(&self) -> &'static Pooled<T> {
        let take = |one: &&Pooled<T>| !one.claimed.load(Relaxed) && !one.claimed.swap(true, SeqCst);
        if self.idle.load(Relaxed) > 0
            && let Some(found) = self.all().find(take)
        {
            self.idle.fetch_sub(1, Relaxed);
            return found;
        }
        let new = Pooled { value: T::default(), claimed: true.into(), next: AtomicPtr::default() };
        let new = &*Box::leak(Box::new(new));
        let _ = self.first.fetch_update(SeqCst, Acquire, |first| {
            new.next.store(first, Relaxed);
            Some(ptr::from_ref(new).cast_mut())
        });
        new
    }

    pub fn release(&self, object: &Pooled<T>) {
        object.claimed.store(false, SeqCst);
        self.idle.fetch_add(1, Relaxed);
    }

    /// The objects in use.
    pub fn claimed(&self) -> impl Iterator<Item = &'static Pooled<T>> {
        self.all().filter(|object| object.claimed.load(SeqCst))
    }

    fn all(&self) -> impl Iterator<Item = &'static Pooled<T>> {
        iter::successors(follow(&self.first), |object| follow(&object.next))
    }
}

/// The object that `link` points at.
#[inline]
pub fn follow<T>(link: &AtomicPtr<Pooled<T>>) -> Option<&'static Pooled<T>> {
    // SAFETY: a `Pooled` is made only by `claim`, which leaks it.
    unsafe { link.load(SeqCst).as_ref() }
}
