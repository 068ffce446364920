//! What the daemon tells a socket that has asked, in order with the messages that it receives.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::shm::record::Incoming;

/// News of a message that the socket sent, or of a peer that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// A message was discarded.
    Undelivered {
        /// Where it was sent.
        to: SocketAddr,
        /// Why.
        cause: UndeliveredCause,
    },
    /// Something has happened to a peer.
    Peer {
        /// The peer.
        address: IpAddr,
        /// What has happened.
        change: PeerChange,
    },
}

/// Why a message was discarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum UndeliveredCause {
    /// No socket was bound to its destination.
    #[default]
    NoSocket,
    /// It expired, and never left this host.
    Expired,
    /// It was written to a link that then dropped, and expired before it could be written again.
    /// It may have arrived.
    ExpiredInDoubt,
}

impl UndeliveredCause {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// What has happened to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PeerChange {
    /// Its connection is down, and did not come back at once.
    Down,
    /// It is back after [`PeerChange::Down`].
    Up,
    /// It has lost its state, with its sockets and their unread messages.
    LostState,
}

impl Notice {
    /// From the kind and source of an [`Incoming`] record, unless that is no notice known here.
    #[cold]
    pub(crate) fn decode(kind: u16, source: SocketAddr) -> Option<Self> {
        let undelivered = |cause| Self::Undelivered { to: source, cause };
        let peer = |change| Self::Peer { address: source.ip(), change };
        Some(match kind {
            Incoming::UNDELIVERED => undelivered(UndeliveredCause::NoSocket),
            Incoming::EXPIRED => undelivered(UndeliveredCause::Expired),
            Incoming::EXPIRED_IN_DOUBT => undelivered(UndeliveredCause::ExpiredInDoubt),
            Incoming::PEER_DOWN => peer(PeerChange::Down),
            Incoming::PEER_UP => peer(PeerChange::Up),
            Incoming::PEER_LOST_STATE => peer(PeerChange::LostState),
            _ => return None,
        })
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Undelivered { to, cause } => match cause {
                UndeliveredCause::NoSocket => write!(f, "no socket is bound to {to}"),
                UndeliveredCause::Expired => write!(f, "a message to {to} expired"),
                UndeliveredCause::ExpiredInDoubt => {
                    write!(f, "a message to {to} expired, and may have arrived")
                }
            },
            Self::Peer { address, change } => match change {
                PeerChange::Down => write!(f, "{address} is down"),
                PeerChange::Up => write!(f, "{address} is up again"),
                PeerChange::LostState => write!(f, "{address} has lost its state"),
            },
        }
    }
}
