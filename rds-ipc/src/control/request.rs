//! Requests and their replies.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use rds_proto::TransportKind;
use serde::{Deserialize, Serialize};

use super::Report;

/// What a client asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Request {
    /// Makes a socket. The reply carries its descriptor and three files to map.
    Open {
        /// The shared-memory layout that the client knows.
        layout: u32,
    },
    /// Gives the three files of the socket whose descriptor is attached, as after `exec`.
    Attach {
        /// The shared-memory layout that the client knows.
        layout: u32,
    },
    /// Binds the attached socket.
    Bind {
        /// Port 0 picks a free one.
        address: SocketAddr,
        /// Refuse unless the address is served by this transport.
        transport: Option<TransportKind>,
    },
    /// Sizes the attached socket's buffers, up to `limits.max_buffer`.
    SetBuffers {
        /// Unacknowledged bytes for each destination.
        send: Option<u32>,
        /// Unread bytes above which the port is congested.
        receive: Option<u32>,
    },
    /// Discards what the attached or plain socket has queued.
    Cancel {
        /// Only for this destination.
        to: Option<SocketAddr>,
    },
    /// Asks whether the attached socket may send to an address.
    Route {
        /// The peer.
        to: IpAddr,
    },
    /// Turns this connection into a bound socket in plain mode.
    Plain {
        /// Port 0 picks a free one.
        bind: SocketAddr,
        /// As in `SetBuffers`.
        send_buffer: Option<u32>,
        /// As in `SetBuffers`.
        receive_buffer: Option<u32>,
        /// Ask for [`Reply::Undelivered`].
        #[serde(default)]
        report_undelivered: bool,
    },
    /// In plain mode: replies once everything sent so far is acknowledged.
    Flush,
    /// Asks for a [`Report`].
    Info {
        /// List the queued messages too.
        #[serde(default)]
        queues: bool,
    },
    /// Drops connections with `user_reset`. Privileged.
    Reset {
        /// The local address.
        local: IpAddr,
        /// Every peer if absent.
        remote: Option<IpAddr>,
        /// Every lane if absent.
        tos: Option<u8>,
    },
    /// Reads the running configuration.
    Get {
        /// Every key if absent.
        key: Option<String>,
    },
    /// Changes the running configuration, wholly or not at all. Privileged.
    Set {
        /// Each is `KEY=VALUE`.
        assignments: Vec<String>,
    },
    /// Reads the configuration file again. Privileged.
    Reload,
    /// After the reply, this connection carries only [`Event`](super::Event)s.
    Subscribe,
}

/// What the daemon answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    /// It was done.
    Done,
    /// The socket is bound.
    Bound {
        /// To this.
        address: SocketAddr,
    },
    /// The daemon's state.
    Info(Box<Report>),
    /// Connections were reset.
    Reset {
        /// How many.
        connections: u32,
    },
    /// Configuration keys with their values: those asked for, or those that changed.
    Values {
        /// By key.
        values: BTreeMap<String, String>,
    },
    /// Unasked, in plain mode: a message found no socket.
    Undelivered {
        /// Where it was sent.
        to: SocketAddr,
    },
    /// It was not done.
    Refused(Refusal),
}

/// Why the daemon did not do something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// For programs.
    pub code: RefusalCode,
    /// For people.
    pub message: String,
}

/// The kinds of [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalCode {
    /// The request is malformed, or wrong for the socket's state.
    Invalid,
    /// The daemon speaks another version.
    Version,
    /// The attached descriptor is not one of this daemon's sockets.
    UnknownSocket,
    /// The socket is not bound.
    NotBound,
    /// Another socket has the port.
    AddressInUse,
    /// The daemon does not serve the address.
    AddressNotServed,
    /// The daemon may not or cannot reach the peer.
    Unreachable,
    /// It needs root or the daemon's user, or the port is reserved for others.
    NotPermitted,
    /// Nothing matches.
    NotFound,
    /// A configured limit is reached.
    Limit,
    /// The daemon is out of descriptors, memory or state space.
    Resources,
    /// The send buffer is full.
    WouldBlock,
    /// The destination port is congested.
    Congested,
    /// The message is larger than 1 MiB or the send buffer.
    TooLarge,
    /// A kind that only a newer daemon knows.
    #[serde(other)]
    Other,
}

impl RefusalCode {
    /// Adds the words.
    pub fn because(self, message: impl fmt::Display) -> Refusal {
        Refusal { code: self, message: message.to_string() }
    }

    /// The nearest errno.
    pub fn errno(self) -> i32 {
        match self {
            Self::Invalid => libc::EINVAL,
            Self::Version => libc::EPROTONOSUPPORT,
            Self::UnknownSocket => libc::ECONNABORTED,
            Self::NotBound => libc::ENOTCONN,
            Self::AddressInUse => libc::EADDRINUSE,
            Self::AddressNotServed => libc::EADDRNOTAVAIL,
            Self::Unreachable => libc::EHOSTUNREACH,
            Self::NotPermitted => libc::EPERM,
            Self::NotFound => libc::ENOENT,
            Self::Limit => libc::EDQUOT,
            Self::Resources => libc::ENOMEM,
            Self::WouldBlock => libc::EAGAIN,
            Self::Congested => libc::ENOBUFS,
            Self::TooLarge => libc::EMSGSIZE,
            Self::Other => libc::EIO,
        }
    }
}
