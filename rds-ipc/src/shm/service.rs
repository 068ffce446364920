//! The files of a **service socket**, through which a process takes part in RDMA operations.
//!
//! The daemon cannot touch an application's memory. So a process that uses operations on a socket
//! gets a second socket, which is never bound, and a thread that serves it. The daemon puts a
//! [`Job`] in that socket's receive ring for each thing to do, and the thread puts a [`Verdict`] on
//! each in its send ring, in the same order.
//!
//! ```text
//! job:      Incoming, with a serial number as its time | Job | data
//! verdict:  Verdict | the data that was read, or an atomic's old value
//! ```
//!
//! It sends no messages, so its table of destinations holds the [`RegionTable`] instead, and its
//! table of credits holds the daemon's record of the operations in flight.

use std::mem::offset_of;
use std::ops::Range;

use rds_proto::operation::{Descriptor, MAX_TRANSFER, Status};
use zerocopy::native_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Release};
use super::layout::Destination;
use super::record::Incoming;
use super::{ClientPage, Mapping};

/// The unit of a region's addresses, whatever the size of the host's pages.
pub const PAGE: usize = 4096;
/// The most bytes from the start of a region's first page to its end.
pub const MAX_REGION: usize = MAX_TRANSFER + PAGE;
/// How many regions a process can have on one socket.
pub const MAX_REGIONS: usize = 4096;
/// How many operations it can have in flight there.
pub const MAX_OPERATIONS: usize = 512;
/// How many bytes those can be reading.
pub const MAX_READING: usize = 16 << 20;

/// An operation's id: its service socket's tag, a serial number, and its place among those in
/// flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationId(pub u64);

impl OperationId {
    pub(crate) fn new(tag: u32, serial: u32, place: usize) -> Self {
        let low = serial.wrapping_mul(MAX_OPERATIONS as u32) | place as u32;
        Self(u64::from(tag) << 32 | u64::from(low))
    }

    /// See [`DaemonPage::tag`](super::DaemonPage::tag).
    pub fn tag(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Below [`MAX_OPERATIONS`].
    pub fn place(self) -> usize {
        self.0 as usize % MAX_OPERATIONS
    }
}

/// Something for the thread to do. The thread reads only the descriptor; the rest is what the next
/// daemon would need to finish the job.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Job {
    /// The number of the socket whose later records are held back until the job is done, or zero.
    pub holds: U64,
    /// That socket's head before those records.
    pub head: U64,
    /// And its count of bytes delivered.
    pub delivered: U64,
    /// For an answer, the token of its status.
    pub token: U64,
    /// For an answer, a [`Report`](super::record::Report).
    pub report: u8,
    /// Nonzero if the first of those records is the job's own: a message, or a status.
    pub has_record: u8,
    padding: [u8; 62],
    /// The request or the answer. For a patch, only the key counts. It is last, so that a frame's
    /// payload can be read into its place.
    pub descriptor: Descriptor,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Verdict {
    /// The job's serial number.
    pub serial: U64,
    /// A [`Status`].
    pub status: u8,
    padding: [u8; 51],
}

// With a record's length, each prefix is whole cache lines. The kernel copies with `rep movsb`, which
// some processors make much slower if its target is a few bytes further into a page than its
// source.
const _: () = assert!(
    (size_of::<u32>() + size_of::<Incoming>() + size_of::<Job>()).is_multiple_of(64)
        && size_of::<u32>() + size_of::<Verdict>() == 64
);

impl Verdict {
    pub(crate) fn new(serial: u64, status: Status) -> Self {
        Self { serial: serial.into(), status: status as u8, padding: [0; _] }
    }
}

/// What the daemon may know of a region. Its address stays in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listing {
    /// Never zero.
    pub key: u32,
    /// Its size in bytes.
    pub len: u32,
    /// Its first use frees it.
    pub use_once: bool,
}

impl Listing {
    const USE_ONCE: u64 = 1 << 63;

    fn pack(self) -> u64 {
        u64::from(self.key)
            | u64::from(self.len) << 32
            | (u64::from(self.use_once) * Self::USE_ONCE)
    }

    fn unpack(word: u64) -> Option<Self> {
        let (len, use_once) = (((word & !Self::USE_ONCE) >> 32) as u32, word & Self::USE_ONCE != 0);
        (word as u32 != 0).then_some(Self { key: word as u32, len, use_once })
    }
}

/// The regions of a process, by which the daemon finds the thread for a request.
///
/// Each key has one possible entry, and the process picks only keys whose entry is free. At least
/// half of them are.
#[derive(Clone, Copy, Debug)]
pub struct RegionTable<'a>(pub &'a Mapping<ClientPage>);

impl<'a> RegionTable<'a> {
    const ENTRIES: usize = 2 * MAX_REGIONS;
    /// The first destination is left out, as writing a verdict stores to its total.
    const START: usize = offset_of!(ClientPage, destinations) + size_of::<Destination>();
    /// The bytes of the file that it takes.
    pub const RANGE: Range<usize> = Self::START..Self::START + Self::ENTRIES * size_of::<u64>();

    fn entry(self, index: usize) -> &'a AtomicU64 {
        const { assert!(Self::RANGE.end <= offset_of!(ClientPage, slot_hints)) };
        self.0.word(Self::START + index * size_of::<u64>()).expect("the table is inside the page")
    }

    /// A device's keys differ in only a few bits, which Fibonacci hashing spreads.
    fn entry_for(self, key: u32) -> &'a AtomicU64 {
        self.entry((key.wrapping_mul(0x9e37_79b9) >> (32 - Self::ENTRIES.ilog2())) as usize)
    }

    /// The region with this key.
    pub fn get(self, key: u32) -> Option<Listing> {
        Listing::unpack(self.entry_for(key).load(Acquire)).filter(|found| found.key == key)
    }

    /// Every region.
    pub fn iter(self) -> impl Iterator<Item = Listing> + 'a {
        (0..Self::ENTRIES).filter_map(move |index| Listing::unpack(self.entry(index).load(Acquire)))
    }

    /// Returns `false` if that key cannot be used.
    pub(crate) fn add(self, listing: Listing) -> bool {
        let entry = self.entry_for(listing.key);
        listing.key != 0 && entry.compare_exchange(0, listing.pack(), Release, Acquire).is_ok()
    }

    pub(crate) fn remove(self, key: u32) {
        self.entry_for(key).store(0, Release);
    }
}
