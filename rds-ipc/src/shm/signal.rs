//! How each side wakes the other, and only when it must.
//!
//! Every handshake here has the same shape on both sides: store, full fence, load what the other
//! side stores. At least one side then sees the other, so no wake-up is lost. The system calls are
//! the caller's, which lets loom check the rest.

use rustix::net::SocketAddrUnix;

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, fence};

/// Bytes in a write blocker, which released names call a plug: a datagram from the client that the
/// daemon leaves unread, so that it fills the descriptor's send buffer. One makes the application's
/// descriptor unwritable, and a second still fits.
pub const PLUG_LEN: usize = 1024;
/// Tokens that may wait in a descriptor. Linux queues ten datagrams by default.
pub const MAX_TOKENS: u32 = 8;

/// The abstract address of the daemon's socket for one RDS socket.
pub fn doorbell_address(name: u64) -> rustix::io::Result<SocketAddrUnix> {
    let mut text = *b"rdsd-0000000000000000";
    for (index, digit) in text[5..].iter_mut().enumerate() {
        *digit = b"0123456789abcdef"[(name >> (60 - 4 * index)) as usize & 15];
    }
    SocketAddrUnix::new_abstract_name(&text)
}

/// The client wakes a daemon that has stopped polling its socket. It rings by sending a datagram
/// from its descriptor to the socket at [`doorbell_address`].
#[derive(Clone, Copy, Debug)]
pub struct Doorbell<'a> {
    /// The daemon's word: odd while it does not watch.
    pub parked: &'a AtomicU32,
    /// The client's word: the value of `parked` that it last rang for.
    pub rung: &'a AtomicU32,
}

impl Doorbell<'_> {
    /// Client, after publishing work: calls `ring` if it is needed. `ring` says if it is heard.
    #[inline]
    pub fn notify(self, ring: impl FnOnce() -> bool) {
        fence(SeqCst);
        self.notify_after_exchange(ring);
    }

    /// The same, for work that a `SeqCst` exchange published. That serves as the fence.
    #[inline]
    pub fn notify_after_exchange(self, ring: impl FnOnce() -> bool) {
        let parked = self.parked.load(SeqCst);
        if parked % 2 == 1 && self.rung.load(Relaxed) != parked && ring() {
            self.rung.store(parked, Relaxed);
        }
    }

    /// Daemon: parks the socket, that is, stops watching it, unless `has_work` turns out true.
    /// Returns whether it stopped.
    pub fn park(self, has_work: impl FnOnce() -> bool) -> bool {
        self.parked.store(self.parked.load(Relaxed).wrapping_add(1) | 1, Relaxed);
        fence(SeqCst);
        let busy = has_work();
        if busy {
            self.watch();
        }
        !busy
    }

    /// Daemon: watches again.
    pub fn watch(self) {
        self.parked.store(self.parked.load(Relaxed).wrapping_add(1) & !1, Relaxed);
    }
}

/// The daemon wakes threads that are blocked in a call.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The daemon's word, which is the futex.
    pub count: &'a AtomicU32,
    /// The client's word: set by each sleeper, cleared by the daemon.
    pub sleeper: &'a AtomicU32,
}

impl Progress<'_> {
    /// Client, before looking at the queues: the value to sleep on if they have no message or no
    /// room.
    #[inline]
    pub fn observe(self) -> u32 {
        // Acquires the release in `advance`.
        self.count.load(Acquire)
    }

    /// Client, just before the futex call, which compares the count once more.
    pub fn announce_sleep(self) {
        self.sleeper.store(1, Relaxed);
        fence(SeqCst);
    }

    /// Daemon, after publishing: returns whether the futex must be woken.
    #[inline]
    pub fn advance(self) -> bool {
        let raise = || self.count.store(self.count.load(Relaxed).wrapping_add(1), Release);
        raise();
        fence(SeqCst);
        let announced = self.sleeper.load(Relaxed) != 0 && self.sleeper.swap(0, SeqCst) != 0;
        if announced {
            // The sleeper may have seen the new count already, and not be in the kernel yet. It
            // must not sleep on that count now that its word is cleared.
            raise();
        }
        announced
    }
}

/// The application's descriptor is readable while empty datagrams, the tokens, wait in it.
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a> {
    /// The daemon's count, raised before it sends.
    pub sent: &'a AtomicU32,
    /// The client's count.
    pub taken: &'a AtomicU32,
}

/// What the reader must do next about its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settling {
    /// The descriptor is readable only if there is something to read.
    Done,
    /// A token is announced and has not arrived or been withdrawn yet: try again.
    InFlight,
    /// There is more to read, and the token for it may have been drained or never sent.
    NeedToken,
}

impl Tokens<'_> {
    /// Tokens announced and not drained.
    #[inline]
    pub fn outstanding(self) -> u32 {
        self.sent.load(Acquire).wrapping_sub(self.taken.load(Relaxed))
    }

    /// Daemon, after publishing: calls `send` if there is still something to read.
    pub fn offer(self, is_readable: impl FnOnce() -> bool, send: impl FnOnce() -> bool) {
        fence(SeqCst);
        let (sent, taken) = (self.sent.load(Relaxed), self.taken.load(Relaxed));
        let before = match sent.wrapping_sub(taken) {
            ..MAX_TOKENS => sent,
            MAX_TOKENS => return,
            // The client wrote off a token that was then withdrawn.
            _ => taken,
        };
        self.sent.store(before.wrapping_add(1), Release);
        fence(SeqCst);
        if !(is_readable() && send()) {
            self.sent.store(before, Release);
        }
    }

    /// Client, holding the receive lock, after the queue seemed empty. `drain` reads at most the
    /// given number of tokens, and returns how many it got.
    #[inline]
    pub fn settle(
        self,
        is_readable: impl Fn() -> bool,
        drain: impl FnOnce(u32) -> u32,
    ) -> Settling {
        fence(SeqCst);
        let outstanding = self.outstanding();
        if outstanding == 0 || is_readable() {
            return Settling::Done;
        }
        let drained = drain(outstanding.min(MAX_TOKENS));
        self.taken.store(self.taken.load(Relaxed).wrapping_add(drained), Relaxed);
        fence(SeqCst);
        match (is_readable(), drained < outstanding) {
            (true, _) => Settling::NeedToken,
            (false, true) => Settling::InFlight,
            (false, false) => Settling::Done,
        }
    }

    /// Client: writes off, that is, stops expecting, tokens that a dead daemon announced, or that
    /// something else has read.
    pub fn write_off(self) {
        self.taken.store(self.sent.load(Relaxed), Relaxed);
    }

    /// Client, with a token in the descriptor: counts it again if it is one that was written off.
    /// Returns whether it was.
    pub fn reinstate(self) -> bool {
        let late = self.outstanding() == 0;
        if late {
            self.taken.store(self.taken.load(Relaxed).wrapping_sub(1), Relaxed);
        }
        late
    }
}
