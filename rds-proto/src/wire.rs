//! The 48-byte header and its extensions, as `docs/wire.md` describes them.

use std::fmt;
use std::ops::Range;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Bytes in a header.
pub const HEADER_LEN: usize = 48;
/// The largest payload that any RDS sends.
pub const MAX_PAYLOAD: usize = 1 << 20;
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
    /// Zero.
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
    #[error("a payload of {0} bytes is over the limit of {MAX_PAYLOAD}")]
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
        } else if len as usize > MAX_PAYLOAD {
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

/// How one rdsd introduces itself to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Names the sender's sequence numbers. It changes only when its state is lost.
    pub generation: u32,
    /// The receiver's generation as the sender knows it, or 0. The header's ack refers to it.
    pub knows: u32,
}

/// The extensions that rdsd reads or writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions {
    /// Type 5: how many TCP paths the sender offers.
    pub paths: Option<u16>,
    /// Type 6: a kernel's generation number.
    pub generation: Option<u32>,
    /// Type 7: the heartbeat capability of Oracle's kernel.
    pub capabilities: Option<u32>,
    /// Type 0x52, which comes last because Linux stops parsing at it.
    pub rdsd: Option<Identity>,
}

const PATHS: u8 = 5;
const GENERATION: u8 = 6;
const CAPABILITIES: u8 = 7;
const RDSD: u8 = 0x52;
pub(crate) const GRANT: u8 = 0x53;
pub(crate) const IDLE_INTERVAL: u8 = 0x54;
/// The first byte of rdsd's extension. An [`Offer`] follows it.
const RDSD_VERSION: u8 = 1;

/// The type and place of each extension, up to the end, an unknown type or a truncated body.
fn walk(space: [u8; 16]) -> impl Iterator<Item = (u8, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let kind = *space.get(at)?;
        let size = match kind {
            1 | 2 | GENERATION | CAPABILITIES | IDLE_INTERVAL => 4,
            3 => 8,
            PATHS => 2,
            GRANT => 11,
            RDSD => 12,
            _ => return None,
        };
        let body = at + 1..at + 1 + size;
        at = body.end;
        (body.end <= space.len()).then_some((kind, body))
    })
}

impl Header {
    /// The body of its extension of this type.
    pub(crate) fn extension(&self, kind: u8) -> Option<&[u8]> {
        let (_, body) = walk(self.extensions).find(|(found, _)| *found == kind)?;
        Some(&self.extensions[body])
    }

    /// Makes this its only extension.
    pub(crate) fn set_extension(&mut self, kind: u8, body: &[u8]) {
        self.extensions = [0; 16];
        self.extensions[0] = kind;
        self.extensions[1..=body.len()].copy_from_slice(body);
    }
}

/// What an rdsd's greeting says besides its [`Identity`]. The first release offers nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// It gives and takes [grants](crate::grants).
    pub grants: bool,
    /// It takes a TCP link for each lane.
    pub lanes: bool,
    /// The lane that this TCP link is for. Zero on RDMA, whose handshake has named it.
    pub lane: u8,
}

impl Offer {
    /// What a frame offers, if it is an rdsd's greeting.
    pub fn read(header: &Header) -> Option<Self> {
        let is_probe = header.source == PROBE_PORT && header.destination == PING_PORT;
        let body = header.extension(RDSD).filter(|body| is_probe && body[0] >= RDSD_VERSION)?;
        Some(Self { grants: body[1] & 1 != 0, lanes: body[1] & 2 != 0, lane: body[2] })
    }

    /// Adds it to a greeting that has its identity.
    pub(crate) fn write(self, greeting: &mut Header) {
        if let Some((_, body)) = walk(greeting.extensions).find(|(kind, _)| *kind == RDSD) {
            let body = &mut greeting.extensions[body];
            (body[1], body[2]) = (u8::from(self.grants) | u8::from(self.lanes) << 1, self.lane);
        }
    }
}

impl Extensions {
    /// Reads up to the end, an unknown type or a truncated body.
    pub fn parse(space: &[u8; 16]) -> Self {
        let mut found = Self::default();
        for (kind, body) in walk(*space) {
            let body = &space[body];
            let word = |at: usize| body[at..at + 4].iter().fold(0, |n, &b| n << 8 | u32::from(b));
            match kind {
                PATHS => found.paths = Some(u16::from_be_bytes([body[0], body[1]])),
                GENERATION => found.generation = Some(word(0)),
                CAPABILITIES => found.capabilities = Some(word(0)),
                RDSD if body[0] >= RDSD_VERSION => {
                    found.rdsd = Some(Identity { generation: word(4), knows: word(8) });
                }
                _ => {}
            }
        }
        found
    }

    /// The wire form. An extension that no longer fits is left out.
    pub fn encode(&self) -> [u8; 16] {
        let mut space = [0; 16];
        let mut at = 0;
        let mut put = |kind: u8, body: &[u8]| {
            if let Some([first, rest @ ..]) = space.get_mut(at..=at + body.len()) {
                *first = kind;
                rest.copy_from_slice(body);
                at += 1 + body.len();
            }
        };
        if let Some(paths) = self.paths {
            put(PATHS, &paths.to_be_bytes());
        }
        if let Some(generation) = self.generation {
            put(GENERATION, &generation.to_be_bytes());
        }
        if let Some(capabilities) = self.capabilities {
            put(CAPABILITIES, &capabilities.to_be_bytes());
        }
        if let Some(Identity { generation, knows }) = self.rdsd {
            let version = [RDSD_VERSION, 0, 0, 0];
            put(RDSD, [version, generation.to_be_bytes(), knows.to_be_bytes()].as_flattened());
        }
        space
    }
}
