//! A segment holds consecutive messages from one socket to one port. It is written to the link straight
//! from its log, and is acknowledged, credited and cancelled as a whole.

use std::num::NonZeroU64;

use rds_ipc::{Completion, shm};
use rds_proto::wire::{HEADER_LEN, Header, flag};
use zerocopy::native_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) const CANCELLED: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct SegmentHeader {
    pub(super) count: U32,
    /// A socket's number, 0 for the daemon, or [`CANCELLED`]. It falls on a multiple of 8.
    pub(super) owner: U64,
    pub(super) first: U64,
    pub(super) charge: U32,
    /// Where the last message's header is.
    pub(super) last_at: U32,
    pub(super) slot: U16,
    pub(super) port: U16,
    pub(super) urgent: u8,
    pub(super) report: u8,
    pub(super) flags: u8,
    /// An [`Advance`]. It shares a word with the fields from `slot` on.
    pub(super) advance: u8,
}

/// In `flags`: a deadline of [`DEADLINE`] bytes lies between the header and the frames.
pub(super) const EXPIRES: u8 = 1;
/// In `flags`: see [`Terms::stamped`].
pub(super) const STAMPED: u8 = 2;
/// In `flags`: a token of [`TOKEN`] bytes lies just before the frames.
pub(super) const HAS_TOKEN: u8 = 4;
/// In `flags`: see [`Completion::on_success`].
pub(super) const REPORT_SUCCESS: u8 = 8;
/// In `flags`: see [`Terms::operation`].
pub(super) const OPERATION: u8 = 16;
pub(super) const DEADLINE: usize = size_of::<u64>();
pub(super) const TOKEN: usize = size_of::<u64>();

impl SegmentHeader {
    /// Bytes between it and its frames.
    #[inline]
    pub(super) fn gap(&self) -> usize {
        let size = |flag: u8, size: usize| if self.flags & flag == 0 { 0 } else { size };
        size(EXPIRES, DEADLINE) + size(HAS_TOKEN, TOKEN)
    }
}

/// How much of a segment's credit its sender has had back ahead of the acknowledgement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Advance {
    #[default]
    None,
    /// That of the buffer for its address. It still counts in the socket's total.
    Slot,
    /// That of the socket's total too.
    Whole,
}

/// What the messages of a segment have in common besides their [`Origin`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Terms {
    /// When they expire, in milliseconds of the host's uptime.
    pub(crate) deadline: Option<NonZeroU64>,
    /// What their sender has asked to be told of each.
    pub(crate) completion: Option<Completion>,
    pub(crate) advance: Advance,
    /// They have been chosen for a write to some link, and so may have arrived.
    pub(crate) stamped: bool,
    /// They are requests or answers of operations. A request's token is its id.
    pub(crate) operation: bool,
}

pub(super) const SEGMENT_HEADER: usize = size_of::<SegmentHeader>();

/// Whose messages a segment holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The socket's number, or 0 for the daemon's own answers.
    pub socket: u64,
    /// The socket's slot for this peer.
    pub slot: u16,
    /// The destination port.
    pub port: u16,
    /// Whether the socket wants to hear of messages that find no socket.
    pub report: bool,
}

impl Origin {
    /// Whether the frames are the daemon's own, and not a socket's.
    #[inline]
    pub(crate) fn is_answer(self) -> bool {
        self.socket == 0
    }
}

/// A committed segment.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub(super) header: &'a SegmentHeader,
    /// Its deadline and its token, where it has them.
    pub(super) gap: &'a [u8],
    /// The messages, in wire format.
    pub frames: &'a [u8],
    /// The position of the segment after it.
    pub next: u32,
}

impl<'a> Segment<'a> {
    /// Whose it is. `None` once it is cancelled.
    #[inline]
    pub fn origin(&self) -> Option<Origin> {
        let SegmentHeader { owner, slot, port, report, .. } = *self.header;
        let origin =
            Origin { socket: owner.get(), slot: slot.get(), port: port.get(), report: report != 0 };
        (owner != CANCELLED).then_some(origin)
    }

    #[inline]
    pub(crate) fn terms(&self) -> Terms {
        let has = |flag: u8| self.header.flags & flag != 0;
        let deadline = self.gap.first_chunk().filter(|_| has(EXPIRES));
        let token = self.gap.last_chunk().filter(|_| has(HAS_TOKEN));
        let ask = if has(REPORT_SUCCESS) { Completion::always } else { Completion::on_failure };
        let advance = match self.header.advance {
            0 => Advance::None,
            1 => Advance::Slot,
            _ => Advance::Whole,
        };
        Terms {
            deadline: deadline.and_then(|&bytes| NonZeroU64::new(u64::from_ne_bytes(bytes))),
            completion: token.map(|&bytes| ask(u64::from_ne_bytes(bytes))),
            advance,
            stamped: has(STAMPED),
            operation: has(OPERATION),
        }
    }

    /// How many messages it has.
    #[inline]
    pub fn count(&self) -> u64 {
        self.header.count.get().into()
    }

    /// The first sequence.
    #[inline]
    pub fn first(&self) -> u64 {
        self.header.first.get()
    }

    /// The last sequence.
    #[inline]
    pub fn last(&self) -> u64 {
        self.first().wrapping_add(self.count()).wrapping_sub(1)
    }

    /// What it counts for against its socket's buffer.
    #[inline]
    pub fn charge(&self) -> u64 {
        self.header.charge.get().into()
    }

    /// Whether it was stamped for an earlier link too.
    #[inline]
    pub fn is_repeat(&self) -> bool {
        Header::peek(self.frames).is_some_and(|header| header.has(flag::RETRANSMITTED))
    }

    /// Whether its sender is running out of credit.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.header.urgent != 0
    }

    /// Each message's header and payload.
    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = (&'a Header, &'a [u8])> + use<'a> {
        let mut rest = self.frames;
        std::iter::from_fn(move || Header::take_frame(&mut rest))
    }

    pub(super) fn is_sound(&self) -> bool {
        let (mut at, mut last_at, mut count, mut charge) = (0, 0, 0, 0);
        for (header, payload) in self.messages() {
            if header.check().is_err() || header.sequence != self.first().wrapping_add(count) {
                return false;
            }
            (last_at, at) = (at, at + HEADER_LEN + payload.len());
            (count, charge) = (count + 1, charge + shm::charge(payload.len()));
        }
        let found = (at, last_at as u32, count, charge);
        count > 0
            && found == (self.frames.len(), self.header.last_at.get(), self.count(), self.charge())
    }
}
