//! A lock between the threads and processes that share a socket. The daemon never takes it.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// A process-shared `pthread` mutex that survives its holder's death.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: the C library synchronises all access.
unsafe impl Sync for RobustMutex {}

/// Holds a [`RobustMutex`].
#[derive(Debug)]
pub struct RobustGuard<'a> {
    mutex: &'a RobustMutex,
    /// The previous holder died, perhaps halfway through a change.
    pub inherited: bool,
    same_thread: PhantomData<*const ()>,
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

    /// `None` if this thread holds it already, as a signal handler's thread may.
    #[inline]
    pub fn lock(&self) -> Option<RobustGuard<'_>> {
        // SAFETY: the socket's creator initialised it.
        self.guard(unsafe { libc::pthread_mutex_lock(self.0.get()) })
    }

    /// `None` if any thread holds it.
    pub(crate) fn try_lock(&self) -> Option<RobustGuard<'_>> {
        // SAFETY: the socket's creator initialised it.
        self.guard(unsafe { libc::pthread_mutex_trylock(self.0.get()) })
    }

    /// `outcome` is what the call that tried to lock it returned.
    #[inline]
    fn guard(&self, outcome: libc::c_int) -> Option<RobustGuard<'_>> {
        let inherited = match outcome {
            0 => false,
            libc::EOWNERDEAD => {
                // SAFETY: this thread now holds it.
                unsafe { libc::pthread_mutex_consistent(self.0.get()) };
                true
            }
            _ => return None,
        };
        Some(RobustGuard { mutex: self, inherited, same_thread: PhantomData })
    }
}

impl Drop for RobustGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread locked it.
        unsafe { libc::pthread_mutex_unlock(self.mutex.0.get()) };
    }
}
