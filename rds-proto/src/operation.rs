//! RDMA operations as frames: reads, writes and atomics on a peer's memory, and their answers.
//!
//! ```text
//! request:  Header with flag::OPERATION | Descriptor | the data of a write | the message
//! answer:   Header with flag::OPERATION | Descriptor | the data of a read, or an atomic's old value
//! ```
//!
//! Both are numbered and retransmitted like messages, so each arrives once.

use zerocopy::byteorder::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::wire::{DESCRIPTOR_LEN, Header, MAX_PAYLOAD, flag};

/// The most bytes that one operation reads or writes.
pub const MAX_TRANSFER: usize = MAX_PAYLOAD;
/// Bytes in the word of an atomic.
pub const WORD: usize = size_of::<u64>();

/// Names a region of memory, and allows whoever holds it to use that region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(pub u64);

impl Cookie {
    /// From its two halves.
    pub fn new(key: u32, offset: u32) -> Self {
        Self(u64::from(offset) << 32 | u64::from(key))
    }

    /// Which region it is.
    pub fn key(self) -> u32 {
        self.0 as u32
    }

    /// The address of the region's first byte. Addresses count from the start of that byte's page.
    pub fn offset(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// How an operation ended. The numbers are those of `<linux/rds.h>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Status {
    /// It was carried out.
    Success = 0,
    /// The key or the range is wrong, the owner is stopped or gone, or the peer cannot take part.
    RemoteError = 1,
    /// It was cancelled. It may have left before that, and still be carried out.
    Cancelled = 2,
    /// It expired, or its answer was lost. It may have been carried out.
    Dropped = 3,
    /// Local memory could not take its result, or a daemon had no room for it.
    OtherError = 4,
}

impl Status {
    /// A number that only a later release knows is some other error.
    pub fn from_number(number: u8) -> Self {
        Self::from_repr(number).unwrap_or(Self::OtherError)
    }
}

/// A change to one word that nothing else can interleave with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds, and wraps.
    FetchAdd {
        /// What to add.
        add: u64,
        /// The carry out of each bit that is set here is discarded, which makes the word several
        /// counters.
        no_carry: u64,
    },
    /// Replaces the word if it is as expected.
    CompareSwap {
        /// What is expected.
        compare: u64,
        /// What replaces it.
        swap: u64,
        /// The bits to compare.
        compare_mask: u64,
        /// The bits to replace.
        swap_mask: u64,
    },
}

impl Atomic {
    /// An addition to the whole word.
    pub fn fetch_add(add: u64) -> Self {
        Self::FetchAdd { add, no_carry: 0 }
    }

    /// A comparison and replacement of the whole word.
    pub fn compare_swap(compare: u64, swap: u64) -> Self {
        Self::CompareSwap { compare, swap, compare_mask: u64::MAX, swap_mask: u64::MAX }
    }

    /// What it makes of a word.
    pub fn apply(self, word: u64) -> u64 {
        match self {
            // With those bits left out of the sum, a carry can enter them and never leave.
            Self::FetchAdd { add, no_carry } => {
                (word & !no_carry).wrapping_add(add & !no_carry) ^ ((word ^ add) & no_carry)
            }
            Self::CompareSwap { compare, compare_mask, .. }
                if (word ^ compare) & compare_mask != 0 =>
            {
                word
            }
            Self::CompareSwap { swap, swap_mask, .. } => word & !swap_mask | swap & swap_mask,
        }
    }
}

/// What a frame asks for, or says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Asks for the bytes of a range.
    Read,
    /// Brings the bytes for a range.
    Write,
    /// Asks for a change to a word, and for its old value, which comes back little-endian.
    Atomic(Atomic),
    /// Says how a request ended.
    Answer(Status),
}

const READ: u8 = 1;
const WRITE: u8 = 2;
const FETCH_ADD: u8 = 3;
const COMPARE_SWAP: u8 = 4;
const ANSWER: u8 = 5;

/// The start of an operation's payload. Any bytes make one; [`Descriptor::check`] judges it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Descriptor {
    /// Chosen by the initiator, and repeated in the answer.
    pub id: U64,
    kind: u8,
    /// See [`Descriptor::SILENT`].
    pub flags: u8,
    status: u8,
    reserved: u8,
    /// The region's key.
    pub key: U32,
    /// Where the range begins: the cookie's offset, plus the position in the region.
    pub address: U64,
    /// Bytes in the range. In an answer, bytes of data.
    pub len: U32,
    padding: [u8; 4],
    operands: [U64; 4],
}

const _: () = assert!(size_of::<Descriptor>() == DESCRIPTOR_LEN);

impl Descriptor {
    /// In `flags`: no message goes with the operation, not even an empty one.
    pub const SILENT: u8 = 1;
    /// In `flags`, and never on the wire: a transport has done this to a kernel's memory, so only
    /// the message is left to send.
    pub const PERFORMED: u8 = 2;

    /// For `len` bytes at a position in a region. It has no id or flags yet.
    pub fn request(kind: Kind, cookie: Cookie, position: u64, len: u32) -> Self {
        // No region reaches that far, whereas a sum that wrapped might be inside one.
        let address = position.saturating_add(cookie.offset().into());
        Self { key: cookie.key().into(), address: address.into(), ..Self::of(kind, len) }
    }

    /// For the answer to the request with this id, with `len` bytes of data.
    pub fn answer(id: u64, status: Status, len: usize) -> Self {
        Self { id: id.into(), ..Self::of(Kind::Answer(status), len as u32) }
    }

