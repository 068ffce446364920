//! A connection's file: its sequence numbers, and its unacknowledged messages in wire format.
//!
//! ```text
//! file:     0: LogPage    4 KiB: a ring of segments
//! segment:  SegmentHeader | a deadline, if any | header, payload | header, payload | ...
//! ```

#![allow(unsafe_code)]

mod deprecated;
mod fast_path;
mod notes;
mod segment;
mod shared_pages;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::address::SharedIp;
use rds_ipc::shm::{self, Head, Page, Preamble, QueueFile, QueuePage, Ring, RingStarts, Space};
use rds_proto::ConnKey;
use rds_proto::connection::{Durable, Peer, Stamp};
use rds_proto::cursor::{Content, SegmentView, SendLog};
use rds_proto::wire::{HEADER_LEN, Header, flag};
use zerocopy::{FromBytes, IntoBytes};

pub use self::deprecated::Reader;
pub use self::fast_path::{Added, FastPath};
pub(crate) use self::notes::Note;
pub(crate) use self::segment::{Advance, Terms};
use self::segment::{CANCELLED, DEADLINE, EXPIRES, SEGMENT_HEADER, STAMPED, SegmentHeader};
pub use self::segment::{Origin, Segment};
use self::shared_pages::SharedPages;
use super::{FileId, Folder, Kind, StateFile, Transaction, damaged};

/// A segment ends before it passes this size, unless it has only one message.
pub const MAX_SEGMENT: usize = 64 << 10;
/// Bytes of a new segment to prefetch at once. The rest is prefetched just ahead of each message.
const FETCHED: usize = 2048;

/// The start of a log's file.
#[derive(Debug)]
#[repr(C)]
pub struct LogPage {
    preamble: Preamble,
    local: SharedIp,
    remote: SharedIp,
    tos: AtomicU64,
    /// Nonzero if a link may have some of the pages: see [`shared_pages`].
    shared: AtomicU64,
    head: AtomicU64,
    tail: AtomicU64,
    /// See [`encode`].
    durable: [AtomicU64; 4],
    starts: RingStarts,
    /// Bits of [`Note`].
    notes: AtomicU64,
}

// SAFETY: `repr(C)`, a preamble first, and only atomics; `ring` asserts the size.
unsafe impl Page for LogPage {
    const MAGIC: [u8; 8] = *b"rdsd-lg\0";
    const MAPPED: usize = Self::FILE_LEN;
}

impl QueuePage for LogPage {
    const RING_OFFSET: usize = 4096;
    const MAX_ORDER: u8 = 15;

    #[inline]
    fn starts(&self) -> &RingStarts {
        &self.starts
    }
}

#[inline]
fn encode(durable: &Durable) -> [u64; 4] {
    let generations = u64::from(durable.generation) << 32 | u64::from(durable.peer_generation);
    let bits = u64::from(durable.synchronised) << 8 | u64::from(durable.single_path) << 9;
    [generations, durable.next_tx, durable.next_rx, durable.peer as u64 | bits]
}

fn decode([generations, next_tx, next_rx, bits]: [u64; 4]) -> Option<Durable> {
    let sane = generations >> 32 != 0 && (2..1 << 63).contains(&next_tx) && bits >> 10 == 0;
    Some(Durable {
        generation: (generations >> 32) as u32,
        peer_generation: generations as u32,
        next_tx,
        next_rx,
        peer: Peer::from_repr(bits as u8).filter(|_| sane)?,
        synchronised: bits >> 8 & 1 == 1,
        single_path: bits >> 9 & 1 == 1,
    })
}

#[inline]
fn committed_segment(file: &StateFile<LogPage>, at: u32) -> Option<Segment<'_>> {
    let record = file.ring().peek(Head(file.head.load(Relaxed)), at).ok()??;
    // SAFETY: only the `Log` writes segments, and not while it is borrowed or has a `Reader`.
    let (header, rest) = SegmentHeader::ref_from_prefix(unsafe { record.bytes() }).ok()?;
    let (deadline, frames) = rest.split_at_checked(header.gap())?;
    Some(Segment { header, deadline, frames, next: record.next })
}

/// The segment that messages are being added to.
#[derive(Debug)]
struct Open {
    /// Inside the log's own mapping, whose address never changes.
    space: Space<'static>,
    origin: Origin,
    terms: Terms,
    first: u64,
    len: usize,
    last_at: usize,
    count: u32,
    charge: u64,
    urgent: bool,
}

/// Where the frames begin in a segment with these terms.
#[inline]
fn frames_at(terms: Terms) -> usize {
    SEGMENT_HEADER + if terms.deadline.is_some() { DEADLINE } else { 0 }
}

