//! The private data of RDMA CM requests, replies and rejects.
//!
//! ```text
//! sender  receiver  version  minors  ToS  zero  ack  credits  mark
//! 4 / 16  4 / 16    2        2       1    3     8    4        4
//! ```
//!
//! The mark lies in what kernels treat as padding: they zero it and never read it. An IPv6 request
//! has no other room, because the CM carries 56 bytes at most.

use std::fmt;
use std::net::IpAddr;

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Payload bytes in a kernel's fragment.
pub const KERNEL_FRAGMENT: u32 = 4096;
/// The largest fragment that two rdsd agree on.
pub const MAX_FRAGMENT: u32 = 64 << 10;
/// Minor versions 0 and 1.
pub const MINORS: u16 = 0b11;

/// The mark's first three bytes. The fourth is the base-2 logarithm of the fragment size.
const MARK: [u8; 3] = *b"Rd\x01";

/// A protocol version. It does not alter framing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// The number before the dot.
    pub major: u8,
    /// The number after it.
    pub minor: u8,
}

impl Version {
    /// What rdsd proposes first.
    pub const CURRENT: Self = Self { major: 4, minor: 1 };
    /// What Linux proposes, and what rdsd falls back to.
    pub const COMPATIBLE: Self = Self { major: 3, minor: 1 };
    const FOUR_ZERO: Self = Self { major: 4, minor: 0 };
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct AfterAddresses {
    major: u8,
    minor: u8,
    minors: U16,
    tos: u8,
    /// Oracle's kernel offers a fragment size here, and takes zero for 4 KiB.
    zero: [u8; 3],
    ack: U64,
    credits: U32,
    mark: [u8; 4],
}

/// What each side says of itself in a request or reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    /// The sender's address.
    pub sender: IpAddr,
    /// The receiver's address, of the same family.
    pub receiver: IpAddr,
    /// Proposed in a request, chosen in a reply.
    pub version: Version,
    /// A bit for each minor version that the sender speaks.
    pub minors: u16,
    /// The lane.
    pub tos: u8,
    /// The last sequence that the sender received, or 0.
    pub ack: u64,
    /// Receive buffers granted. With 0 the receiver may send as it likes.
    pub credits: u32,
    /// From an rdsd, the largest fragment that it takes: a power of two. `None` from a kernel.
    pub rdsd_fragment: Option<u32>,
}

/// Private data that cannot be RDS's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PrivateDataError {
    /// It ends early.
    #[error("{0} bytes of private data are too few for RDS")]
    Short(usize),
    /// An rdsd's mark has an impossible size.
    #[error("a fragment of 2^{0} bytes is below the minimum of {KERNEL_FRAGMENT}")]
    Fragment(u8),
}

impl PrivateData {
    /// Reads the layout of one address family. The CM pads with zeros, which are ignored.
    pub fn parse(bytes: &[u8], ipv6: bool) -> Result<Self, PrivateDataError> {
        let short = PrivateDataError::Short(bytes.len());
        let addresses = if ipv6 { addresses::<16>(bytes) } else { addresses::<4>(bytes) };
        let (sender, receiver, rest) = addresses.ok_or(short)?;
        let (fields, _) = AfterAddresses::ref_from_prefix(rest).map_err(|_| short)?;
        let rdsd_fragment = match fields.mark {
            [a, b, c, _] if [a, b, c] != MARK => None,
            [.., log] if u32::from(log) < KERNEL_FRAGMENT.ilog2() => {
                return Err(PrivateDataError::Fragment(log));
            }
            [.., log] => Some(1 << u32::from(log).min(MAX_FRAGMENT.ilog2())),
        };
        Ok(Self {
            sender,
            receiver,
            version: Version { major: fields.major, minor: fields.minor },
            minors: fields.minors.get(),
            tos: fields.tos,
            ack: fields.ack.get(),
            credits: fields.credits.get(),
            rdsd_fragment,
        })
    }