    fn of(kind: Kind, len: u32) -> Self {
        let (kind, status, operands) = match kind {
            Kind::Read => (READ, 0, [0; 4]),
            Kind::Write => (WRITE, 0, [0; 4]),
            Kind::Atomic(Atomic::FetchAdd { add, no_carry }) => {
                (FETCH_ADD, 0, [add, no_carry, 0, 0])
            }
            Kind::Atomic(Atomic::CompareSwap { compare, swap, compare_mask, swap_mask }) => {
                (COMPARE_SWAP, 0, [compare, swap, compare_mask, swap_mask])
            }
            Kind::Answer(status) => (ANSWER, status as u8, [0; 4]),
        };
        let operands = operands.map(U64::from);
        Self { kind, status, len: len.into(), operands, ..Self::new_zeroed() }
    }

    /// `None` if only a later release knows it.
    pub fn kind(&self) -> Option<Kind> {
        let [first, second, compare_mask, swap_mask] = self.operands.map(U64::get);
        Some(match self.kind {
            READ => Kind::Read,
            WRITE => Kind::Write,
            FETCH_ADD => Kind::Atomic(Atomic::FetchAdd { add: first, no_carry: second }),
            COMPARE_SWAP => {
                let (compare, swap) = (first, second);
                Kind::Atomic(Atomic::CompareSwap { compare, swap, compare_mask, swap_mask })
            }
            ANSWER => Kind::Answer(Status::from_number(self.status)),
            _ => return None,
        })
    }

    /// Whether it is an answer rather than a request.
    pub fn is_answer(&self) -> bool {
        self.kind == ANSWER
    }

    /// Whether a message follows its data.
    pub fn has_message(&self) -> bool {
        !self.is_answer() && self.flags & Self::SILENT == 0
    }

    /// Bytes of data that follow it.
    pub fn data_len(&self) -> usize {
        if matches!(self.kind, WRITE | ANSWER) { self.len.get() as usize } else { 0 }
    }

    /// Bytes of data in the answer to it, if it succeeds.
    pub fn result_len(&self) -> usize {
        if matches!(self.kind, WRITE | ANSWER) { 0 } else { self.len.get() as usize }
    }

    /// Its kind, if it makes sense with this many bytes after it.
    pub fn check(&self, following: usize) -> Option<Kind> {
        let (kind, len) = (self.kind()?, self.len.get() as usize);
        let len_fits = match kind {
            Kind::Read | Kind::Write => (1..=MAX_TRANSFER).contains(&len),
            Kind::Atomic(_) => len == WORD,
            Kind::Answer(Status::Success) => len <= MAX_TRANSFER,
            Kind::Answer(_) => len == 0,
        };
        let longest_message = if self.has_message() { MAX_PAYLOAD } else { 0 };
        (len_fits && following.checked_sub(self.data_len())? <= longest_message).then_some(kind)
    }

    /// The header for it, its data and no message, still without a sequence.
    pub fn header(&self, source: u16, destination: u16) -> Header {
        let len = (DESCRIPTOR_LEN + self.data_len()) as u32;
        Header { flags: flag::OPERATION, ..Header::new(source, destination, len) }
    }
}

/// What a transport has made of a request that was written to a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Performed {
    /// The request's header.
    pub header: Header,
    /// The request.
    pub request: Descriptor,
    /// How it ended. After anything but success, its message was not sent.
    pub status: Status,
    /// What it has read.
    pub data: Vec<u8>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_masked_addition_is_the_sum_of_each_field_by_itself() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (word, add, no_carry) = (rng.u64(..), rng.u64(..), rng.u64(..) & rng.u64(..));
            let (mut expected, mut carry) = (0, 0);
            for bit in 0..64 {
                let sum = (word >> bit & 1) + (add >> bit & 1) + carry;
                expected |= (sum & 1) << bit;
                carry = sum >> 1 & !(no_carry >> bit) & 1;
            }
            assert_eq!(Atomic::FetchAdd { add, no_carry }.apply(word), expected);
        }
        assert_eq!(Atomic::fetch_add(2).apply(u64::MAX), 1);
    }

    #[test]
    fn a_masked_swap_looks_at_and_changes_only_its_bits() {
        let swap = |compare| Atomic::CompareSwap {
            compare,
            swap: 0xccdd,
            compare_mask: 0x00ff,
            swap_mask: 0xff00,
        };
        assert_eq!([0x11bb, 0xaabc].map(|compare| swap(compare).apply(0xaabb)), [0xccbb, 0xaabb]);
    }

    #[test]
    fn a_descriptor_must_fit_what_follows_it() {
        let request = |kind, len| Descriptor::request(kind, Cookie::new(7, 100), 5, len);
        let write = request(Kind::Write, 10);
        assert_eq!((write.key.get(), write.address.get()), (7, 105));
        let fits = [9, 10, 10 + MAX_PAYLOAD, 11 + MAX_PAYLOAD].map(|n| write.check(n).is_some());
        assert_eq!(fits, [false, true, true, false]);
        assert_eq!(Descriptor { flags: Descriptor::SILENT, ..write }.check(11), None);
        assert_eq!(request(Kind::Read, 0).check(0), None);
        assert_eq!(request(Kind::Read, MAX_TRANSFER as u32 + 1).check(0), None);
        let atomic = Kind::Atomic(Atomic::compare_swap(1, 2));
        assert_eq!([4, 8].map(|len| request(atomic, len).check(0)), [None, Some(atomic)]);
        assert_eq!(Descriptor::answer(1, Status::Dropped, 8).check(8), None);
        assert_eq!(Descriptor { kind: 99, ..write }.check(10), None);
    }

    #[test]
    fn a_position_never_wraps_into_the_region() {
        let far = Descriptor::request(Kind::Read, Cookie::new(7, 100), u64::MAX - 50, 1);
        assert_eq!(far.address.get(), u64::MAX);
    }
}
