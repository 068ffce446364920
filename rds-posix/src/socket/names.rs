//! `bind`, `connect`, and reading the two addresses back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use libc::{c_int, socklen_t};
use rds_client::TransportKind;
use rustix::io::Errno;

use super::address::{self, AddressError, Name};
use super::state::Word;
use crate::Result;
use crate::abi::{RDS_TRANS_IB, RDS_TRANS_IWARP, RDS_TRANS_LOOP, RDS_TRANS_NONE, RDS_TRANS_TCP};
use crate::cause::because;
use crate::errno::errno_of;
use crate::registry::Socket;
use crate::user::User;

/// A link-local address may be paired only with one on the same link.
#[inline]
pub(super) fn check_link(socket: Socket<'_>, address: SocketAddr, other: Word) -> Result<()> {
    match address::scope_of(address) {
        0 => Ok(()),
        scope if [0, scope].contains(&socket.get(other)) => Ok(()),
        _ => Err(because(Errno::INVAL, "the two link-local addresses are on different links")),
    }
}

pub fn bind(socket: Socket<'_>, name: User<u8>, len: socklen_t) -> Result<()> {
    let address = address::parse(address::import(name, len)?)
        .map_err(|error| because(Errno::INVAL, error))?;
    if socket.endpoint.local_addr().is_some() {
        return Err(because(Errno::INVAL, "the socket is already bound"));
    }
    check_link(socket, address, Word::PeerScope)?;
    let chosen = chosen_transport(socket);
    let required = match chosen {
        Some(RDS_TRANS_IB) => Some(TransportKind::Ib),
        Some(RDS_TRANS_IWARP) => Some(TransportKind::Iwarp),
        // The daemon may serve loopback without any link, which a program cannot tell from TCP.
        Some(_) if !address.ip().is_loopback() => Some(TransportKind::Tcp),
        _ => None,
    };
    let Err(error) = socket.endpoint.bind(socket.as_fd(), address, required) else {
        socket.set(Word::LocalScope, address::scope_of(address));
        return Ok(());
    };
    Err(match errno_of(&error) {
        Errno::ADDRNOTAVAIL if chosen.is_some() => because(Errno::NOPROTOOPT, error),
        // The port is reserved. This is what Linux gives for a privileged port of TCP or UDP.
        Errno::PERM => because(Errno::ACCESS, error),
        // Linux forgets the chosen transport when it cannot have the port.
        errno @ (Errno::ADDRINUSE | Errno::INVAL) if socket.endpoint.local_addr().is_none() => {
            socket.set(Word::Transport, 0);
            errno
        }
        errno => errno,
    })
}

pub fn connect(socket: Socket<'_>, name: User<u8>, len: socklen_t) -> Result<()> {
    let address = address::parse(address::import(name, len)?).map_err(|error| {
        let errno = match error {
            AddressError::Short | AddressError::Group | AddressError::NoScope => Errno::INVAL,
            AddressError::Family => Errno::AFNOSUPPORT,
            AddressError::Wildcard => Errno::DESTADDRREQ,
            AddressError::NotUnicastV6 => Errno::PROTOTYPE,
        };
        because(errno, error)
    })?;
    check_link(socket, address, Word::LocalScope)?;
    socket.set(Word::PeerScope, address::scope_of(address));
    socket.endpoint.set_peer_addr(Some(address));
    Ok(())
}

pub fn local(socket: Socket<'_>) -> Name {
    if let Some(bound) = socket.endpoint.local_addr() {
        return Name::Of(address::scoped(bound, || socket.get(Word::LocalScope)));
    }
    match socket.endpoint.peer_addr().map(|peer| peer.ip()) {
        Some(IpAddr::V4(_)) => Name::Of((Ipv4Addr::UNSPECIFIED, 0).into()),
        Some(IpAddr::V6(_)) => Name::Of((Ipv6Addr::UNSPECIFIED, 0).into()),
        None => Name::Unspecified,
    }
}

pub fn peer(socket: Socket<'_>) -> Result<Name> {
    let peer = socket.endpoint.peer_addr().ok_or(Errno::NOTCONN)?;
    Ok(Name::Of(address::scoped(peer, || socket.get(Word::PeerScope))))
}

fn chosen_transport(socket: Socket<'_>) -> Option<c_int> {
    socket.get(Word::Transport).checked_sub(1).map(|number| number as c_int)
}

/// What `SO_RDS_TRANSPORT` reads. Linux gives a loopback address its own transport by default.
pub(super) fn transport(socket: Socket<'_>) -> c_int {
    let bound = || {
        let loopback = socket.endpoint.local_addr()?.ip().is_loopback();
        Some(match socket.endpoint.daemon_page().transport()? {
            TransportKind::Ib => RDS_TRANS_IB,
            TransportKind::Iwarp => RDS_TRANS_IWARP,
            TransportKind::Tcp if !loopback => RDS_TRANS_TCP,
            _ => RDS_TRANS_LOOP,
        })
    };
    chosen_transport(socket).or_else(bound).unwrap_or(RDS_TRANS_NONE)
}