    /// The wire form: 32 bytes for IPv4, 56 for IPv6.
    pub fn encode(&self) -> Vec<u8> {
        let mark = |size: u32| [MARK[0], MARK[1], MARK[2], size.max(1).ilog2() as u8];
        let fields = AfterAddresses {
            major: self.version.major,
            minor: self.version.minor,
            minors: self.minors.into(),
            tos: self.tos,
            zero: [0; 3],
            ack: self.ack.into(),
            credits: self.credits.into(),
            mark: self.rdsd_fragment.map_or([0; 4], mark),
        };
        let mut bytes = Vec::new();
        for address in [self.sender, self.receiver] {
            match address {
                IpAddr::V4(address) => bytes.extend(address.octets()),
                IpAddr::V6(address) => bytes.extend(address.octets()),
            }
        }
        bytes.extend(fields.as_bytes());
        bytes
    }

    /// The version with which Linux answers this request, or `None` if it rejects it.
    pub fn answer(&self) -> Option<Version> {
        match self.version.major {
            4 if self.minors & 0b10 != 0 => Some(Version::CURRENT),
            4 if self.minors & 0b01 != 0 => Some(Version::FOUR_ZERO),
            0 => Some(Version::FOUR_ZERO),
            _ => (self.version == Version::COMPATIBLE).then_some(Version::COMPATIBLE),
        }
    }

    /// The version with which rdsd answers it.
    ///
    /// Linux proposes 3.1 although it speaks 4.1. Every kernel takes the version from the reply, and
    /// frames alike in both, so 3.1 is answered with 4.1.
    pub fn newest_answer(&self) -> Option<Version> {
        self.answer().map(|it| if it == Version::COMPATIBLE { Version::CURRENT } else { it })
    }
}

fn addresses<const N: usize>(bytes: &[u8]) -> Option<(IpAddr, IpAddr, &[u8])>
where
    IpAddr: From<[u8; N]>,
{
    let (sender, rest) = bytes.split_first_chunk::<N>()?;
    let (receiver, rest) = rest.split_first_chunk::<N>()?;
    Some(((*sender).into(), (*receiver).into(), rest))
}

/// What came with a reject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reject {
    /// A kernel's code 1, which stands for a version mismatch and for a connect race alike. A kernel
    /// that sends it speaks 4.1.
    Incompatible,
    /// An rdsd's explanation, in printable ASCII.
    Rdsd(String),
    /// Anything else, without trailing zeros.
    Other(Vec<u8>),
}

impl Reject {
    /// The most that InfiniBand's CM carries in a reject.
    const MAX_LEN: usize = 148;

    /// A reject that says `why`. It starts with a kernel's code in host order, because Linux tries
    /// again after no other.
    pub fn encode(why: &str) -> Vec<u8> {
        let mut bytes = [&1_u32.to_ne_bytes()[..], &MARK, why.as_bytes()].concat();
        bytes.truncate(Self::MAX_LEN);
        bytes
    }

    /// Reads a reject from a host of either byte order.
    pub fn parse(bytes: &[u8]) -> Self {
        let trimmed = |bytes: &[u8]| {
            bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].to_vec()
        };
        let ([1, 0, 0, 0, rest @ ..] | [0, 0, 0, 1, rest @ ..]) = bytes else {
            return Self::Other(trimmed(bytes));
        };
        let printable = |byte| if matches!(byte, b' '..=b'~') { char::from(byte) } else { '?' };
        match rest.strip_prefix(&MARK) {
            Some(text) => Self::Rdsd(trimmed(text).into_iter().map(printable).collect()),
            None => Self::Incompatible,
        }
    }
}

impl fmt::Display for Reject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Incompatible => f.write_str("code 1 (a connect race, or the protocol version)"),
            Self::Rdsd(text) => write!(f, "rdsd says \"{text}\""),
            Self::Other(bytes) if bytes.is_empty() => f.write_str("none"),
            Self::Other(bytes) => bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}
