//! Sending: checking the credit of a destination, and waiting for it.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rds_proto::wire::MAX_PAYLOAD;
use zerocopy::IntoBytes;

use super::Endpoint;
use super::wait::{Blocking, Deadline, WaitError};
use crate::Completion;
use crate::shm::address::Target;
use crate::shm::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use crate::shm::record::Outgoing;
use crate::shm::{ClientPage, DaemonPage, Head, RobustGuard, charge};

/// A sender that is ahead of the daemon yields its core each time it has sent this many bytes.
const YIELD_INTERVAL: u64 = 256 << 10;

/// Why a message was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// Bind first.
    #[error("the socket is not bound")]
    NotBound,
    /// Name a destination, or connect first.
    #[error("no destination was given, and the socket is not connected")]
    NoDestination,
    /// The destination is a wildcard, broadcast or multicast address.
    #[error("the destination is not a unicast address")]
    NotUnicast,
    /// One end is IPv4 and the other IPv6.
    #[error("the destination's address family is not that of the socket")]
    OtherFamily,
    /// The daemon does not talk to that address.
    #[error(
        "rdsd does not reach the destination: it is outside peers.allow, or no --listen address was given"
    )]
    Unreachable,
    /// The daemon cannot make another connection.
    #[error("rdsd has reached limits.connections, or is out of state space")]
    NoConnection,
    /// It is larger than 1 MiB or the send buffer.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    TooLarge {
        /// Its size.
        len: usize,
        /// The smaller of the two limits.
        limit: usize,
    },
    /// Too much is unacknowledged.
    #[error("the send buffer is full")]
    Full,
    /// The receiver is not keeping up.
    #[error("the destination port is congested")]
    Congested,
    /// The timeout passed.
    #[error("the send timed out")]
    TimedOut,
    /// A signal handler ran.
    #[error("the send was interrupted")]
    Interrupted,
    /// The socket's shared memory was damaged.
    #[error("rdsd has cut this socket off; its log says why")]
    CutOff,
    /// The message has a token, and the daemon is too old for that.
    #[error("the running rdsd does not support completions; upgrade it")]
    Unsupported,
    /// The message has a cookie or an operation, and the daemon is too old for that.
    #[error("the running rdsd does not support RDMA operations; upgrade it")]
    NoOperations,
    /// Too many cookies of zero-copy sends wait to be taken.
    #[error("{} zero-copy completions are unread", ClientPage::MAX_ZERO_COPY_COOKIES)]
    UnreadCookies,
}

impl SendError {
    /// What Linux's RDS would give.
    pub fn errno(self) -> i32 {
        match self {
            Self::NotBound | Self::NoDestination => libc::ENOTCONN,
            Self::NotUnicast => libc::EINVAL,
            Self::OtherFamily | Self::Unsupported | Self::NoOperations => libc::EOPNOTSUPP,
            Self::Unreachable => libc::EHOSTUNREACH,
            Self::NoConnection => libc::ENOMEM,
            Self::TooLarge { .. } => libc::EMSGSIZE,
            Self::Full => libc::EAGAIN,
            Self::Congested | Self::UnreadCookies => libc::ENOBUFS,
            Self::TimedOut => libc::ETIMEDOUT,
            Self::Interrupted => libc::EINTR,
            Self::CutOff => libc::ECONNABORTED,
        }
    }
}

impl From<WaitError> for SendError {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::TimedOut => Self::TimedOut,
            WaitError::Interrupted => Self::Interrupted,
        }
    }
}

/// Both kinds of backpressure become [`io::ErrorKind::WouldBlock`].
impl From<SendError> for io::Error {
    fn from(error: SendError) -> Self {
        let kind = match error {
            SendError::Congested => io::ErrorKind::WouldBlock,
            SendError::TooLarge { .. } => io::ErrorKind::InvalidInput,
            _ => Self::from_raw_os_error(error.errno()).kind(),
        };
        Self::new(kind, error)
    }
}

/// What keeps a message out for now.
#[derive(Clone, Copy, Debug)]
pub(super) enum Obstacle {
    /// The slot, or the whole socket, has no credit.
    Credit(usize),
    /// The ring or the table of destinations is full.
    Space,
    /// The port is congested, as of this count of clearings.
    Congestion { port: u16, clearings: u64 },
}

/// The outcome of one try.
pub(super) enum Attempt {
    /// With the slot, if this message used up its credit.
    Sent {
        filled: Option<usize>,
    },
    Refused(Obstacle),
    /// The address is new to the socket, and the daemon may refuse it. The caller checks its route,
    /// without the send lock, and tries again.
    Unchecked(Target),
}

