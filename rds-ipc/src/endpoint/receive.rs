//! Receiving, and keeping the descriptor readable exactly while there is something to read.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::net::RecvFlags;
use rustix::time::Timespec;
use zerocopy::FromBytes;

use super::wait::{Blocking, Deadline, WaitError, host_clock};
use super::{Endpoint, Item, Received};
use crate::shm::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::shm::record::Incoming;
use crate::shm::signal::Settling;
use crate::shm::{ClientPage, ClientTokens, Head, ReadCursor};

/// How long a token may take from being announced to arriving, before it counts as lost.
const TOKEN_TIMEOUT: Duration = Duration::from_millis(200);

/// Why nothing was received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecvError {
    /// Nothing is queued.
    #[error("no message is waiting")]
    Empty,
    /// The timeout passed.
    #[error("the receive timed out")]
    TimedOut,
    /// A signal handler ran.
    #[error("the receive was interrupted")]
    Interrupted,
    /// The socket's shared memory was damaged.
    #[error("rdsd has cut this socket off; its log says why")]
    CutOff,
}

impl RecvError {
    /// What Linux's RDS would give.
    pub fn errno(self) -> i32 {
        match self {
            Self::Empty => libc::EAGAIN,
            Self::TimedOut => libc::ETIMEDOUT,
            Self::Interrupted => libc::EINTR,
            Self::CutOff => libc::ECONNABORTED,
        }
    }
}

impl From<WaitError> for RecvError {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => Self::TimedOut,
            WaitError::Interrupted => Self::Interrupted,
        }
    }
}

impl From<RecvError> for io::Error {
    fn from(error: RecvError) -> Self {
        match error {
            RecvError::CutOff => Self::new(io::ErrorKind::ConnectionAborted, error),
            _ => Self::from_raw_os_error(error.errno()),
        }
    }
}

/// The next item, and the cursor that consumes it.
struct Found<T> {
    item: T,
    read: ReadCursor,
    head: Head,
}

/// A record's prefix and payload, and the position after it.
pub(super) type Parts<'a> = (&'a Incoming, &'a [u8], u32);

