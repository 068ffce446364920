//! The first page of a log's file, and how a connection's sequence numbers are stored in it.

use std::sync::atomic::AtomicU64;

use rds_ipc::shm::address::SharedIp;
use rds_ipc::shm::{Page, Preamble, QueuePage, RingStarts};
use rds_proto::connection::{Durable, Peer};

/// The start of a log's file.
#[derive(Debug)]
#[repr(C)]
pub struct LogPage {
    preamble: Preamble,
    pub(super) local: SharedIp,
    pub(super) remote: SharedIp,
    /// The ToS in its lowest byte, and the path in the next.
    pub(super) tos: AtomicU64,
    /// Nonzero if a link may have some of the pages: see [`super::shared_pages`].
    pub(super) shared: AtomicU64,
    pub(super) head: AtomicU64,
    pub(super) tail: AtomicU64,
    /// See [`encode`].
    pub(super) durable: [AtomicU64; 4],
    starts: RingStarts,
    /// Bits of [`super::Note`], and the peer's features.
    pub(super) notes: AtomicU64,
}

// SAFETY: `repr(C)`, a preamble first, and only atomics; `ring` asserts the size.
unsafe impl Page for LogPage {
    const MAGIC: [u8; 8] = *b"rdsd-lg\0";
    const MAPPED: usize = Self::FILE_LEN;
}

impl QueuePage for LogPage {
    const RING_OFFSET: usize = 4096;
    const MAX_ORDER: u8 = 15;

    #[inline]
    fn starts(&self) -> &RingStarts {
        &self.starts
    }
}

#[inline]
pub(super) fn encode(durable: &Durable) -> [u64; 4] {
    let generations = u64::from(durable.generation) << 32 | u64::from(durable.peer_generation);
    let bits = u64::from(durable.synchronised) << 8 | u64::from(durable.single_path) << 9;
    [generations, durable.next_tx, durable.next_rx, durable.peer as u64 | bits]
}

pub(super) fn decode([generations, next_tx, next_rx, bits]: [u64; 4]) -> Option<Durable> {
    let sane = generations >> 32 != 0 && (2..1 << 63).contains(&next_tx) && bits >> 10 == 0;
    Some(Durable {
        generation: (generations >> 32) as u32,
        peer_generation: generations as u32,
        next_tx,
        next_rx,
        peer: Peer::from_repr(bits as u8).filter(|_| sane)?,
        synchronised: bits >> 8 & 1 == 1,
        single_path: bits >> 9 & 1 == 1,
    })
}
