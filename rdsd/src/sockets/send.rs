//! The daemon's end of a send ring: how far it has read, and the credit that it owes.
//!
//! A client names a destination address by its **slot** in a table of its own. Each message is
//! **charged** to its slot when the daemon takes it, and **credited** once it is acknowledged or
//! discarded. The client compares the two totals with its send buffer. Credit is **advanced** when
//! a message would otherwise hold up others while it waits.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::Completion;
use rds_ipc::shm::record::{Extension, Outgoing};
use rds_ipc::shm::{self, DaemonPage, Record};
use rds_proto::wire::{MAX_OPERATION_PAYLOAD, MAX_PAYLOAD};
use zerocopy::{FromZeros, IntoBytes};

use crate::state::{Added, Advance, StateFile, Transaction};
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

/// What a record says of its message, which may have a deadline, a token and an extension.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    /// Its slot is without the flags of [`Outgoing`].
    pub(crate) prefix: Outgoing,
    pub(crate) deadline: Option<NonZeroU64>,
    pub(crate) completion: Option<Completion>,
    pub(crate) extension: Option<Extension>,
    /// Where the payload is in the record, and its size.
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Envelope {
    /// `None` if the size is out of range.
    #[inline(always)]
    pub(crate) fn read(record: &Record<'_>) -> Option<Self> {
        const FLAGS: u16 =
            Outgoing::EXPIRES | Outgoing::TOKEN | Outgoing::REPORT_SUCCESS | Outgoing::EXTENDED;
        let (mut prefix, mut offset) = (Outgoing::new_zeroed(), PREFIX);
        record.size().checked_sub(PREFIX)?;
        record.copy_to(0, prefix.as_mut_bytes());
        let mut next_word = || {
            let mut word = 0u64;
            record.size().checked_sub(offset + size_of_val(&word))?;
            record.copy_to(offset, word.as_mut_bytes());
            offset += size_of_val(&word);
            Some(word)
        };
        let (flags, mut deadline, mut completion) = (prefix.slot.get() & FLAGS, None, None);
        let (mut extension, mut limit) = (None, MAX_PAYLOAD);
        if flags != 0 {
            prefix.slot = (prefix.slot.get() & !FLAGS).into();
            if flags & Outgoing::EXPIRES != 0 {
                deadline = NonZeroU64::new(next_word()?);
            }
            completion = match flags & (Outgoing::TOKEN | Outgoing::REPORT_SUCCESS) {
                0 => None,
                Outgoing::TOKEN => Some(Completion::on_failure(next_word()?)),
                Outgoing::REPORT_SUCCESS => return None,
                _ => Some(Completion::always(next_word()?)),
            };
            if flags & Outgoing::EXTENDED != 0 {
                let found = Extension::decode([next_word()?, next_word()?])?;
                if !matches!(found, Extension::Cookie(_)) {
                    limit = MAX_OPERATION_PAYLOAD;
                }
                extension = Some(found);
            }
        }
        let len = record.size() - offset;
        (len <= limit).then_some(Self { prefix, deadline, completion, extension, offset, len })
    }
}

/// What some messages count for, and how much of that has been credited already.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Charge {
    pub(crate) slot: u16,
    pub(crate) bytes: u64,
    pub(crate) advance: Advance,
}

/// The address that a slot last named, and the connection to it, which may be gone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) address: u128,
    pub(crate) conn: ConnId,
    /// It is not the socket's own lane and path. The choice is made again when the slot is empty.
    pub(crate) detour: bool,
}

/// One of the client's destinations.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slot {
    pub(crate) route: Option<Route>,
    /// The [`SendQueue::pass`] in which the route was last found to match the client's address.
    pub(crate) checked_in: u64,
    /// Charges that have not been credited.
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
    /// The part of `released` whose messages are still in logs.
    unconfirmed: u64,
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
            unconfirmed: page.unconfirmed.load(Relaxed),
            credited: Vec::new(),
        }
    }

    /// Charges in logs and backlogs.
    #[inline]
    pub(crate) fn outstanding(&self) -> u64 {
        self.uncredited().wrapping_add(self.unconfirmed)
    }

    /// Those of them that the client still counts in its total.
    #[inline]
    pub(crate) fn uncredited(&self) -> u64 {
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

    /// Charges for an operation, which counts only in the socket's total, as if it had had
    /// [`Advance::Slot`]. The little that its client charged to the slot is credited. The result is
    /// that of [`Self::advance`].
    pub(crate) fn charge_operation(&mut self, slot: u16, added: Added) -> bool {
        self.taken = self.taken.wrapping_add(added.charge);
        self.slots[usize::from(slot)].outstanding += shm::charge(0);
        self.advance(Charge { slot, bytes: shm::charge(0), advance: Advance::None }, Advance::Slot)
    }

    /// Credits whatever it takes to bring a charge to this advance. Returns whether this is the
    /// slot's first credit of the commit, which takes one more word.
    #[inline]
    pub(crate) fn advance(&mut self, charge: Charge, to: Advance) -> bool {
        let Charge { slot, bytes, advance: from } = charge;
        self.made_room = true;
        if from < to && to == Advance::Whole {
            self.released = self.released.wrapping_add(bytes);
            self.unconfirmed = self.unconfirmed.wrapping_add(bytes);
        }
        let entry = self.slots.get_mut(usize::from(slot)).filter(|_| from == Advance::None);
        let Some(entry) = entry else { return false };
        let first = entry.credit == 0;
        entry.outstanding = entry.outstanding.saturating_sub(bytes);
        entry.credit += bytes;
        if first {
            self.credited.push(slot);
        }
        first
    }

    /// The messages are gone. The result is that of [`Self::advance`].
    #[inline]
    pub(super) fn credit(&mut self, charge: Charge) -> bool {
        let first = self.advance(charge, Advance::Whole);
        self.unconfirmed = self.unconfirmed.wrapping_sub(charge.bytes);
        first
    }

    /// After a restart: makes the totals agree with the charges that were found, and returns
    /// whether they did already.
    pub(super) fn reconcile(&mut self, charges: &[Charge]) -> bool {
        let sum = |whole: bool| -> u64 {
            let chosen = charges.iter().filter(|c| (c.advance == Advance::Whole) == whole);
            chosen.map(|charge| charge.bytes).sum()
        };
        let agreed = (self.uncredited(), self.unconfirmed) == (sum(false), sum(true));
        (self.released, self.unconfirmed) = (self.taken.wrapping_sub(sum(false)), sum(true));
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
        transaction.set(page, &page.unconfirmed, self.unconfirmed);
        transaction.set(page, &page.released, self.released);
    }

    #[inline]
    pub(super) fn applied(&mut self) {
        for slot in self.credited.drain(..) {
            self.slots[usize::from(slot)].credit = 0;
        }
    }
}
