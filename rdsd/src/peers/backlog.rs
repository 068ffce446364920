//! Messages that wait for room at one of the peer's ports.
//!
//! They are outside the connection's sequence, so that messages for other ports pass them. Each
//! port's **backlog** is a queue of files in the format of a log. A file is given up once it is
//! empty, so a long backlog's memory goes as it drains.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rds_proto::PathKey;
use rds_proto::connection::{Durable, Peer};

use crate::state::{Advance, Committed, Folder, Log, Transaction, Txn};

/// A file takes no message beyond this many bytes, which fill its rings of up to 8 MiB.
const FILE_SIZE: usize = 23 << 19;
/// What a backlog's file has in place of a connection's state. Any sequence is below `next_tx`.
const NO_CONNECTION: Durable = Durable {
    generation: 1,
    peer_generation: 0,
    next_tx: 1 << 62,
    next_rx: 0,
    peer: Peer::Unknown,
    synchronised: false,
    single_path: false,
};

#[derive(Debug, Default)]
struct Backlog {
    files: VecDeque<Log>,
    /// The port has been congested since the backlog began. Its senders have their buffers for this
    /// address back, and so the port must stay marked until the backlog is gone.
    pinned: bool,
}

/// Where the next message of a backlog goes.
#[derive(Debug)]
pub(crate) struct Tail<'a> {
    pub(crate) log: &'a mut Log,
    pub(crate) sequence: u64,
    pub(crate) advance: Advance,
}

/// All the backlogs of one connection.
#[derive(Debug, Default)]
pub(crate) struct Backlogs {
    by_port: BTreeMap<u16, Backlog>,
    /// The ports whose files the next commit stores.
    staged: BTreeSet<u16>,
    /// The ports whose backlog may be able to move.
    due: BTreeSet<u16>,
    /// The last sequence given out. It orders the files after a restart.
    sequence: u64,
    /// An empty file, kept until the next sweep because making one is slow.
    unused: Option<Box<Log>>,
}

impl Backlogs {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.by_port.is_empty()
    }

    /// Whether a new message for this port has others to wait behind.
    #[inline]
    pub(crate) fn has(&self, port: u16) -> bool {
        !self.is_empty() && self.files(port).any(|file| !file.is_empty())
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = u16> + '_ {
        self.by_port.keys().copied()
    }

    /// A port's files, oldest first.
    pub(crate) fn files(&self, port: u16) -> impl Iterator<Item = &Log> {
        self.by_port.get(&port).into_iter().flat_map(|backlog| &backlog.files)
    }

    /// Bytes held.
    pub(crate) fn queued(&self) -> usize {
        self.by_port.values().flat_map(|backlog| &backlog.files).map(Log::queued).sum()
    }

    pub(crate) fn is_pinned(&self, port: u16) -> bool {
        self.by_port.get(&port).is_some_and(|backlog| backlog.pinned)
    }

    pub(crate) fn pin(&mut self, port: u16) {
        self.by_port.entry(port).and_modify(|backlog| backlog.pinned = true);
    }

    /// A file, whose changes the next commit makes.
    pub(crate) fn edit(&mut self, port: u16, index: usize, txn: &mut Txn) -> Option<&mut Log> {
        let file = self.by_port.get_mut(&port)?.files.get_mut(index)?;
        self.staged.insert(port);
        txn.add_backlog_words();
        Some(file)
    }

    /// The place for a frame of `size` bytes. `None` if that takes a file which cannot be made.
    /// Call [`Self::take_sequences`] for what is added.
    pub(crate) fn tail(
        &mut self,
        (key, port): (PathKey, u16),
        size: usize,
        folder: &Folder,
        txn: &mut Txn,
    ) -> Option<Tail<'_>> {
        if self.files(port).last().is_none_or(|last| last.queued() + size > FILE_SIZE) {
            let file = match self.unused.take() {
                Some(file) => *file,
                None => {
                    Log::create_backlog(folder, txn.journal().take_number(), key, &NO_CONNECTION)
                        .ok()?
                }
            };
            self.by_port.entry(port).or_default().files.push_back(file);
        }
        self.due.insert(port);
        let (sequence, last) = (self.sequence + 1, self.by_port.get(&port)?.files.len() - 1);
        let advance = if self.is_pinned(port) { Advance::Slot } else { Advance::None };
        Some(Tail { log: self.edit(port, last, txn)?, sequence, advance })
    }

    pub(crate) fn take_sequences(&mut self, count: u64) {
        self.sequence += count;
    }

    /// Takes over a file that an earlier daemon left with segments for this port.
    pub(crate) fn recover(&mut self, port: u16, file: Log) {
        let first = |file: &Log| file.segments().next().map(|(_, segment)| segment.first());
        let last = file.segments().last().map_or(0, |(_, segment)| segment.last());
        self.sequence = self.sequence.max(last);
        let files = &mut self.by_port.entry(port).or_default().files;
        files.insert(files.partition_point(|other| first(other) < first(&file)), file);
        self.due.insert(port);
    }

    /// Gives up a port's files that are empty. Returns whether that has ended a pinned backlog.
    pub(crate) fn drop_empty(&mut self, _: &Committed<'_>, port: u16, folder: &Folder) -> bool {
        let Some(Backlog { files, .. }) = self.by_port.get_mut(&port) else { return false };
        while let Some(index) = files.iter().position(Log::is_empty) {
            let surplus = std::mem::replace(&mut self.unused, files.remove(index).map(Box::new));
            surplus.inspect(|file| folder.remove(file.id()));
        }
        files.is_empty() && self.by_port.remove(&port).is_some_and(|backlog| backlog.pinned)
    }

    /// Deletes the file that is kept for the next backlog.
    pub(crate) fn trim(&mut self, folder: &Folder) {
        self.unused.take().inspect(|file| folder.remove(file.id()));
    }

    /// The backlog of a port, if there is one, needs another look.
    pub(crate) fn set_due(&mut self, port: u16) {
        self.due.extend(Some(port).filter(|port| self.by_port.contains_key(port)));
    }

    pub(crate) fn set_all_due(&mut self) {
        self.due.extend(self.by_port.keys());
    }

    #[inline]
    pub(crate) fn has_due(&self) -> bool {
        !self.is_empty() && !self.due.is_empty()
    }

    pub(crate) fn take_due(&mut self) -> BTreeSet<u16> {
        std::mem::take(&mut self.due)
    }

    #[inline]
    pub(super) fn has_staged(&self) -> bool {
        !self.is_empty() && !self.staged.is_empty()
    }

    pub(super) fn for_staged(&mut self, mut action: impl FnMut(&mut Log)) {
        for port in &self.staged {
            self.by_port.get_mut(port).into_iter().flat_map(|b| &mut b.files).for_each(&mut action);
        }
    }

    pub(super) fn record<'a>(&'a self, transaction: &mut Transaction<'a>) {
        let files = self.staged.iter().flat_map(|&port| self.files(port));
        files.for_each(|file| file.stage(&NO_CONNECTION, transaction));
    }

    pub(super) fn applied(&mut self) {
        self.for_staged(Log::applied);
        self.staged.clear();
    }
}
