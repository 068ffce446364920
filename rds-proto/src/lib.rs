//! The RDS protocol with no I/O, clock, randomness or payload storage.
//!
//! [`wire`] has the formats, [`transport`] the interface that carries them, and [`connection`] the
//! state machine that makes them reliable.

#![forbid(unsafe_code)]

pub mod cm;
pub mod connection;
mod key;
mod reason;
mod time;
pub mod transport;
pub mod wire;

pub use key::{ConnKey, TransportKind};
pub use reason::{DropReason, Failure, ReasonGroup};
pub use time::Time;
