//! The 48-byte header and its extensions, as `docs/wire.md` describes them.

pub mod bundle;
mod extensions;
mod greeting;
mod list;

use std::fmt;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use self::extensions::Extensions;
pub(crate) use self::greeting::Form;
pub use self::greeting::{Identity, Offer};
pub(crate) use self::list::{DIAL_REQUEST, GRANT, IDLE_INTERVAL};

/// Bytes in a header.
pub const HEADER_LEN: usize = 48;
/// The largest payload that rdsd or Linux sends.
pub const MAX_PAYLOAD: usize = 1 << 20;
/// The largest payload that rdsd takes from a peer. Oracle's kernel sends up to a page more.
pub const MAX_RECEIVED_PAYLOAD: usize = MAX_PAYLOAD + 4096;
/// Bytes that begin the payload of an [operation](crate::operation).
pub const DESCRIPTOR_LEN: usize = 64;
/// The largest payload of an operation: its descriptor, its data and its message.
pub const MAX_OPERATION_PAYLOAD: usize = DESCRIPTOR_LEN + 2 * MAX_PAYLOAD;
/// The most TCP paths that a connection can have.
pub const MAX_PATHS: u8 = 8;
/// Bytes in a congestion map: a bit for each port.
pub const MAP_LEN: usize = 8192;
/// A message to this port earns an empty answer.
pub const PING_PORT: u16 = 0;
/// The source port of probes. No socket can bind it.
pub const PROBE_PORT: u16 = 1;
/// The TCP port, and the RDMA CM port for IPv6.
pub const TCP_PORT: u16 = 16385;
/// The RDMA CM port for IPv4.
pub const RDMA_V4_PORT: u16 = 18634;

/// Bits of [`Header::flags`].
pub mod flag {
    /// The payload is a congestion map. Linux wants no other flag beside it.
    pub const MAP: u8 = 0x01;
    /// Asks for a prompt acknowledgement.
    pub const ACK_REQUIRED: u8 = 0x02;
    /// The receiver may have this message already.
    pub const RETRANSMITTED: u8 = 0x04;
    /// A heartbeat of Oracle's kernel, or of rdsd.
    pub const HEARTBEAT_PING: u8 = 0x08;
    /// The answer to a heartbeat.
    pub const HEARTBEAT_PONG: u8 = 0x10;
    /// Between two rdsd: the frame is an [operation](crate::operation). Oracle's kernel has another
    /// use for this bit.
    pub const OPERATION: u8 = 0x20;
    /// Between two rdsd: the sender wants to know if no socket is at the port.
    pub const REPORT: u8 = 0x40;
    /// Between two rdsd: the answer to [`REPORT`], with the ports swapped.
    pub const UNDELIVERED: u8 = 0x80;
}

/// A header as it lies on the wire. Any 48 bytes make one; [`Header::check`] judges it.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// From 1 in each direction; 0 in maps and bare acknowledgements.
    pub sequence: U64,
    /// The last sequence received.
    pub ack: U64,
    /// Payload bytes of the whole message.
    pub len: U32,
    /// Source port.
    pub source: U16,
    /// Destination port.
    pub destination: U16,
    /// See [`flag`].
    pub flags: u8,
    /// Receive buffers granted, on RDMA.
    pub credits: u8,
    /// Zero, except in the greeting of an rdsd.
    pub padding: [u8; 4],
    /// Internet checksum of the header, or zero for none.
    pub checksum: U16,
    /// See [`Extensions`].
    pub extensions: [u8; 16],
}

/// Why a header cannot be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    /// The length field is beyond what RDS sends.
    #[error("a payload of {0} bytes is over the limit of {MAX_RECEIVED_PAYLOAD}")]
    TooLong(u32),
    /// A map has the wrong size.
    #[error("a congestion map has {0} bytes instead of {MAP_LEN}")]
    MapLength(u32),
}

impl Header {
    /// A message's header, with no sequence or flags yet.
    #[inline]
    pub fn new(source: u16, destination: u16, len: u32) -> Self {
        Self {
            source: source.into(),
            destination: destination.into(),
            len: len.into(),
            ..Self::new_zeroed()
        }
    }

    /// The header of a congestion map.
    pub fn map() -> Self {
        Self { flags: flag::MAP, ..Self::new(0, 0, MAP_LEN as u32) }
    }

    /// The header at the start of `bytes`, if all of it is there.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Option<&Self> {
        Self::ref_from_prefix(bytes).ok().map(|(header, _)| header)
    }

    /// Like [`Header::peek`], for changing it in place.
    #[inline]
    pub fn peek_mut(bytes: &mut [u8]) -> Option<&mut Self> {
        Self::mut_from_prefix(bytes).ok().map(|(header, _)| header)
    }

    /// Takes a whole frame off the front of `frames`, and returns its header and payload.
    #[inline]
    pub fn take_frame<'a>(frames: &mut &'a [u8]) -> Option<(&'a Self, &'a [u8])> {
        let header = Self::peek(frames)?;
        let (payload, rest) = frames[HEADER_LEN..].split_at_checked(header.len.get() as usize)?;
        *frames = rest;
        Some((header, payload))
    }

    /// The wire form.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    /// The length of the payload that follows, if the header is acceptable.
    #[inline]
    pub fn check(&self) -> Result<usize, HeaderError> {
        let len = self.len.get();
        if self.is_map() && len as usize != MAP_LEN {
            Err(HeaderError::MapLength(len))
        } else if len as usize > MAX_RECEIVED_PAYLOAD
            && !(self.has(flag::OPERATION) && len as usize <= MAX_OPERATION_PAYLOAD)
        {
            Err(HeaderError::TooLong(len))
        } else {
            Ok(len as usize)
        }
    }

    /// Whether any of these [`flag`] bits is set.
    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// Whether the payload is a congestion map.
    #[inline]
    pub fn is_map(&self) -> bool {
        self.flags == flag::MAP
    }

    /// Whether it carries nothing but its ack, credits and flags.
    #[inline]
    pub fn is_bare(&self) -> bool {
        self.sequence == 0 && self.len == 0 && self.source == 0 && self.destination == 0
    }

    /// Whether it is a ping from [`PROBE_PORT`], as every greeting is.
    #[inline]
    pub fn is_probe(&self) -> bool {
        self.source == PROBE_PORT && self.destination == PING_PORT
    }

    /// Whether it answers a probe.
    #[inline]
    pub fn is_probe_answer(&self) -> bool {
        self.source == PING_PORT && self.destination == PROBE_PORT
    }

    fn sum(&self) -> u16 {
        let words = self.bytes().chunks_exact(2).map(|w| u16::from_be_bytes([w[0], w[1]]));
        let sum: u32 = words.map(u32::from).sum();
        let folded = (sum & 0xffff) + (sum >> 16);
        (folded + (folded >> 16)) as u16
    }

    /// Sets the checksum. RDMA needs it; TCP leaves it zero.
    pub fn seal(&mut self) {
        self.checksum = U16::ZERO;
        self.checksum = (!self.sum()).into();
    }

    /// Whether the checksum is right or absent.
    pub fn checksum_holds(&self) -> bool {
        self.checksum == 0 || self.sum() == 0xffff
    }
}

impl fmt::Debug for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "seq {} ack {} len {} ports {}>{} flags {:#04x}",
            self.sequence, self.ack, self.len, self.source, self.destination, self.flags
        )
    }
}
