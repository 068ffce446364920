//! Biased locking: a thread that takes a mutex time after time is let past it, with plain stores.
//!
//! That **owner** announces that it is inside, and then checks that the bias is still granted.
//! Whoever takes the mutex withdraws the grant, and then waits until the owner is not inside. That
//! needs a full fence on both sides, and [`fences`] lets the second side pay for both.
//!
//! The first owner stays the only one. A thread that lost the bias at the wrong moment may still
//! store to `inside`, however much later, and so nobody else can ever use that word.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use libc::{FUTEX_OWNER_DIED, FUTEX_TID_MASK};

use super::fences;
use super::thread::{Pending, Thread};

/// In `owner`: every library that has mapped the lock knows of the bias.
const ALLOWED: u64 = 1;
/// In `owner`: the rest is the owner's name. Otherwise it is the nickname of the latest locker.
const CLAIMED: u64 = 2;
/// In `owner`: the owner may enter.
const GRANTED: u64 = 4;
const FLAGS: u64 = ALLOWED | CLAIMED | GRANTED;

/// A thread is granted the bias after taking the mutex this many times in a row. Each revocation by
/// another thread doubles that, and once it is beyond a `u16` there are no more grants.
const STREAK: u32 = 256;
/// How often to yield for an owner that is inside, before sleeping instead.
const YIELDS: usize = 100;
pub(super) const NAP: Duration = Duration::from_micros(200);

/// All zeros is a lock that is never biased, as the first release made them.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Bias {
    owner: AtomicU64,
    /// The owner's thread id while it is inside, or `FUTEX_OWNER_DIED` if it has died there.
    inside: AtomicU32,
    /// Guarded by the mutex, as `revocations` is.
    streak: AtomicU16,
    revocations: AtomicU16,
}

impl Bias {
    pub(super) fn allow(&self) {
        self.owner.store(ALLOWED, Relaxed);
    }

    /// Ends the bias for good, without the mutex. Returns whether it was granted, in which case
    /// [`Self::is_entered`] can be believed only after [`fences::STORE_DELAY`].
    pub(super) fn forbid(&self) -> bool {
        self.owner.fetch_and(!ALLOWED, SeqCst) & GRANTED != 0
    }

    pub(super) fn is_entered(&self) -> bool {
        self.inside.load(Acquire) & FUTEX_TID_MASK != 0
    }

    /// Whether this very thread is inside, beneath a signal handler.
    #[inline]
    pub(super) fn is_entered_by(&self, thread: Thread) -> bool {
        self.inside.load(Relaxed) == thread.id() && self.owner.load(Relaxed) & !FLAGS == thread.name
    }

    /// The owner's way in. Pass the result to [`Self::leave`].
    #[inline(always)]
    pub(super) fn enter(&self) -> Option<Pending> {
        let thread = Thread::current()?;
        let (pending, is_granted) =
            (thread.pending(), || self.owner.load(Acquire) == thread.name | FLAGS);
        if !is_granted() || self.inside.load(Relaxed) != 0 || !pending.is_free() {
            return None;
        }
        pending.watch(&self.inside);
        self.inside.store(thread.id(), Relaxed);
        fences::light();
        if is_granted() {
            return Some(pending);
        }
        self.leave(pending);
        None
    }

    #[inline(always)]
    pub(super) fn leave(&self, pending: Pending) {
        // Releases what the owner did to whoever waits in `revoke`.
        self.inside.store(0, Release);
        pending.clear();
    }

    /// For one who has just taken the mutex: keeps the owner out. Returns whether that died inside,
    /// or `None` if it is there now and the caller may not wait.
    ///
    /// `inherited` says that the last holder of the mutex died, perhaps halfway through this.
    #[inline]
    pub(super) fn revoke(&self, inherited: bool, may_wait: bool) -> Option<bool> {
        let owner = self.owner.load(Relaxed);
        if owner & CLAIMED == 0 {
            return Some(false);
        }
        if owner & GRANTED != 0 || inherited {
            self.withdraw(owner & !FLAGS);
        }
        if self.inside.load(Acquire) == 0 { Some(false) } else { self.await_owner(may_wait) }
    }

    #[cold]
    fn withdraw(&self, owner: u64) {
        self.owner.fetch_and(!GRANTED, SeqCst);
        fence(SeqCst);
        if Thread::current().is_some_and(|thread| thread.name == owner) {
            return;
        }
        self.revocations.store(self.revocations.load(Relaxed).saturating_add(1), Relaxed);
        self.streak.store(0, Relaxed);
        if Thread::is_sibling(owner) { fences::heavy() } else { fences::sleep(fences::STORE_DELAY) }
    }

    #[cold]
    fn await_owner(&self, may_wait: bool) -> Option<bool> {
        let mut yields = 0..YIELDS;
        while self.is_entered() {
            may_wait.then_some(())?;
            match yields.next() {
                Some(_) => rustix::thread::sched_yield(),
                None => fences::sleep(NAP),
            }
        }
        Some(self.inside.compare_exchange(FUTEX_OWNER_DIED, 0, Acquire, Relaxed).is_ok())
    }

    /// For the holder of the mutex: counts this turn, and says whether it has earned the bias.
    /// If so, call [`Self::grant`] at the end of the turn.
    #[inline]
    pub(super) fn count(&self, identify: impl FnOnce() -> Option<Thread>) -> bool {
        let owner = self.owner.load(Relaxed);
        let own = match owner & (ALLOWED | CLAIMED) {
            ALLOWED => Thread::nickname(),
            0 | CLAIMED => return false,
            _ => Thread::current().map_or(0, |thread| thread.name),
        };
        if owner & !FLAGS != own {
            self.streak.store(0, Relaxed);
            if owner & CLAIMED == 0 {
                // Only `forbid` can have changed it meanwhile.
                let _ = self.owner.compare_exchange(owner, own | ALLOWED, Relaxed, Relaxed);
            }
            return false;
        }
        let streak = self.streak.load(Relaxed).saturating_add(1);
        self.streak.store(streak, Relaxed);
        u32::from(streak) >= STREAK << self.revocations.load(Relaxed).min(8)
            && (owner & CLAIMED != 0 || self.claim(owner, Thread::current().or_else(identify)))
    }

    #[cold]
    fn claim(&self, owner: u64, thread: Option<Thread>) -> bool {
        let claimed = thread.map_or(0, |thread| thread.name | ALLOWED | CLAIMED);
        self.owner.compare_exchange(owner, claimed, Relaxed, Relaxed).is_ok() && claimed != 0
    }

    pub(super) fn grant(&self) {
        self.owner.fetch_or(GRANTED, SeqCst);
    }
}
