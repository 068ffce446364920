//! A connection's file: its sequence numbers, and its unacknowledged messages in wire format.
//!
//! ```text
//! file:     0: LogPage    4 KiB: a ring of segments
//! segment:  SegmentHeader | a deadline, a token, if any | header, payload | header, payload | ...
//! ```

#![allow(unsafe_code)]

mod append;
mod deprecated;
mod fast_path;
mod notes;
mod operations;
mod page;
mod segment;
mod shared_pages;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::{self, Head, QueueFile, QueuePage, Ring};
use rds_proto::connection::{Durable, Stamp};
use rds_proto::cursor::{Content, SegmentView, SendLog};
use rds_proto::wire::{HEADER_LEN, Header, MAX_PATHS, flag};
use rds_proto::{ConnKey, PathKey};
use zerocopy::{FromBytes, IntoBytes};

use self::append::Open;
pub use self::deprecated::Reader;
pub use self::fast_path::{Added, FastPath};
pub(crate) use self::notes::Note;
pub use self::page::LogPage;
use self::page::{decode, encode};
pub(crate) use self::segment::{Advance, Terms};
use self::segment::{CANCELLED, OPERATION, STAMPED, SegmentHeader};
pub use self::segment::{Origin, Segment};
use self::shared_pages::SharedPages;
use super::{FileId, Folder, Kind, StateFile, Transaction, damaged};

/// A segment ends before it passes this size, unless it has only one message.
pub const MAX_SEGMENT: usize = 64 << 10;

#[inline]
fn committed_segment(file: &StateFile<LogPage>, at: u32) -> Option<Segment<'_>> {
    let record = file.ring().peek(Head(file.head.load(Relaxed)), at).ok()??;
    // SAFETY: only the `Log` writes segments, and not while it is borrowed or has a `Reader`.
    let (header, rest) = SegmentHeader::ref_from_prefix(unsafe { record.bytes() }).ok()?;
    let (gap, frames) = rest.split_at_checked(header.gap())?;
    Some(Segment { header, gap, frames, next: record.next })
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
        Self::create_for_path(folder, number, key.into(), durable)
    }

    pub(crate) fn create_for_path(
        folder: &Folder,
        number: u64,
        key: PathKey,
        durable: &Durable,
    ) -> io::Result<Self> {
        Self::create_with_notes(folder, number, key, durable, 0)
    }

    /// Makes a file with [`Note::Backlog`].
    pub(crate) fn create_backlog(
        folder: &Folder,
        number: u64,
        key: PathKey,
        durable: &Durable,
    ) -> io::Result<Self> {
        Self::create_with_notes(folder, number, key, durable, Note::Backlog as u64)
    }

    /// Makes a file with [`Note::Retired`].
    pub(crate) fn create_retired(
        folder: &Folder,
        number: u64,
        key: PathKey,
        durable: &Durable,
    ) -> io::Result<Self> {
        Self::create_with_notes(folder, number, key, durable, Note::Retired as u64)
    }

    fn create_with_notes(
        folder: &Folder,
        number: u64,
        PathKey { conn: key, path }: PathKey,
        durable: &Durable,
        notes: u64,
    ) -> io::Result<Self> {
        let fill = |page: &LogPage| {
            page.notes.store(notes, Relaxed);
            page.local.set(key.local);
            page.remote.set(key.remote);
            page.tos.store(u16::from_le_bytes([key.tos, path]).into(), Relaxed);
            page.durable
                .iter()
                .zip(encode(durable))
                .for_each(|(word, value)| word.store(value, Relaxed));
        };
        let (id, idle) = (Kind::Log.of(number), StateFile::<LogPage>::IDLE);
        // A backlog never has to grow for messages to leave the folder.
        Ok(Self::new(match notes & Note::Backlog as u64 {
            0 => StateFile::create(folder, id, LogPage::IDLE_LEN, &idle, fill)?,
            _ => StateFile::create_without_spare(folder, id, LogPage::IDLE_LEN, &idle, fill)?,
        }))
    }

    /// Opens the file and checks every segment. `InvalidData` says what is wrong.
    pub fn open(folder: &Folder, number: u64) -> io::Result<(Self, ConnKey, Durable)> {
        let file = StateFile::<LogPage>::open(folder, Kind::Log.of(number), LogPage::IDLE_LEN)?;
        let is_backlog = file.notes.load(Relaxed) & Note::Backlog as u64 != 0;
        let mut log = Self::new(if is_backlog { file.without_spare() } else { file });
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
        if log.path() >= MAX_PATHS {
            return Err(damaged("its path makes no sense"));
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

    /// Which of its connection's paths it is for.
    pub(crate) fn path(&self) -> u8 {
        (self.file.tos.load(Relaxed) >> 8) as u8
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
            Some(origin) if segment.header.flags & OPERATION != 0 => match origin.socket {
                0 => Content::Answers,
                _ => Content::Request,
            },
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
