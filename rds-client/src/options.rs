//! What the blocking and the tokio socket have in common.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};

use rds_ipc::control::Channel;
use rds_ipc::{Endpoint, Item, Notice, Received};

/// Inside a [`ConnectionRefused`](io::ErrorKind::ConnectionRefused) error from a receive, once
/// `set_report_undelivered` is on: a message found no socket, or expired. `recv_any` says which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no socket is bound to {to}, or the message expired")]
pub struct Undelivered {
    /// Where it was sent.
    pub to: SocketAddr,
}

/// What `recv_any` took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrival {
    /// A message.
    Message {
        /// How many bytes were copied to the buffer.
        len: usize,
        /// Who sent it.
        from: SocketAddr,
    },
    /// A notice that the socket asked for.
    Notice(Notice),
}

impl Arrival {
    /// Copies a message into `buffer`. `None` for an item that these sockets never ask for.
    #[inline]
    pub(crate) fn of(item: Item<'_>, buffer: &mut [u8]) -> Option<Self> {
        match item {
            Item::Message(message) => {
                let (len, from) = copy_into(buffer)(message.payload, message.source());
                Some(Self::Message { len, from })
            }
            Item::Notice(notice) => Some(Self::Notice(notice)),
            _ => None,
        }
    }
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

        /// Chooses the lane, before the first send. Over TCP, a kernel or an older rdsd has only
        /// lane 0.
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

        /// Asks to be told of messages that expire, or find no socket at an rdsd peer. A receive
        /// then fails once for each, with [`Undelivered`](crate::Undelivered) inside the error;
        /// [`recv_any`](Self::recv_any) gives a notice with the cause instead.
        pub fn set_report_undelivered(&self, report: bool) {
            self.endpoint().options().report_undelivered.store(report.into(), Relaxed);
        }

        /// Has each message that is sent from now on discarded, unless it is written to its peer
        /// within this time. It is rounded up to a millisecond, and zero is refused. `None`, the
        /// default, is for ever. An older daemon gives `Unsupported`.
        pub fn set_expiry(&self, expiry: Option<std::time::Duration>) -> io::Result<()> {
            Ok(self.endpoint().set_expiry(expiry)?)
        }

        /// The time within which a message must be written to its peer.
        pub fn expiry(&self) -> Option<std::time::Duration> {
            self.endpoint().expiry()
        }

        /// Asks to be told when a peer goes down, comes back or has lost its state: any peer that
        /// the socket has sent to, or receives from after this call. Only
        /// [`recv_any`](Self::recv_any) gives these notices, and the other receives discard them.
        /// An older daemon gives `Unsupported`.
        pub fn set_peer_notices(&self, wanted: bool) -> io::Result<()> {
            Ok(self.endpoint().set_peer_notices(wanted)?)
        }

        /// Whether the socket has asked for peer notices.
        pub fn peer_notices(&self) -> bool {
            self.endpoint().peer_notices()
        }

        /// Sends if that needs no waiting, and fails with `WouldBlock` otherwise.
        #[inline]
        pub fn try_send_to(&self, message: &[u8], to: SocketAddr) -> io::Result<usize> {
            let parts = [io::IoSlice::new(message)];
            Ok(self.endpoint().send(self.as_fd(), Some(to), &parts, Blocking::No)?)
        }

        /// As [`send_with_completion`](Self::send_with_completion), but it fails with `WouldBlock`
        /// instead of waiting.
        pub fn try_send_with_completion(
            &self,
            message: &[u8],
            to: SocketAddr,
            completion: crate::Completion,
        ) -> io::Result<usize> {
            let (parts, completion) = ([io::IoSlice::new(message)], Some(completion));
            Ok(self.endpoint().send_with(self, Some(to), &parts, completion, Blocking::No)?)
        }

        /// The payload of all the messages that are waiting to be received.
        pub fn unread_bytes(&self) -> usize {
            self.endpoint().unread_bytes()
        }

        /// Receives if a message is waiting, and fails with `WouldBlock` otherwise.
        #[inline]
        pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
            self.receive_now(Blocking::No, false, crate::options::copy_into(buffer))
        }

        /// As [`recv_any`](Self::recv_any), but it fails with `WouldBlock` instead of waiting.
        #[inline]
        pub fn try_recv_any(&self, buffer: &mut [u8]) -> io::Result<crate::Arrival> {
            self.receive_any(Blocking::No, buffer)
        }

        #[inline]
        fn receive_any(&self, blocking: Blocking, buffer: &mut [u8]) -> io::Result<crate::Arrival> {
            loop {
                let take = |item: rds_ipc::Item<'_>| crate::Arrival::of(item, buffer);
                if let Some(got) = self.endpoint().receive_item(self, blocking, false, take)? {
                    return Ok(got);
                }
            }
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
