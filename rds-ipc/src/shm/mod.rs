//! The memory that an application and the daemon share.
//!
//! Each socket has two files: one that the client writes ([`ClientPage`] and the send ring), and
//! one that it can only read ([`DaemonPage`] and the receive ring). All sockets also read one
//! [`CongestionTable`]. The files outlive the daemon.

pub mod address;
mod congestion;
mod layout;
mod mapping;
mod mutex;
pub mod record;
mod ring;
pub mod signal;

pub use congestion::CongestionTable;
pub use layout::{
    ClientPage, DaemonPage, Destination, LAYOUT, MAX_DESTINATIONS, Preamble, ReadCursor, charge,
    total_send_limit,
};
pub use mapping::{Access, Mapping, Page, QueueFile, QueuePage};
pub use mutex::{RobustGuard, RobustMutex};
pub use ring::{Corrupt, Head, Record, Ring, RingStarts, Space};

/// The atomics in use, so that `rds-loom` can compile the ring and the signals on loom's.
pub mod atomic {
    pub use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};
}
