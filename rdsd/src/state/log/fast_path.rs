//! The fast path for a stream: adds messages to the open segment without repeating the checks that
//! its first message has passed.

use std::ops::Add;

use rds_ipc::shm::{self, prefetch};
use rds_proto::wire::{HEADER_LEN, Header};
use zerocopy::FromBytes;

use super::Log;

/// How far ahead of the frame being written the log is fetched.
const AHEAD: usize = 1024;

/// What some messages come to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Added {
    /// How many they are.
    pub count: u64,
    /// Their payload.
    pub bytes: u64,
    /// What they count for against their socket's buffer.
    pub charge: u64,
}

impl Added {
    /// For a message with this much payload.
    #[inline]
    pub fn one(len: usize) -> Self {
        Self { count: 1, bytes: len as u64, charge: shm::charge(len) }
    }
}

impl Add for Added {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let (bytes, charge) = (self.bytes + other.bytes, self.charge + other.charge);
        Self { count: self.count + other.count, bytes, charge }
    }
}

/// The room that is left in a segment.
#[derive(Debug, Default)]
pub struct FastPath<'a> {
    room: &'a mut [u8],
    added: Added,
    /// The size of the last frame.
    last: usize,
}

impl FastPath<'_> {
    /// Adds a message with the next sequence, and returns where its payload goes.
    #[inline(always)]
    pub fn push(&mut self, header: &Header) -> Option<&mut [u8]> {
        self.push_like(header, header.sequence.get(), header.len.get() as usize)
    }

    /// The same, with a header that has this sequence and length, and is otherwise like `model`.
    #[inline(always)]
    pub(crate) fn push_like(
        &mut self,
        model: &Header,
        sequence: u64,
        len: usize,
    ) -> Option<&mut [u8]> {
        let frame = self.room.split_off_mut(..HEADER_LEN + len)?;
        let (header, payload) = Header::mut_from_prefix(frame).ok()?;
        prefetch::for_writing(self.room.as_ptr().wrapping_add(AHEAD));
        prefetch::for_writing(self.room.as_ptr().wrapping_add(AHEAD + 64));
        *header = *model;
        (header.sequence, header.len) = (sequence.into(), (len as u32).into());
        (self.added, self.last) = (self.added + Added::one(len), HEADER_LEN + len);
        Some(payload)
    }
}

impl Log {
    /// Lets `fill` follow the message just added with at most `limit` bytes of frames of the same
    /// origin. They are kept if it returns true.
    #[inline]
    pub fn extend(&mut self, limit: usize, fill: impl FnOnce(&mut FastPath<'_>) -> bool) -> Added {
        let Some(open) = &mut self.open else { return Added::default() };
        let room = &mut open.space.body()[open.len..];
        let limit = limit.min(room.len());
        let mut fast_path = FastPath { room: &mut room[..limit], added: Added::default(), last: 0 };
        if !fill(&mut fast_path) || fast_path.added.count == 0 {
            return Added::default();
        }
        let FastPath { room, added, last } = fast_path;
        open.len += limit - room.len();
        open.last_at = open.len - last;
        open.count += added.count as u32;
        open.charge += added.charge;
        added
    }
}
