//! The names of the files in the state folder.

use rds_ipc::path;
use strum::{EnumIter, FromRepr, IntoEnumIterator};

/// The kinds of file. The numbers are stored in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, FromRepr)]
#[repr(u8)]
pub enum Kind {
    /// The redo record.
    Journal = 0,
    /// The congestion maps.
    Congestion = 1,
    /// What a socket's application writes.
    Client = 2,
    /// What the daemon writes for a socket.
    Daemon = 3,
    /// The name that a socket's descriptor is bound to.
    Descriptor = 4,
    /// A connection's sequence numbers and unacknowledged messages.
    Log = 5,
}

impl Kind {
    fn suffix(self) -> &'static str {
        match self {
            Self::Journal => ".journal",
            Self::Congestion => ".congestion",
            Self::Client => ".tx",
            Self::Daemon => ".rx",
            Self::Descriptor => path::DESCRIPTOR_SUFFIX,
            Self::Log => ".log",
        }
    }

    /// The file of this kind with this number.
    pub const fn of(self, number: u64) -> FileId {
        FileId { number, kind: self }
    }
}

/// Names a file in the folder. Numbers are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileId {
    /// The socket's or connection's number, or 0 for the daemon's own files.
    pub number: u64,
    /// What it holds.
    pub kind: Kind,
}

impl FileId {
    /// Numbers stay below this, so that one fits a journal entry beside its kind.
    pub(super) const LIMIT: u64 = 1 << 55;

    /// Its name in the folder.
    pub fn name(self) -> String {
        format!("{}{}", self.number, self.kind.suffix())
    }

    pub(super) fn parse(name: &str) -> Option<Self> {
        Kind::iter()
            .find_map(|kind| Some(kind.of(name.strip_suffix(kind.suffix())?.parse().ok()?)))
            .filter(|id| id.number < Self::LIMIT && id.name() == name)
    }
}
