//! `struct sockaddr`, in both directions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{c_int, sockaddr_in, sockaddr_in6, socklen_t};
use rustix::io::Errno;

use crate::Result;
use crate::user::{self, Buffer, User};

pub const V4_LEN: usize = size_of::<sockaddr_in>();
pub const V6_LEN: usize = size_of::<sockaddr_in6>();
/// The most that Linux takes.
pub const MAX_LEN: usize = size_of::<libc::sockaddr_storage>();

/// What is wrong with an address. Each call has its own errno for each.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum AddressError {
    #[error("the address's length is too short for its family")]
    Short,
    #[error("the address's family is neither AF_INET nor AF_INET6")]
    Family,
    #[error("RDS has no wildcard address; name one host")]
    Wildcard,
    #[error("RDS has no broadcast or multicast")]
    Group,
    #[error("RDS has no wildcard, broadcast or multicast address")]
    NotUnicastV6,
    #[error("a link-local address needs an interface in sin6_scope_id")]
    NoScope,
}

/// The checks that Linux makes of any address before the protocol sees it.
#[inline]
pub fn import<'call>(name: User<u8>, len: socklen_t) -> Result<&'call [u8]> {
    match user::length(len)? {
        len @ ..=MAX_LEN => name.slice(len),
        _ => Err(Errno::INVAL),
    }
}

#[inline]
fn port(raw: &[u8]) -> u16 {
    u16::from_be_bytes([raw[2], raw[3]])
}

#[inline]
fn v4(raw: &[u8; V4_LEN]) -> Ipv4Addr {
    Ipv4Addr::new(raw[4], raw[5], raw[6], raw[7])
}

fn v6(raw: &[u8; V6_LEN]) -> Ipv6Addr {
    std::array::from_fn::<u8, 16, _>(|index| raw[8 + index]).into()
}

/// A unicast address. A mapped one becomes IPv4, and only a link-local one keeps its scope.
#[inline]
pub fn parse(raw: &[u8]) -> Result<SocketAddr, AddressError> {
    match c_int::from(u16::from_ne_bytes(*raw.first_chunk().ok_or(AddressError::Short)?)) {
        libc::AF_INET => match v4(raw.first_chunk().ok_or(AddressError::Short)?) {
            ip if ip.is_unspecified() => Err(AddressError::Wildcard),
            ip if ip.is_broadcast() || ip.is_multicast() => Err(AddressError::Group),
            ip => Ok((ip, port(raw)).into()),
        },
        libc::AF_INET6 => parse_v6(raw.first_chunk().ok_or(AddressError::Short)?),
        _ => Err(AddressError::Family),
    }
}

fn parse_v6(raw: &[u8; V6_LEN]) -> Result<SocketAddr, AddressError> {
    let ip = v6(raw).to_canonical();
    let scope = u32::from_ne_bytes([raw[24], raw[25], raw[26], raw[27]]);
    match ip {
        _ if !rds_client::ipc::shm::address::is_unicast(ip) => Err(AddressError::NotUnicastV6),
        IpAddr::V6(ip) if ip.is_unicast_link_local() && scope == 0 => Err(AddressError::NoScope),
        _ => Ok(scoped((ip, port(raw)).into(), || scope.into())),
    }
}

/// An address whose length alone tells its family, as `RDS_CANCEL_SENT_TO` takes it.
pub fn parse_by_length(value: Buffer) -> Result<SocketAddr> {
    match value.len {
        ..V4_LEN => Err(Errno::INVAL),
        V4_LEN..V6_LEN => value.start.cast().read().map(|raw| (v4(&raw), port(&raw)).into()),
        _ => value.start.cast().read().map(|raw| (v6(&raw).to_canonical(), port(&raw)).into()),
    }
}

/// The interface of a link-local address from [`parse`], and otherwise zero.
#[inline]
pub fn scope_of(address: SocketAddr) -> u64 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id().into(),
    }
}

/// Gives the address an interface if it is link-local.
#[inline]
pub fn scoped(address: SocketAddr, scope: impl FnOnce() -> u64) -> SocketAddr {
    match address {
        SocketAddr::V6(address) if address.ip().is_unicast_link_local() => {
            SocketAddrV6::new(*address.ip(), address.port(), 0, scope() as u32).into()
        }
        _ => address,
    }
}

/// An address on its way to the program.
#[derive(Clone, Copy)]
pub enum Name {
    /// No bytes at all.
    Absent,
    /// That of a socket that is neither bound nor connected.
    Unspecified,
    Of(SocketAddr),
}

impl Name {
    /// Shows its bytes to `read`.
    #[inline]
    pub fn encode<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        let mut raw = [0; V6_LEN];
        let Self::Of(address) = self else {
            return read(&raw[..if matches!(self, Self::Absent) { 0 } else { V4_LEN }]);
        };
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        raw[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        raw[2..4].copy_from_slice(&address.port().to_be_bytes());
        match address {
            SocketAddr::V4(address) => {
                raw[4..8].copy_from_slice(&address.ip().octets());
                read(&raw[..V4_LEN])
            }
            SocketAddr::V6(address) => {
                raw[8..24].copy_from_slice(&address.ip().octets());
                raw[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
                read(&raw)
            }
        }
    }

    /// Writes as much as `len` allows, and then sets `len` to the whole size.
    #[inline]
    pub fn write_to(self, name: User<u8>, len: User<socklen_t>) -> Result<()> {
        let room = user::length(len.read()?)?;
        self.encode(|raw| {
            match <[u8; V4_LEN]>::try_from(raw) {
                // The usual case, as one store.
                Ok(raw) if room >= V4_LEN => name.cast().write(raw)?,
                _ => name.write_bytes(&raw[..room.min(raw.len())])?,
            }
            len.write(raw.len() as socklen_t)
        })
    }
}
