//! The protocol of the daemon's Unix stream socket. `docs/plain-mode.md` describes it.
//!
//! A client sends a [`Request`] and reads a [`Reply`], as often as it likes. A request about an RDS
//! socket carries that socket's descriptor, which is the only proof of ownership.

mod bonding;
mod channel;
mod details;
mod event;
mod extended;
mod failed_peer;
mod frame;
pub mod mailbox;
mod process_names;
mod report;
mod request;
mod socket_wait;
mod trace;

pub use bonding::{BondedAddress, BondedPort, GroupReport, PortState};
pub use channel::{Channel, ControlError, receive_with_descriptors, send_with_descriptors};
pub use details::{
    CertificateReport, ConnectionDetails, ConnectionPaths, ConnectionTls, DaemonDetails, DaemonTls,
    Detailed, DetailedConnection, DetailedDaemon, DetailedReport, DetailedSocket, SocketDetails,
    SocketRdma,
};
pub use event::{Event, EventKind};
pub use extended::{ExtendedReply, ExtendedRequest};
pub use failed_peer::FailedPeer;
pub use frame::{Frame, FrameError, MAX_REQUEST, VERSION};
pub use process_names::name_processes;
pub use rds_proto::transport::{LinkInfo, RdmaInfo};
pub use report::{
    ConnectionReport, ConnectionState, DaemonReport, DropRecord, ListenerReport, QueuedMessage,
    Queues, Report, SocketReport,
};
pub use request::{Refusal, RefusalCode, Reply, Request};
pub use socket_wait::{SocketWait, WaitCause};
pub use trace::{Direction, TraceRecord, TracedFrame};
