use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

use crate::DropReason;

/// What identifies a connection. All sockets share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnKey {
    /// This host's address.
    pub local: IpAddr,
    /// The peer's address.
    pub remote: IpAddr,
    /// The type of service, or lane. Over TCP it is 0 unless the peer takes lanes.
    pub tos: u8,
}

impl ConnKey {
    /// Whether this end has the numerically lower address, which settles races.
    pub fn is_lower(&self) -> bool {
        self.local < self.remote
    }

    /// The same connection as the peer names it.
    pub fn reversed(&self) -> Self {
        Self { local: self.remote, remote: self.local, tos: self.tos }
    }
}

impl fmt::Display for ConnKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {} tos {}", self.local, self.remote, self.tos)
    }
}

/// One path of a connection. Each has its own link, log and sequence numbers, and only TCP has any
/// but path 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathKey {
    /// The connection.
    pub conn: ConnKey,
    /// From 0.
    pub path: u8,
}

impl PathKey {
    /// Path 0 of lane 0 between the same addresses, whose greeting says what the peer takes.
    pub fn base(self) -> Self {
        ConnKey { tos: 0, ..self.conn }.into()
    }
}

/// Path 0.
impl From<ConnKey> for PathKey {
    fn from(conn: ConnKey) -> Self {
        Self { conn, path: 0 }
    }
}

/// What carries a connection.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum TransportKind {
    /// RDS over TCP.
    Tcp,
    /// InfiniBand or RoCE.
    Ib,
    /// iWARP.
    Iwarp,
    /// Both addresses belong to one daemon, so no network is involved.
    Loop,
}

impl TransportKind {
    /// Whether it runs on verbs.
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Ib | Self::Iwarp)
    }

    /// Whether each type of service has a connection of its own, whatever the peer is. Over TCP
    /// that depends on the peer's greeting.
    pub fn has_lanes(self) -> bool {
        self.is_rdma()
    }

    /// Whether an address that this serves will do for a socket that `asked` for a transport.
    /// Linux has one transport for all RDMA, and runs any of them over loopback.
    pub fn satisfies(self, asked: Self) -> bool {
        self == asked
            || asked == Self::Loop
            || (self.is_rdma() && asked.is_rdma())
            || (self == Self::Loop && asked == Self::Tcp)
    }

    /// The reason for dropping a link whose header cannot be followed.
    pub fn bad_header_reason(self) -> DropReason {
        match self {
            Self::Ib => DropReason::IbHeaderCorrupted,
            Self::Iwarp => DropReason::IwHeaderCorrupted,
            Self::Tcp | Self::Loop => DropReason::TcpBadFrame,
        }
    }
}
