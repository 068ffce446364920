//! What precedes a payload in the two rings of a socket.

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

    #[inline(always)]
    pub(crate) fn new(port: u16, slot: u16) -> Self {
        Self { port: port.into(), slot: slot.into() }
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
}
