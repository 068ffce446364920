//! The files that outlive the daemon. `docs/architecture.md` describes the folder.

pub(crate) mod crash;
mod descriptors;
mod file;
mod folder;
mod health;
mod inventory;
mod journal;
mod log;
mod names;
mod pages;
mod sigbus;
mod spare;
mod txn;

pub use file::StateFile;
pub(crate) use file::is_underused;
pub use folder::Folder;
pub use journal::{Journal, JournalPage, Transaction};
pub use log::{Added, Log, LogPage, Origin, Reader};
pub(crate) use log::{Advance, FastPath, MAX_SEGMENT, Note, Segment, Terms};
// The names that these were released under.
pub use log::{FastPath as Series, MAX_SEGMENT as MAX_RUN, Segment as Run};
pub use names::{FileId, Kind};
pub(crate) use txn::{Committed, Journalled, Staging, Txn};

/// The error for a file whose contents cannot be used.
pub(crate) fn damaged(why: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, why.into())
}

/// Whether an error came from [`damaged`], rather than from the host.
pub(crate) fn is_damage(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::InvalidData
}