#[inline(always)]
pub(super) fn total_len(parts: &[IoSlice<'_>]) -> usize {
    parts.iter().fold(0, |sum, part| sum.saturating_add(part.len()))
}

impl Endpoint {
    /// Queues one message, gathered from `parts`, for `to` or else the default destination.
    #[inline(always)]
    pub fn send(
        &self,
        socket: impl AsFd,
        to: Option<SocketAddr>,
        parts: &[IoSlice<'_>],
        blocking: Blocking,
    ) -> Result<usize, SendError> {
        self.send_with(socket, to, parts, None, blocking)
    }

    /// As [`Endpoint::send`], for a message that may ask for its completion.
    #[inline(always)]
    pub fn send_with(
        &self,
        socket: impl AsFd,
        to: Option<SocketAddr>,
        parts: &[IoSlice<'_>],
        completion: Option<Completion>,
        blocking: Blocking,
    ) -> Result<usize, SendError> {
        let len = total_len(parts);
        let to = to.map(Target::from);
        if completion.is_some() || self.send_at_once(&socket, to, parts, len).is_none() {
            self.send_when_possible(&socket, blocking, &move |fd, checked| {
                self.attempt(fd, to, parts, len, completion, checked)
            })?;
        }
        self.yield_now_and_then(len);
        Ok(len)
    }

    /// Call it after sending this many bytes.
    #[inline(always)]
    pub(super) fn yield_now_and_then(&self, len: usize) {
        if self.client.sent.load(Relaxed) % YIELD_INTERVAL < charge(len) {
            self.yield_to_daemon();
        }
    }

    /// Lets a daemon that is behind run, in case it waits for this core. It then finds the
    /// messages in the cache.
    #[cold]
    pub(super) fn yield_to_daemon(&self) {
        let head = Head(self.client.send_head.load(Relaxed));
        let behind =
            u64::from(head.queued(self.daemon.send_tail().load(Relaxed) as u32)) >= YIELD_INTERVAL;
        let now = Instant::now();
        if behind && self.table.spin().load(Relaxed) != 0 && self.send_spinner.may_yield(now) {
            self.send_spinner.yield_core(now);
        }
    }

    #[inline(never)]
    pub(super) fn send_when_possible(
        &self,
        socket: impl AsFd,
        mut blocking: Blocking,
        attempt: &impl Fn(BorrowedFd<'_>, Option<u128>) -> Result<Attempt, SendError>,
    ) -> Result<(), SendError> {
        let mut deadline = Deadline::Option(&self.client.send_timeout);
        let (mut waited, mut checked) = (false, None);
        loop {
            let (fd, seen) = (socket.as_fd(), self.send_progress().observe());
            let obstacle = match attempt(fd, checked)? {
                // A sender that has blocked in this call does not poll its descriptor, and so needs
                // no write blocker.
                Attempt::Sent { filled: Some(slot) } if !waited => {
                    self.block_writes_until_room(fd, slot);
                    return Ok(());
                }
                Attempt::Sent { .. } => return Ok(()),
                Attempt::Refused(obstacle) => obstacle,
                Attempt::Unchecked(target) => {
                    if blocking.allows_waiting(fd) {
                        self.check_route(fd, target.ip())?;
                    } else {
                        self.check_route_quickly(fd, target.ip())?;
                    }
                    checked = Some(target.bits);
                    continue;
                }
            };
            if !blocking.allows_waiting(fd) {
                return Err(self.refuse(fd, obstacle, seen));
            }
            self.await_clearing(fd, obstacle);
            if let Err(error) =
                self.wait(self.send_progress(), seen, &self.send_spinner, &mut deadline)
            {
                self.refuse(socket.as_fd(), obstacle, seen);
                return Err(error.into());
            }
            waited = true;
        }
    }

    /// Arranges for the descriptor to show when it is worth trying again.
    #[cold]
    fn refuse(&self, fd: BorrowedFd<'_>, obstacle: Obstacle, seen: u32) -> SendError {
        match obstacle {
            Obstacle::Credit(slot) => self.block_writes_until_room(fd, slot),
            Obstacle::Space => self.block_writes_until_progress(fd, seen),
            Obstacle::Congestion { port, .. } => {
                self.client.congested_ports.fetch_or(1 << (port % 64), SeqCst);
                self.await_clearing(fd, obstacle);
                return SendError::Congested;
            }
        }
        SendError::Full
    }

    #[cold]
    fn block_writes_until_room(&self, fd: BorrowedFd<'_>, slot: usize) {
        self.client.plug_progress.store(0, Relaxed);
        self.client.plug_slot.store(slot as u32, Relaxed);
        self.client.refused_slots.fetch_or(1 << (slot % 64), SeqCst);
        self.block_writes(fd);
    }

    pub(super) fn block_writes_until_progress(&self, fd: BorrowedFd<'_>, seen: u32) {
        self.client.plug_progress.store(1 << 32 | u64::from(seen), SeqCst);
        self.block_writes(fd);
    }

    /// Asks for progress to be signalled when a port clears, if congestion is the obstacle.
    pub(super) fn await_clearing(&self, fd: BorrowedFd<'_>, obstacle: Obstacle) {
        if let Obstacle::Congestion { clearings, .. } = obstacle {
            self.client.congested_since.fetch_max(!clearings, SeqCst);
            self.notify(fd);
        }
    }

    /// Tries once, without waiting. `checked` is an address whose route the caller has checked.
    #[inline(always)]
    pub(super) fn attempt(
        &self,
        fd: BorrowedFd<'_>,
        to: Option<Target>,
        parts: &[IoSlice<'_>],
        len: usize,
        completion: Option<Completion>,
        checked: Option<u128>,
    ) -> Result<Attempt, SendError> {
        // An older daemon would take a record with a token for damage, and cut the socket off.
        if completion.is_some() && !self.supports(DaemonPage::COMPLETIONS) {
            return Err(SendError::Unsupported);
        }
        self.attempt_with(
            fd,
            to,
            len,
            checked,
            #[inline(always)]
            |slot, port| match self.client.expiry.load(Relaxed) {
                0 if completion.is_none() => {
                    self.push_message(slot, Outgoing::new(port, slot as u16).as_bytes(), parts, len)
                }
                _ => self.push_with_terms(slot, port, completion, None, parts, len),
            },
        )
    }

    /// The same, for any kind of send with a message of `len` bytes. Once all is in order, `push`
    /// gets the slot and the port, and says whether the ring had room.
    #[inline(always)]
    pub(super) fn attempt_with(
        &self,
        fd: BorrowedFd<'_>,
        to: Option<Target>,
        len: usize,
        checked: Option<u128>,
        push: impl FnOnce(usize, u16) -> bool,
    ) -> Result<Attempt, SendError> {
        let guard = self.lock_sender().ok_or(SendError::Interrupted)?;
        let to = to.or_else(|| self.client.peer.target()).ok_or(SendError::NoDestination)?;
        let slot = match self.find_slot(to.bits) {
            Some(slot) => Some(slot),
            None if self.needs_route_check(to.ip())? && checked != Some(to.bits) => {
                return Ok(Attempt::Unchecked(to));
            }
            None => self.add_destination(to.ip()),
        };
        let limit = self.size_limit();
        if len > limit {
            return Err(SendError::TooLarge { len, limit });
        }
        if self.is_cut_off() {
            return Err(SendError::CutOff);
        }
        let clearings = self.table.clearings().load(Acquire);
        if self.table.is_congested(to.bits, to.port) {
            slot.inspect(|&slot| self.client.note_congested(slot, to.port));
            return Ok(Attempt::Refused(Obstacle::Congestion { port: to.port, clearings }));
        }
        let Some(slot) = slot else { return Ok(Attempt::Refused(Obstacle::Space)) };
        let room = self.daemon.room(&self.client, slot);
        if room == 0 {
            return Ok(Attempt::Refused(Obstacle::Credit(slot)));
        }
        if self.services.has_bounce_regions() && !self.refresh_bounce_regions(fd)
            || !push(slot, to.port)
        {
            return Ok(Attempt::Refused(Obstacle::Space));
        }
        let filled =
            (charge(len) >= room && !self.daemon.has_room(&self.client, slot)).then_some(slot);
        drop(guard);
        self.announce_sent(&fd);
        Ok(Attempt::Sent { filled })
    }

    /// Call it after publishing a record, without the send lock.
    #[inline(always)]
    pub(super) fn announce_sent(&self, socket: &impl AsFd) {
        self.doorbell().notify_after_exchange(|| self.ring_doorbell(socket.as_fd()));
        if self.client.hinted.load(Relaxed) != 0 {
            self.drain_congestion_token(socket.as_fd());
        }
    }

    /// The longest message that it can send.
    #[inline(always)]
    pub(super) fn size_limit(&self) -> usize {
        MAX_PAYLOAD.min(self.daemon.send_buffer().load(Relaxed) as usize)
    }

    #[inline]
    pub(super) fn lock_sender(&self) -> Option<RobustGuard<'_>> {
        let guard = self.client.send_lock.lock()?;
        if guard.inherited {
            self.undo_unpublished();
        }
        Some(guard)
    }

    /// Whether every message has been acknowledged or discarded.
    pub fn is_flushed(&self) -> bool {
        // In this order: the daemon stores `unconfirmed` before the credit that it covers.
        self.daemon.outstanding(&self.client) == 0 && self.daemon.unconfirmed().load(Acquire) == 0
    }

    /// Waits until [`Endpoint::is_flushed`].
    pub fn flush(&self, timeout: Option<Duration>) -> Result<(), SendError> {
        let mut deadline = Deadline::At(timeout.and_then(|t| Instant::now().checked_add(t)));
        drop(self.lock_sender());
        loop {
            let seen = self.send_progress().observe();
            if self.is_flushed() {
                return Ok(());
            }
            if self.is_cut_off() {
                return Err(SendError::CutOff);
            }
            self.wait(self.send_progress(), seen, &self.send_spinner, &mut deadline)?;
        }
    }
}
