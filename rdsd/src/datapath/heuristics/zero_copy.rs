//! Giving a link the log's pages in place of a copy, for writes that are long enough to repay it.
//!
//! The peer reads the pages as they are when it gets to them, so the log must not reuse them before
//! that: `state/log/shared_pages.rs` sees to it.

use rds_proto::connection::Peer;
use rds_proto::cursor::Stamped;

use crate::links::Link;
use crate::peers::Conn;

/// A write is zero-copy if it has this many bytes, and a quarter of that for each segment.
const WORTHWHILE: usize = 32 << 10;

#[derive(Debug)]
pub(crate) struct ZeroCopy {
    enabled: bool,
}

impl ZeroCopy {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled }
    }

    /// Whether the write of these segments would be zero-copy, but for the link's outbox.
    #[inline]
    pub(crate) fn is_worthwhile(&self, conn: &Conn, link: &Link, segments: Stamped) -> bool {
        self.measure(conn, link, segments).is_some()
    }

    /// Whether the write of these segments is zero-copy. If so, the log has been told.
    #[inline]
    pub(crate) fn decide(&self, conn: &mut Conn, link: &Link, segments: Stamped) -> bool {
        // A write that includes the outbox must be a copy, as that buffer is reused at once.
        let measured = self.measure(conn, link, segments).filter(|_| link.outbox.is_empty());
        measured.is_some_and(|(last, bytes)| conn.share_pages(last, bytes))
    }

    /// The last sequence and the bytes of a write that repays it.
    #[inline]
    fn measure(&self, conn: &Conn, link: &Link, segments: Stamped) -> Option<(u64, usize)> {
        let offset = conn.cursor().offset();
        // A kernel does not say when it has read the pages.
        if conn.unwritten() < WORTHWHILE + offset
            || !(self.enabled && link.capabilities.zero_copy)
            || conn.protocol().durable().peer != Peer::Rdsd
        {
            return None;
        }
        let (mut count, mut bytes, mut last) = (0, 0, 0);
        for segment in conn.segments_of(segments) {
            if segment.is_repeat() || segment.origin().is_none() {
                return None;
            }
            (count, bytes, last) = (count + 1, bytes + segment.frames.len(), segment.last());
        }
        let bytes = bytes.saturating_sub(offset);
        (bytes >= WORTHWHILE.max(count * WORTHWHILE / 4)).then_some((last, bytes))
    }
}

#[cfg(test)]
mod tests {
    use rds_proto::TransportKind;

    use super::*;
    use crate::datapath::heuristics::Heuristic;
    use crate::sim::burst::Burst;

    #[test]
    fn only_a_long_write_to_an_rdsd_on_a_transport_that_can_is_zero_copy() {
        let (burst, sends) = (Burst::of(1, WORTHWHILE), |burst: Burst| burst.run()["link_loans"]);
        assert_eq!(sends(burst), 1);
        assert_eq!(sends(Burst { len: WORTHWHILE / 2, ..burst }), 0);
        assert_eq!(sends(Burst { linux: true, ..burst }), 0);
        assert_eq!(sends(Burst { kind: TransportKind::Ib, ..burst }), 0);
        assert_eq!(sends(Burst { without: Some(Heuristic::ZeroCopy), ..burst }), 0);
    }
}
