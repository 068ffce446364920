//! Memory that peers can work on.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use rds_ipc::Endpoint;
use rds_ipc::rdma::{Buffer, Cookie, Memory, Service};

/// How a region is registered.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RegionOptions {
    /// The first read or write that has a message frees its key.
    pub use_once: bool,
    /// Who will use it. That matters only for a kernel, to which there may be no connection yet.
    pub peer: Option<IpAddr>,
}

/// Bytes that whoever has the cookie can read and write, until this or its socket is dropped.
///
/// They can change at any moment, so they are never lent out:
///
/// ```compile_fail,E0608
/// fn first(region: &rds_client::rdma::Region) -> &u8 {
///     &region[0]
/// }
/// ```
///
/// And they cannot be used for anything else without giving up the region:
///
/// ```compile_fail,E0382
/// fn reuse(socket: &rds_client::RdsSocket, mut bytes: Vec<u8>) {
///     let region = socket.register(bytes);
///     bytes.clear();
/// }
/// ```
#[derive(Debug)]
pub struct Region {
    buffer: Buffer,
    cookie: Cookie,
    service: Weak<Service>,
}

impl Region {
    pub(super) fn new(
        (endpoint, fd): (&Endpoint, BorrowedFd<'_>),
        bytes: Vec<u8>,
        RegionOptions { use_once, peer }: RegionOptions,
    ) -> io::Result<Self> {
        let buffer = Buffer::new(bytes);
        let cookie = endpoint.register(fd, Memory::Buffer(buffer.clone()), use_once, peer)?;
        let service = endpoint.running_service().map_or_else(Weak::new, Arc::downgrade);
        Ok(Self { buffer, cookie, service })
    }

    /// What a peer needs to use it. It can go with a message, or in one.
    pub fn cookie(&self) -> Cookie {
        self.cookie
    }

    /// Its length.
    pub fn size(&self) -> usize {
        self.buffer.with(|bytes| bytes.len())
    }

    /// Fills `into` from a position. No operation is seen half done.
    ///
    /// # Panics
    /// If that range is not inside the region.
    pub fn read_at(&self, position: usize, into: &mut [u8]) {
        self.buffer.with(|bytes| into.copy_from_slice(&bytes[position..][..into.len()]));
    }

    /// Copies bytes to a position. No operation sees that half done.
    ///
    /// # Panics
    /// If that range is not inside the region.
    pub fn write_at(&self, position: usize, from: &[u8]) {
        self.buffer.with(|bytes| bytes[position..][..from.len()].copy_from_slice(from));
    }

    /// A copy of all of it.
    pub fn to_vec(&self) -> Vec<u8> {
        self.buffer.with(|bytes| bytes.to_vec())
    }

    /// Frees the key, and gives the bytes back.
    pub fn into_vec(self) -> Vec<u8> {
        let buffer = self.buffer.clone();
        drop(self);
        buffer.take()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.service.upgrade().inspect(|service| service.free_buffer(self.cookie, &self.buffer));
    }
}
