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

/// In the receive ring.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Incoming {
    /// The source port.
    pub port: U16,
    /// [`Incoming::MESSAGE`] or [`Incoming::UNDELIVERED`]. Readers skip other kinds.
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
}
