//! Congestion maps: one bit for each port of an address, set while that port takes no messages.
//!
//! A map is handled as 64-bit words. Port `p` is bit `p % 64` of word `p / 64`, and the words are
//! little-endian on the wire.

use crate::wire::{Header, MAP_LEN};

/// Words in a map.
pub const WORDS: usize = MAP_LEN / 8;

/// The index of a port's word, and its bit in that.
#[inline]
pub fn locate(port: u16) -> (usize, u64) {
    (usize::from(port / 64), 1 << (port % 64))
}

/// Every word of the map in a frame's payload. Whatever is missing is clear.
pub fn decode(payload: &[u8]) -> impl Iterator<Item = u64> + Clone {
    let words = payload.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
    words.chain(std::iter::repeat(0)).take(WORDS)
}

/// Appends the frame that carries a map. Words that are missing are clear.
pub fn encode(words: impl Iterator<Item = u64>, out: &mut Vec<u8>) {
    out.extend(Header::map().bytes());
    let end = out.len() + MAP_LEN;
    words.for_each(|word| out.extend(word.to_le_bytes()));
    out.resize(end, 0);
}

/// The ports that differ between two values of the word at `index`, and whether each is now
/// congested.
pub fn changes(index: usize, old: u64, new: u64) -> impl Iterator<Item = (u16, bool)> {
    let differing = (0..64).filter(move |bit| (old ^ new) >> bit & 1 == 1);
    differing.map(move |bit| ((index * 64 + bit) as u16, new >> bit & 1 == 1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::HEADER_LEN;

    #[test]
    fn a_port_is_the_bit_that_linux_reads_and_is_found_again() {
        let (index, bit) = locate(4001);
        let mut frame = Vec::new();
        encode(std::iter::repeat_n(0, index).chain([bit]), &mut frame);
        assert_eq!(Header::peek(&frame).unwrap().check(), Ok(frame.len() - HEADER_LEN));
        assert_eq!(frame[HEADER_LEN + 4001 / 8], 1 << (4001 % 8));

        let words = decode(&frame[HEADER_LEN..]).enumerate();
        let found: Vec<_> = words.flat_map(|(index, word)| changes(index, 0, word)).collect();
        assert_eq!(found, [(4001, true)]);
        assert_eq!(changes(index, bit, 0).collect::<Vec<_>>(), [(4001, false)]);
        assert_eq!(decode(&[]).collect::<Vec<_>>(), [0; WORDS]);
    }
}
