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
    /// Microseconds since 1970 on arrival.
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
}
