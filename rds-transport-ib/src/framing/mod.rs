//! Converting between a stream of frames and SENDs. It makes no verbs calls.
//!
//! Every SEND starts with an RDS header, which has its checksum and may grant credits.

mod credits;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

pub use credits::Credits;
pub use pack::{Input, Packed, Packer};
pub use unpack::{BadFragment, Unpacker};

use rds_proto::cm::KERNEL_FRAGMENT;
use rds_proto::wire::HEADER_LEN;

const KERNEL_PAYLOAD: usize = KERNEL_FRAGMENT as usize;

/// How a link's SENDs are filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Each has a message's own header and the next 4 KiB of its payload.
    Kernel,
    /// Each has a header with a serial number and a length, then that many bytes of the stream.
    /// The size is of the whole SEND, which thus fills its last packet.
    Packed {
        /// A power of two.
        size: u32,
    },
}

impl Framing {
    pub fn fragment_size(self) -> u32 {
        match self {
            Self::Kernel => KERNEL_FRAGMENT,
            Self::Packed { size } => size,
        }
    }
}

/// Bytes in a buffer: a fragment, a header before it and one after, in whole cache lines.
pub fn buffer_len(fragment_size: u32) -> usize {
    (fragment_size as usize + 2 * HEADER_LEN).next_multiple_of(64)
}
