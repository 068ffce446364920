//! The redo record, which makes changes to several files happen together or not at all.
//!
//! A commit writes (file, offset, value) entries, stores their count, applies them and clears the
//! count. Whenever the process dies, either the count is zero and nothing has changed, or the next
//! daemon can apply the entries again. Memory is not flushed: this guards against the death of the
//! process, not of the host.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_ipc::shm::{Access, Page, Preamble};

use super::{FileId, Folder, Kind, StateFile, crash, damaged};

const FILE: FileId = Kind::Journal.of(0);

/// The journal's file.
#[derive(Debug)]
#[repr(C)]
pub struct JournalPage {
    preamble: Preamble,
    /// The number of the next socket or connection.
    next_number: AtomicU64,
    /// The kernel's boot id when the folder was last used.
    boot: [AtomicU64; 2],
    /// Nonzero only during a commit.
    count: AtomicU64,
    /// A file's number above the byte of its kind; an offset in it; the word that belongs there.
    entries: [[AtomicU64; 3]; Journal::CAPACITY],
}

// SAFETY: `repr(C)`, a preamble first, and only atomics.
unsafe impl Page for JournalPage {
    const MAGIC: [u8; 8] = *b"rdsd-jn\0";
    const MAPPED: usize = size_of::<Self>();
}

/// The redo record.
#[derive(Debug)]
pub struct Journal {
    file: StateFile<JournalPage>,
    /// Where each entry's word is mapped in this process.
    targets: Vec<NonNull<AtomicU64>>,
}

/// Changes that are not made until [`Transaction::commit`].
#[derive(Debug)]
pub struct Transaction<'a> {
    journal: &'a mut Journal,
    targets: PhantomData<&'a AtomicU64>,
}

impl Journal {
    /// The most words that one commit can change.
    pub const CAPACITY: usize = 16_382;

    /// Starts a folder.
    pub fn create(folder: &Folder) -> io::Result<Self> {
        let all = 0..JournalPage::MAPPED;
        let fill = |page: &JournalPage| page.next_number.store(1, Relaxed);
        Ok(Self::new(StateFile::create(folder, FILE, all.end, &[all], fill)?))
    }

    /// Finishes the commit that the last daemon died in, if any. `InvalidData` means damage.
    pub fn recover(folder: &Folder) -> io::Result<Self> {
        let file = StateFile::<JournalPage>::open(folder, FILE, JournalPage::MAPPED)?;
        if file.next_number.load(Relaxed) > FileId::LIMIT {
            return Err(damaged("its next number makes no sense"));
        }
        let count = file.count.load(Relaxed) as usize;
        let entries = file.entries.get(..count).ok_or_else(|| damaged("its count is too large"))?;
        let decode = |entry: &[AtomicU64; 3]| {
            let [id, offset, value] = entry.each_ref().map(|word| word.load(Relaxed));
            let kind =
                Kind::from_repr(id as u8).filter(|kind| matches!(kind, Kind::Daemon | Kind::Log));
            Some((kind.filter(|_| offset % 8 == 0)?.of(id >> 8), offset, value))
        };
        let writes: Option<Vec<_>> = entries.iter().map(decode).collect();
        file.rely_on()?;
        // A copy that was restored may have holes.
        if !file.reserve(0..JournalPage::MAPPED) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        for (id, offset, value) in writes.ok_or_else(|| damaged("an entry makes no sense"))? {
            match folder.open(id, Access::Write) {
                Ok(target) if offset < target.metadata()?.len() => {
                    target.write_all_at(&value.to_ne_bytes(), offset)?;
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                // The file is gone or short, which shows when it is opened.
                _ => {}
            }
            crash::point();
        }
        file.count.store(0, Release);
        Ok(Self::new(file))
    }

    fn new(file: StateFile<JournalPage>) -> Self {
        Self { file, targets: Vec::with_capacity(Self::CAPACITY) }
    }

    /// A number that no file of this folder has had.
    pub fn take_number(&self) -> u64 {
        self.file.next_number.fetch_add(1, Relaxed)
    }

    /// Makes sure that `number` is never given out.
    pub fn skip_past(&self, number: u64) {
        self.file.next_number.fetch_max(number.saturating_add(1), Relaxed);
    }

    /// The boot that last used the folder, or zero.
    pub fn boot(&self) -> u128 {
        self.file.boot.iter().fold(0, |id, word| id << 64 | u128::from(word.load(Relaxed)))
    }

    /// Records the present boot.
    pub fn set_boot(&self, id: u128) {
        self.file.boot[0].store((id >> 64) as u64, Relaxed);
        self.file.boot[1].store(id as u64, Relaxed);
    }

    /// Starts a commit.
    #[inline]
    pub fn begin(&mut self) -> Transaction<'_> {
        self.targets.clear();
        Transaction { journal: self, targets: PhantomData }
    }
}

impl<'a> Transaction<'a> {
    /// Changes a word of `file`, unless it has that value already. Words change in this order.
    #[inline]
    pub fn set<P: Page>(&mut self, file: &'a StateFile<P>, word: &'a AtomicU64, value: u64) {
        if word.load(Relaxed) == value {
            return;
        }
        let Journal { file: journal, targets } = self.journal;
        let [id, offset, new] = &journal.entries[targets.len()];
        id.store(file.id().number << 8 | file.id().kind as u64, Relaxed);
        offset.store(file.offset_of(word) as u64, Relaxed);
        new.store(value, Relaxed);
        targets.push(word.into());
    }

    /// How many words it changes so far.
    #[inline]
    pub(super) fn changes(&self) -> usize {
        self.journal.targets.len()
    }

    /// Makes the changes. A client that sees one of them can rely on it.
    #[inline]
    pub fn commit(self) {
        let Journal { file, targets } = self.journal;
        if targets.is_empty() {
            return;
        }
        crash::point();
        // Each release also keeps the compiler from moving earlier stores past it.
        file.count.store(targets.len() as u64, Release);
        for (target, [_, _, value]) in targets.iter().zip(&file.entries) {
            crash::point();
            // SAFETY: `set` borrowed the word for as long as this transaction lives.
            unsafe { target.as_ref() }.store(value.load(Relaxed), Release);
        }
        crash::point();
        file.count.store(0, Release);
        crash::point();
    }
}
