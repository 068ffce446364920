//! A mapped file of the state folder.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rds_ipc::shm::{Access, DaemonPage, Head, Mapping, Page, QueuePage, Ring};

use super::folder::{DRAFT, FileId, Folder, Kind, create_draft};
use super::sigbus::Guard;
use super::spare::Spare;
use super::{damaged, pages};

/// A file of the folder, mapped. It holds no descriptor, so it can grow when none is left.
#[derive(Debug)]
pub struct StateFile<P: Page> {
    guard: Guard,
    mapping: Mapping<P>,
    id: FileId,
    path: PathBuf,
    len: Cell<usize>,
    spare: Rc<Spare>,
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
        let fill = |_: &File, page: &P| {
            fill(page);
            Ok(())
        };
        Self::make(folder.path(), folder.spare_for(id), id, len, reserved, fill)
    }

    /// Puts a copy of its first `len` bytes in its place. The old pages then stay as they are for
    /// as long as anything refers to them.
    pub fn replace(&self, len: usize) -> io::Result<Self> {
        let folder = self.path.parent().ok_or(io::ErrorKind::NotFound)?;
        let mut source = File::open(&self.path)?.take(len as u64);
        let fill = |mut file: &File, _: &P| io::copy(&mut source, &mut file).map(drop);
        Self::make(folder, &self.spare, self.id, len, std::slice::from_ref(&(0..len)), fill)
    }

    fn make(
        folder: &Path,
        spare: &Rc<Spare>,
        id: FileId,
        len: usize,
        reserved: &[Range<usize>],
        fill: impl FnOnce(&File, &P) -> io::Result<()>,
    ) -> io::Result<Self> {
        let draft = folder.join(DRAFT);
        let make = || {
            let file = create_draft(folder)?;
            file.set_len(len as u64)?;
            let this = Self::map(folder, spare, id, &file, len)?;
            let populate = || {
                reserved.iter().all(|range| pages::reserve(&this.mapping, &draft, range.clone()))
            };
            if !(populate() || id.kind == Kind::Log && this.spare.spend(len, populate)) {
                return Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
            fill(&file, &this)?;
            this.preamble().seal::<P>();
            this.rely_on()?;
            fs::rename(&draft, &this.path)?;
            Ok(this)
        };
        make().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Maps an existing file. An error of kind `InvalidData` says what is wrong with its contents.
    pub fn open(folder: &Folder, id: FileId, least_len: usize) -> io::Result<Self> {
        let file = folder.open(id, Access::Write).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => damaged("it is missing"),
            _ => error,
        })?;
        let len = file.metadata()?.len() as usize;
        let this = Self::map(folder.path(), folder.spare_for(id), id, &file, len)?;
        // A newer layout may well have another size, so its version is the better message.
        this.preamble().check::<P>().map_err(damaged)?;
        if len < least_len {
            return Err(damaged(format!("it has {len} bytes, and needs {least_len}")));
        }
        Ok(this)
    }

    fn map(
        folder: &Path,
        spare: &Rc<Spare>,
        id: FileId,
        file: &File,
        len: usize,
    ) -> io::Result<Self> {
        let mapping = Mapping::<P>::new(file.as_fd(), Access::Write)?;
        let (path, spare) = (folder.join(id.name()), Rc::clone(spare));
        Ok(Self { guard: Guard::new(mapping.span()), mapping, id, path, len: len.into(), spare })
    }

    /// To be called once its contents have been checked. Until then a `SIGBUS` only makes it look
    /// damaged, so that a new daemon can set it aside. From now on one is fatal, unless it is a
    /// socket's file.
    pub(crate) fn rely_on(&self) -> io::Result<()> {
        if !self.is_intact() {
            return Err(damaged("part of it cannot be read"));
        }
        if matches!(self.id.kind, Kind::Journal | Kind::Congestion | Kind::Log) {
            self.guard.make_fatal(&self.path);
        }
        Ok(())
    }

    /// Which file it is.
    #[inline]
    pub fn id(&self) -> FileId {
        self.id
    }

    /// Its length, holes included.
    pub fn size(&self) -> usize {
        self.len.get()
    }

    /// False once it has been truncated, or its start overwritten.
    #[inline]
    pub fn is_intact(&self) -> bool {
        self.preamble().is_sealed::<P>()
    }

    /// Gives it pages in `range`, unless the file system is full.
    pub fn reserve(&self, range: Range<usize>) -> bool {
        let before = self.len.get();
        if range.end > before && !self.resize(range.end) {
            return false;
        }
        let done = pages::reserve(&self.mapping, &self.path, range);
        if !done && self.len.get() > before {
            self.resize(before);
        }
        done
    }

    fn resize(&self, len: usize) -> bool {
        let done = nix::unistd::truncate(&self.path, len as _).is_ok();
        if done {
            self.len.set(len);
        }
        done
    }
}

impl<P: QueuePage> StateFile<P> {
    /// The ranges of a new queue file that need pages: its start, and its smallest ring.
    pub const IDLE: [Range<usize>; 2] = [0..4096, P::RING_OFFSET..P::IDLE_LEN];

    /// For [`Ring::reserve`](rds_ipc::shm::Ring::reserve). A ring that is `empty` gains nothing
    /// by waiting, so it may use the spare room.
    pub fn grow_ring(&self, span: Range<usize>, empty: bool) -> bool {
        let grow = || self.reserve(P::RING_OFFSET + span.start..P::RING_OFFSET + span.end);
        grow() || empty && self.spare.spend(span.len(), grow)
    }

    /// Frees all but the smallest ring.
    pub fn shrink_ring(&self) {
        self.resize(P::IDLE_LEN);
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
