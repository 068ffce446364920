//! What precedes a payload in the two rings of a socket.

use rds_proto::operation::{Cookie, Status};
use zerocopy::native_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// In the send ring.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Outgoing {
    /// The destination port.
    pub port: U16,
    /// The destination address, as an index into the client's table.
    pub slot: U16,
}

impl Outgoing {
    /// In `slot`: a deadline lies between this prefix and the payload. It is a native-endian `u64`
    /// of milliseconds on the host's monotonic clock, and never zero.
    pub const EXPIRES: u16 = 1 << 15;
    /// In `slot`: a token, a native-endian `u64`, lies before the payload and after any deadline.
    /// The daemon gives it back if the message is discarded.
    pub const TOKEN: u16 = 1 << 14;
    /// In `slot`, with [`Outgoing::TOKEN`]: it also does so if the message is acknowledged.
    pub const REPORT_SUCCESS: u16 = 1 << 13;
    /// In `slot`: two native-endian `u64` lie before the payload and after any token. They are an
    /// [`Extension`].
    pub const EXTENDED: u16 = 1 << 12;

    #[inline(always)]
    pub(crate) fn new(port: u16, slot: u16) -> Self {
        Self { port: port.into(), slot: slot.into() }
    }
}

/// When the initiator of an operation is told how it ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Report {
    /// Never.
    #[default]
    Never = 0,
    /// If it fails, and then always as [`Status::Dropped`]. That is `RDS_RECVERR`.
    OnFailure = 1,
    /// Whatever the status. That is `RDS_RDMA_NOTIFY_ME`.
    Always = 2,
}

impl Report {
    /// What the initiator is told of an operation that ended so.
    pub fn of(self, status: Status) -> Option<Status> {
        match self {
            Self::Always => Some(status),
            Self::OnFailure if status != Status::Success => Some(Status::Dropped),
            _ => None,
        }
    }
}

/// What makes a record of the send ring more than a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extension {
    /// A cookie goes with the message.
    Cookie(Cookie),
    /// The payload is that of an [operation](rds_proto::operation)'s frame. The record's token is
    /// the one for its status. It counts in the socket's total, and for its address only as an
    /// empty message does, until the daemon has taken it.
    Operation(Report),
    /// The payload is a [patch](super::patch) for the bounce region with this key. It goes to no
    /// peer, and counts for nothing.
    Refresh(u32),
}

impl Extension {
    pub(crate) fn encode(self) -> [u64; 2] {
        match self {
            Self::Cookie(cookie) => [1, cookie.0],
            Self::Operation(report) => [2, report as u64],
            Self::Refresh(key) => [3, key.into()],
        }
    }

    /// `None` if no client writes that.
    pub fn decode([kind, value]: [u64; 2]) -> Option<Self> {
        match kind {
            1 => Some(Self::Cookie(Cookie(value))),
            2 => Report::from_repr(value as u8).map(Self::Operation),
            3 => Some(Self::Refresh(value as u32)),
            _ => None,
        }
    }
}

/// In the receive ring.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Incoming {
    /// The source port.
    pub port: U16,
    /// [`Incoming::MESSAGE`], or a kind of notice. Readers skip kinds that they do not know.
    pub kind: U16,
    /// The source address.
    pub address: [u8; 16],
    /// Microseconds since 1970 on arrival. In a completion, the message's token.
    pub time: U64,
}

impl Incoming {
    /// A message from that address and port.
    pub const MESSAGE: u16 = 0;
    /// A message to that address and port found no socket.
    pub const UNDELIVERED: u16 = 1;
    /// A message to that address and port expired, and never left this host.
    pub const EXPIRED: u16 = 2;
    /// One expired after its link had dropped, and may have arrived.
    pub const EXPIRED_IN_DOUBT: u16 = 3;
    /// The peer at that address has gone down. The port is zero.
    pub const PEER_DOWN: u16 = 4;
    /// It has come back.
    pub const PEER_UP: u16 = 5;
    /// It has lost its state, with its sockets and their unread messages.
    pub const PEER_LOST_STATE: u16 = 6;
    /// The completion of a message to that address and port, which was acknowledged.
    pub const SEND_ACKNOWLEDGED: u16 = 7;
    /// That of one that was cancelled.
    pub const SEND_CANCELLED: u16 = 8;
    /// That of one that expired, and never left this host.
    pub const SEND_EXPIRED: u16 = 9;
    /// That of one that expired, and may have arrived.
    pub const SEND_EXPIRED_IN_DOUBT: u16 = 10;
    /// That of one whose peer the daemon may not reach.
    pub const SEND_UNREACHABLE: u16 = 11;
    /// The next record is a message, and `time` is the cookie that came with it.
    pub const COOKIE: u16 = 12;
    /// A message whose operation failed. Nobody reads it.
    pub const VOID: u16 = 13;
    /// In a service socket: a [`Job`](super::service::Job) with a peer's request.
    pub const REQUEST: u16 = 14;
    /// In a service socket: one with the end of an operation that this process started.
    pub const ANSWER: u16 = 15;
    /// In a service socket: one with a [patch](super::patch) of what a kernel has written.
    pub const PATCH: u16 = 16;
    /// With a status added, the end of an operation. `time` is its token.
    const STATUS: u16 = 256;

    /// The kind of record for an operation that ended so.
    pub fn kind_for(status: Status) -> u16 {
        Self::STATUS + status as u16
    }

    /// The reverse of [`Incoming::kind_for`].
    #[inline]
    pub fn status(&self) -> Option<Status> {
        let number = u8::try_from(self.kind.get().checked_sub(Self::STATUS)?).ok()?;
        Some(Status::from_number(number))
    }
}
