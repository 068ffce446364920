//! The memory that an application and the daemon share.
//!
//! Each socket has two files: one that the client writes ([`ClientPage`] and the send ring), and
//! one that it can only read ([`DaemonPage`] and the receive ring). All sockets also read one
//! [`CongestionTable`]. The files outlive the daemon.
//!
//! A file that may be written is a [`Mapping`], and one that may not is a [`ReadOnlyMapping`].

pub mod address;
mod bias;
mod congestion;
mod copy;
pub mod fences;
mod layout;
pub mod mailbox;
mod mapping;
mod mutex;
mod page;
pub mod patch;
pub mod prefetch;
mod read_only;
pub mod record;
mod ring;
mod routes;
pub mod service;
pub mod signal;
mod thread;
mod unlocked;

pub use congestion::CongestionTable;
pub use copy::copy_slice;
pub(crate) use copy::copy_to_uninit;
pub use layout::{
    ClientPage, DaemonPage, Destination, MAX_DESTINATIONS, ReadCursor, charge, total_send_limit,
};
pub use mapping::{Access, Mapping, QueueFile};
pub use mutex::{RobustGuard, RobustMutex};
pub use page::{LAYOUT, Page, Preamble, QueuePage};
pub(crate) use read_only::{ClientDoorbell, ClientProgress, ClientTokens};
pub use read_only::{ReadOnly, ReadOnlyMapping};
pub use ring::{Corrupt, Head, Record, Ring, RingStarts, Space};
pub use routes::Routes;
pub use unlocked::map_anonymous;

/// The atomics in use, so that `rds-loom` can compile the ring and the signals on loom's.
pub mod atomic {
    pub use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};
}
