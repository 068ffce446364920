//! The RDS protocol with no I/O, clock, randomness or payload storage.
//!
//! [`wire`] has the formats, [`transport`] the interface that carries them, and [`connection`] the
//! state machine that makes them reliable. [`cursor`], [`congestion`] and [`ports`] have the rules
//! for what the driver stores: its log, the congestion maps and the ports. [`grants`] is the flow
//! control between two rdsd, and [`operation`] their reads, writes and atomics.

#![forbid(unsafe_code)]

pub mod cm;
pub mod congestion;
pub mod connection;
pub mod cursor;
pub mod grants;
mod key;
pub mod operation;
pub mod ports;
mod reason;
mod summary;
mod tcp_stats;
mod time;
pub mod transport;
pub mod wire;

pub use key::{ConnKey, PathKey, TransportKind};
pub use reason::{DropReason, Failure, Reason, ReasonGroup};
pub use summary::summarize;
pub use time::Time;
