//! A mapped file of the state folder.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;

use rds_ipc::shm::{Access, DaemonPage, Head, Mapping, Page, QueuePage, Ring};
use rustix::process::{Resource, getrlimit};

use super::folder::{Common, DRAFT, Folder, create_draft};
use super::inventory::Identity;
use super::names::{FileId, Kind};
use super::sigbus::Guard;
use super::spare::Share;
use super::{damaged, pages};

/// A file of the folder, mapped. It holds no descriptor, so it can grow when none is left.
#[derive(Debug)]
pub struct StateFile<P: Page> {
    guard: Guard,
    mapping: Mapping<P>,
    path: PathBuf,
    len: Cell<usize>,
    may_use_spare: bool,
    /// Declared last, so that it is dropped after the mapping has let go of the pages.
    entry: Entry,
}

/// A file's place in its folder.
#[derive(Debug)]
struct Entry {
    folder: Rc<Common>,
    id: FileId,
    identity: Identity,
    /// Bytes that it has had from the spare room.
    spent: Cell<u64>,
}

impl Entry {
    fn share(&self) -> Share {
        if self.id.kind == Kind::Daemon { Share::ReceiveRings } else { Share::Logs }
    }

    /// Calls `take`, with the spare room's help if that finds no `len` bytes.
    fn spend(&self, len: usize, take: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let spent = self.folder.spare.spend(self.share(), len, take)?;
        self.spent.set(self.spent.get() + spent);
        Ok(())
    }

    /// To be called as soon as pages have been freed, before an application takes them.
    fn refill_spare(&self) {
        self.folder.spare.give_back(self.share(), self.spent.take());
    }

    /// Has the folder watch that the file keeps its name, and a socket's descriptor too.
    fn register(&self) {
        let mut inventory = self.folder.inventory.borrow_mut();
        inventory.insert(self.id, self.identity);
        let descriptor = Kind::Descriptor.of(self.id.number);
        if self.id.kind == Kind::Daemon
            && let Ok(found) = fs::metadata(self.folder.path.join(descriptor.name()))
        {
            inventory.insert(descriptor, Identity::of(&found));
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut inventory = self.folder.inventory.borrow_mut();
        inventory.release(self.id, self.identity);
        if self.id.kind == Kind::Daemon {
            inventory.remove(Kind::Descriptor.of(self.id.number));
        }
        self.refill_spare();
    }
}

impl<P: Page> StateFile<P> {
    /// Makes a file of `len` bytes with pages in the `reserved` ranges. `fill` writes its first
    /// contents, and only then does it get its name, so a crash leaves no half-made file.
    pub fn create(
        folder: &Folder,
        id: FileId,
        len: usize,
        reserved: &[Range<usize>],
        fill: impl FnOnce(&P),
    ) -> io::Result<Self> {
        Self::make(&folder.common, id, true, len, reserved, through_mapping(fill))
    }

    /// Like [`Self::create`], for a file that never uses the spare room: one whose messages may
    /// stay for long, and would keep that room from those that can move.
    pub fn create_without_spare(
        folder: &Folder,
        id: FileId,
        len: usize,
        reserved: &[Range<usize>],
        fill: impl FnOnce(&P),
    ) -> io::Result<Self> {
        Self::make(&folder.common, id, false, len, reserved, through_mapping(fill))
    }

    /// Keeps a file from using the spare room from now on. The choice is not stored, so a file
    /// that was [opened](Self::open) needs it again.
    #[must_use]
    pub fn without_spare(self) -> Self {
        Self { may_use_spare: false, ..self }
    }

    /// Puts a copy of its first `len` bytes in its place. The old pages then stay as they are for
    /// as long as anything refers to them.
    pub fn replace(&self, len: usize) -> io::Result<Self> {
        let Entry { folder, id, identity, .. } = &self.entry;
        let fill = |mut file: &File, _: &P| {
            identity.find_at(&self.path)?;
            let source = folder.descriptors.open(|| File::open(&self.path))?;
            io::copy(&mut (&*source).take(len as u64), &mut file).map(drop)
        };
        Self::make(folder, *id, self.may_use_spare, len, std::slice::from_ref(&(0..len)), fill)
    }

    fn make(
        folder: &Rc<Common>,
        id: FileId,
        may_use_spare: bool,
        len: usize,
        reserved: &[Range<usize>],
        fill: impl FnOnce(&File, &P) -> io::Result<()>,
    ) -> io::Result<Self> {
        let draft = folder.path.join(DRAFT);
        let make = || {
            let file = folder.descriptors.open(|| create_draft(&folder.path))?;
            file.set_len(len as u64).map_err(|error| name_size_limit(error, len))?;
            let this = Self { may_use_spare, ..Self::map(folder, id, &file)? };
            let populate = || {
                reserved.iter().try_for_each(|range| {
                    pages::reserve(&this.mapping, &draft, range.clone(), &folder.descriptors)
                })
            };
            // A new socket can be refused, and helps no message to leave.
            if may_use_spare && !matches!(id.kind, Kind::Client | Kind::Daemon) {
                this.entry.spend(len, populate)?;
            } else {
                populate()?;
            }
            fill(&file, &this)?;
            this.preamble().seal::<P>();
            this.rely_on()?;
            fs::rename(&draft, &this.path)?;
            this.entry.register();
            Ok(this)
        };
        make().inspect_err(|error| {
            let _ = fs::remove_file(&draft);
            folder.spare.refill(Share::Logs);
            folder.health.borrow_mut().note_failure("make", &folder.path.join(id.name()), error);
        })
    }

