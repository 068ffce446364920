//! The application's part in RDMA operations: its regions, the operations that it starts, and the
//! thread that does the copying for both. [`shm::service`](crate::shm::service) has what that thread
//! shares with the daemon.

mod error;
mod in_flight;
mod jobs;
mod kept;
mod memory;
mod regions;
mod sending;
mod service;

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

pub use error::RdmaError;
pub use in_flight::{Results, Sink};
pub use memory::{Buffer, Memory, Span};
pub use rds_proto::operation::{Atomic, Cookie, MAX_TRANSFER, Status};
pub use sending::{Action, Attachments, Operation};
pub use service::Service;

use super::Endpoint;
use super::requests::call_with_retries;
use crate::control::{Channel, ControlError, ExtendedRequest};
use crate::shm::DaemonPage;
pub use crate::shm::record::Report;
pub use crate::shm::service::{MAX_OPERATIONS, MAX_READING, MAX_REGION, MAX_REGIONS};

/// The services that an endpoint has had. Only the last can be of use: the others have ended, or
/// belong to a process that this one was forked from.
#[derive(Debug, Default)]
pub(super) struct Services {
    first: OnceLock<Box<Link>>,
    has_bounce_regions: AtomicBool,
}

/// The list only grows, so reading it needs no lock, which `fork` might copy while it is held.
#[derive(Debug)]
struct Link {
    service: Arc<Service>,
    next: OnceLock<Box<Link>>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.service.end();
    }
}

impl Services {
    /// The service that is of use, or else the place for a new one.
    fn find(&self) -> Result<&Arc<Service>, &OnceLock<Box<Link>>> {
        let mut place = &self.first;
        while let Some(link) = place.get() {
            if link.service.is_usable() {
                return Ok(&link.service);
            }
            place = &link.next;
        }
        Err(place)
    }

    #[inline(always)]
    pub(super) fn has_bounce_regions(&self) -> bool {
        self.has_bounce_regions.load(Relaxed)
    }
}

impl Endpoint {
    /// Whether the daemon is new enough for regions, operations and zero-copy cookies.
    pub fn supports_operations(&self) -> bool {
        self.supports(DaemonPage::OPERATIONS)
    }

    /// This process's service for the socket, if it has one.
    pub fn running_service(&self) -> Option<&Arc<Service>> {
        self.services.find().ok()
    }

    /// The same, but the first call in a process makes it and starts its thread. That call needs
    /// the daemon's socket, and waits out a restart.
    pub fn service(&self, fd: BorrowedFd<'_>) -> Result<&Arc<Service>, RdmaError> {
        if let Some(service) = self.running_service() {
            return Ok(service);
        }
        self.local_addr().ok_or(RdmaError::NotBound)?;
        let path = self.daemon_socket().filter(|_| self.supports_operations());
        let path = path.ok_or(RdmaError::Unsupported)?;
        let request = ExtendedRequest::OpenService;
        let (_, mut channel) = call_with_retries(|| Channel::connect(path), &request, fd)?;
        let Ok([descriptor, files @ ..]) = <[_; 4]>::try_from(channel.take_descriptors()) else {
            return Err(
                ControlError::Protocol("the socket's descriptors are missing".into()).into()
            );
        };
        let endpoint = Self::from_new_files(&files, None).map_err(ControlError::Io)?;
        let service =
            Arc::new(Service::new(endpoint, descriptor, files).map_err(ControlError::Io)?);
        service.spawn().map_err(RdmaError::Thread)?;
        Ok(self.add_service(service))
    }

    /// Takes a service, unless another thread has just made one. Returns the one to use.
    pub fn add_service(&self, service: Arc<Service>) -> &Arc<Service> {
        self.start_status_cursor();
        let link = Box::new(Link { service, next: OnceLock::new() });
        match self.services.find() {
            Ok(earlier) => earlier,
            Err(place) => &place.get_or_init(|| link).service,
        }
    }

    /// Lets whoever gets the cookie read and write `memory`. If a kernel is to, `peer` must be
    /// that kernel, or one must be connected.
    pub fn register(
        &self,
        fd: BorrowedFd<'_>,
        memory: Memory,
        use_once: bool,
        peer: Option<std::net::IpAddr>,
    ) -> Result<Cookie, RdmaError> {
        self.local_addr().ok_or(RdmaError::NotBound)?;
        memory.check()?;
        // A new region should not go to a service whose descriptors the program has closed.
        self.running_service().filter(|service| !service.has_descriptors()).inspect(|it| it.end());
        let service = self.service(fd)?;
        let may_meet_kernel = self.daemon.transport() == Some(rds_proto::TransportKind::Ib);
        let (cookie, is_bounced) =
            service.register(memory, use_once, may_meet_kernel.then_some(peer))?;
        if is_bounced {
            self.services.has_bounce_regions.store(true, Relaxed);
            // The cookie may leave by some other way than this socket.
            let _guard = self.lock_sender().map(|guard| (self.refresh_bounce_regions(fd), guard));
        }
        Ok(cookie)
    }
}
