//! The daemon's end of a receive ring.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::SystemTime;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{DaemonPage, Head, QueueFile, Space, address};
use rds_proto::grants::Ledger;
use rds_proto::wire::Header;
use zerocopy::IntoBytes;

use crate::state::{StateFile, Transaction};
use crate::table::{ConnId, LinkKey, SocketId};

/// Bytes before the payload in a record of the receive ring.
pub(crate) const PREFIX: usize = size_of::<Incoming>();

/// The prefix of a record that arrives `at` this time.
#[inline]
pub(crate) fn incoming(kind: u16, from: SocketAddr, at: SystemTime) -> Incoming {
    let time = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Incoming {
        port: from.port().into(),
        kind: kind.into(),
        address: address::to_bytes(from.ip()),
        time: (time.as_micros() as u64).into(),
    }
}

/// A socket to deliver to. The client's cursor is read once for a batch of messages, because its
/// cache line is contended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) socket: SocketId,
    /// How far its ring had been read.
    pub(crate) tail: u32,
    /// The hard cap: ring space above which it takes no more.
    pub(crate) cap: u64,
}

impl Target {
    /// For messages that were granted their room, and so are taken whatever the socket holds.
    #[inline]
    pub(crate) fn uncapped(self) -> Self {
        Self { cap: u64::MAX, ..self }
    }

    /// For notices and the answers to pings. Nothing waits for them, so they get more room than
    /// granted messages can take, and are dropped beyond that.
    pub(crate) fn for_notices(self) -> Self {
        Self { cap: 2 * self.cap + (2 << 20), ..self }
    }
}

/// A long message that is being read from a link straight into the ring, beyond its head.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(crate) link: LinkKey,
    pub(crate) header: Header,
    /// For the prefix, the payload and the next header.
    pub(crate) space: Space<'static>,
    /// Bytes of it that are in use.
    pub(crate) filled: usize,
}

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    pub(super) head: Head,
    /// Payload bytes ever delivered.
    delivered: u64,
    /// The next commit gives the reader something new.
    pub(super) arrived: bool,
    /// It must be evicted before anything else uses the ring.
    pub(crate) placement: Option<Placement>,
    pub(crate) ledger: Ledger<ConnId>,
}

impl ReceiveQueue {
    pub(super) fn new(page: &DaemonPage) -> Self {
        let (head, delivered) = (page.receive_head.load(Relaxed), page.delivered.load(Relaxed));
        Self {
            head: Head(head),
            delivered,
            arrived: false,
            placement: None,
            ledger: Ledger::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> Head {
        self.head
    }

    #[inline(always)]
    pub(crate) fn is_capped(&self, target: Target) -> bool {
        u64::from(self.head.queued(target.tail)) > target.cap
    }

    /// Stages a record. `false` if the ring cannot grow.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        page: &StateFile<DaemonPage>,
        tail: u32,
        prefix: &Incoming,
        payload: &[u8],
    ) -> bool {
        let len = PREFIX + payload.len();
        let grow = |span| page.grow_ring(span, self.head.queued(tail) == 0);
        let Some(mut space) = page.ring().reserve(self.head, tail, len, grow) else {
            return false;
        };
        space.prefetch(1024);
        let (front, rest) = space.body().split_at_mut(PREFIX);
        front.copy_from_slice(prefix.as_bytes());
        rest.copy_from_slice(payload);
        self.publish(space.finish(len), payload.len());
        true
    }

    /// Stages the head after a record with this much payload.
    #[inline(always)]
    pub(crate) fn publish(&mut self, head: Head, payload: usize) {
        debug_assert!(self.placement.is_none());
        self.head = head;
        self.delivered = self.delivered.wrapping_add(payload as u64);
        self.arrived = true;
    }

    /// Goes back to the smallest ring, dropping whatever is unread. One word changes, so this needs
    /// no journal.
    pub(super) fn shrink(&mut self, page: &StateFile<DaemonPage>) {
        self.head = page.ring().trimmed(self.head);
        page.receive_head.store(self.head.0, SeqCst);
        page.shrink_ring();
    }

    /// The head goes last, as it is what lets the client read.
    #[inline]
    pub(super) fn record<'a>(
        &self,
        page: &'a StateFile<DaemonPage>,
        transaction: &mut Transaction<'a>,
    ) {
        transaction.set(page, &page.delivered, self.delivered);
        transaction.set(page, &page.receive_head, self.head.0);
    }
}
