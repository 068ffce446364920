//! Finding the headers in what is written to a link, where a write may stop at any byte.

use std::io::IoSlice;

use rds_proto::wire::{HEADER_LEN, Header};

#[derive(Debug)]
pub(in crate::links) struct Splitter {
    /// It began in the middle of a frame, and has not come to a boundary yet.
    is_lost: bool,
    /// As much of the next header as has been written.
    header: Vec<u8>,
    /// Bytes of payload to pass before that.
    payload_left: usize,
}

impl Splitter {
    pub(super) fn new(is_mid_frame: bool) -> Self {
        Self { is_lost: is_mid_frame, header: Vec::new(), payload_left: 0 }
    }

    /// Calls `found` for each header that the first `written` bytes of `slices` complete. Every
    /// slice must end where a frame does. Returns how many bytes it could not follow.
    pub(super) fn feed(
        &mut self,
        slices: &[IoSlice<'_>],
        mut written: usize,
        mut found: impl FnMut(&Header),
    ) -> usize {
        let mut unfollowed = 0;
        for slice in slices.iter().filter(|slice| !slice.is_empty()) {
            let bytes = &slice[..written.min(slice.len())];
            written -= bytes.len();
            if self.is_lost {
                unfollowed += bytes.len();
                self.is_lost = bytes.len() < slice.len();
            } else {
                self.follow(bytes, &mut found);
            }
        }
        unfollowed
    }

    fn follow(&mut self, mut bytes: &[u8], found: &mut impl FnMut(&Header)) {
        while !bytes.is_empty() {
            let payload = self.payload_left.min(bytes.len());
            let end = bytes.len().min(payload + HEADER_LEN - self.header.len());
            self.header.extend(&bytes[payload..end]);
            (self.payload_left, bytes) = (self.payload_left - payload, &bytes[end..]);
            if let Some(header) = Header::peek(&self.header) {
                self.payload_left = header.len.get() as usize;
                found(header);
                self.header.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_is_found_however_the_writes_are_cut_and_wherever_it_begins() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let headers: Vec<_> = (0..12).map(|n| Header::new(n, n, random.u32(..100))).collect();
            let frame = |h: &Header| [h.bytes(), &vec![0xff; h.len.get() as usize]].concat();
            let segments: Vec<Vec<_>> =
                headers.chunks(3).map(|three| three.iter().flat_map(frame).collect()).collect();
            let mut slices: Vec<_> = segments.iter().map(|bytes| IoSlice::new(bytes)).collect();
            let before = if seed % 2 == 0 { 0 } else { random.usize(1..segments[0].len()) };
            let mut rest = &mut slices[..];
            IoSlice::advance_slices(&mut rest, before);

            let (mut splitter, mut found, mut unfollowed) = (Splitter::new(before > 0), vec![], 0);
            while !rest.is_empty() {
                let written = random.usize(..400).min(rest.iter().map(|slice| slice.len()).sum());
                unfollowed += splitter.feed(rest, written, |header| found.push(*header));
                IoSlice::advance_slices(&mut rest, written);
            }
            let wanted = match before {
                0 => (&headers[..], 0),
                _ => (&headers[3..], segments[0].len() - before),
            };
            assert_eq!((&found[..], unfollowed), wanted, "seed {seed}");
        }
    }
}
