//! Hazard pointers, which keep a socket mapped while a thread uses it, for the price of two plain
//! stores.
//!
//! A thread names the socket in its [`Hazard`] and then checks that the descriptor still leads
//! there. A closer unlinks the descriptor and then reads every hazard. That needs a full fence on
//! both sides, and [`fences`] lets the closer pay for both.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, fence};
use std::{iter, ptr};

use rds_client::ipc::shm::fences;

use super::entry::Entry;
use super::pool::{Pool, Pooled, follow};

static HAZARDS: Pool<Hazard> = Pool::new();
/// The key whose destructor tells of a thread's exit, plus one.
static EXIT_KEY: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FIRST: Cell<Option<&'static Pooled<Hazard>>> = const { Cell::new(None) };
}

/// What one call is using.
#[derive(Default)]
pub struct Hazard {
    held: AtomicPtr<Pooled<Entry>>,
    /// The same thread's hazard for a call from a signal handler.
    inner: AtomicPtr<Pooled<Hazard>>,
}

impl Hazard {
    /// One of this thread's that holds nothing.
    #[inline]
    pub fn vacant() -> &'static Self {
        match FIRST.get() {
            Some(first) if first.is_vacant() => first,
            _ => Self::another(),
        }
    }

    #[cold]
    fn another() -> &'static Self {
        if let Some(vacant) = own().find(|hazard| hazard.is_vacant()) {
            return vacant;
        }
        let new = HAZARDS.claim();
        if let Some(last) = own().last() {
            last.inner.store(ptr::from_ref(new).cast_mut(), Relaxed);
        } else {
            FIRST.set(Some(new));
            if let Some(key) = EXIT_KEY.load(Relaxed).checked_sub(1) {
                // SAFETY: the key exists. Any value but null has its destructor run.
                unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
            }
        }
        new
    }

    #[inline]
    fn is_vacant(&self) -> bool {
        self.held.load(Relaxed).is_null()
    }

    /// The entry is safe to use if it is seen to be registered after this.
    #[inline]
    pub fn hold(&self, entry: &'static Pooled<Entry>) {
        self.held.store(ptr::from_ref(entry).cast_mut(), Relaxed);
        fences::light();
    }

    /// Lets go, and frees the socket if it was closed meanwhile.
    #[inline]
    pub fn release(&self) {
        if let Some(entry) = follow(&self.held) {
            self.held.store(ptr::null_mut(), Release);
            fences::light();
            free_if_retired(entry);
        }
    }
}

fn own() -> impl Iterator<Item = &'static Pooled<Hazard>> {
    iter::successors(FIRST.get(), |hazard| follow(&hazard.inner))
}

fn foreign() -> impl Iterator<Item = &'static Pooled<Hazard>> {
    HAZARDS.claimed().filter(|&hazard| !own().any(|mine| ptr::eq(mine, hazard)))
}

/// Frees a socket that has no descriptor left, unless a call still uses it. The entry may have
/// been freed or reused already.
#[inline]
pub fn free_if_retired(entry: &Pooled<Entry>) {
    #[cold]
    fn free_if_unused(entry: &Pooled<Entry>, retirement: u64) {
        if !held_here(entry) && !held_elsewhere(entry) {
            // SAFETY: every hazard has been read since the retirement.
            unsafe { Entry::free(entry, retirement) };
        }
    }
    if let Some(retirement) = entry.retirement() {
        free_if_unused(entry, retirement);
    }
}

/// Whether a call on this thread is using the entry.
fn held_here(entry: &Pooled<Entry>) -> bool {
    own().any(|hazard| ptr::eq(hazard.held.load(Relaxed), entry))
}

/// Whether a call on another thread may be. Unlink it first.
pub fn held_elsewhere(entry: &Pooled<Entry>) -> bool {
    fence(SeqCst);
    if foreign().next().is_none() {
        return false;
    }
    fences::heavy();
    foreign().any(|hazard| ptr::eq(hazard.held.load(Acquire), entry))
}

/// Ends this thread's innermost call, which will not return.
pub fn abandon_call() {
    if let Some(hazard) = own().filter(|hazard| !hazard.is_vacant()).last() {
        hazard.release();
    }
}

/// In a `fork` child, where the other threads are gone.
pub fn forget_other_threads() {
    foreign().for_each(give_back);
}

fn give_back(hazard: &Pooled<Hazard>) {
    hazard.release();
    hazard.inner.store(ptr::null_mut(), Relaxed);
    HAZARDS.release(hazard);
}

/// Call once, early: glibc allocates for all but the first keys.
pub fn watch_for_thread_exit() {
    extern "C" fn on_exit(_: *mut c_void) {
        let mut next = FIRST.take();
        while let Some(hazard) = next {
            next = follow(&hazard.inner);
            give_back(hazard);
        }
    }
    let mut key = 0;
    // SAFETY: `key` is a valid place for the result.
    if unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) } == 0 {
        EXIT_KEY.store(key + 1, Relaxed);
    }
}
