//! What the protocol has gained since the first release, whose [`Request`](super::Request) and
//! [`Reply`](super::Reply) are exhaustive and so cannot grow. On the socket there is no difference.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{DetailedReport, Refusal};
use crate::{Notice, Outcome, PeerChange, UndeliveredCause};

/// A request that is newer than [`Request`](super::Request).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExtendedRequest {
    /// Makes a [service socket](crate::shm::service) for the attached socket. The reply is as for
    /// [`Request::Open`](super::Request::Open).
    OpenService,
    /// Asks for the headers of the frames to and from some peers. It needs root or the daemon's own
    /// user. After `done` come [`TraceRecord`](super::TraceRecord)s, until the client closes.
    Trace {
        /// The peers.
        peers: Vec<IpAddr>,
        /// Only this lane.
        #[serde(default)]
        tos: Option<u8>,
    },
}

/// A reply that is newer than [`Reply`](super::Reply), or has more fields than it has there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExtendedReply {
    /// The daemon's state.
    Info(Box<DetailedReport>),
    /// Unasked, in plain mode: a message was discarded.
    Undelivered {
        /// Where it was sent.
        to: SocketAddr,
        /// Why. It is left out if the message found no socket.
        #[serde(default, skip_serializing_if = "UndeliveredCause::is_default")]
        cause: UndeliveredCause,
    },
    /// Unasked, in plain mode: something has happened to a peer.
    Peer {
        /// The peer.
        address: IpAddr,
        /// What has happened.
        change: PeerChange,
    },
    /// It was not done.
    Refused(Refusal),
    /// A [`Notice::Completed`]. Plain mode has no tokens, so the daemon does not send this there.
    Completed {
        /// The message's token.
        token: u64,
        /// Where it was sent.
        to: SocketAddr,
        /// What became of it.
        outcome: Outcome,
    },
}

impl From<Notice> for ExtendedReply {
    fn from(notice: Notice) -> Self {
        match notice {
            Notice::Undelivered { to, cause } => Self::Undelivered { to, cause },
            Notice::Peer { address, change } => Self::Peer { address, change },
            Notice::Completed { token, to, outcome } => Self::Completed { token, to, outcome },
        }
    }
}
