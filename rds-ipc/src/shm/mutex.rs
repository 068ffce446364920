//! A lock between the threads and processes that share a socket. The daemon never takes it.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

use super::bias::{Bias, NAP};
use super::fences;
use super::thread::{Pending, Thread};

/// A process-shared `pthread` mutex that survives its holder's death. A thread that takes it
/// briefly, time after time, comes to do so without an atomic instruction.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>, Bias);

const _: () = assert!(size_of::<RobustMutex>() == 64);

// SAFETY: the C library synchronises all access.
unsafe impl Sync for RobustMutex {}

/// Holds a [`RobustMutex`].
#[derive(Debug)]
pub struct RobustGuard<'a> {
    mutex: &'a RobustMutex,
    /// It is held by the bias. This also keeps the guard on its thread.
    biased: Option<Pending>,
    earns_bias: bool,
    /// The previous holder died, perhaps halfway through a change.
    pub inherited: bool,
}

impl RobustMutex {
    /// Prepares a mutex that nobody else can see yet.
    pub(crate) fn init(&self) {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised before use, and the mutex is not shared yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutexattr_settype(attributes, libc::PTHREAD_MUTEX_ERRORCHECK);
            libc::pthread_mutex_init(self.0.get(), attributes);
            libc::pthread_mutexattr_destroy(attributes);
        }
    }

    /// Lets it be biased, until [`RobustMutex::forbid_bias`].
    pub(crate) fn allow_bias(&self) {
        self.1.allow();
    }

    /// For the daemon, before a library that may know nothing of the bias maps the lock. That must
    /// wait until [`RobustMutex::is_held_by_bias`] is false. If this returns true, it must first
    /// wait for [`STORE_DELAY`](super::fences::STORE_DELAY).
    pub fn forbid_bias(&self) -> bool {
        self.1.forbid()
    }

    /// Whether a thread holds it without having locked the `pthread` mutex.
    pub fn is_held_by_bias(&self) -> bool {
        self.1.is_entered()
    }

    /// `None` if this thread holds it already, as a signal handler's thread may.
    #[inline]
    pub fn lock(&self) -> Option<RobustGuard<'_>> {
        let inherited = self.acquire(true)?;
        Some(RobustGuard { mutex: self, biased: None, earns_bias: false, inherited })
    }

    /// The same, for a holder that takes no other robust lock meanwhile. Under the bias, that would
    /// keep its death from being noticed.
    // The guard is put together here, from scalars, so that it stays in registers.
    #[inline(always)]
    pub(crate) fn lock_briefly(&self) -> Option<RobustGuard<'_>> {
        let biased = self.1.enter();
        let (inherited, earns_bias) =
            if biased.is_some() { (false, false) } else { self.acquire_and_count()? };
        Some(RobustGuard { mutex: self, biased, earns_bias, inherited })
    }

    /// `None` if any thread holds it.
    pub(crate) fn try_lock(&self) -> Option<RobustGuard<'_>> {
        let inherited = self.acquire(false)?;
        Some(RobustGuard { mutex: self, biased: None, earns_bias: false, inherited })
    }

    #[inline(never)]
    fn acquire_and_count(&self) -> Option<(bool, bool)> {
        let inherited = self.acquire(true)?;
        // SAFETY: this thread has just locked it.
        Some((inherited, self.1.count(|| unsafe { Thread::identify(self.0.get()) })))
    }

    /// Locks the `pthread` mutex, and keeps the bias's owner out. Returns whether a holder has died.
    #[inline]
    fn acquire(&self, may_wait: bool) -> Option<bool> {
        if Thread::current().is_some_and(|thread| self.1.is_entered_by(thread)) {
            return None;
        }
        let outcome = match Thread::current().is_none_or(|thread| thread.pending().is_free()) {
            // SAFETY: the socket's creator initialised it.
            true if may_wait => unsafe { libc::pthread_mutex_lock(self.0.get()) },
            _ => self.poll(may_wait),
        };
        let inherited = match outcome {
            0 => false,
            libc::EOWNERDEAD => {
                // SAFETY: this thread now holds it.
                unsafe { libc::pthread_mutex_consistent(self.0.get()) };
                true
            }
            _ => return None,
        };
        let owner_died = self.1.revoke(inherited, may_wait);
        if owner_died.is_none() {
            self.release(false);
        }
        Some(owner_died? || inherited)
    }

    /// Locks it without sleeping in the C library. A signal handler must not, if the call beneath it
    /// holds a bias: the kernel would then not report the thread's death there.
    #[cold]
    fn poll(&self, may_wait: bool) -> libc::c_int {
        loop {
            // SAFETY: the socket's creator initialised it.
            match Thread::keeping_pending(|| unsafe { libc::pthread_mutex_trylock(self.0.get()) }) {
                libc::EBUSY if may_wait => fences::sleep(NAP),
                outcome => return outcome,
            }
        }
    }

    #[inline(never)]
    fn release(&self, earns_bias: bool) {
        if earns_bias {
            self.1.grant();
        }
        // SAFETY: this thread locked it.
        Thread::keeping_pending(|| unsafe { libc::pthread_mutex_unlock(self.0.get()) });
    }
}

impl Drop for RobustGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.biased {
            Some(pending) => self.mutex.1.leave(pending),
            None => self.mutex.release(self.earns_bias),
        }
    }
}
