//! Adding messages to a log. They gather in an open segment, which gets its header as it is closed.

use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::{self, Head, QueueFile, Space};
use rds_proto::wire::{HEADER_LEN, Header, flag};
use zerocopy::IntoBytes;

use super::segment::{
    DEADLINE, EXPIRES, HAS_TOKEN, OPERATION, REPORT_SUCCESS, SEGMENT_HEADER, STAMPED,
    SegmentHeader, TOKEN,
};
use super::{Log, MAX_SEGMENT, Origin, Segment, Terms};

/// Bytes of a new segment to prefetch at once. The rest is prefetched just ahead of each message.
const FETCHED: usize = 2048;

/// The segment that messages are being added to.
#[derive(Debug)]
pub(super) struct Open {
    /// Inside the log's own mapping, whose address never changes.
    pub(super) space: Space<'static>,
    origin: Origin,
    terms: Terms,
    first: u64,
    pub(super) len: usize,
    pub(super) last_at: usize,
    pub(super) count: u32,
    pub(super) charge: u64,
    urgent: bool,
}

/// Where the frames begin in a segment with these terms.
#[inline]
fn frames_at(terms: Terms) -> usize {
    SEGMENT_HEADER + terms.deadline.map_or(0, |_| DEADLINE) + terms.completion.map_or(0, |_| TOKEN)
}

impl Log {
    /// Adds a message, and returns where its payload goes. `None` if there is no room.
    ///
    /// The header has its sequence.
    #[inline(always)]
    pub fn append(&mut self, origin: Origin, header: &Header) -> Option<&mut [u8]> {
        self.append_on(origin, Terms::default(), header)
    }

    /// Like [`Log::append`], for a message with terms of its own.
    #[inline(always)]
    pub(crate) fn append_on(
        &mut self,
        origin: Origin,
        terms: Terms,
        header: &Header,
    ) -> Option<&mut [u8]> {
        let size = HEADER_LEN + header.len.get() as usize;
        let fits = |open: &mut Open| {
            let follows = open.first + u64::from(open.count) == header.sequence.get();
            (open.origin, open.terms) == (origin, terms)
                && follows
                && open.len + size <= open.space.body().len()
        };
        if !self.open.as_mut().is_some_and(fits) {
            self.begin_segment(origin, terms, header.sequence.get(), size)?;
        }
        let open = self.open.as_mut()?;
        (open.last_at, open.len) = (open.len, open.len + size);
        open.space.prefetch(open.len + 128);
        open.count += 1;
        open.charge += shm::charge(size - HEADER_LEN);
        let (prefix, payload) = open.space.body()[open.last_at..open.len].split_at_mut(HEADER_LEN);
        prefix.copy_from_slice(header.bytes());
        Some(payload)
    }

    /// Has the segment of the message just added ask for a prompt acknowledgement.
    #[inline]
    pub fn mark_urgent(&mut self) {
        self.open.iter_mut().for_each(|open| open.urgent = true);
    }

    /// Takes back the message just added, whose payload had `len` bytes.
    #[cold]
    pub fn retract(&mut self, len: usize) {
        let Some(mut open) = self.open.take().filter(|open| open.count > 1) else { return };
        (open.len, open.count, open.charge) =
            (open.last_at, open.count - 1, open.charge - shm::charge(len));
        let mut at = frames_at(open.terms);
        while let Some(header) = Header::peek(&open.space.body()[at..open.len]) {
            (open.last_at, at) = (at, at + HEADER_LEN + header.len.get() as usize);
        }
        self.open = Some(open);
    }

    /// Takes back every message added since the last commit.
    #[cold]
    pub fn take_back(&mut self) {
        (self.open, self.head) = (None, Head(self.file.head.load(Relaxed)));
    }

