//! The daemon's state, as `rds-info --json` prints it. Times are RFC 3339, in UTC.
//!
//! These structs are fixed. New fields go into those of [`DetailedReport`](super::DetailedReport).

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rds_proto::TransportKind;
use rds_proto::transport::LinkInfo;
use serde::{Deserialize, Serialize};

use super::GroupReport;

/// Everything that the daemon shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The process.
    pub daemon: DaemonReport,
    /// Totals since it started, by name.
    pub counters: BTreeMap<String, u64>,
    /// The addresses given to it. Empty when it serves loopback alone.
    pub listeners: Vec<ListenerReport>,
    /// Open sockets, and closed ones that still linger.
    pub sockets: Vec<SocketReport>,
    /// Connections.
    pub connections: Vec<ConnectionReport>,
    /// The groups of active bonding.
    pub bonding: Vec<GroupReport>,
    /// Queued messages, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queues: Option<Queues>,
}

/// The daemon's process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DaemonReport {
    /// Its release.
    pub version: String,
    /// Its process id.
    pub pid: u32,
    /// When it started.
    pub started_at: String,
}

/// An address that the daemon serves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListenerReport {
    /// The address.
    pub address: IpAddr,
    /// Its transport.
    pub transport: TransportKind,
    /// Why it takes no connections at present.
    pub waiting: Option<String>,
    /// Failures that belong to no connection, by reason name.
    pub failures: BTreeMap<String, u64>,
    /// The latest of them.
    pub last_failure: Option<DropRecord>,
}

/// One socket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SocketReport {
    /// Its address, once bound.
    pub bound: Option<SocketAddr>,
    /// Its default destination.
    pub connected: Option<SocketAddr>,
    /// Its lane.
    pub tos: u8,
    /// Usable bytes for each destination: half of what `SO_SNDBUF` reports.
    pub send_buffer: u32,
    /// Usable bytes: half of what `SO_RCVBUF` reports.
    pub receive_buffer: u32,
    /// Bytes sent and not acknowledged.
    pub send_queued: u64,
    /// Bytes delivered and not read.
    pub receive_queued: u64,
    /// Whether senders are told to wait.
    pub congested: bool,
    /// Whether it is closed, with messages still on their way.
    pub lingering: bool,
    /// The inode of the application's descriptor.
    pub inode: u64,
    /// The user that made it.
    pub uid: u32,
    /// The process that made it.
    pub pid: u32,
    /// That process's name. It chose this text: escape it before printing.
    pub comm: String,
}

/// Whether a connection carries messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ConnectionState {
    /// It does.
    Up,
    /// An attempt is under way.
    Connecting,
    /// It is between attempts.
    Down,
}

/// One connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionReport {
    /// This host's address.
    pub local: IpAddr,
    /// The peer's address.
    pub remote: IpAddr,
    /// The lane.
    pub tos: u8,
    /// What carries it.
    pub transport: TransportKind,
    /// Whether it works.
    pub state: ConnectionState,
    /// `rdsd`, `kernel` or `unknown`.
    pub peer: String,
    /// The next sequence to be given to a message.
    pub next_tx: u64,
    /// The next sequence expected.
    pub next_rx: u64,
    /// Bytes not yet acknowledged.
    pub queued_bytes: u64,
    /// Whether bytes are waiting to be written to the link.
    pub sending: bool,
    /// Whether reading is paused, because the peer overran a congested port.
    pub paused: bool,
    /// How many of the peer's ports are congested.
    pub congested_ports: u32,
    /// Messages taken from sockets.
    pub sent_messages: u64,
    /// Their payload.
    pub sent_bytes: u64,
    /// Messages received, without duplicates.
    pub received_messages: u64,
    /// Their payload.
    pub received_bytes: u64,
    /// Messages written again after a drop.
    pub retransmitted_messages: u64,
    /// The latest heartbeat's round trip.
    pub round_trip_us: Option<u64>,
    /// Attempts since it was last up, or that it took to come up.
    pub attempts: u32,
    /// When it last came up.
    pub connected_at: Option<String>,
    /// When it last dialled.
    pub attempt_at: Option<String>,
    /// How long it has been without a link, or was until it came up.
    pub down_ms: Option<u64>,
    /// Drops and failed attempts, by reason name.
    pub drops: BTreeMap<String, u64>,
    /// The first cause of the present or latest outage.
    pub last_drop: Option<DropRecord>,
    /// The latest drops and failed attempts, oldest first.
    pub history: Vec<DropRecord>,
    /// The link, while it is up.
    pub link: Option<LinkInfo>,
    /// Bytes missing from the header being read.
    pub header_remaining: u32,
    /// Bytes missing from the payload being read.
    pub payload_remaining: u32,
    /// Bytes written to this link.
    pub link_written: u64,
    /// Of those, the bytes that the peer's TCP has acknowledged.
    pub link_acknowledged: u64,
}

/// One drop, or a run of attempts that failed alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DropRecord {
    /// The reason's name.
    pub reason: String,
    /// The reason's number.
    pub code: u8,
    /// The errno, status or whatever else is known.
    pub detail: String,
    /// When.
    pub at: String,
    /// `true` for a connection that was up, `false` for a failed attempt.
    pub was_up: bool,
    /// How many times in a row.
    pub count: u32,
    /// How long until the connection was up again, once it has been.
    pub down_ms: Option<u64>,
}

/// Messages in the daemon's queues. Each list stops at [`Queues::LIMIT`] entries.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Queues {
    /// Delivered and not read.
    pub receive: Vec<QueuedMessage>,
    /// Not yet written to a link.
    pub send: Vec<QueuedMessage>,
    /// Written and not acknowledged.
    pub retransmit: Vec<QueuedMessage>,
    /// Whether a list was cut short.
    pub truncated: bool,
}

impl Queues {
    /// Keeps a query from holding traffic up.
    pub const LIMIT: usize = 10_000;
}

/// One queued message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueuedMessage {
    /// This host's end.
    pub local: SocketAddr,
    /// The other end.
    pub remote: SocketAddr,
    /// The lane.
    pub tos: u8,
    /// Its sequence. Zero in a receive queue, which does not keep it.
    pub sequence: u64,
    /// Its payload's size.
    pub bytes: u32,
}
