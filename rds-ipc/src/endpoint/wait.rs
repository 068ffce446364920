//! Sleeping, and waking the daemon. System calls are made directly, never through libc, whose
//! functions the preload library replaces.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::thread::futex;
use rustix::time::{ClockId, clock_gettime};

use super::Endpoint;
use crate::Spinner;
use crate::shm::atomic::Ordering::{Relaxed, SeqCst};
use crate::shm::atomic::{AtomicU32, AtomicU64};
use crate::shm::signal::{self, PLUG_LEN};
use crate::shm::{ClientDoorbell, ClientProgress, ReadOnly};

/// Waits, for at most a time, while a shared futex has a value. No lock is held meanwhile.
pub type FutexWait = fn(&ReadOnly<AtomicU32>, u32, Option<&futex::Timespec>) -> Result<(), Errno>;

/// A [`FutexWait`] whose type lets it store to the word, for [`Endpoint::sleep_with`].
pub type Sleep = fn(&AtomicU32, u32, Option<&futex::Timespec>) -> Result<(), Errno>;

/// Reads `CLOCK_MONOTONIC`, or what stands in for it in a simulation.
pub type MonotonicClock = fn() -> Duration;

pub(super) fn host_clock() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// How a blocked call sleeps.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sleeper {
    /// On the daemon's word, until the daemon wakes it.
    Futex(FutexWait),
    /// On a copy of that word, for a short time.
    Polling(Sleep),
}

impl Default for Sleeper {
    /// Without a timeout the kernel restarts this under `SA_RESTART`, as it would a socket call.
    fn default() -> Self {
        Self::Futex(ReadOnly::wait)
    }
}

impl Sleeper {
    const POLL_INTERVAL: Duration = Duration::from_millis(1);

    fn sleep(
        self,
        progress: ClientProgress<'_>,
        seen: u32,
        timeout: Option<Duration>,
    ) -> Result<(), Errno> {
        let timespec = |timeout: Duration| futex::Timespec::try_from(timeout).ok();
        match self {
            Self::Futex(wait) => {
                progress.announce_sleep();
                wait(progress.count(), seen, timeout.and_then(timespec).as_ref())
            }
            Self::Polling(sleep) => {
                let timeout = timeout.unwrap_or(Duration::MAX).min(Self::POLL_INTERVAL);
                sleep(&progress.observe().into(), seen, timespec(timeout).as_ref())
            }
        }
    }
}

/// Runs `work` with thread cancellation off. Closing a file is a cancellation point, and a C
/// program's thread must not end holding a lock.
#[allow(unsafe_code)]
pub(super) fn uncancellable<R>(work: impl FnOnce() -> R) -> R {
    const PTHREAD_CANCEL_DISABLE: i32 = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: i32, before: &mut i32) -> i32;
    }
    let mut before = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before);
    let result = work();
    pthread_setcancelstate(before, &mut 0);
    result
}

/// Whether a call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocking {
    /// Never.
    No,
    /// Up to the socket's timeout.
    Yes,
    /// The same, unless the descriptor has `O_NONBLOCK`. That is looked up only when it matters.
    AsDescriptor,
    /// Up to the socket's timeout, unless the descriptor has been closed. A call that has begun to
    /// wait goes on this way, whatever becomes of `O_NONBLOCK`.
    WhileOpen,
}

impl Blocking {
    pub(super) fn allows_waiting(&mut self, fd: BorrowedFd<'_>) -> bool {
        if matches!(self, Self::AsDescriptor | Self::WhileOpen) {
            let blocks = |f: OFlags| *self == Self::WhileOpen || !f.contains(OFlags::NONBLOCK);
            let waits = rustix::fs::fcntl_getfl(fd).is_ok_and(blocks);
            *self = if waits { Self::WhileOpen } else { Self::No };
        }
        *self != Self::No
    }
}

/// Why a wait ended without progress.
#[derive(Clone, Copy, Debug)]
pub(super) enum WaitError {
    TimedOut,
    Interrupted,
}

/// The end of a call's time, which starts to run at its first wait.
#[derive(Debug)]
pub(super) enum Deadline<'a> {
    /// Nanoseconds, or zero for no limit.
    Option(&'a AtomicU64),
    At(Option<Instant>),
}

