//! Registering and freeing memory for RDMA operations.

use std::net::IpAddr;
use std::os::fd::AsFd;

use libc::c_int;
use rds_client::ipc::rdma::{Cookie, Memory, RdmaError, Span};
use rustix::io::Errno;
use zerocopy::FromBytes;

use super::address;
use crate::abi::{RDS_FREE_MR, RDS_GET_MR, RDS_RDMA_USE_ONCE};
use crate::registry::Socket;
use crate::user::{Buffer, User};
use crate::{Result, cancel, cause, errno};

/// The `sockaddr_storage` that begins `struct rds_get_mr_for_dest_args`.
const DESTINATION_LEN: usize = 128;

/// `struct rds_get_mr_args`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Registration {
    address: usize,
    len: usize,
    cookie_address: usize,
    flags: u64,
}

/// What the program is told.
pub fn errno_of(error: RdmaError) -> Errno {
    let errno = Errno::from_raw_os_error(error.errno());
    match &error {
        RdmaError::Control(error) => errno::errno_of(error),
        RdmaError::Thread(_) | RdmaError::TooManyRegions => {
            cause::explain(errno, &error.to_string())
        }
        _ => cause::because(errno, error),
    }
}

impl Registration {
    /// Makes the region, and stores its cookie where the program wants it.
    pub fn register(self, socket: Socket<'_>, peer: Option<IpAddr>) -> Result<Cookie> {
        cancel::uncancellable(|| {
            // SAFETY: the program gives the first for operations, and the second is only checked.
            let (span, place) = unsafe {
                (
                    Span::new(self.address, self.len),
                    Span::new(self.cookie_address, size_of::<u64>()),
                )
            };
            let use_once = self.flags & RDS_RDMA_USE_ONCE != 0;
            let cookie =
                socket.endpoint.register(socket.as_fd(), Memory::Span(span), use_once, peer);
            let cookie = cookie.map_err(errno_of)?;
            if self.cookie_address != 0 {
                // SAFETY: the program passed this number as a pointer.
                let to = unsafe { User::<u64>::from_address(self.cookie_address) };
                let stored =
                    if place.is_writable() { to.write(cookie.0) } else { Err(Errno::FAULT) };
                stored.inspect_err(|_| _ = free(socket, cookie))?;
            }
            Ok(cookie)
        })
    }
}

/// A cookie of zero makes sure that the keys freed so far are dead.
pub fn free(socket: Socket<'_>, cookie: Cookie) -> Result<()> {
    cancel::uncancellable(|| {
        let freed = match (socket.endpoint.running_service(), cookie) {
            (Some(service), Cookie(0)) => service.flush_keys(),
            (Some(service), _) => service.free(cookie),
            (None, Cookie(0)) if socket.endpoint.local_addr().is_some() => Ok(()),
            (None, _) => Err(RdmaError::UnknownKey),
        };
        freed.map_err(errno_of)
    })
}

/// An option's value, which must be exactly a `T`.
fn exactly<T: FromBytes>(value: Buffer) -> Result<T> {
    if value.len != size_of::<T>() {
        return Err(Errno::INVAL);
    }
    T::read_from_bytes(value.start.slice(value.len)?).map_err(|_| Errno::INVAL)
}

/// `RDS_GET_MR`, `RDS_GET_MR_FOR_DEST` or `RDS_FREE_MR`.
pub fn set_option(socket: Socket<'_>, option: c_int, value: Buffer) -> Result<()> {
    #[derive(FromBytes)]
    #[repr(C)]
    struct ForDestination([u8; DESTINATION_LEN], Registration);

    match option {
        RDS_FREE_MR => {
            exactly(value).and_then(|[cookie, _flags]: [u64; 2]| free(socket, Cookie(cookie)))
        }
        RDS_GET_MR => exactly::<Registration>(value)?.register(socket, None).map(drop),
        _ => {
            let ForDestination(destination, registration) = exactly(value)?;
            // Linux ignores the address, so one that makes no sense is no error.
            let (peer, local) = (address::parse(&destination).ok(), socket.endpoint.local_addr());
            let peer = peer.map(|peer| peer.ip()).filter(|&ip| {
                rds_client::ipc::shm::address::is_unicast(ip)
                    && local.is_some_and(|local| local.is_ipv4() == ip.is_ipv4())
            });
            registration.register(socket, peer).map(drop)
        }
    }
}
