//! What the blocking and the tokio socket have in common.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};

use rds_ipc::control::Channel;
use rds_ipc::{Endpoint, Received};

/// Inside a [`ConnectionRefused`](io::ErrorKind::ConnectionRefused) error from a receive, once
/// `set_report_undelivered` is on: a message found no socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no socket is bound to {to}")]
pub struct Undelivered {
    /// Where it was sent.
    pub to: SocketAddr,
}

/// Makes a socket and binds it to the first of `addresses` that works.
pub(crate) fn open_bound(
    channel: Channel,
    addresses: impl ToSocketAddrs,
) -> io::Result<(Endpoint, OwnedFd)> {
    let (endpoint, fd) = Endpoint::open(channel)?;
    let mut failure = no_address();
    for address in addresses.to_socket_addrs()? {
        match endpoint.bind(fd.as_fd(), address, None) {
            Ok(_) => return Ok((endpoint, fd)),
            Err(error) => failure = error.into(),
        }
    }
    endpoint.announce_close(fd.as_fd());
    Err(failure)
}

/// The first of `addresses` in the socket's family, or else the first of all.
#[inline]
pub(crate) fn resolve(
    endpoint: &Endpoint,
    addresses: impl ToSocketAddrs,
) -> io::Result<SocketAddr> {
    let mut all = addresses.to_socket_addrs()?.peekable();
    let first = all.next().ok_or_else(no_address)?;
    if all.peek().is_none() {
        return Ok(first);
    }
    let v4 = endpoint.local_addr().is_some_and(|local| local.is_ipv4());
    Ok([first].into_iter().chain(all).find(|address| address.is_ipv4() == v4).unwrap_or(first))
}

fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name resolves to no address")
}

/// Passes a message to `read`. `None` for a notice that these sockets never ask for.
#[inline]
pub(crate) fn interpret<R>(
    received: Received<'_>,
    read: impl FnOnce(&[u8], SocketAddr) -> R,
) -> Option<io::Result<R>> {
    match received {
        Received::Message(message) => Some(Ok(read(message.payload, message.source()))),
        Received::Undelivered(to) => {
            Some(Err(io::Error::new(io::ErrorKind::ConnectionRefused, Undelivered { to })))
        }
        Received::CongestionCleared(_) => None,
    }
}

/// Copies what fits, as `UdpSocket` does.
#[inline]
pub(crate) fn copy_into(buffer: &mut [u8]) -> impl FnMut(&[u8], SocketAddr) -> (usize, SocketAddr) {
    move |payload, from| {
        let len = payload.len().min(buffer.len());
        buffer[..len].copy_from_slice(&payload[..len]);
        (len, from)
    }
}

