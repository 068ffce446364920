//! Socket options and the system calls that have no portable form.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Domain, SockFilter, Socket, TcpKeepalive, Type};

/// Only for peers that answer no ping. These are Linux's values for RDS: dead after 30 s.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(5);
const KEEPALIVE_PROBES: u32 = 5;

/// A nonblocking socket with the options of a link. Accepted sockets inherit their listener's.
pub(crate) fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new()
            .with_time(KEEPALIVE_PERIOD)
            .with_interval(KEEPALIVE_PERIOD)
            .with_retries(KEEPALIVE_PROBES),
    )?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    Ok(socket)
}

/// Sets the ToS byte, or IPv6's traffic class, of the packets to `remote`. TCP keeps the two low
/// bits for ECN.
pub(crate) fn set_tos(socket: &Socket, remote: SocketAddr, tos: u8) -> io::Result<()> {
    match remote {
        SocketAddr::V4(_) => socket.set_tos_v4(tos.into()),
        SocketAddr::V6(_) => socket.set_tclass_v6(tos.into()),
    }
}

/// Discards every later packet before TCP sees it, and so before TCP acknowledges it.
pub(crate) fn drop_all_packets(socket: &Socket) -> io::Result<()> {
    let keep_no_bytes = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    socket.attach_filter(&[keep_no_bytes])
}

/// Sequence space that the peer has not acknowledged (`SIOCOUTQ`). A FIN counts as one.
pub(crate) fn unacknowledged(socket: &Socket) -> Option<usize> {
    queued(socket, libc::TIOCOUTQ)
}

/// Bytes that have arrived and not been read (`SIOCINQ`).
pub(crate) fn unread(socket: &Socket) -> Option<usize> {
    queued(socket, libc::FIONREAD)
}

#[allow(unsafe_code)]
fn queued(socket: &Socket, request: libc::Ioctl) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and both requests write one int through the pointer.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) };
    (result == 0).then_some(bytes as usize)
}
