//! Writing runs of short messages as [bundles](rds_proto::wire::bundle).
//!
//! A header is most of a short message's frame, and TCP, TLS and the peer all pay by the byte. The
//! log keeps a header for each message, so it can go to any peer, and is packed on its way out.

use std::io::IoSlice;

use rds_proto::connection::Connection;
use rds_proto::cursor::Stamped;
use rds_proto::wire::{HEADER_LEN, bundle};

use crate::peers::Conn;
use crate::state::MAX_SEGMENT;

/// Packing pays for a write with this many messages, and two for each segment,
const MANY: usize = 8;
/// of up to this size on average.
const SHORT: usize = 256;
/// A write takes no more segments once it has this many bytes. What the link has no room for must
/// be kept in its outbox.
const ENOUGH: usize = 48 << 10;

#[derive(Debug)]
pub(crate) struct Bundler {
    enabled: bool,
    packed: Vec<u8>,
}

impl Bundler {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled, packed: Vec::new() }
    }

    /// Whether to pack the write of these segments.
    #[inline]
    pub(crate) fn is_worthwhile(&self, conn: &Conn, segments: Stamped) -> bool {
        if conn.unwritten() < MANY * HEADER_LEN
            || !(self.enabled && conn.protocol().takes_bundles())
            || conn.cursor().offset() > 0
        {
            return false;
        }
        let (mut runs, mut count, mut bytes) = (0, 0, 0);
        for segment in conn.segments_of(segments) {
            (runs, count) = (runs + 1, count + segment.count() as usize);
            bytes += segment.frames.len();
        }
        count >= MANY.max(2 * runs) && bytes <= count * (HEADER_LEN + SHORT)
    }

    /// About how many bytes of a log make a write of `size`, if its messages are this long.
    #[inline]
    pub(crate) fn frames_in(&self, size: usize, protocol: &Connection, len: usize) -> usize {
        match self.enabled && len <= SHORT && protocol.takes_bundles() {
            true => (size * (HEADER_LEN + len) / (2 + len)).min(2 * size),
            false => size,
        }
    }

    /// Packs the first of some slices of whole frames. Returns the result, and how many bytes of
    /// the slices it stands for.
    pub(crate) fn pack(&mut self, slices: &[IoSlice<'_>]) -> (&[u8], usize) {
        let (mut len, mut taken) = (0, 0);
        for frames in slices {
            if len >= ENOUGH || frames.len() > 2 * MAX_SEGMENT && taken > 0 {
                break;
            }
            self.packed.resize(self.packed.len().max(len + frames.len()), 0);
            len += bundle::pack(frames, &mut self.packed[len..]);
            taken += frames.len();
        }
        (&self.packed[..len], taken)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::heuristics::Heuristic;
    use crate::sim::burst::Burst;

    #[test]
    fn only_many_short_messages_for_an_rdsd_are_bundled() {
        let (burst, writes) =
            (Burst::of(100, 64), |burst: Burst| burst.run()["link_bundled_writes"]);
        assert!(writes(burst) > 0);
        assert_eq!(writes(Burst { len: SHORT + 1, ..burst }), 0);
        assert_eq!(writes(Burst { rounds: 7, ..burst }), 0);
        assert_eq!(writes(Burst { linux: true, ..burst }), 0);
        assert_eq!(writes(Burst { without: Some(Heuristic::Bundling), ..burst }), 0);
    }
}
