//! Reading, writing and changing a peer's memory, with no call by its owner.
//!
//! The owner makes a [`Region`] and passes its [`Cookie`] on. Whoever has that can start operations,
//! each of which gives a [`Pending`] result.
//!
//! ```no_run
//! use rds_client::RdsSocket;
//! use rds_client::rdma::{Atomic, Remote};
//!
//! let owner = RdsSocket::bind("127.0.0.1:4000")?;
//! let region = owner.register(vec![0; 4096])?;
//!
//! let client = RdsSocket::bind("127.0.0.1:0")?;
//! let remote = Remote::new(owner.local_addr()?, region.cookie());
//! client.rdma_write(remote.at(8), b"hello")?.wait()?;
//! assert_eq!(client.rdma_read(remote.at(8), vec![0; 5])?.wait()?, b"hello");
//! assert_eq!(client.rdma_atomic(remote, Atomic::fetch_add(1))?.wait()?, 0);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! No memory is ever borrowed beyond a call. A region and a read own their bytes until they give
//! them back, and a write has copied its own when it returns.

mod blocking;
mod pending;
mod region;
#[cfg(feature = "tokio")]
mod tokio;

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use pending::{Failed, Pending};
use rds_ipc::Endpoint;
use rds_ipc::rdma::{Action, Attachments, Operation, Report, Results, Service, Sink};
pub use rds_ipc::rdma::{
    Atomic, Cookie, MAX_OPERATIONS, MAX_READING, MAX_REGION, MAX_REGIONS, MAX_TRANSFER, RdmaError,
    Status,
};
pub use region::{Region, RegionOptions};

/// Where an operation works, and the message that goes with it.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    to: SocketAddr,
    cookie: Cookie,
    position: u64,
    message: Option<&'a [u8]>,
}

impl Remote<'_> {
    /// The start of a region, by the socket that has registered it.
    pub fn new(owner: SocketAddr, cookie: Cookie) -> Self {
        Self { to: owner, cookie, position: 0, message: None }
    }

    /// So many bytes from the region's start.
    #[must_use]
    pub fn at(self, position: u64) -> Self {
        Self { position, ..self }
    }

    /// The owner gets this message once the operation has been carried out, and never if it fails.
    #[must_use]
    pub fn with_message(self, message: &[u8]) -> Remote<'_> {
        Remote { to: self.to, cookie: self.cookie, position: self.position, message: Some(message) }
    }
}

/// An operation that is ready to be sent, by either kind of socket.
pub(crate) struct Prepared<'a> {
    pub(crate) to: SocketAddr,
    pub(crate) message: &'a [u8],
    service: &'a Service,
    operation: [Operation<'a>; 1],
}

impl<'a> Prepared<'a> {
    pub(crate) fn new(
        (endpoint, fd): (&'a Endpoint, BorrowedFd<'_>),
        Remote { to, cookie, position, message }: Remote<'a>,
        action: Action<'a>,
        sink: &'a Arc<dyn Sink>,
    ) -> io::Result<Self> {
        let (results, silent) = (Results::Sink(sink), message.is_none());
        let operation = Operation {
            cookie,
            position,
            action,
            results,
            silent,
            report: Report::Never,
            token: 0,
        };
        operation.check()?;
        Ok(Self {
            to,
            message: message.unwrap_or_default(),
            service: endpoint.service(fd)?,
            operation: [operation],
        })
    }

    pub(crate) fn attachments(&self) -> Attachments<'_> {
        let mut attachments = Attachments::default();
        attachments.operations = Some((self.service, &self.operation));
        attachments
    }
}

fn offering(cookie: Cookie) -> Attachments<'static> {
    let mut attachments = Attachments::default();
    attachments.cookie = Some(cookie);
    attachments
}

/// What `recv_with_cookie` makes of what it finds.
fn with_cookie(
    found: rds_ipc::Received<'_>,
    buffer: &mut [u8],
) -> Option<io::Result<(usize, SocketAddr, Option<Cookie>)>> {
    let cookie =
        if let rds_ipc::Received::Message(message) = found { message.cookie() } else { None };
    let copied = crate::calls::interpret(found, crate::calls::copy_into(buffer))?;
    Some(copied.map(|(len, from)| (len, from, cookie)))
}
