//! The daemon's end of a receive ring.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::SystemTime;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{DaemonPage, Head, QueueFile, Space, address, copy_slice};
use rds_proto::grants::Ledger;
use rds_proto::wire::Header;
use zerocopy::{FromBytes, IntoBytes};

use super::gates::{Gate, Gates, JobName, Mark, PLACEHOLDER};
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

/// A long message or operation that is being read from a link straight into the ring, beyond its head.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(crate) link: LinkKey,
    pub(crate) header: Header,
    /// For the prefix, the payload and the next header.
    pub(crate) space: Space<'static>,
    /// Where in it the payload begins.
    pub(crate) start: usize,
    /// Bytes of it that are in use.
    pub(crate) filled: usize,
}

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    /// The true head. The application sees [`Self::visible`].
    pub(super) head: Head,
    /// Payload bytes ever delivered.
    delivered: u64,
    /// The next commit gives the reader something new.
    pub(super) arrived: bool,
    /// It must be evicted before anything else uses the ring.
    pub(crate) placement: Option<Placement>,
    pub(crate) ledger: Ledger<ConnId>,
    pub(super) gates: Gates,
    /// It has had a gate, so the file's held words need looking after.
    has_held: bool,
}

impl ReceiveQueue {
    pub(super) fn new(page: &DaemonPage) -> Self {
        let (head, delivered) = (page.receive_head.load(Relaxed), page.delivered.load(Relaxed));
        let mut queue = Self {
            head: Head(head),
            delivered,
            arrived: false,
            placement: None,
            ledger: Ledger::default(),
            gates: Gates::default(),
            has_held: page.held_delivered.load(Relaxed) != 0,
        };
        // An older daemon may have moved the head since, and left these words alone.
        if let Some(held) =
            page.held_delivered.load(Relaxed).checked_sub(1).filter(|&held| held >= delivered)
        {
            queue.gates.add(Gate { job: PLACEHOLDER, at: queue.mark(), bytes: 0 });
            (queue.head, queue.delivered) = (Head(page.held_head.load(Relaxed)), held);
        }
        queue
    }

    /// Where the next record goes.
    #[inline(always)]
    pub(crate) fn mark(&self) -> Mark {
        Mark { head: self.head, delivered: self.delivered }
    }

    /// How far the application may read.
    #[inline(always)]
    pub(super) fn visible(&self) -> Mark {
        self.gates.first().unwrap_or(self.mark())
    }

    /// Bytes that wait behind gates, with those of the gates' jobs.
    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.head.queued(self.visible().head.position()) as usize + self.gates.bytes()
    }

    /// Takes back the records staged since a mark.
    pub(crate) fn take_back(&mut self, to: Mark) {
        (self.head, self.delivered) = (to.head, to.delivered);
    }

    /// Stages a gate, which takes two more words of the commit.
    pub(super) fn add_gate(&mut self, gate: Gate) {
        self.has_held = true;
        self.gates.add(gate);
    }

    /// Whether a gate that a file tells of is at a place where there can be one.
    pub(super) fn may_have_gate_at(&self, at: Mark) -> bool {
        let behind = |mark: Mark| self.head.queued(mark.head.position());
        !self.gates.is_empty()
            && behind(at) <= behind(self.visible())
            && at.head.order() <= self.head.order()
    }

    /// Stages the opening of a job's gate, likewise. The record just behind it is given `kind`. That
    /// needs no journal: nobody sees it before the commit, and after a crash it is done again.
    #[allow(unsafe_code)]
    pub(super) fn open_gate(
        &mut self,
        page: &StateFile<DaemonPage>,
        job: JobName,
        kind: Option<u16>,
    ) {
        let before = self.visible();
        let Some(gate) = self.gates.remove(job) else { return };
        if let Some(kind) = kind
            && let Ok(Some(record)) = page.ring().peek(self.head, gate.at.head.position())
            // SAFETY: only the daemon writes the ring, and the application cannot see this record.
            && let Ok((prefix, _)) = Incoming::mut_from_prefix(unsafe { record.bytes_mut() })
        {
            prefix.kind = kind.into();
        }
        self.arrived |= self.visible() != before || self.ledger.has_waiters();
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
        self.push_parts(page, tail, prefix, [&[], payload])
    }

    /// The same, for a payload in two parts.
    #[inline(always)]
    pub(crate) fn push_parts(
        &mut self,
        page: &StateFile<DaemonPage>,
        tail: u32,
        prefix: &Incoming,
        [first, second]: [&[u8]; 2],
    ) -> bool {
        let len = PREFIX + first.len() + second.len();
        let grow = |span| page.grow_ring(span, self.head.queued(tail) == 0);
        let Some(mut space) = page.ring().reserve(self.head, tail, len, grow) else {
            return false;
        };
        space.prefetch(1024);
        let (front, rest) = space.body().split_at_mut(PREFIX);
        front.copy_from_slice(prefix.as_bytes());
        rest[..first.len()].copy_from_slice(first);
        copy_slice(second, &mut rest[first.len()..]);
        self.publish(space.finish(len), len - PREFIX);
        true
    }

    /// Stages a record for each payload that `next` finds at the `cursor`, until the ring is capped
    /// or cannot grow. The cursor ends after the last. Returns how many they were, and their bytes.
    #[inline(always)]
    pub(crate) fn push_each<'a, C: Copy>(
        &mut self,
        page: &StateFile<DaemonPage>,
        Target { tail, cap, .. }: Target,
        prefix: Incoming,
        cursor: &mut C,
        next: impl Fn(C) -> Option<(&'a [u8], C)>,
    ) -> (usize, usize) {
        let (ring, mut head, mut at, mut count, mut bytes) =
            (page.ring(), self.head, *cursor, 0, 0);
        while let Some((payload, after)) = next(at)
            && u64::from(head.queued(tail)) <= cap
            && let (len, is_empty) = (PREFIX + payload.len(), head.queued(tail) == 0)
            && let Some(mut space) =
                ring.reserve(head, tail, len, move |span| page.grow_ring(span, is_empty))
        {
            space.prefetch(1024);
            let (front, rest) = space.body().split_at_mut(PREFIX);
            front.copy_from_slice(prefix.as_bytes());
            copy_slice(payload, rest);
            (head, at, count, bytes) = (space.finish(len), after, count + 1, bytes + payload.len());
        }
        if count > 0 {
            *cursor = at;
            self.publish(head, bytes);
        }
        (count, bytes)
    }

    /// Stages the head after a record with this much payload.
    #[inline(always)]
    pub(crate) fn publish(&mut self, head: Head, payload: usize) {
        debug_assert!(self.placement.is_none());
        self.head = head;
        self.delivered = self.delivered.wrapping_add(payload as u64);
        self.arrived |= self.gates.is_empty();
    }

    /// Goes back to the smallest ring, dropping whatever is unread. Each word is right by itself, so
    /// this needs no journal.
    pub(super) fn shrink(&mut self, page: &StateFile<DaemonPage>) {
        self.gates = Gates::default();
        page.held_delivered.store(0, SeqCst);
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
        let mut visible = self.mark();
        if self.has_held {
            let held = if self.gates.is_empty() { 0 } else { self.delivered.wrapping_add(1) };
            transaction.set(page, &page.held_head, if held == 0 { 0 } else { self.head.0 });
            transaction.set(page, &page.held_delivered, held);
            visible = self.visible();
        }
        transaction.set(page, &page.delivered, visible.delivered);
        transaction.set(page, &page.receive_head, visible.head.0);
    }
}
