//! The blocking socket.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rds_ipc::control::Channel;
use rds_ipc::{Blocking, Endpoint};

use crate::calls::{copy_into, shared_calls};
use crate::options::{self, socket_options};
use crate::{Arrival, Completion};

/// A reliable datagram socket, used like [`std::net::UdpSocket`].
///
/// A send waits while the send buffer for its destination is full or the destination port is
/// congested. Dropping the socket does not discard what it has sent: the daemon goes on trying for
/// `socket.linger`. The descriptor works with `poll` and `epoll`; do not read or write it.
#[derive(Debug)]
pub struct RdsSocket {
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    endpoint: Endpoint,
    fd: OwnedFd,
    nonblocking: AtomicBool,
}

impl RdsSocket {
    /// Makes a socket on the daemon that `RDSD_SOCKET` or the usual paths lead to.
    /// Port 0 picks a free port. The address must be one that the daemon serves.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::open(Channel::find()?, address)
    }

    /// The same, on the daemon whose socket is at `daemon`.
    pub fn bind_at(daemon: impl AsRef<Path>, address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::open(Channel::connect(daemon.as_ref())?, address)
    }

    fn open(channel: Channel, address: impl ToSocketAddrs) -> io::Result<Self> {
        let (endpoint, fd) = options::open_bound(channel, address)?;
        Ok(Self { shared: Arc::new(Shared { endpoint, fd, nonblocking: false.into() }) })
    }

    /// Another handle to the same socket.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { shared: Arc::clone(&self.shared) })
    }

    socket_options!();
    shared_calls!();

    /// Queues a message of up to 1 MiB.
    #[inline]
    pub fn send_to(&self, message: &[u8], to: impl ToSocketAddrs) -> io::Result<usize> {
        self.send_vectored(&[IoSlice::new(message)], Some(options::resolve(self.endpoint(), to)?))
    }

    /// Queues a message for the default destination.
    #[inline]
    pub fn send(&self, message: &[u8]) -> io::Result<usize> {
        self.send_vectored(&[IoSlice::new(message)], None)
    }

    /// Queues one message made of `parts`, for `to` or else the default destination.
    #[inline]
    pub fn send_vectored(
        &self,
        parts: &[IoSlice<'_>],
        to: Option<SocketAddr>,
    ) -> io::Result<usize> {
        Ok(self.endpoint().send(self.as_fd(), to, parts, self.blocking())?)
    }

    /// Queues a message, and asks for a [`Notice::Completed`](crate::Notice::Completed) once it is
    /// acknowledged or discarded. Only [`recv_any`](Self::recv_any) gives that notice, and the
    /// other receives discard it. An older daemon gives `Unsupported`.
    pub fn send_with_completion(
        &self,
        message: &[u8],
        to: SocketAddr,
        completion: Completion,
    ) -> io::Result<usize> {
        let (parts, completion) = ([IoSlice::new(message)], Some(completion));
        Ok(self.endpoint().send_with(self, Some(to), &parts, completion, self.blocking())?)
    }

    /// Queues a message that `write` puts straight into the socket's memory, with no copy. It gets
    /// a buffer of `most` bytes, which holds leftovers of earlier messages, and returns how many it
    /// has filled. It runs once, when there is room, and must not send on this socket.
    ///
    /// # Panics
    /// If `write` returns more than `most`.
    #[inline]
    pub fn send_with(
        &self,
        most: usize,
        to: SocketAddr,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> io::Result<usize> {
        Ok(self.endpoint().send_in_place(self, Some(to), most, write, self.blocking())?)
    }

    /// Queues messages in order, and returns how many. It fails only if the first does. It is
    /// quickest where neighbours have the same destination.
    pub fn send_batch(&self, messages: &[(&[u8], SocketAddr)]) -> io::Result<usize> {
        self.send_each(messages, self.blocking())
    }

    /// Waits until the peers' daemons have acknowledged everything sent so far.
    pub fn flush(&self) -> io::Result<()> {
        Ok(self.endpoint().flush(self.write_timeout()?)?)
    }

    /// The same, with a limit of its own.
    pub fn flush_timeout(&self, timeout: Duration) -> io::Result<()> {
        Ok(self.endpoint().flush(Some(timeout))?)
    }

    /// Takes the next message. What does not fit in `buffer` is discarded.
    #[inline]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.copy_now(self.blocking(), buffer)
    }

    /// The same, without the sender.
    #[inline]
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer)?.0)
    }

    /// Takes the next message as [`RdsSocket::recv_from`] does, or the next notice.
    #[inline]
    pub fn recv_any(&self, buffer: &mut [u8]) -> io::Result<Arrival> {
        self.receive_any(self.blocking(), buffer)
    }

    /// Copies the next message and leaves it queued.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive_now(self.blocking(), true, copy_into(buffer))
    }

    /// The same, without the sender.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.peek_from(buffer)?.0)
    }

    /// Shows the next message to `read` in place, with no copy. `read` may send on this socket,
    /// but not receive.
    #[inline]
    pub fn recv_with<R>(&self, read: impl FnMut(&[u8], SocketAddr) -> R) -> io::Result<R> {
        self.receive_now(self.blocking(), false, read)
    }

    /// Waits for one message, shows `read` up to `most` that are there, and returns how many.
    pub fn recv_batch(
        &self,
        most: usize,
        mut read: impl FnMut(&[u8], SocketAddr),
    ) -> io::Result<usize> {
        if most == 0 {
            return Ok(0);
        }
        self.recv_with(&mut read)?;
        Ok(self.continue_batch(1, most, read))
    }

    /// Makes calls fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.shared.nonblocking.store(nonblocking, Relaxed);
        Ok(())
    }

    /// Makes a receive fail with `TimedOut` after this long. Zero is refused.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        store_timeout(&self.endpoint().options().receive_timeout, timeout)
    }

    /// Makes a send or flush fail with `TimedOut` after this long. Zero is refused.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        store_timeout(&self.endpoint().options().send_timeout, timeout)
    }

    /// The receive timeout.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(load_timeout(&self.endpoint().options().receive_timeout))
    }

    /// The send timeout.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(load_timeout(&self.endpoint().options().send_timeout))
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    #[inline]
    pub(crate) fn blocking(&self) -> Blocking {
        if self.shared.nonblocking.load(Relaxed) { Blocking::No } else { Blocking::Yes }
    }
}

fn store_timeout(word: &AtomicU64, timeout: Option<Duration>) -> io::Result<()> {
    if timeout.is_some_and(|timeout| timeout.is_zero()) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "a timeout cannot be zero"));
    }
    word.store(timeout.map_or(0, |t| t.as_nanos().try_into().unwrap_or(u64::MAX)), Relaxed);
    Ok(())
}

fn load_timeout(word: &AtomicU64) -> Option<Duration> {
    Some(Duration::from_nanos(word.load(Relaxed))).filter(|timeout| !timeout.is_zero())
}

impl AsFd for RdsSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.fd.as_fd()
    }
}

impl AsRawFd for RdsSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.shared.fd.as_raw_fd()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.endpoint.announce_close(self.fd.as_fd());
    }
}
