//! Writing records to the send ring. The caller holds the send lock.

use std::io::IoSlice;
use std::ops::Range;

use zerocopy::IntoBytes;

use super::Endpoint;
use crate::Completion;
use crate::shm::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use crate::shm::record::{Extension, Outgoing};
use crate::shm::{
    ClientPage, Head, MAX_DESTINATIONS, QueueFile, QueuePage, Space, charge, copy_slice,
};

const WORD: usize = size_of::<u64>();

/// An [`Outgoing`], and the words that its flags announce.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prefix {
    bytes: [u8; size_of::<Outgoing>() + 4 * WORD],
    len: usize,
}

impl Prefix {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// What some records count for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Charges {
    pub(super) slot: usize,
    /// Against the buffer for the slot's address.
    pub(super) to_slot: u64,
    /// Against the socket's total.
    pub(super) in_all: u64,
}

impl Charges {
    /// For ordinary messages whose charges come to this.
    #[inline(always)]
    pub(super) fn of(slot: usize, charge: u64) -> Self {
        Self { slot, to_slot: charge, in_all: charge }
    }
}

/// Copies `bytes` to the front of `body`, and leaves that at the rest.
#[inline(always)]
pub(super) fn put(body: &mut &mut [u8], bytes: &[u8]) {
    let (front, rest) = std::mem::take(body).split_at_mut(bytes.len());
    copy_slice(bytes, front);
    *body = rest;
}

impl Endpoint {
    /// The prefix of a record, with the socket's expiry.
    pub(super) fn prefix(
        &self,
        (slot, port): (usize, u16),
        completion: Option<Completion>,
        extension: Option<Extension>,
    ) -> Prefix {
        let (mut prefix, mut flags) = (Prefix { bytes: [0; _], len: size_of::<Outgoing>() }, 0);
        let mut add = |flag: u16, word: u64| {
            prefix.bytes[prefix.len..][..WORD].copy_from_slice(word.as_bytes());
            (prefix.len, flags) = (prefix.len + WORD, flags | flag);
        };
        if let expiry @ 1.. = self.client.expiry.load(Relaxed) {
            // Rounded up, so that no message expires early.
            let now = (self.clock)().as_nanos().div_ceil(1_000_000) as u64;
            add(Outgoing::EXPIRES, now + u64::from(expiry));
        }
        if let Some(Completion { token, on_success }) = completion {
            add(Outgoing::TOKEN | if on_success { Outgoing::REPORT_SUCCESS } else { 0 }, token);
        }
        extension
            .into_iter()
            .flat_map(Extension::encode)
            .for_each(|word| add(Outgoing::EXTENDED, word));
        put(&mut &mut prefix.bytes[..], Outgoing::new(port, slot as u16 | flags).as_bytes());
        prefix
    }

    /// As `push_message`, for one that has a deadline, a token or an extension. It is not inlined,
    /// so that other sends pay only for the branch.
    #[inline(never)]
    pub(super) fn push_with_terms(
        &self,
        slot: usize,
        port: u16,
        completion: Option<Completion>,
        extension: Option<Extension>,
        parts: &[IoSlice<'_>],
        len: usize,
    ) -> bool {
        self.push_message(
            slot,
            self.prefix((slot, port), completion, extension).bytes(),
            parts,
            len,
        )
    }

    #[inline(always)]
    pub(super) fn push_message(
        &self,
        slot: usize,
        prefix: &[u8],
        parts: &[IoSlice<'_>],
        len: usize,
    ) -> bool {
        self.push(
            Charges::of(slot, charge(len)),
            &[prefix.len() + len],
            #[inline(always)]
            |_, mut body| {
                put(&mut body, prefix);
                parts.iter().for_each(|part| put(&mut body, part));
                prefix.len() + len
            },
        )
    }

    /// Writes records of up to these sizes, and publishes all of them or none. `fill` gets the index
    /// and the body of each, perhaps more than once, and returns how much of that it has used.
    #[inline(always)]
    pub(super) fn push(
        &self,
        charges: Charges,
        sizes: &[usize],
        mut fill: impl FnMut(usize, &mut [u8]) -> usize,
    ) -> bool {
        loop {
            let Some((head, tail)) = self.send_cursors() else { return false };
            let mut next = head;
            for (index, &size) in sizes.iter().enumerate() {
                let Some(mut space) = self.reserve(next, tail, size) else { return false };
                let used = fill(index, space.body());
                next = space.finish(used);
            }
            if self.publish(head, next, charges) {
                return true;
            }
        }
    }

    /// The ring's head and tail, unless the daemon is freeing its pages.
    #[inline(always)]
    pub(super) fn send_cursors(&self) -> Option<(Head, u32)> {
        // Acquires the daemon's release of a trimmed head, and of its tail.
        let head = Head(self.client.send_head.load(Acquire));
        let tail = self.daemon.send_tail().load(Acquire) as u32;
        (!head.is_trimming()).then_some((head, tail))
    }

    #[inline(always)]
    pub(super) fn reserve(&self, head: Head, tail: u32, size: usize) -> Option<Space<'_>> {
        let grow = move |span| self.grow_send_ring(span);
        self.client.ring().reserve(head, tail, size, grow).inspect(|space| space.prefetch(1024))
    }

    /// Moves the head past some records, and charges for them. It fails only if the daemon has
    /// freed the ring's pages since `head` was read.
    #[inline(always)]
    pub(super) fn publish(&self, head: Head, next: Head, charges: Charges) -> bool {
        let (client, Charges { slot, to_slot, in_all }) = (&*self.client, charges);
        let total = &client.destinations[slot].sent;
        let before =
            [slot as u64, head.position().into(), total.load(Relaxed), client.sent.load(Relaxed)];
        self.record_undo(before);
        total.store(before[2] + to_slot, Relaxed);
        client.sent.store(before[3] + in_all, Relaxed);
        let next = next.0 & !Head::PINNED;
        let published = client.send_head.compare_exchange(head.0, next, SeqCst, Relaxed).is_ok();
        if !published {
            self.undo_unpublished();
        }
        published
    }

    fn grow_send_ring(&self, span: Range<usize>) -> bool {
        let base = ClientPage::RING_OFFSET;
        let grown = self.client.populate(base + span.start..base + span.end);
        if !grown {
            // Part of a ring is of no use here, and may be the last room there is.
            self.client.discard_from(base + span.start);
        }
        grown
    }

    /// Saves the totals for `undo_unpublished`. The position is stored last, because the other
    /// words count only while it equals the head.
    #[inline]
    fn record_undo(&self, [slot, position, slot_total, total]: [u64; 4]) {
        let undo = &self.client.undo;
        undo[0].store(slot, Relaxed);
        undo[2].store(slot_total, Relaxed);
        undo[3].store(total, Relaxed);
        std::sync::atomic::compiler_fence(SeqCst);
        undo[1].store(position | 1 << 32, Relaxed);
        std::sync::atomic::compiler_fence(SeqCst);
    }

    /// Takes back the charge of a message that was never published.
    #[cold]
    pub(super) fn undo_unpublished(&self) {
        let [slot, position, slot_total, total] =
            self.client.undo.each_ref().map(|w| w.load(Relaxed));
        if position == u64::from(Head(self.client.send_head.load(Relaxed)).position()) | 1 << 32 {
            self.client.destinations[slot as usize % MAX_DESTINATIONS]
                .sent
                .store(slot_total, Relaxed);
            self.client.sent.store(total, Relaxed);
        }
        self.client.undo[1].store(0, SeqCst);
    }
}
