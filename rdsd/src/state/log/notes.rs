//! What a log's file is for, beyond what the first release stored. Its files have no note.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_proto::connection::PeerFeatures;
use rds_proto::wire::MAX_PATHS;

use super::Log;

/// The word of notes has the peer's features in its second byte, and a kernel's paths in its third.
const READS_HIDDEN: u64 = 1 << 8;
const NUMBERS_PATHS: u64 = 2 << 8;
const KERNEL_PATHS_SHIFT: u32 = 16;
const FEATURES: u64 = 0xffff << 8;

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

    pub(crate) fn features(&self) -> PeerFeatures {
        let (notes, mut features) = (self.file.notes.load(Relaxed), PeerFeatures::default());
        features.reads_hidden = notes & READS_HIDDEN != 0;
        features.numbers_paths = notes & NUMBERS_PATHS != 0;
        features.kernel_paths = ((notes >> KERNEL_PATHS_SHIFT) as u8).min(MAX_PATHS);
        features
    }

    /// This needs no journal either.
    pub(crate) fn set_features(&self, features: PeerFeatures) {
        let bits = (u64::from(features.reads_hidden) * READS_HIDDEN)
            | (u64::from(features.numbers_paths) * NUMBERS_PATHS)
            | u64::from(features.kernel_paths) << KERNEL_PATHS_SHIFT;
        self.file.notes.store(self.file.notes.load(Relaxed) & !FEATURES | bits, SeqCst);
    }
}