impl Deadline<'_> {
    fn get(&mut self, now: Instant) -> Option<Instant> {
        let end = match self {
            Self::At(end) => *end,
            Self::Option(option) => match option.load(Relaxed) {
                0 => None,
                nanos => now.checked_add(Duration::from_nanos(nanos)),
            },
        };
        *self = Self::At(end);
        end
    }
}

impl Endpoint {
    #[inline]
    pub(super) fn send_progress(&self) -> ClientProgress<'_> {
        ClientProgress::new(self.daemon.send_progress(), &self.client.send_sleeper)
    }

    #[inline]
    pub(super) fn receive_progress(&self) -> ClientProgress<'_> {
        ClientProgress::new(self.daemon.receive_progress(), &self.client.receive_sleeper)
    }

    /// Waits until `progress` differs from `seen`, or sleeps once. It may return early.
    pub(super) fn wait(
        &self,
        progress: ClientProgress<'_>,
        seen: u32,
        spinner: &Spinner,
        deadline: &mut Deadline<'_>,
    ) -> Result<(), WaitError> {
        let start = Instant::now();
        let end = deadline.get(start);
        if end.is_some_and(|end| start >= end) {
            return Err(WaitError::TimedOut);
        }
        let budget = spinner.budget(Duration::from_nanos(self.table.spin().load(Relaxed)), start);
        if !budget.is_zero() {
            let mut now = start;
            while progress.observe() == seen && now - start < budget {
                now = spinner.yield_core(now);
            }
            let moved = progress.observe() != seen;
            spinner.record(moved);
            if moved {
                return Ok(());
            }
        }
        let left = end.map(|end| end.saturating_duration_since(Instant::now()));
        match self.sleeper.sleep(progress, seen, left) {
            Err(Errno::INTR) => Err(WaitError::Interrupted),
            _ => Ok(()),
        }
    }

    /// Makes sure that the daemon will look at this socket.
    #[inline(always)]
    pub(super) fn notify(&self, fd: BorrowedFd<'_>) {
        self.doorbell().notify(|| self.ring_doorbell(fd));
    }

    #[inline(always)]
    pub(super) fn doorbell(&self) -> ClientDoorbell<'_> {
        ClientDoorbell::new(self.daemon.parked(), &self.client.rung)
    }

    #[cold]
    pub(super) fn ring_doorbell(&self, fd: BorrowedFd<'_>) -> bool {
        // If its queue is full the daemon will wake anyway, and a new daemon looks at every socket.
        matches!(self.send_ring(fd), Ok(()) | Err(Errno::AGAIN | Errno::CONNREFUSED))
    }

    pub(super) fn send_ring(&self, fd: BorrowedFd<'_>) -> Result<(), Errno> {
        // The daemon leaves a write blocker unread, and so cannot see a datagram behind it. A new
        // blocker, with a new number, makes it read the old one.
        if self.has_write_blocker() {
            self.send_write_blocker(fd)
        } else {
            self.send_to_doorbell(fd, &[])
        }
    }

    pub(super) fn has_write_blocker(&self) -> bool {
        self.client.plug.load(SeqCst) != self.daemon.unplugged().load(SeqCst)
    }

    /// Sends a write blocker, which makes the descriptor unwritable until the daemon sees the
    /// condition in the client's page.
    pub(super) fn block_writes(&self, fd: BorrowedFd<'_>) {
        if self.has_write_blocker() {
            self.notify(fd);
        } else {
            // Without a daemon the descriptor stays writable, and callers are refused again.
            let _ = self.send_write_blocker(fd);
        }
    }

    fn send_write_blocker(&self, fd: BorrowedFd<'_>) -> Result<(), Errno> {
        let before = self.client.plug.fetch_add(1, SeqCst);
        let number = before.wrapping_add(1);
        let mut blocker = [0; PLUG_LEN];
        blocker[..4].copy_from_slice(&number.to_ne_bytes());
        self.send_to_doorbell(fd, &blocker).inspect_err(|_| {
            let _ = self.client.plug.compare_exchange(number, before, SeqCst, SeqCst);
        })
    }

    fn send_to_doorbell(&self, fd: BorrowedFd<'_>, bytes: &[u8]) -> Result<(), Errno> {
        let to = signal::doorbell_address(self.daemon.doorbell().load(SeqCst))?;
        rustix::net::sendto(fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &to).map(drop)
    }
}