/// A connection's file. Changes are staged here, and reach the file through [`Log::stage`].
#[derive(Debug)]
pub struct Log {
    open: Option<Open>,
    file: Rc<StateFile<LogPage>>,
    head: Head,
    tail: u32,
    /// Segments are given room for twice the one before.
    last_len: usize,
    cancelled: Vec<u32>,
    advanced: Vec<(u32, Advance)>,
    /// Bytes of cancelled segments that are still in the ring.
    dead: usize,
    shared: SharedPages,
    /// The head and the durable words of an empty log, once the file is known to hold them. With
    /// these a heartbeat leaves the mapping alone, where it would miss the cache and the TLB.
    idle: Cell<Option<(u64, [u64; 4])>>,
}

impl Log {
    /// Makes the file.
    pub fn create(
        folder: &Folder,
        number: u64,
        key: ConnKey,
        durable: &Durable,
    ) -> io::Result<Self> {
        Self::create_with_notes(folder, number, key, durable, 0)
    }

    /// Makes a file with [`Note::Backlog`].
    pub(crate) fn create_backlog(
        folder: &Folder,
        number: u64,
        key: ConnKey,
        durable: &Durable,
    ) -> io::Result<Self> {
        Self::create_with_notes(folder, number, key, durable, Note::Backlog as u64)
    }

    fn create_with_notes(
        folder: &Folder,
        number: u64,
        key: ConnKey,
        durable: &Durable,
        notes: u64,
    ) -> io::Result<Self> {
        let fill = |page: &LogPage| {
            page.notes.store(notes, Relaxed);
            page.local.set(key.local);
            page.remote.set(key.remote);
            page.tos.store(key.tos.into(), Relaxed);
            page.durable
                .iter()
                .zip(encode(durable))
                .for_each(|(word, value)| word.store(value, Relaxed));
        };
        let (id, idle) = (Kind::Log.of(number), StateFile::<LogPage>::IDLE);
        Ok(Self::new(StateFile::create(folder, id, LogPage::IDLE_LEN, &idle, fill)?))
    }

    /// Opens the file and checks every segment. `InvalidData` says what is wrong.
    pub fn open(folder: &Folder, number: u64) -> io::Result<(Self, ConnKey, Durable)> {
        let mut log = Self::new(StateFile::open(folder, Kind::Log.of(number), LogPage::IDLE_LEN)?);
        let file = &log.file;
        let key = ConnKey {
            local: file.local.get(),
            remote: file.remote.get(),
            tos: file.tos.load(Relaxed) as u8,
        };
        let durable = decode(file.durable.each_ref().map(|word| word.load(Relaxed)));
        let durable = durable.ok_or_else(|| damaged("its sequence numbers make no sense"))?;
        let unicast = shm::address::is_unicast(key.local) && shm::address::is_unicast(key.remote);
        if !unicast || key.local.is_ipv4() != key.remote.is_ipv4() {
            return Err(damaged("its addresses make no sense"));
        }
        let order = log.head.order();
        if order > LogPage::MAX_ORDER || file.size() < LogPage::RING_OFFSET + Ring::span(order).end
        {
            return Err(damaged("it is shorter than its queue"));
        }
        let (mut at, mut last, mut dead) = (log.tail, 0, 0);
        while at != log.end() {
            let in_order =
                |segment: &Segment<'_>| segment.first() > last && segment.last() < durable.next_tx;
            let segment = log.segment(at).filter(|segment| segment.is_sound() && in_order(segment));
            let segment = segment.ok_or_else(|| damaged("a queued message is malformed"))?;
            dead += if segment.origin().is_none() { segment.frames.len() } else { 0 };
            (at, last) = (segment.next, segment.last());
        }
        log.dead = dead;
        log.file.rely_on()?;
        Ok((log, key, durable))
    }

    fn new(file: StateFile<LogPage>) -> Self {
        let (head, tail) = (Head(file.head.load(Relaxed)), file.tail.load(Relaxed) as u32);
        Self {
            open: None,
            shared: SharedPages::inherited(&file),
            file: Rc::new(file),
            head,
            tail,
            last_len: 0,
            cancelled: Vec::new(),
            advanced: Vec::new(),
            dead: 0,
            idle: Cell::default(),
        }
    }

    /// Which file it is.
    pub fn id(&self) -> FileId {
        self.file.id()
    }

    /// The position of the oldest segment.
    #[inline]
    pub fn start(&self) -> u32 {
        self.tail
    }

    /// The position after the newest committed segment.
    #[inline]
    pub fn end(&self) -> u32 {
        if self.queued() == 0 { self.tail } else { Head(self.file.head.load(Relaxed)).position() }
    }

