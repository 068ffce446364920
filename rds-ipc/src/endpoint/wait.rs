//! Sleeping, and waking the daemon. System calls are made directly, never through libc, whose
//! functions the preload library replaces.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::thread::futex;

use super::Endpoint;
use crate::Spinner;
use crate::shm::atomic::AtomicU64;
use crate::shm::atomic::Ordering::{Relaxed, SeqCst};
use crate::shm::signal::{self, Doorbell, PLUG_LEN, Progress};

/// Waits, for at most a time, while a shared futex has a value. No lock is held meanwhile.
pub type Sleep =
    fn(&std::sync::atomic::AtomicU32, u32, Option<&futex::Timespec>) -> Result<(), Errno>;

/// Without a timeout the kernel restarts this under `SA_RESTART`, as it would a socket call.
pub(super) const PLAIN_SLEEP: Sleep =
    |word, seen, timeout| futex::wait(word, futex::Flags::empty(), seen, timeout);

/// Closing a file is a cancellation point, and a C program's thread must not end holding a lock.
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
pub(super) enum Halt {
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
    pub(super) fn send_progress(&self) -> Progress<'_> {
        Progress { count: &self.daemon.send_progress, sleeper: &self.client.send_sleeper }
    }

    #[inline]
    pub(super) fn receive_progress(&self) -> Progress<'_> {
        Progress { count: &self.daemon.receive_progress, sleeper: &self.client.receive_sleeper }
    }

    /// Waits until `progress` differs from `seen`, or a little less.
    pub(super) fn wait(
        &self,
        progress: Progress<'_>,
        seen: u32,
        spinner: &Spinner,
        deadline: &mut Deadline<'_>,
    ) -> Result<(), Halt> {
        let start = Instant::now();
        let end = deadline.get(start);
        if end.is_some_and(|end| start >= end) {
            return Err(Halt::TimedOut);
        }
        let budget = spinner.budget(Duration::from_nanos(self.table.spin.load(Relaxed)), start);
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
        let left =
            end.and_then(|end| end.saturating_duration_since(Instant::now()).try_into().ok());
        progress.announce_sleep();
        match (self.sleep)(progress.count, seen, left.as_ref()) {
            Err(Errno::INTR) => Err(Halt::Interrupted),
            _ => Ok(()),
        }
    }

    /// Makes sure that the daemon will look at this socket.
    #[inline(always)]
    pub(super) fn notify(&self, fd: BorrowedFd<'_>) {
        self.doorbell().notify(|| self.ring(fd));
    }

    #[inline(always)]
    pub(super) fn doorbell(&self) -> Doorbell<'_> {
        Doorbell { parked: &self.daemon.parked, rung: &self.client.rung }
    }

    #[cold]
    pub(super) fn ring(&self, fd: BorrowedFd<'_>) -> bool {
        // The daemon cannot read past a plug, so a new plug replaces it and serves as the bell.
        let sent = if self.is_plugged() { self.send_plug(fd) } else { self.post(fd, &[]) };
        // With a full queue the daemon has a bell already, and a new daemon looks at every socket.
        matches!(sent, Ok(()) | Err(Errno::AGAIN | Errno::CONNREFUSED))
    }

    pub(super) fn is_plugged(&self) -> bool {
        self.client.plug.load(SeqCst) != self.daemon.unplugged.load(SeqCst)
    }

    /// Makes the descriptor unwritable until the daemon sees the condition in the client's page.
    pub(super) fn plug(&self, fd: BorrowedFd<'_>) {
        if self.is_plugged() {
            self.notify(fd);
        } else {
            // Without a daemon the descriptor stays writable, and callers are refused again.
            let _ = self.send_plug(fd);
        }
    }

    fn send_plug(&self, fd: BorrowedFd<'_>) -> Result<(), Errno> {
        let before = self.client.plug.fetch_add(1, SeqCst);
        let number = before.wrapping_add(1);
        let mut plug = [0; PLUG_LEN];
        plug[..4].copy_from_slice(&number.to_ne_bytes());
        self.post(fd, &plug).inspect_err(|_| {
            let _ = self.client.plug.compare_exchange(number, before, SeqCst, SeqCst);
        })
    }

    fn post(&self, fd: BorrowedFd<'_>, bytes: &[u8]) -> Result<(), Errno> {
        let to = signal::doorbell_address(self.daemon.doorbell.load(SeqCst))?;
        rustix::net::sendto(fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL, &to).map(drop)
    }
}
