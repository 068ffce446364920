//! What the daemon sends after [`ExtendedRequest::Trace`](super::ExtendedRequest::Trace).

use std::net::IpAddr;

use rds_proto::PathKey;
use rds_proto::wire::Header;
use serde::{Deserialize, Serialize};

/// One line of `rds-ctl trace --json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "trace", rename_all = "snake_case")]
#[non_exhaustive]
pub enum TraceRecord {
    /// A frame was written to a link, or taken from one.
    Frame(TracedFrame),
    /// The trace leaves something out here.
    Skipped {
        /// When that began, in RFC 3339.
        at: String,
        /// Frames that the reader was too far behind for.
        frames: u64,
        /// Bytes whose frames are not known, as the trace began in the middle of a write.
        bytes: u64,
    },
    /// A kind that only a newer daemon knows.
    #[serde(other)]
    Unknown,
}

/// Which way a frame went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// From the peer.
    In,
    /// To the peer.
    Out,
}

/// The header of one frame. Its payload is never traced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TracedFrame {
    /// When, in RFC 3339.
    pub at: String,
    /// Which way.
    pub direction: Direction,
    /// This host's address.
    pub local: IpAddr,
    /// The peer's address.
    pub remote: IpAddr,
    /// The lane.
    pub tos: u8,
    /// The TCP path.
    pub path: u8,
    /// What it is, such as `message`, `ack` or `grant`.
    pub kind: String,
    /// What its extensions say, in words.
    pub detail: Option<String>,
    /// Its sequence. For a bundle, that of the first message.
    pub sequence: u64,
    /// The sequence that it acknowledges.
    pub ack: u64,
    /// Its payload's size.
    pub len: u32,
    /// The source port.
    pub source: u16,
    /// The destination port.
    pub destination: u16,
    /// The flags.
    pub flags: u8,
    /// The whole header, in hexadecimal.
    pub header: String,
}

impl TracedFrame {
    /// Describes a header.
    pub fn new(at: String, direction: Direction, key: PathKey, header: &Header) -> Self {
        let (kind, detail) = rds_proto::summarize(header);
        let digits = header.bytes().iter().flat_map(|&byte| [byte >> 4, byte & 0xf]);
        Self {
            at,
            direction,
            local: key.conn.local,
            remote: key.conn.remote,
            tos: key.conn.tos,
            path: key.path,
            kind: kind.into(),
            detail,
            sequence: header.sequence.get(),
            ack: header.ack.get(),
            len: header.len.get(),
            source: header.source.get(),
            destination: header.destination.get(),
            flags: header.flags,
            header: digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect(),
        }
    }
}
