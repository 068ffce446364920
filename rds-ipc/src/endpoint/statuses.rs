//! Taking the statuses of operations ahead of the messages that came before them, as Linux does.
//!
//! They are records of the receive ring like any other. A second cursor goes ahead of the reader's
//! to find them, and the reader then passes them by.

use super::{Endpoint, Item};
use crate::shm::atomic::Ordering::{Relaxed, Release};
use crate::shm::record::Incoming;
use crate::shm::{Head, ReadCursor};

const IN_USE: u64 = 1 << 32;

impl Endpoint {
    #[inline(always)]
    pub(super) fn has_used_operations(&self) -> bool {
        self.client.status_cursor.load(Relaxed) != 0
    }

    pub(super) fn start_status_cursor(&self) {
        let tail = ReadCursor::unpack(self.client.read.load(Relaxed)).tail;
        let start = IN_USE | u64::from(tail);
        let _ = self.client.status_cursor.compare_exchange(0, start, Release, Relaxed);
    }

    /// The caller holds the receive lock, as it does for all that follows.
    pub(super) fn set_status_cursor(&self, position: u32) {
        self.client.status_cursor.store(IN_USE | u64::from(position), Relaxed);
    }

    /// The cursor, or the reader's if that has passed it.
    fn status_cursor(&self, head: Head, tail: u32) -> u32 {
        let cursor = self.client.status_cursor.load(Relaxed) as u32;
        if head.queued(cursor) > head.queued(tail) { tail } else { cursor }
    }

    /// The oldest status that has not been taken, and the cursor that takes it.
    #[inline(never)]
    pub(super) fn next_status(&self, head: Head, tail: u32) -> Option<(Item<'static>, u32)> {
        let mut at = self.status_cursor(head, tail);
        while let Ok(Some((prefix, _, next))) = self.record_at(head, at) {
            if let Some(status) = prefix.status() {
                return Some((Item::Status { token: prefix.time.get(), status }, next));
            }
            at = next;
            self.set_status_cursor(at);
        }
        None
    }

    /// Consumes the statuses that were taken and the void messages at the front of the ring, which
    /// would otherwise keep the descriptor readable.
    #[inline(never)]
    pub(super) fn pass_spent_records(&self, head: Head, mut read: ReadCursor) -> ReadCursor {
        let unseen = head.queued(self.status_cursor(head, read.tail));
        while let Ok(Some((prefix, payload, next))) = self.record_at(head, read.tail)
            && (prefix.kind == Incoming::VOID
                || prefix.status().is_some() && head.queued(read.tail) > unseen)
        {
            read = read.past(next, payload.len());
            self.client.read.store(read.pack(), Release);
        }
        read
    }
}
