//! The messages of a test.
//!
//! Each starts with a little-endian word: 3 bits of kind, 21 of length and 40 of number. A
//! numbered message continues with a slice of one fixed pattern, at an offset that follows from
//! its number. So the sender fills no buffer, and the check is one `memcmp`.

use std::sync::LazyLock;

use rds_client::MAX_MESSAGE;
use strum::FromRepr;

/// The size of the first word, and so of the smallest message.
pub(super) const HEADER: usize = 8;
const NUMBER_BITS: u32 = 40;
const LENGTH_BITS: u32 = 21;
const OFFSET_BITS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub(super) enum Kind {
    /// Starts a stream. Answered with `Ready`.
    Hello = 1,
    Ready,
    /// One message of a stream.
    Data,
    /// Ends a stream, with the number of the message that would be next. Answered with `Tally`.
    End,
    /// What arrived, as JSON.
    Tally,
    /// Answered with the same bytes.
    Echo,
}

/// The first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header(u64);

impl Header {
    #[inline]
    pub fn new(kind: Kind, number: u64, len: usize) -> Self {
        let top = (kind as u64) << LENGTH_BITS | len as u64;
        Self(top << NUMBER_BITS | number & ((1 << NUMBER_BITS) - 1))
    }

    #[inline]
    pub fn split(message: &[u8]) -> Option<(Self, &[u8])> {
        message.split_first_chunk().map(|(word, body)| (Self(u64::from_le_bytes(*word)), body))
    }

    #[inline]
    pub fn bytes(self) -> [u8; HEADER] {
        self.0.to_le_bytes()
    }

    #[inline]
    pub fn kind(self) -> Option<Kind> {
        Kind::from_repr((self.0 >> (NUMBER_BITS + LENGTH_BITS)) as u8)
    }

    /// The whole number that has these low bits and is nearest to `near`.
    #[inline]
    pub fn number(self, near: u64) -> u64 {
        const SPARE: u32 = u64::BITS - NUMBER_BITS;
        near.saturating_add_signed((self.0.wrapping_sub(near) << SPARE) as i64 >> SPARE)
    }

    #[inline]
    fn len(self) -> usize {
        (self.0 >> NUMBER_BITS) as usize & ((1 << LENGTH_BITS) - 1)
    }

    /// What must follow this header. `None` if no message can be that long or short.
    #[inline]
    pub fn body(self) -> Option<&'static [u8]> {
        let offset = (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - OFFSET_BITS)) as usize;
        PATTERN[8 * offset..].get(..self.len().checked_sub(HEADER)?)
    }
}

/// Written out here, because hosts with different builds must agree on it.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let step = |x: &u64| Some(x.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let words = std::iter::successors(Some(1), step).map(|x| x ^ x >> 32);
    words.take(MAX_MESSAGE / 8 + (1 << OFFSET_BITS)).flat_map(u64::to_le_bytes).collect()
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_keeps_its_fields_and_its_number_outlives_forty_bits() {
        for (number, near) in [(0, 0), (5, 9), (9, 5), (1 << 40, (1 << 40) - 1), (7 << 40, 7 << 40)]
        {
            let bytes = Header::new(Kind::Data, number, MAX_MESSAGE).bytes();
            let (header, _) = Header::split(&bytes).unwrap();
            assert_eq!((header.kind(), header.number(near)), (Some(Kind::Data), number));
            assert_eq!(header.body().unwrap().len(), MAX_MESSAGE - HEADER);
        }
    }

    #[test]
    fn neighbours_have_different_bodies() {
        let body = |number| Header::new(Kind::Data, number, 16).body().unwrap();
        assert!((0..10_000).all(|number| body(number) != body(number + 1)));
    }
}
