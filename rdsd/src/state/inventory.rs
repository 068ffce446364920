//! Noticing that the folder, or a file in use, has been deleted or replaced.
//!
//! A mapping outlives its file's name, so nothing fails at first. But the file can no longer grow,
//! and the next daemon will not find it.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::FileId;

/// Files that one call of [`Inventory::check`] looks at.
const FILES_PER_CHECK: usize = 128;

/// Tells a file from another of the same name. An inode that is mapped or open is not reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }

    /// What is at `path`, if that is still this file.
    pub(super) fn find_at(self, path: &Path) -> io::Result<Metadata> {
        let found = fs::metadata(path)?;
        if Self::of(&found) != self {
            return Err(io::Error::new(io::ErrorKind::NotFound, "another file has its name"));
        }
        Ok(found)
    }

    /// Other errors, such as a lack of memory, say nothing about the file.
    fn is_gone_from(self, path: &Path) -> bool {
        self.find_at(path).is_err_and(|error| means_gone(&error))
    }
}

fn means_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// What has been deleted or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    Folder,
    File(FileId),
}

/// The files that should be in the folder.
#[derive(Debug)]
pub(super) struct Inventory {
    folder: Identity,
    files: BTreeMap<FileId, Identity>,
    /// The folder's change time at the last check. While that stays, so do the names in it.
    changed_at: (i64, i64),
    /// Passes over the files that are still to be finished, and where the current one goes on.
    passes: u8,
    next: Option<FileId>,
    loss: Option<Loss>,
    /// A loss that was found between two checks.
    found: Option<Loss>,
}

impl Inventory {
    pub(super) fn new(folder: Identity) -> Self {
        let files = BTreeMap::new();
        Self { folder, files, changed_at: (0, 0), passes: 0, next: None, loss: None, found: None }
    }

    pub(super) fn insert(&mut self, id: FileId, identity: Identity) {
        self.files.insert(id, identity);
    }

    /// The daemon itself is about to delete or move the file.
    pub(super) fn remove(&mut self, id: FileId) {
        self.files.remove(&id);
    }

    /// Looks at one file at once. The next check reports it, even if it is removed by then.
    pub(super) fn check_file(&mut self, folder: &Path, id: FileId) {
        if self.is_gone(folder, id) {
            self.found = Some(Loss::File(id));
        }
    }

    fn is_gone(&self, folder: &Path, id: FileId) -> bool {
        self.files.get(&id).is_some_and(|file| file.is_gone_from(&folder.join(id.name())))
    }

    /// The file is no longer in use. Its copy may have taken its place already.
    pub(super) fn release(&mut self, id: FileId, identity: Identity) {
        if self.files.get(&id) == Some(&identity) {
            self.remove(id);
        }
    }

    /// What the last check found.
    pub(super) fn loss(&self) -> Option<Loss> {
        self.loss
    }

    /// Looks at the folder, and at some of its files if any name may have changed.
    pub(super) fn check(&mut self, folder: &Path) {
        let changed_at = match self.folder.find_at(folder) {
            Ok(found) => (found.ctime(), found.ctime_nsec()),
            Err(error) if means_gone(&error) => return self.loss = Some(Loss::Folder),
            Err(_) => return,
        };
        // The current pass may be beyond the file that changed. And the clock is coarse, so the
        // time may stay the same for a change just after this one.
        if std::mem::replace(&mut self.changed_at, changed_at) != changed_at {
            self.passes = 2;
        }
        if let Some(found) = self.found.take() {
            return self.loss = Some(found);
        }
        match self.loss {
            Some(Loss::File(id)) if self.is_gone(folder, id) => return,
            // The first loss may have hidden others.
            Some(_) => (self.passes, self.next) = (2, None),
            None if self.passes == 0 => return,
            None => {}
        }
        let rest = self.next.map_or(self.files.range(..), |next| self.files.range(next..));
        let mut rest = rest.map(|(&id, _)| id);
        let gone = rest.by_ref().take(FILES_PER_CHECK).find(|&id| self.is_gone(folder, id));
        self.loss = gone.map(Loss::File);
        self.next = rest.next();
        self.passes -= u8::from(self.next.is_none());
    }
}
