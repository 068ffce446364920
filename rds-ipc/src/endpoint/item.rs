//! What a receive finds.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use rds_proto::operation::{Cookie, Status};

use crate::Notice;
use crate::shm::address;
use crate::shm::record::Incoming;

/// A message, in place in shared memory.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// The bytes.
    pub payload: &'a [u8],
    prefix: &'a Incoming,
    cookie: u64,
}

impl Message<'_> {
    /// Who sent it.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(address::from_bytes(self.prefix.address), self.prefix.port.get())
    }

    /// The cookie that came with it.
    #[inline]
    pub fn cookie(&self) -> Option<Cookie> {
        (self.cookie != 0).then_some(Cookie(self.cookie))
    }

    /// When it reached the daemon.
    pub fn arrived(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.prefix.time.get())
    }
}

/// What [`Endpoint::receive`](super::Endpoint::receive) found. [`Item`] says more.
#[derive(Clone, Copy, Debug)]
pub enum Received<'a> {
    /// A message.
    Message(Message<'a>),
    /// A message to this address found no socket, or expired. Only if the socket asked to be told.
    Undelivered(SocketAddr),
    /// Bit `port % 64` for ports that refused a send and have cleared. Only if it asked, too.
    CongestionCleared(u64),
}

impl<'a> Received<'a> {
    /// The same item in these terms, if they have any for it.
    #[inline(always)]
    pub(super) fn of(item: Item<'a>) -> Option<Self> {
        match item {
            Item::Message(message) => Some(Self::Message(message)),
            Item::Notice(Notice::Undelivered { to, .. }) => Some(Self::Undelivered(to)),
            Item::Notice(Notice::Peer { .. } | Notice::Completed { .. }) => None,
            Item::Status { .. } => None,
            Item::CongestionCleared(ports) => Some(Self::CongestionCleared(ports)),
        }
    }
}

/// What [`Endpoint::receive_item`](super::Endpoint::receive_item) found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Item<'a> {
    /// A message.
    Message(Message<'a>),
    /// A notice that the socket asked for.
    Notice(Notice),
    /// As [`Received::CongestionCleared`].
    CongestionCleared(u64),
    /// The end of an operation that asked to be reported. These come before all else.
    Status {
        /// The operation's token.
        token: u64,
        /// How it ended.
        status: Status,
    },
}

impl<'a> Item<'a> {
    /// From a record of the receive ring, unless it is none to be shown, or only a later release
    /// knows its kind. `cookie` is from the record before it, or zero.
    #[inline(always)]
    pub(super) fn decode(prefix: &'a Incoming, payload: &'a [u8], cookie: u64) -> Option<Self> {
        let message = Message { payload, prefix, cookie };
        match prefix.kind.get() {
            Incoming::MESSAGE => Some(Self::Message(message)),
            _ => Notice::decode(prefix, message.source()).map(Self::Notice),
        }
    }
}