/// The calls that do not wait for a peer, for a type with `endpoint()` and `as_fd()`.
macro_rules! socket_options {
    () => {
        /// The address that the socket is bound to.
        pub fn local_addr(&self) -> io::Result<SocketAddr> {
            Ok(self.endpoint().local_addr().ok_or(rds_ipc::SendError::NotBound)?)
        }

        /// The default destination.
        pub fn peer_addr(&self) -> io::Result<SocketAddr> {
            Ok(self.endpoint().peer_addr().ok_or(rds_ipc::SendError::NoDestination)?)
        }

        /// Sets the default destination. Unlike UDP, messages from others still arrive.
        pub fn connect(&self, to: impl std::net::ToSocketAddrs) -> io::Result<()> {
            let to = crate::options::resolve(self.endpoint(), to)?;
            if !rds_ipc::shm::address::is_unicast(to.ip()) {
                return Err(rds_ipc::SendError::NotUnicast.into());
            }
            self.endpoint().set_peer_addr(Some(to));
            Ok(())
        }

        /// Bytes that may be unacknowledged for each destination address.
        pub fn send_buffer_size(&self) -> usize {
            self.endpoint().daemon_page().send_buffer().load(Relaxed) as usize
        }

        /// Unread bytes above which senders are held back.
        pub fn recv_buffer_size(&self) -> usize {
            self.endpoint().daemon_page().receive_buffer().load(Relaxed) as usize
        }

        /// Sets the send buffer, which is also the largest message, up to `limits.max_buffer`.
        pub fn set_send_buffer_size(&self, bytes: usize) -> io::Result<()> {
            let send = Some(bytes.try_into().unwrap_or(u32::MAX));
            self.request(&rds_ipc::control::Request::SetBuffers { send, receive: None })
        }

        /// Sets the receive buffer, up to `limits.max_buffer`.
        pub fn set_recv_buffer_size(&self, bytes: usize) -> io::Result<()> {
            let receive = Some(bytes.try_into().unwrap_or(u32::MAX));
            self.request(&rds_ipc::control::Request::SetBuffers { send: None, receive })
        }

        /// Discards the unacknowledged messages for one destination. Some may still arrive.
        pub fn cancel(&self, to: SocketAddr) -> io::Result<()> {
            self.request(&rds_ipc::control::Request::Cancel { to: Some(to) })
        }

        /// The same, for every destination.
        pub fn cancel_all(&self) -> io::Result<()> {
            self.request(&rds_ipc::control::Request::Cancel { to: None })
        }

        /// Chooses the lane, before the first send. Only RDMA has more than lane 0.
        pub fn set_tos(&self, tos: u8) -> io::Result<()> {
            if self.endpoint().has_sent() {
                let why = "the type of service cannot change once the socket has sent";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
            }
            self.endpoint().options().tos.store(tos.into(), Relaxed);
            Ok(())
        }

        /// The transport that serves the socket's address.
        pub fn transport(&self) -> Option<crate::TransportKind> {
            self.endpoint().daemon_page().transport()
        }

        /// Asks to be told of messages that find no socket at an rdsd peer. A receive then fails
        /// once for each, with [`Undelivered`](crate::Undelivered) inside the error.
        pub fn set_report_undelivered(&self, report: bool) {
            self.endpoint().options().report_undelivered.store(report.into(), Relaxed);
        }

        /// Sends if that needs no waiting, and fails with `WouldBlock` otherwise.
        #[inline]
        pub fn try_send_to(&self, message: &[u8], to: SocketAddr) -> io::Result<usize> {
            let parts = [io::IoSlice::new(message)];
            Ok(self.endpoint().send(self.as_fd(), Some(to), &parts, Blocking::No)?)
        }

        /// Receives if a message is waiting, and fails with `WouldBlock` otherwise.
        #[inline]
        pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
            self.receive_now(Blocking::No, false, crate::options::copy_into(buffer))
        }

        #[inline]
        fn receive_now<R>(
            &self,
            blocking: Blocking,
            peek: bool,
            mut read: impl FnMut(&[u8], SocketAddr) -> R,
        ) -> io::Result<R> {
            loop {
                let take = |got: rds_ipc::Received<'_>| crate::options::interpret(got, &mut read);
                if let Some(result) = self.endpoint().receive(self.as_fd(), blocking, peek, take)? {
                    return result;
                }
            }
        }

        /// Passes on waiting messages until `count` reaches `most`. A notice ends the batch, and
        /// stays queued for the next call.
        fn continue_batch(
            &self,
            mut count: usize,
            most: usize,
            mut read: impl FnMut(&[u8], SocketAddr),
        ) -> usize {
            let notices = self.endpoint().options().report_undelivered.load(Relaxed) != 0;
            while count < most
                && (!notices || self.receive_now(Blocking::No, true, |_, _| ()).is_ok())
                && self.receive_now(Blocking::No, false, &mut read).is_ok()
            {
                count += 1;
            }
            count
        }

        fn request(&self, request: &rds_ipc::control::Request) -> io::Result<()> {
            Ok(self.endpoint().call(self.as_fd(), request).map(drop)?)
        }
    };
}

pub(crate) use socket_options;
