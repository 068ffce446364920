//! The daemon's end of a send ring: how far it has read, and the credit that it owes.
//!
//! A client names a destination address by its **slot** in a table of its own. Each message is
//! **charged** to its slot when the daemon takes it, and **credited** once it is acknowledged or
//! discarded. The client compares the two totals with its send buffer.

use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::record::Outgoing;
use rds_ipc::shm::{DaemonPage, Record};
use rds_proto::wire::MAX_PAYLOAD;
use zerocopy::{FromZeros, IntoBytes};

use crate::state::{Added, StateFile, Transaction};
use crate::table::ConnId;

/// Bytes before the payload in a record of the send ring.
pub(crate) const PREFIX: usize = size_of::<Outgoing>();
/// With this many messages outstanding to one address, a socket is not waiting for answers.
const STREAM: u64 = 3;
/// The part of the daemon's file that always has pages.
const FIRST_PAGE: usize = 4096;

/// A record's prefix and the size of its payload, if that is in range.
#[inline(always)]
pub(crate) fn read_prefix(record: &Record<'_>) -> Option<(Outgoing, usize)> {
    let len = record.size().checked_sub(PREFIX).filter(|&len| len <= MAX_PAYLOAD)?;
    let mut prefix = Outgoing::new_zeroed();
    record.copy_to(0, prefix.as_mut_bytes());
    Some((prefix, len))
}

/// The address that a slot last named, and the connection to it, which may be gone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) address: u128,
    pub(crate) conn: ConnId,
}

/// One of the client's destinations.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    pub(crate) route: Option<Route>,
    /// The [`SendQueue::pass`] in which the route was last found to match the client's address.
    pub(crate) checked_in: u64,
    /// Charges in logs.
    pub(crate) outstanding: u64,
    /// Charges to add to the client's credit at the next commit.
    credit: u64,
}

#[derive(Debug)]
pub(crate) struct SendQueue {
    /// The position of the next record to take.
    pub(crate) tail: u32,
    pub(crate) slots: Vec<Slot>,
    /// Counts the passes over the ring.
    pub(crate) pass: u64,
    /// The next commit may let a refused send through.
    pub(crate) made_room: bool,
    /// The charges ever taken from the ring, and those ever credited.
    taken: u64,
    released: u64,
    /// The slots that have credit to commit.
    credited: Vec<u16>,
}

impl SendQueue {
    pub(super) fn new(page: &DaemonPage) -> Self {
        Self {
            tail: page.send_tail.load(Relaxed) as u32,
            slots: Vec::new(),
            pass: 0,
            made_room: false,
            taken: page.taken.load(Relaxed),
            released: page.released.load(Relaxed),
            credited: Vec::new(),
        }
    }

    /// Charges in logs.
    #[inline]
    pub(crate) fn outstanding(&self) -> u64 {
        self.taken.wrapping_sub(self.released)
    }

    /// The slot, with its word in the daemon's page made safe to write. `None` if the file system
    /// is full.
    #[inline]
    pub(crate) fn open_slot(
        &mut self,
        page: &StateFile<DaemonPage>,
        slot: u16,
    ) -> Option<&mut Slot> {
        let slot = usize::from(slot);
        if slot >= self.slots.len() {
            let end = page.range_of(page.released_by_slot.get(slot)?).end;
            if end > FIRST_PAGE && !page.reserve(FIRST_PAGE..end) {
                return None;
            }
            self.slots.resize(slot + 1, Slot::default());
        }
        self.slots.get_mut(slot)
    }

    /// Charges an open slot for messages taken from the ring. Returns whether the socket is
    /// streaming there, rather than waiting for an answer to each message.
    #[inline(always)]
    pub(crate) fn charge(&mut self, slot: u16, added: Added) -> bool {
        let entry = &mut self.slots[usize::from(slot)];
        entry.outstanding += added.charge;
        self.taken = self.taken.wrapping_add(added.charge);
        entry.outstanding * added.count >= STREAM * added.charge
    }

    /// Returns whether this is the slot's first credit of the commit, which takes one more word.
    #[inline]
    pub(super) fn credit(&mut self, slot: u16, charge: u64) -> bool {
        (self.released, self.made_room) = (self.released.wrapping_add(charge), true);
        let Some(entry) = self.slots.get_mut(usize::from(slot)) else { return false };
        let first = entry.credit == 0;
        entry.outstanding = entry.outstanding.saturating_sub(charge);
        entry.credit += charge;
        if first {
            self.credited.push(slot);
        }
        first
    }

    /// After a restart: makes the total agree with the slots, and returns whether it did already.
    pub(super) fn reconcile(&mut self) -> bool {
        let in_logs = self.slots.iter().map(|slot| slot.outstanding).sum();
        let agreed = self.outstanding() == in_logs;
        self.released = self.taken.wrapping_sub(in_logs);
        agreed
    }

    #[inline]
    pub(super) fn record<'a>(
        &self,
        page: &'a StateFile<DaemonPage>,
        transaction: &mut Transaction<'a>,
    ) {
        transaction.set(page, &page.send_tail, self.tail.into());
        transaction.set(page, &page.taken, self.taken);
        for &slot in &self.credited {
            let word = &page.released_by_slot[usize::from(slot)];
            let credit = self.slots[usize::from(slot)].credit;
            transaction.set(page, word, word.load(Relaxed).wrapping_add(credit));
        }
        transaction.set(page, &page.released, self.released);
    }

    #[inline]
    pub(super) fn applied(&mut self) {
        for slot in self.credited.drain(..) {
            self.slots[usize::from(slot)].credit = 0;
        }
    }
}