    /// Whether messages have been added since the last commit.
    #[inline]
    pub(crate) fn has_staged_segments(&self) -> bool {
        self.open.is_some() || self.head.position() != self.end()
    }

    /// Whether it has no segment, committed or not.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queued() == 0 && self.open.is_none()
    }

    /// Bytes held.
    #[inline]
    pub fn queued(&self) -> usize {
        self.head.queued(self.tail) as usize
    }

    /// The committed segment at a position.
    #[inline]
    pub(crate) fn segment(&self, at: u32) -> Option<Segment<'_>> {
        if at == self.head.position() { None } else { committed_segment(&self.file, at) }
    }

    /// Whether a [`Reader`] exists.
    fn is_being_read(&self) -> bool {
        Rc::strong_count(&self.file) > 1
    }

    /// Every committed segment, with its position.
    pub(crate) fn segments(&self) -> impl Iterator<Item = (u32, Segment<'_>)> {
        let first = self.segment(self.tail).map(|segment| (self.tail, segment));
        std::iter::successors(first, |(_, segment)| {
            Some((segment.next, self.segment(segment.next)?))
        })
    }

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
                flags: next.flags,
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

    fn reserve(&self, len: usize) -> Option<Space<'static>> {
        assert!(!(self.is_being_read() || self.shared.are_abandoned()));
        // Space is free only once the tail has passed it in the file.
        let tail = self.file.tail.load(Relaxed) as u32;
        // A backlog never has to grow for messages to leave the folder.
        let may_use_spare = || self.head.queued(tail) == 0 && !self.has_note(Note::Backlog);
        let grow = |span| self.file.grow_ring(span, may_use_spare());
        let space = self.file.ring().reserve(self.head, tail, len, grow)?;
        // SAFETY: the space is kept only beside the mapping, and no committed segment overlaps it.
        Some(unsafe { std::mem::transmute::<Space<'_>, Space<'static>>(space) })
    }

    /// Ends the open segment. Call it before [`Log::stage`].
    #[inline]
    pub(crate) fn close_segment(&mut self) {
        let Some(mut open) = self.open.take().filter(|open| open.count > 0) else { return };
        let Terms { deadline, advance, stamped } = open.terms;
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
            flags: deadline.map_or(0, |_| EXPIRES) | if stamped { STAMPED } else { 0 },
            advance: advance as u8,
        };
        if let Some(deadline) = deadline {
            open.space.body()[SEGMENT_HEADER..][..DEADLINE].copy_from_slice(deadline.as_bytes());
        }
        open.space.body()[..SEGMENT_HEADER].copy_from_slice(header.as_bytes());
        self.last_len = open.len - SEGMENT_HEADER;
        self.head = open.space.finish(open.len);
    }

    /// Finishes the headers of the segment at a position, for the link that it is about to go to.
    #[inline]
    pub fn stamp(&mut self, at: u32, stamp: Stamp) {
        assert!(!self.is_being_read());
        let Ok(Some(record)) = self.file.ring().peek(self.head, at) else { return };
        // SAFETY: `&mut self` rules out every other reference into the committed segments.
        let Ok((segment, frames)) = SegmentHeader::mut_from_prefix(unsafe { record.bytes_mut() })
        else {
            return;
        };
        // Without the journal, as it only has to be stored before the write.
        segment.flags |= STAMPED;
        let (frames, mut offset) = (&mut frames[segment.gap()..], 0);
        while let Some(header) =
            frames.get_mut(offset..).filter(|_| stamp.stale).and_then(Header::peek_mut)
        {
            stamp.refresh(header, segment.report != 0);
            offset += HEADER_LEN + header.len.get() as usize;
        }
        if let Some(last) =
            frames.get_mut(segment.last_at.get() as usize..).and_then(Header::peek_mut)
        {
            stamp.finish(last);
        }
    }

    /// Whether a segment holds notices that only an rdsd understands.
    #[inline]
    pub fn is_notice(segment: &Segment<'_>) -> bool {
        segment.header.owner == 0
            && Header::peek(segment.frames).is_some_and(|h| h.has(flag::UNDELIVERED))
    }

    /// Frees the oldest segment. The peer has everything up to the sequence `acknowledged`.
    #[inline]
    pub fn release_first(&mut self, acknowledged: u64) {
        if let Some(segment) = self.segment(self.tail) {
            let dead = if segment.origin().is_none() { segment.frames.len() } else { 0 };
            let (next, last) = (segment.next, segment.last());
            (self.tail, self.dead) = (next, self.dead.saturating_sub(dead));
            self.shared.release(last, last <= acknowledged);
        }
    }

    /// Leaves a tombstone on the segment at a position.
    pub fn cancel(&mut self, at: u32) {
        self.dead += self.segment(at).map_or(0, |segment| segment.frames.len());
        self.cancelled.push(at);
    }

    /// Records how much credit the sender of the segment at a position has had back. Like a
    /// tombstone, it shows only once it is committed.
    pub(crate) fn advance(&mut self, at: u32, advance: Advance) {
        self.advanced.push((at, advance));
    }

    /// Whether tombstones behind a live segment take more room than all the live segments.
    pub fn is_mostly_dead(&self) -> bool {
        self.dead > MAX_SEGMENT && 2 * self.dead > self.queued()
    }

    /// Copies the live segments to the end and frees everything before them. Nothing may be staged,
    /// and nobody may hold a position.
    pub fn compact(&mut self) {
        self.abandon_shared_pages();
        if self.shared.are_abandoned() && self.move_to_new_file().is_none() {
            return;
        }
        let (before, mut at) = (self.head, self.tail);
        while let Ok(Some(record)) = self.file.ring().peek(before, at) {
            if self.segment(at).is_some_and(|segment| segment.origin().is_some()) {
                let Some(mut space) = self.reserve(record.size()) else {
                    self.head = before;
                    return;
                };
                record.copy_to(0, space.body());
                self.head = space.finish(record.size());
            }
            at = record.next;
        }
        (self.tail, self.dead) = (before.position(), 0);
    }

    /// Adds what has changed to a commit. Call `applied` afterwards.
    #[inline]
    pub fn stage<'a>(&'a self, durable: &Durable, transaction: &mut Transaction<'a>) {
        let words = encode(durable);
        let idle = (self.queued() == 0).then_some((self.head.0, words));
        if idle.is_some() && idle == self.idle.get() {
            return;
        }
        let (file, before) = (&*self.file, transaction.changes());
        transaction.set(file, &file.head, self.head.0);
        transaction.set(file, &file.tail, self.tail.into());
        for (word, value) in file.durable.iter().zip(words) {
            transaction.set(file, word, value);
        }
        self.idle.set(idle.filter(|_| transaction.changes() == before));
        for segment in self.cancelled.iter().filter_map(|&at| self.segment(at)) {
            let owner = file.offset_of(&segment.header.owner);
            if let Some(word) = file.word(owner) {
                transaction.set(file, word, CANCELLED);
            }
        }
        for &(at, advance) in &self.advanced {
            let Some(Segment { header, .. }) = self.segment(at) else { continue };
            let changed = SegmentHeader { advance: advance as u8, ..*header };
            if let Some(word) = file.word(file.offset_of(&header.slot))
                && let Ok((_, value)) = u64::read_from_suffix(changed.as_bytes())
            {
                transaction.set(file, word, value);
            }
        }
    }

    /// The commit is done.
    #[inline]
    pub(crate) fn applied(&mut self) {
        self.cancelled.clear();
        self.advanced.clear();
    }

    /// Gives back the pages of an empty log.
    pub fn trim(&mut self) {
        if self.queued() > 0 || self.file.size() == LogPage::IDLE_LEN || self.open.is_some() {
            return;
        }
        if self.shared.are_abandoned() {
            // Truncating would zero what it cuts from a huge page.
            self.move_to_new_file();
        } else {
            self.return_to_smallest_ring();
            self.file.shrink_ring();
            self.file.shared.store(0, Relaxed);
        }
        (self.cancelled, self.advanced) = (Vec::new(), Vec::new());
    }

    fn return_to_smallest_ring(&mut self) {
        (self.head, self.last_len) = (self.file.ring().trimmed(self.head), 0);
        self.file.head.store(self.head.0, std::sync::atomic::Ordering::Release);
    }

    /// The producer's cursor.
    pub fn head(&self) -> Head {
        self.head
    }
}

impl SendLog for Log {
    #[inline]
    fn oldest(&self) -> u32 {
        self.tail
    }

    #[inline]
    fn view(&self, at: u32) -> Option<SegmentView<'_>> {
        let segment = self.segment(at)?;
        let content = match segment.origin() {
            None => Content::Cancelled,
            Some(_) if Self::is_notice(&segment) => Content::Notices,
            Some(_) => Content::Messages,
        };
        let Segment { frames, next, .. } = segment;
        let (first, last, urgent) = (segment.first(), segment.last(), segment.is_urgent());
        Some(SegmentView { frames, first, last, next, content, urgent })
    }

    #[inline]
    fn apply_stamp(&mut self, at: u32, stamp: Stamp) {
        self.stamp(at, stamp);
    }
}
