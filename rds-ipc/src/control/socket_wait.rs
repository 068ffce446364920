//! What holds up a socket's sends.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// One reason why a send on a socket blocks, or would be refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SocketWait {
    /// What it waits for.
    pub cause: WaitCause,
    /// The destination, unless the cause holds up all of them.
    pub address: Option<IpAddr>,
    /// The destination's port, if the cause is at one.
    pub port: Option<u16>,
    /// The client library did not say which port refused it. This is one of several that may have.
    pub guessed: bool,
    /// When the daemon first saw it, in RFC 3339. It looks twice a second.
    pub since: String,
    /// How long ago that is.
    pub waited_ms: u64,
}

impl SocketWait {
    /// The most that are reported for one socket.
    pub const LIMIT: usize = 16;
}

/// The kinds of [`SocketWait`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitCause {
    /// The port's reader is behind.
    CongestedPort,
    /// The send buffer for the address is full, of messages that the port has granted no room for.
    RoomAtPort,
    /// That buffer is full, and the connection is down.
    PeerDown,
    /// That buffer is full, the connection is up, and acknowledgements have yet to come.
    PeerSlow,
    /// The socket has reached its limit over all destinations.
    SocketTotal,
    /// A cause that only a newer daemon knows.
    #[default]
    #[serde(other)]
    Unknown,
}