    /// Maps an existing file. An error of kind `InvalidData` says what is wrong with its contents.
    pub fn open(folder: &Folder, id: FileId, least_len: usize) -> io::Result<Self> {
        let file = folder.common.descriptors.open(|| folder.open(id, Access::Write));
        let file = file.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged("it is missing"),
            _ => error,
        })?;
        let this = Self::map(&folder.common, id, &file)?;
        // A newer layout may well have another size, so its version is the better message.
        this.preamble().check::<P>().map_err(damaged)?;
        if this.size() < least_len {
            return Err(damaged(format!("it has {} bytes, and needs {least_len}", this.size())));
        }
        this.entry.register();
        Ok(this)
    }

    fn map(folder: &Rc<Common>, id: FileId, file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let mapping = Mapping::<P>::new(file.as_fd(), Access::Write)?;
        Ok(Self {
            guard: Guard::new(mapping.span()),
            mapping,
            path: folder.path.join(id.name()),
            len: Cell::new(metadata.len() as usize),
            may_use_spare: true,
            entry: Entry {
                folder: Rc::clone(folder),
                id,
                identity: Identity::of(&metadata),
                spent: Cell::new(0),
            },
        })
    }

    /// To be called once its contents have been checked. Until then a `SIGBUS` only makes it look
    /// damaged, so that a new daemon can set it aside. From now on one is fatal, unless it is a
    /// socket's file.
    pub(crate) fn rely_on(&self) -> io::Result<()> {
        if !self.is_intact() {
            return Err(damaged("part of it cannot be read"));
        }
        if matches!(self.id().kind, Kind::Journal | Kind::Congestion | Kind::Log) {
            self.guard.make_fatal(&self.path);
        }
        Ok(())
    }

    /// Which file it is.
    #[inline]
    pub fn id(&self) -> FileId {
        self.entry.id
    }

    /// Its length, holes included.
    pub fn size(&self) -> usize {
        self.len.get()
    }

    /// The bytes that it has pages for, or zero if it has lost its name.
    pub(crate) fn allocated(&self) -> usize {
        self.entry.identity.find_at(&self.path).map_or(0, |found| found.blocks() as usize * 512)
    }

    /// False once it has been truncated, or its start overwritten.
    #[inline]
    pub fn is_intact(&self) -> bool {
        self.preamble().is_sealed::<P>()
    }

    /// Gives it pages in `range`. If it cannot, [`Folder::problem`] says why.
    pub fn reserve(&self, range: Range<usize>) -> bool {
        self.note_growth(self.try_reserve(range))
    }

    fn try_reserve(&self, range: Range<usize>) -> io::Result<()> {
        let before = self.len.get();
        if range.end > before {
            self.resize(range.end)?;
        }
        let descriptors = &self.entry.folder.descriptors;
        pages::reserve(&self.mapping, &self.path, range, descriptors).inspect_err(|_| {
            if self.len.get() > before {
                let _ = self.resize(before);
            }
        })
    }

    /// Keeps the cause of a failure for the log, and returns whether it grew.
    fn note_growth(&self, outcome: io::Result<()>) -> bool {
        let health = &self.entry.folder.health;
        outcome.inspect_err(|why| health.borrow_mut().note_failure("grow", &self.path, why)).is_ok()
    }

    fn resize(&self, len: usize) -> io::Result<()> {
        self.entry.identity.find_at(&self.path)?;
        nix::unistd::truncate(&self.path, len as _)
            .map_err(|errno| name_size_limit(errno.into(), len))?;
        self.len.set(len);
        Ok(())
    }

    /// Frees its pages from `offset` on, for the spare room first. They read as zeros afterwards.
    pub fn discard_from(&self, offset: usize) {
        self.mapping.discard_from(offset);
        self.entry.refill_spare();
    }
}

/// Says so if it was the process's limit that kept a file from having `len` bytes.
fn name_size_limit(error: io::Error, len: usize) -> io::Error {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if error.kind() == io::ErrorKind::FileTooLarge => {
            let [len, limit] = [len as u64, limit].map(bytesize::ByteSize);
            let text = format!("a file of {len} is over the limit of {limit} (ulimit -f)");
            io::Error::new(error.kind(), text)
        }
        _ => error,
    }
}

/// For [`StateFile::make`], where the first contents need no descriptor.
fn through_mapping<P>(fill: impl FnOnce(&P)) -> impl FnOnce(&File, &P) -> io::Result<()> {
    |_, page| {
        fill(page);
        Ok(())
    }
}

impl<P: QueuePage> StateFile<P> {
    /// The ranges of a new queue file that need pages: its start, and its smallest ring.
    pub const IDLE: [Range<usize>; 2] = [0..4096, P::RING_OFFSET..P::IDLE_LEN];

    /// For [`Ring::reserve`](rds_ipc::shm::Ring::reserve). A ring that is `empty` gains nothing
    /// by waiting, so it may use the spare room.
    pub fn grow_ring(&self, span: Range<usize>, empty: bool) -> bool {
        let grow = || self.try_reserve(P::RING_OFFSET + span.start..P::RING_OFFSET + span.end);
        self.note_growth(if empty && self.may_use_spare {
            self.entry.spend(span.len(), grow)
        } else {
            grow()
        })
    }

    /// Frees all but the smallest ring.
    pub fn shrink_ring(&self) {
        let _ = self.resize(P::IDLE_LEN);
        self.entry.refill_spare();
    }
}

impl<P: Page> Deref for StateFile<P> {
    type Target = Mapping<P>;

    #[inline]
    fn deref(&self) -> &Mapping<P> {
        &self.mapping
    }
}

/// Whether a ring is empty, larger than the smallest, and moved little since it was at `before`.
pub(crate) fn is_underused(head: Head, tail: u32, before: u32) -> bool {
    let size = Ring::span(head.order().min(DaemonPage::MAX_ORDER)).len();
    head.order() > 0 && head.queued(tail) == 0 && (head.queued(before) as usize) < size / 4
}
