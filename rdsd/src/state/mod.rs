//! The files that outlive the daemon. `docs/architecture.md` describes the folder.

mod folder;
mod journal;
mod log;
mod sigbus;
mod spare;

pub use folder::{FileId, Folder, Kind, StateFile};
pub use journal::{Journal, JournalPage, Transaction};
pub use log::{Added, Log, LogPage, MAX_RUN, Origin, Reader, Run, Series};