    /// Begins a segment for about `len` bytes of frames, and fetches its first lines all at once.
    #[inline]
    pub fn prepare(&mut self, origin: Origin, first: u64, len: usize) -> Option<()> {
        self.begin_segment(origin, Terms::default(), first, len)?;
        let space = &self.open.as_ref()?.space;
        (0..len.min(FETCHED)).step_by(128).for_each(|offset| space.prefetch(offset));
        Some(())
    }

    /// Adds all the messages of another log's segment, or none if there is no room. `next` has the
    /// sequence and the flags of the first.
    pub(crate) fn append_copy(&mut self, segment: &Segment<'_>, mut next: Header) -> Option<()> {
        let (origin, terms) = (segment.origin()?, segment.terms());
        self.begin_segment(origin, terms, next.sequence.get(), segment.frames.len())?;
        for (header, payload) in segment.messages() {
            let header = Header {
                sequence: next.sequence,
                flags: next.flags | header.flags & flag::OPERATION,
                extensions: header.extensions,
                ..Header::new(header.source.get(), header.destination.get(), header.len.get())
            };
            self.append_on(origin, terms, &header)?.copy_from_slice(payload);
            next.sequence += 1;
        }
        Some(())
    }

    fn begin_segment(
        &mut self,
        origin: Origin,
        terms: Terms,
        first: u64,
        size: usize,
    ) -> Option<()> {
        self.close_segment();
        if self.shared.are_abandoned() {
            self.move_to_new_file()?;
        }
        let roomy = (2 * self.last_len).min(MAX_SEGMENT).max(size);
        let len = frames_at(terms);
        let space = self.reserve(len + roomy).or_else(|| self.reserve(len + size))?;
        let (count, charge, urgent) = (0, 0, false);
        self.open =
            Some(Open { space, origin, terms, first, len, last_at: len, count, charge, urgent });
        Some(())
    }

    pub(super) fn reserve(&self, len: usize) -> Option<Space<'static>> {
        assert!(!(self.is_being_read() || self.shared.are_abandoned()));
        // Space is free only once the tail has passed it in the file.
        let tail = self.file.tail.load(Relaxed) as u32;
        let grow = |span| self.file.grow_ring(span, self.head.queued(tail) == 0);
        let space = self.file.ring().reserve(self.head, tail, len, grow)?;
        // SAFETY: the space is kept only beside the mapping, and no committed segment overlaps it.
        Some(unsafe { std::mem::transmute::<Space<'_>, Space<'static>>(space) })
    }

    /// Ends the open segment. Call it before [`Log::stage`].
    #[inline]
    pub(crate) fn close_segment(&mut self) {
        let Some(mut open) = self.open.take().filter(|open| open.count > 0) else { return };
        let Terms { deadline, completion, advance, stamped, operation } = open.terms;
        let asked = completion.map_or(0, |completion| {
            HAS_TOKEN | if completion.on_success { REPORT_SUCCESS } else { 0 }
        });
        let header = SegmentHeader {
            count: open.count.into(),
            owner: open.origin.socket.into(),
            first: open.first.into(),
            charge: (open.charge as u32).into(),
            last_at: ((open.last_at - frames_at(open.terms)) as u32).into(),
            slot: open.origin.slot.into(),
            port: open.origin.port.into(),
            urgent: open.urgent.into(),
            report: open.origin.report.into(),
            flags: deadline.map_or(0, |_| EXPIRES)
                | asked
                | if stamped { STAMPED } else { 0 }
                | if operation { OPERATION } else { 0 },
            advance: advance as u8,
        };
        if let Some(deadline) = deadline {
            open.space.body()[SEGMENT_HEADER..][..DEADLINE].copy_from_slice(deadline.as_bytes());
        }
        if let Some(completion) = completion {
            let at = frames_at(open.terms) - TOKEN;
            open.space.body()[at..][..TOKEN].copy_from_slice(completion.token.as_bytes());
        }
        open.space.body()[..SEGMENT_HEADER].copy_from_slice(header.as_bytes());
        self.last_len = open.len - SEGMENT_HEADER;
        self.head = open.space.finish(open.len);
    }
}
