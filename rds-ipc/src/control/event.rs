//! What a subscriber is told.

use std::net::IpAddr;

use rds_proto::TransportKind;
use serde::{Deserialize, Serialize};

/// One line of `rds-info --events --json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// What happened.
    #[serde(flatten)]
    pub kind: EventKind,
    /// When, in RFC 3339.
    pub at: String,
}

/// The kinds of [`Event`]. `reason` is the name of a [`rds_proto::DropReason`], `code` its number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[expect(missing_docs, reason = "the fields are those of the report")]
pub enum EventKind {
    /// A connection came up, after `down_ms` if it had dropped.
    Up { local: IpAddr, remote: IpAddr, tos: u8, transport: TransportKind, down_ms: Option<u64> },
    /// A connection that was up dropped.
    Drop { local: IpAddr, remote: IpAddr, tos: u8, reason: String, code: u8, detail: String },
    /// An attempt failed. `remote` is absent if a listener failed with no peer known.
    ConnectFailed {
        local: IpAddr,
        remote: Option<IpAddr>,
        tos: u8,
        reason: String,
        code: u8,
        detail: String,
    },
    /// A port of this host or of a peer became congested, or stopped being so.
    Congestion { address: IpAddr, port: u16, congested: bool },
    /// A device or port came, went or changed.
    Device { name: String, change: String },
    /// The running configuration changed.
    Config { keys: Vec<String> },
    /// This subscriber was too slow, and missed events here.
    Overflow { missed: u64 },
    /// A kind that only a newer daemon knows.
    #[serde(other)]
    Unknown,
}
