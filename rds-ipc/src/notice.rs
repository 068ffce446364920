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
    /// The daemon has finished with a message that was sent with a token.
    Completed {
        /// The token.
        token: u64,
        /// Where the message was sent.
        to: SocketAddr,
        /// What became of it.
        outcome: Outcome,
    },
}

/// Asks for a [`Notice::Completed`] for one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What the notice carries. It means nothing to the daemon, and need not be unique.
    pub token: u64,
    /// Whether there is a notice for [`Outcome::Acknowledged`] too.
    pub on_success: bool,
}

impl Completion {
    /// For a notice whatever the outcome.
    pub fn always(token: u64) -> Self {
        Self { token, on_success: true }
    }

    /// For a notice only if the message is discarded.
    pub fn on_failure(token: u64) -> Self {
        Self { token, on_success: false }
    }
}

/// What became of a message that was sent with a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The peer's host has it. That does not mean that a socket was bound there, or has read it.
    Acknowledged,
    /// It was cancelled. It may have left before that, and still arrive.
    Cancelled,
    /// As [`UndeliveredCause::Expired`].
    Expired,
    /// As [`UndeliveredCause::ExpiredInDoubt`].
    ExpiredInDoubt,
    /// It was discarded, because the daemon may not reach its peer.
    Unreachable,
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
    /// From an [`Incoming`] record and its source, unless that is no notice known here.
    #[cold]
    pub(crate) fn decode(prefix: &Incoming, source: SocketAddr) -> Option<Self> {
        let completed = |outcome| Self::Completed { token: prefix.time.get(), to: source, outcome };
        let undelivered = |cause| Self::Undelivered { to: source, cause };
        let peer = |change| Self::Peer { address: source.ip(), change };
        Some(match prefix.kind.get() {
            Incoming::UNDELIVERED => undelivered(UndeliveredCause::NoSocket),
            Incoming::EXPIRED => undelivered(UndeliveredCause::Expired),
            Incoming::EXPIRED_IN_DOUBT => undelivered(UndeliveredCause::ExpiredInDoubt),
            Incoming::PEER_DOWN => peer(PeerChange::Down),
            Incoming::PEER_UP => peer(PeerChange::Up),
            Incoming::PEER_LOST_STATE => peer(PeerChange::LostState),
            Incoming::SEND_ACKNOWLEDGED => completed(Outcome::Acknowledged),
            Incoming::SEND_CANCELLED => completed(Outcome::Cancelled),
            Incoming::SEND_EXPIRED => completed(Outcome::Expired),
            Incoming::SEND_EXPIRED_IN_DOUBT => completed(Outcome::ExpiredInDoubt),
            Incoming::SEND_UNREACHABLE => completed(Outcome::Unreachable),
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
            Self::Completed { token, to, outcome } => {
                let what = match outcome {
                    Outcome::Acknowledged => "was acknowledged",
                    Outcome::Cancelled => "was cancelled",
                    Outcome::Expired => "expired",
                    Outcome::ExpiredInDoubt => "expired, and may have arrived",
                    Outcome::Unreachable => "was discarded, as rdsd may not reach that address",
                };
                write!(f, "message {token} to {to} {what}")
            }
        }
    }
}
