//! The socket for tokio programs.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::control::{Channel, ControlError};
use rds_ipc::{AsyncEndpoint, Blocking, Endpoint};
use tokio::net::ToSocketAddrs;

use crate::calls::{self, copy_into, shared_calls};
use crate::options::{self, socket_options};
use crate::{Arrival, Completion};

/// A reliable datagram socket, used like [`tokio::net::UdpSocket`].
///
/// It behaves as [`crate::RdsSocket`] does. Every future is safe to cancel, so timeouts are
/// [`tokio::time::timeout`]. Setting a buffer size and cancelling are not `async`: each is one
/// short exchange with the daemon. The runtime needs its I/O and time drivers.
#[derive(Debug)]
pub struct RdsSocket {
    pub(crate) inner: AsyncEndpoint,
}

impl RdsSocket {
    /// As [`crate::RdsSocket::bind`].
    pub async fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::open(Channel::find, address).await
    }

    /// As [`crate::RdsSocket::bind_at`].
    pub async fn bind_at(
        daemon: impl AsRef<Path>,
        address: impl ToSocketAddrs,
    ) -> io::Result<Self> {
        let daemon = daemon.as_ref().to_owned();
        Self::open(move || Channel::connect(&daemon), address).await
    }

    async fn open(
        connect: impl FnOnce() -> Result<Channel, ControlError> + Send + 'static,
        address: impl ToSocketAddrs,
    ) -> io::Result<Self> {
        let addresses: Vec<_> = tokio::net::lookup_host(address).await?.collect();
        let open = move || options::open_bound(connect()?, &addresses[..]);
        let (endpoint, fd) = tokio::task::spawn_blocking(open).await??;
        Ok(Self { inner: AsyncEndpoint::new(endpoint, fd)? })
    }

    socket_options!();
    shared_calls!();

    /// Queues a message of up to 1 MiB.
    pub async fn send_to(&self, message: &[u8], to: SocketAddr) -> io::Result<usize> {
        Ok(self.inner.send(Some(to), message).await?)
    }

    /// Queues a message for the default destination.
    pub async fn send(&self, message: &[u8]) -> io::Result<usize> {
        Ok(self.inner.send(None, message).await?)
    }

    /// As [`crate::RdsSocket::send_with_completion`].
    pub async fn send_with_completion(
        &self,
        message: &[u8],
        to: SocketAddr,
        completion: Completion,
    ) -> io::Result<usize> {
        Ok(self.inner.send_with(Some(to), message, Some(completion)).await?)
    }

    /// As [`crate::RdsSocket::send_with`].
    pub async fn send_with(
        &self,
        most: usize,
        to: SocketAddr,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> io::Result<usize> {
        Ok(self.inner.send_in_place(Some(to), most, write).await?)
    }

    /// Waits to queue the first message, queues as many more as there is room for, and returns
    /// how many that was.
    pub async fn send_batch(&self, messages: &[(&[u8], SocketAddr)]) -> io::Result<usize> {
        let Some((&(first, to), rest)) = messages.split_first() else { return Ok(0) };
        self.send_to(first, to).await?;
        Ok(1 + self.send_each(rest, Blocking::No).unwrap_or(0))
    }

    /// Waits until the peers' daemons have acknowledged everything sent so far.
    pub async fn flush(&self) -> io::Result<()> {
        Ok(self.inner.flush().await?)
    }

    /// Takes the next message. What does not fit in `buffer` is discarded.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        tokio::task::consume_budget().await;
        match self.endpoint().receive_at_once(self, buffer) {
            Some((len, from)) => Ok((len.min(buffer.len()), from)),
            None => self.recv_with(copy_into(buffer)).await,
        }
    }

    /// The same, without the sender.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// Takes the next message as [`RdsSocket::recv_from`] does, or the next notice.
    pub async fn recv_any(&self, buffer: &mut [u8]) -> io::Result<Arrival> {
        loop {
            if let Some(got) =
                self.inner.receive_item(false, |item| Arrival::of(item, buffer)).await?
            {
                return Ok(got);
            }
        }
    }

    /// Copies the next message and leaves it queued.
    pub async fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(true, copy_into(buffer)).await
    }

    /// As [`crate::RdsSocket::recv_with`].
    pub async fn recv_with<R>(&self, read: impl FnMut(&[u8], SocketAddr) -> R) -> io::Result<R> {
        self.receive(false, read).await
    }

    /// As [`crate::RdsSocket::recv_batch`].
    pub async fn recv_batch(
        &self,
        most: usize,
        mut read: impl FnMut(&[u8], SocketAddr),
    ) -> io::Result<usize> {
        if most == 0 {
            return Ok(0);
        }
        self.recv_with(&mut read).await?;
        Ok(self.continue_batch(1, most, read))
    }

    async fn receive<R>(
        &self,
        peek: bool,
        mut read: impl FnMut(&[u8], SocketAddr) -> R,
    ) -> io::Result<R> {
        loop {
            let found = self.inner.receive(peek, |got| calls::interpret(got, &mut read)).await?;
            if let Some(result) = found {
                return result;
            }
        }
    }

    fn endpoint(&self) -> &Endpoint {
        self.inner.endpoint()
    }
}

impl AsFd for RdsSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl AsRawFd for RdsSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
