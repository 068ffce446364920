//! What a log's file is for, beyond what the first release stored. Its files have no note.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Log;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// It holds messages that wait for room at one port. Their sequences give only their order.
    Backlog = 1,
    /// Its connection was forgotten. The file is kept for the sequence numbers.
    Retired = 2,
    /// Sockets have been told that its peer is down, and not yet that it is back.
    ReportedDown = 4,
}

impl Log {
    pub(crate) fn has_note(&self, note: Note) -> bool {
        self.file.notes.load(Relaxed) & note as u64 != 0
    }

    /// One word changes, so this needs no journal.
    pub(crate) fn set_note(&self, note: Note, on: bool) {
        let others = self.file.notes.load(Relaxed) & !(note as u64);
        self.file.notes.store(others | if on { note as u64 } else { 0 }, SeqCst);
    }
}
