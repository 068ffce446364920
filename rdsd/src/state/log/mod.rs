//! A connection's file: its sequence numbers, and its unacknowledged messages in wire format.
//!
//! ```text
//! file:  0: LogPage    4 KiB: a ring of runs
//! run:   RunHeader | header, payload | header, payload | ...
//! ```

#![allow(unsafe_code)]

mod loan;
mod run;
mod series;

use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::address::SharedIp;
use rds_ipc::shm::{self, Head, Page, Preamble, QueueFile, QueuePage, Ring, RingStarts, Space};
use rds_proto::ConnKey;
use rds_proto::connection::{Durable, Peer, Stamp};
use rds_proto::wire::{HEADER_LEN, Header, flag};
use zerocopy::{FromBytes, IntoBytes};

use self::loan::Loan;
use self::run::{CANCELLED, RUN_HEADER, RunHeader};
pub use self::run::{Origin, Run};
pub use self::series::{Added, Series};
use super::{FileId, Folder, Kind, StateFile, Transaction};

/// A run ends before it passes this size, unless it has only one message.
pub const MAX_RUN: usize = 64 << 10;
/// Beyond this much of a new run, fetching a little ahead of each message keeps up.
const FETCHED: usize = 2048;

/// The start of a log's file.
#[derive(Debug)]
#[repr(C)]
pub struct LogPage {
    preamble: Preamble,
    local: SharedIp,
    remote: SharedIp,
    tos: AtomicU64,
    /// Nonzero if a link may have some of the pages: see [`loan`].
    lent: AtomicU64,
    head: AtomicU64,
    tail: AtomicU64,
    /// See [`encode`].
    durable: [AtomicU64; 4],
    starts: RingStarts,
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
fn committed_run(file: &StateFile<LogPage>, at: u32) -> Option<Run<'_>> {
    let record = file.ring().peek(Head(file.head.load(Relaxed)), at).ok()??;
    // SAFETY: only the `Log` writes runs, and not while it is borrowed or has a `Reader`.
    let (header, frames) = RunHeader::ref_from_prefix(unsafe { record.bytes() }).ok()?;
    Some(Run { header, frames, next: record.next })
}

/// See [`Log::reader`].
#[derive(Debug)]
pub struct Reader(Rc<StateFile<LogPage>>);

impl Reader {
    /// The committed run at a position.
    #[inline]
    pub fn run(&self, at: u32) -> Option<Run<'_>> {
        committed_run(&self.0, at)
    }
}

/// The run that messages are being added to.
#[derive(Debug)]
struct Open {
    /// Inside the log's own mapping, whose address never changes.
    space: Space<'static>,
    origin: Origin,
    first: u64,
    len: usize,
    last_at: usize,
    count: u32,
    charge: u64,
    urgent: bool,
}

/// A connection's file. Changes are staged here, and reach the file through [`Log::stage`].
#[derive(Debug)]
pub struct Log {
    open: Option<Open>,
    file: Rc<StateFile<LogPage>>,
    head: Head,
    tail: u32,
    /// Runs are given room for twice the one before.
    last_len: usize,
    cancelled: Vec<u32>,
    /// Bytes of cancelled runs that are still in the ring.
    dead: usize,
    loan: Loan,
}

impl Log {
    /// Makes the file.
    pub fn create(
        folder: &Folder,
        number: u64,
        key: ConnKey,
        durable: &Durable,
    ) -> io::Result<Self> {
        let fill = |page: &LogPage| {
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

    /// Opens the file and checks every run. `InvalidData` says what is wrong.
    pub fn open(folder: &Folder, number: u64) -> io::Result<(Self, ConnKey, Durable)> {
        let damaged = |why: &str| io::Error::new(io::ErrorKind::InvalidData, why);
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
            let in_order = |run: &Run<'_>| run.first() > last && run.last() < durable.next_tx;
            let run = log.run(at).filter(|run| run.is_sound() && in_order(run));
            let run = run.ok_or_else(|| damaged("a queued message is malformed"))?;
            dead += if run.origin().is_none() { run.frames.len() } else { 0 };
            (at, last) = (run.next, run.last());
        }
        log.dead = dead;
        Ok((log, key, durable))
    }

    fn new(file: StateFile<LogPage>) -> Self {
        let (head, tail) = (Head(file.head.load(Relaxed)), file.tail.load(Relaxed) as u32);
        Self {
            open: None,
            loan: Loan::inherited(&file),
            file: Rc::new(file),
            head,
            tail,
            last_len: 0,
            cancelled: Vec::new(),
            dead: 0,
        }
    }

    /// Which file it is.
    pub fn id(&self) -> FileId {
        self.file.id()
    }

    /// The position of the oldest run.
    #[inline]
    pub fn start(&self) -> u32 {
        self.tail
    }

    /// The position after the newest committed run.
    #[inline]
    pub fn end(&self) -> u32 {
        Head(self.file.head.load(Relaxed)).position()
    }

    /// Whether messages have been added since the last commit.
    #[inline]
    pub fn has_staged_runs(&self) -> bool {
        self.open.is_some() || self.head.position() != self.end()
    }

    /// Bytes held.
    #[inline]
    pub fn queued(&self) -> usize {
        self.head.queued(self.tail) as usize
    }

    /// The committed run at a position.
    #[inline]
    pub fn run(&self, at: u32) -> Option<Run<'_>> {
        committed_run(&self.file, at)
    }

