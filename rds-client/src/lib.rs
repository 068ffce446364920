//! Reliable datagram sockets through rdsd. One socket reaches every peer, and a message that
//! `send` accepts arrives once, whole and in order.
//!
//! ```no_run
//! use rds_client::RdsSocket;
//!
//! let server = RdsSocket::bind("127.0.0.1:4000")?;
//! let client = RdsSocket::bind("127.0.0.1:0")?;
//! client.send_to(b"hello", server.local_addr()?)?;
//!
//! let mut buffer = [0; 1024];
//! let (len, from) = server.recv_from(&mut buffer)?;
//! assert_eq!((&buffer[..len], from), (&b"hello"[..], client.local_addr()?));
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! [`RdsSocket`] blocks. With the `tokio` feature, `tokio::RdsSocket` does not. [`Daemon`] asks the
//! daemon about its state, and follows its events. [`rdma`] reads and writes a peer's memory.

#![forbid(unsafe_code)]

mod calls;
mod daemon;
mod options;
pub mod rdma;
mod socket;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use calls::{Arrival, Undelivered};
pub use daemon::{Daemon, Events, Trace};
/// The layer beneath, for libraries that manage descriptors themselves.
pub use rds_ipc as ipc;
pub use rds_ipc::control::{self, ControlError};
pub use rds_ipc::{
    Completion, Notice, OptionError, Outcome, PeerChange, RecvError, SendError, UndeliveredCause,
};
pub use rds_proto::wire::MAX_PAYLOAD as MAX_MESSAGE;
pub use rds_proto::{DropReason, Reason, ReasonGroup, TransportKind};
pub use socket::RdsSocket;

#[cfg(doctest)]
#[doc = include_str!("../../docs/socket-api.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rdma-operations.md")]
struct OperationsManual;