impl Endpoint {
    /// Shows the next item to `take`, once, and consumes it unless `peek` is set.
    /// Other receivers on the socket wait while `take` runs.
    #[inline(always)]
    pub fn receive_item<R>(
        &self,
        socket: impl AsFd,
        blocking: Blocking,
        peek: bool,
        take: impl FnOnce(Item<'_>) -> R,
    ) -> Result<R, RecvError> {
        self.receive_as(Some, socket, blocking, peek, take)
    }

    /// As [`Endpoint::receive_item`], but it discards peer notices and completions, even with
    /// `peek`.
    #[inline(always)]
    pub fn receive<R>(
        &self,
        socket: impl AsFd,
        blocking: Blocking,
        peek: bool,
        take: impl FnOnce(Received<'_>) -> R,
    ) -> Result<R, RecvError> {
        self.receive_as(Received::of, socket, blocking, peek, take)
    }

    /// Items for which `convert` gives nothing are discarded. The others are valid only while the
    /// lock is held, so `take` must not be able to keep one: the callers' signatures see to that.
    // Inlined, with one call of `take`, so that neither item nor result is copied through memory.
    #[inline(always)]
    fn receive_as<'a, T, R>(
        &'a self,
        convert: impl Fn(Item<'a>) -> Option<T>,
        socket: impl AsFd,
        mut blocking: Blocking,
        peek: bool,
        take: impl FnOnce(T) -> R,
    ) -> Result<R, RecvError> {
        let mut deadline = Deadline::Option(&self.client.receive_timeout);
        loop {
            let seen = self.receive_progress().observe();
            let guard = self.client.receive_lock.lock().ok_or(RecvError::Interrupted)?;
            if let Some(Found { item, read, head }) = self.find(&convert, peek)? {
                let result = take(item);
                if !peek {
                    self.client.read.store(read.pack(), Release);
                    self.after_reading(&socket, head, read);
                }
                return Ok(result);
            }
            self.found_nothing(socket.as_fd())?;
            drop(guard);
            self.await_message(socket.as_fd(), &mut blocking, peek, seen, &mut deadline)?;
        }
    }

    /// The caller holds the receive lock for as long as it uses the item.
    #[inline(always)]
    fn find<'a, T>(
        &'a self,
        convert: &impl Fn(Item<'a>) -> Option<T>,
        peek: bool,
    ) -> Result<Option<Found<T>>, RecvError> {
        let mut read = ReadCursor::unpack(self.client.read.load(Relaxed));
        // Acquires the daemon's release of the records before it.
        let head = Head(self.daemon.receive_head().load(Acquire));
        let cleared = &self.client.congestion_cleared;
        if cleared.load(Relaxed) != 0 {
            let ports = if peek { cleared.load(SeqCst) } else { cleared.swap(0, SeqCst) };
            return Ok(convert(Item::CongestionCleared(ports)).map(|item| Found {
                item,
                read,
                head,
            }));
        }
        if self.has_used_operations() {
            while let Some((status, after)) = self.next_status(head, read.tail) {
                let item = convert(status);
                if item.is_none() || !peek {
                    self.set_status_cursor(after);
                }
                if let Some(item) = item {
                    return Ok(Some(Found { item, read, head }));
                }
            }
        }
        let mut cookie = 0;
        loop {
            let Some((prefix, payload, next)) = self.record_at(head, read.tail)? else {
                return Ok(None);
            };
            read = read.past(next, payload.len());
            if let Some(item) = Item::decode(prefix, payload, cookie).and_then(convert) {
                return Ok(Some(Found { item, read, head }));
            }
            // A cookie is consumed only together with its message.
            if prefix.kind == Incoming::COOKIE {
                cookie = prefix.time.get();
            } else {
                self.client.read.store(read.pack(), Release);
            }
        }
    }

    /// The record at a position. The caller uses it only until it stores a cursor beyond it.
    #[inline(always)]
    pub(super) fn record_at(&self, head: Head, at: u32) -> Result<Option<Parts<'_>>, RecvError> {
        let Some(record) = self.daemon.peek(head, at).map_err(|_| RecvError::CutOff)? else {
            return Ok(None);
        };
        // SAFETY: the daemon leaves the record alone until the stored cursor has passed it.
        let bytes = unsafe { record.bytes() };
        let (prefix, payload) = Incoming::ref_from_prefix(bytes).map_err(|_| RecvError::CutOff)?;
        Ok(Some((prefix, payload, record.next)))
    }

    /// The caller holds the receive lock.
    #[inline(always)]
    pub(super) fn after_reading(&self, socket: &impl AsFd, head: Head, mut read: ReadCursor) {
        if self.has_used_operations() {
            read = self.pass_spent_records(head, read);
        }
        if head.queued(read.tail) == 0 {
            self.settle_tokens(socket.as_fd(), self.waits_for_tokens);
        }
        // The fence in `settle_tokens` makes sure that the last read sees this flag.
        if self.daemon.congested().load(Relaxed) != 0 && self.daemon.is_relieved(read) {
            self.notify(socket.as_fd());
        }
    }

    /// The caller holds the receive lock.
    fn found_nothing(&self, fd: BorrowedFd<'_>) -> Result<(), RecvError> {
        if self.is_cut_off() {
            return Err(RecvError::CutOff);
        }
        let head = Head(self.daemon.receive_head().load(Acquire));
        self.after_reading(&fd, head, ReadCursor::unpack(self.client.read.load(Relaxed)));
        Ok(())
    }

    fn await_message(
        &self,
        fd: BorrowedFd<'_>,
        blocking: &mut Blocking,
        peek: bool,
        seen: u32,
        deadline: &mut Deadline<'_>,
    ) -> Result<(), RecvError> {
        // A reader that waited last time has probably just sent a request. The daemon gets the
        // core for that before the descriptor's flags are looked up.
        if *blocking == Blocking::AsDescriptor && self.client.blocking_reader.load(Relaxed) != 0 {
            let now = Instant::now();
            if self.table.spin().load(Relaxed) != 0 && self.receive_spinner.pays(now) {
                self.receive_spinner.yield_core(now);
            }
        }
        // The daemon delays the token for a reader that is blocked here, which will take the
        // message without polling.
        let waits = blocking.allows_waiting(fd);
        let blocked = u32::from(waits && !peek);
        if self.client.blocking_reader.load(Relaxed) != blocked {
            self.client.blocking_reader.store(blocked, Relaxed);
        }
        if !waits {
            return Err(RecvError::Empty);
        }
        self.wait(self.receive_progress(), seen, &self.receive_spinner, deadline).map_err(|error| {
            self.client.blocking_reader.store(0, Relaxed);
            error.into()
        })
    }

    /// The payload of all the messages that are queued. While a message is being shown to a
    /// receiver, it still counts.
    pub fn unread_bytes(&self) -> usize {
        self.daemon.unread(ReadCursor::unpack(self.client.read.load(Acquire))).0 as usize
    }

    /// Whether a receive would return at once.
    pub fn is_readable(&self) -> bool {
        let tail = ReadCursor::unpack(self.client.read.load(Relaxed)).tail;
        Head(self.daemon.receive_head().load(Acquire)).queued(tail) != 0
            || self.client.congestion_cleared.load(Relaxed) != 0
            || self.client.cookies_waiting() != 0
            || self.is_cut_off()
    }

    /// Drains the descriptor's tokens if there is nothing to read. Returns false if one is still on
    /// its way, which it waits for if it `may_wait`. The caller holds the receive lock.
    pub(super) fn settle_tokens(&self, fd: BorrowedFd<'_>, may_wait: bool) -> bool {
        let tokens = ClientTokens::new(self.daemon.tokens_sent(), &self.client.tokens_taken);
        if self.written_off.load(Relaxed) != 0 {
            self.look_for_late_token(fd, tokens);
        }
        loop {
            match tokens.settle(|| self.is_readable(), |most| self.drain_tokens(fd, most)) {
                Settling::Done => break,
                Settling::InFlight => match self.token_delay() {
                    delay if delay > TOKEN_TIMEOUT => {
                        tokens.write_off();
                        self.written_off.store(self.daemon.doorbell().load(SeqCst), Relaxed);
                    }
                    _ if !may_wait => return false,
                    delay if delay > Duration::from_millis(1) => {
                        let _ =
                            rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: 200_000 });
                    }
                    _ => rustix::thread::sched_yield(),
                },
                Settling::NeedToken => {
                    self.client.attention.fetch_or(ClientPage::TOKEN, SeqCst);
                    self.notify(fd);
                    break;
                }
            }
        }
        if self.token_awaited_since.load(Relaxed) != 0 {
            self.token_awaited_since.store(0, Relaxed);
        }
        true
    }

    /// How long a token has been on its way, counted across the calls that did not wait for it.
    #[cold]
    fn token_delay(&self) -> Duration {
        let now = host_clock().as_nanos() as u64;
        let since = self.token_awaited_since.compare_exchange(0, now, Relaxed, Relaxed).err();
        Duration::from_nanos(now.saturating_sub(since.unwrap_or(now)))
    }

    /// A token that was written off may still come, if the daemon was only delayed. It is then
    /// counted again, so that it gets drained and `poll` can sleep.
    #[cold]
    fn look_for_late_token(&self, fd: BorrowedFd<'_>, tokens: ClientTokens<'_>) {
        let replaced = self.written_off.load(Relaxed) != self.daemon.doorbell().load(SeqCst);
        let found = rustix::net::recv(fd, &mut [0u8; 0], RecvFlags::DONTWAIT | RecvFlags::PEEK);
        if (found.is_ok() && tokens.reinstate()) || replaced {
            self.written_off.store(0, Relaxed);
        }
    }

    #[cold]
    fn drain_tokens(&self, fd: BorrowedFd<'_>, most: u32) -> u32 {
        self.client.hinted.store(0, Relaxed);
        let got = |_: &u32| rustix::net::recv(fd, &mut [0u8; 0], RecvFlags::DONTWAIT).is_ok();
        (0..most).take_while(got).count() as u32
    }

    /// Drains the token that told a sender of the end of congestion. Otherwise `poll` would never
    /// sleep for a program that only sends. It never waits: what it cannot do, the next send does.
    #[cold]
    pub(super) fn drain_congestion_token(&self, fd: BorrowedFd<'_>) {
        if let Some(_guard) = self.client.receive_lock.try_lock() {
            self.client.hinted.store(0, Relaxed);
            if !self.settle_tokens(fd, false) {
                self.client.hinted.store(1, Relaxed);
            }
        }
    }
}
