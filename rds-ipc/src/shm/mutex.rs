//! A lock between the threads and processes that share a socket. The daemon never takes it.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::bias::{Bias, Inside};
use super::thread::Thread;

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
    _held: Held<'a>,
    /// The previous holder died, perhaps halfway through a change.
    pub inherited: bool,
    same_thread: PhantomData<*const ()>,
}

#[derive(Debug)]
enum Held<'a> {
    Biased { _inside: Inside<'a> },
    Locked(Locked<'a>),
}

/// Holds the `pthread` mutex itself.
#[derive(Debug)]
struct Locked<'a> {
    mutex: &'a RobustMutex,
    earns_bias: bool,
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
        self.acquire(libc::pthread_mutex_lock, true)
    }

    /// The same, for a holder that neither waits nor takes any other robust lock meanwhile. Only
    /// then would its death be noticed under the bias.
    #[inline(always)]
    pub(crate) fn lock_briefly(&self) -> Option<RobustGuard<'_>> {
        match self.1.enter() {
            Some(_inside) => Some(RobustGuard::new(Held::Biased { _inside }, false)),
            None => self.lock_and_count(),
        }
    }

    #[inline(never)]
    fn lock_and_count(&self) -> Option<RobustGuard<'_>> {
        let mut guard = self.lock()?;
        if let Held::Locked(locked) = &mut guard._held {
            // SAFETY: this thread has just locked it.
            locked.earns_bias = self.1.count(|| unsafe { Thread::identify(self.0.get()) });
        }
        Some(guard)
    }

    /// `None` if any thread holds it.
    pub(crate) fn try_lock(&self) -> Option<RobustGuard<'_>> {
        self.acquire(libc::pthread_mutex_trylock, false)
    }

    #[inline]
    fn acquire(
        &self,
        lock: unsafe extern "C" fn(*mut libc::pthread_mutex_t) -> libc::c_int,
        may_wait: bool,
    ) -> Option<RobustGuard<'_>> {
        let thread = Thread::current();
        if thread.is_some_and(|thread| self.1.is_entered_by(thread)) {
            return None;
        }
        let _pending = thread.map(Thread::save_pending);
        // SAFETY: the socket's creator initialised it.
        let inherited = match unsafe { lock(self.0.get()) } {
            0 => false,
            libc::EOWNERDEAD => {
                // SAFETY: this thread now holds it.
                unsafe { libc::pthread_mutex_consistent(self.0.get()) };
                true
            }
            _ => return None,
        };
        let locked = Locked { mutex: self, earns_bias: false };
        let owner_died = self.1.revoke(inherited, may_wait)?;
        Some(RobustGuard::new(Held::Locked(locked), inherited || owner_died))
    }
}

impl<'a> RobustGuard<'a> {
    #[inline(always)]
    fn new(held: Held<'a>, inherited: bool) -> Self {
        Self { _held: held, inherited, same_thread: PhantomData }
    }
}

impl Drop for Locked<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        let _pending = Thread::current().map(Thread::save_pending);
        if self.earns_bias {
            self.mutex.1.grant();
        }
        // SAFETY: this thread locked it.
        unsafe { libc::pthread_mutex_unlock(self.mutex.0.get()) };
    }
}
