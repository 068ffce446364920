//! What a connection remembers of a pause.

use rds_proto::Time;

/// It begins when a message finds no room, and lasts until the link has been read to its end: that
/// long, what the peer says reaches this end late.
#[derive(Debug)]
pub(crate) struct Pause {
    /// The local port that had no room.
    pub(crate) port: u16,
    /// The count of received messages at that time.
    pub(crate) received: u64,
    /// The log's segments before this position have had their credit advanced.
    pub(crate) advanced_to: u32,
    /// When to ask the transport again what it has delivered.
    pub(crate) due: Option<Time>,
    /// The peer's congestion map, while local senders are not held to it.
    pub(crate) lifted_map: Option<Vec<u8>>,
    /// The count of received messages when the log was last found full.
    pub(crate) log_full_at: Option<u64>,
}
