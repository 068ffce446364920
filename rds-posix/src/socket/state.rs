//! Options that only this library knows. They live in the socket's shared memory, so that they
//! follow it through `fork`, `exec` and `SCM_RIGHTS`. Each is zero on a new socket.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::registry::Socket;

/// One of the spare words in the client's page.
#[derive(Clone, Copy)]
pub enum Word {
    /// [`Flag`]s.
    Flags,
    /// The transport that the program chose, plus one.
    Transport,
    /// The interface of a link-local bound address.
    LocalScope,
    /// That of a link-local default destination.
    PeerScope,
    /// The microsecond from which arrivals get a timestamp.
    StampedSince,
    /// A `struct rds_rx_trace_so`.
    Traces,
    /// The errno that ended a batch, for `SO_ERROR`.
    PendingError,
}

/// A bit of [`Word::Flags`].
#[derive(Clone, Copy)]
pub enum Flag {
    /// `RDS_RECVERR`. It concerns only RDMA operations.
    ReceiveErrors = 1,
    /// Timestamps come as `SO_TIMESTAMP_NEW`.
    NewTimestamps = 2,
    /// A socket filter is attached. Linux's RDS never runs it.
    Filtered = 4,
    /// `SO_RDS_INQ`.
    ReportUnread = 8,
    /// `SO_ZEROCOPY`.
    ZeroCopy = 16,
}

impl Socket<'_> {
    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        &self.endpoint.options().options[word as usize]
    }

    #[inline]
    pub(super) fn get(self, word: Word) -> u64 {
        self.word(word).load(Relaxed)
    }

    /// Returns the value before.
    pub(super) fn set(self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Relaxed)
    }

    #[inline]
    pub(super) fn has(self, flag: Flag) -> bool {
        self.get(Word::Flags) & flag as u64 != 0
    }

    /// Returns the value before.
    pub(super) fn set_flag(self, flag: Flag, on: bool) -> bool {
        let (flags, bit) = (self.word(Word::Flags), flag as u64);
        (if on { flags.fetch_or(bit, Relaxed) } else { flags.fetch_and(!bit, Relaxed) }) & bit != 0
    }
}
