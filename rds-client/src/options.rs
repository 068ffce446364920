//! The addresses and options of the blocking and the tokio socket.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};

use rds_ipc::Endpoint;
use rds_ipc::control::Channel;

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

/// The calls for them, for a type with `endpoint()` and `as_fd()`.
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

        fn request(&self, request: &rds_ipc::control::Request) -> io::Result<()> {
            Ok(self.endpoint().call(self.as_fd(), request).map(drop)?)
        }
    };
}

pub(crate) use socket_options;