    /// Reads the log without borrowing it. Nothing may be added or stamped while this lives.
    pub fn reader(&self) -> Reader {
        Reader(Rc::clone(&self.file))
    }

    fn is_being_read(&self) -> bool {
        Rc::strong_count(&self.file) > 1
    }

    /// Every committed run, with its position.
    pub fn runs(&self) -> impl Iterator<Item = (u32, Run<'_>)> {
        let first = self.run(self.tail).map(|run| (self.tail, run));
        std::iter::successors(first, |(_, run)| Some((run.next, self.run(run.next)?)))
    }

    /// Adds a message, and returns where its payload goes. `None` if there is no room.
    ///
    /// The header has its sequence.
    #[inline(always)]
    pub fn append(&mut self, origin: Origin, header: &Header) -> Option<&mut [u8]> {
        let size = HEADER_LEN + header.len.get() as usize;
        let fits = |open: &mut Open| {
            let follows = open.first + u64::from(open.count) == header.sequence.get();
            open.origin == origin && follows && open.len + size <= open.space.body().len()
        };
        if !self.open.as_mut().is_some_and(fits) {
            self.begin_run(origin, header.sequence.get(), size)?;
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

    /// Has the run of the message just added ask for a prompt acknowledgement.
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
        let mut at = RUN_HEADER;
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

    /// Begins a run for about `len` bytes of frames, and fetches its first lines all at once.
    #[inline]
    pub fn prepare(&mut self, origin: Origin, first: u64, len: usize) -> Option<()> {
        self.begin_run(origin, first, len)?;
        let space = &self.open.as_ref()?.space;
        (0..len.min(FETCHED)).step_by(128).for_each(|offset| space.prefetch(offset));
        Some(())
    }

    fn begin_run(&mut self, origin: Origin, first: u64, size: usize) -> Option<()> {
        self.close_run();
        if self.loan.is_lost() {
            self.move_out()?;
        }
        let roomy = (2 * self.last_len).min(MAX_RUN).max(size);
        let space = self.reserve(RUN_HEADER + roomy).or_else(|| self.reserve(RUN_HEADER + size))?;
        let (len, last_at) = (RUN_HEADER, RUN_HEADER);
        self.open =
            Some(Open { space, origin, first, len, last_at, count: 0, charge: 0, urgent: false });
        Some(())
    }

    fn reserve(&self, len: usize) -> Option<Space<'static>> {
        assert!(!(self.is_being_read() || self.loan.is_lost()));
        // Space is free only once the tail has passed it in the file.
        let tail = self.file.tail.load(Relaxed) as u32;
        let grow = |span| self.file.grow_ring(span, self.head.queued(tail) == 0);
        let space = self.file.ring().reserve(self.head, tail, len, grow)?;
        // SAFETY: the space is kept only beside the mapping, and no committed run overlaps it.
        Some(unsafe { std::mem::transmute::<Space<'_>, Space<'static>>(space) })
    }

    /// Ends the open run. Call it before [`Log::stage`].
    #[inline]
    pub fn close_run(&mut self) {
        let Some(mut open) = self.open.take().filter(|open| open.count > 0) else { return };
        let header = RunHeader {
            count: open.count.into(),
            owner: open.origin.socket.into(),
            first: open.first.into(),
            charge: (open.charge as u32).into(),
            last_at: ((open.last_at - RUN_HEADER) as u32).into(),
            slot: open.origin.slot.into(),
            port: open.origin.port.into(),
            urgent: open.urgent.into(),
            report: open.origin.report.into(),
            spare: [0; 2],
        };
        open.space.body()[..RUN_HEADER].copy_from_slice(header.as_bytes());
        self.last_len = open.len - RUN_HEADER;
        self.head = open.space.finish(open.len);
    }

    /// Finishes the headers of the run at a position, for the link that it is about to go to.
    #[inline]
    pub fn stamp(&mut self, at: u32, stamp: Stamp) {
        assert!(!self.is_being_read());
        let Ok(Some(record)) = self.file.ring().peek(self.head, at) else { return };
        // SAFETY: `&mut self` rules out every other reference into the committed runs.
        let Ok((run, frames)) = RunHeader::mut_from_prefix(unsafe { record.bytes_mut() }) else {
            return;
        };
        let mut offset = 0;
        while let Some(header) =
            frames.get_mut(offset..).filter(|_| stamp.stale).and_then(Header::peek_mut)
        {
            stamp.refresh(header, run.report != 0);
            offset += HEADER_LEN + header.len.get() as usize;
        }
        if let Some(last) = frames.get_mut(run.last_at.get() as usize..).and_then(Header::peek_mut)
        {
            stamp.finish(last);
        }
    }

    /// Whether a run holds notices that only an rdsd understands.
    #[inline]
    pub fn is_notice(run: &Run<'_>) -> bool {
        run.header.owner == 0 && Header::peek(run.frames).is_some_and(|h| h.has(flag::UNDELIVERED))
    }

    /// Frees the oldest run. The peer has everything up to the sequence `acknowledged`.
    #[inline]
    pub fn release_first(&mut self, acknowledged: u64) {
        if let Some(run) = self.run(self.tail) {
            let dead = if run.origin().is_none() { run.frames.len() } else { 0 };
            let (next, last) = (run.next, run.last());
            (self.tail, self.dead) = (next, self.dead.saturating_sub(dead));
            self.loan.release(last, last <= acknowledged);
        }
    }

    /// Leaves a tombstone on the run at a position.
    pub fn cancel(&mut self, at: u32) {
        self.dead += self.run(at).map_or(0, |run| run.frames.len());
        self.cancelled.push(at);
    }

    /// Whether tombstones behind a live run take more room than all the live runs.
    pub fn is_mostly_dead(&self) -> bool {
        self.dead > MAX_RUN && 2 * self.dead > self.queued()
    }

    /// Copies the live runs to the end and frees everything before them. Nothing may be staged,
    /// and nobody may hold a position.
    pub fn compact(&mut self) {
        self.write_off_loan();
        if self.loan.is_lost() && self.move_out().is_none() {
            return;
        }
        let (before, mut at) = (self.head, self.tail);
        while let Ok(Some(record)) = self.file.ring().peek(before, at) {
            if self.run(at).is_some_and(|run| run.origin().is_some()) {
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

    /// Adds what has changed to a commit. Call [`Log::staged`] afterwards.
    #[inline]
    pub fn stage<'a>(&'a self, durable: &Durable, transaction: &mut Transaction<'a>) {
        let file = &*self.file;
        transaction.set(file, &file.head, self.head.0);
        transaction.set(file, &file.tail, self.tail.into());
        for (word, value) in file.durable.iter().zip(encode(durable)) {
            transaction.set(file, word, value);
        }
        for run in self.cancelled.iter().filter_map(|&at| self.run(at)) {
            let owner = file.offset_of(&run.header.owner);
            if let Some(word) = file.word(owner) {
                transaction.set(file, word, CANCELLED);
            }
        }
    }

    /// The commit is done.
    #[inline]
    pub fn staged(&mut self) {
        self.cancelled.clear();
    }

    /// Gives back the pages of an empty log.
    pub fn trim(&mut self) {
        if self.queued() > 0 || self.file.size() == LogPage::IDLE_LEN || self.open.is_some() {
            return;
        }
        if self.loan.is_lost() {
            // Truncating would zero what it cuts from a huge page.
            self.move_out();
        } else {
            self.return_to_smallest_ring();
            self.file.shrink_ring();
            self.file.lent.store(0, Relaxed);
        }
        self.cancelled = Vec::new();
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
