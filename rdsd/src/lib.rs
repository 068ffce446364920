//! The RDS daemon, as a library.
//!
//! Imports point only downward through these layers. `docs/architecture.md` has the tour.
//!
//! ```text
//! runtime    tokio, the clock, spinning, signals; with it `control`, `live`, `metrics`, `bonding`
//! engine     one turn of the loop; reconfiguration, recovery, reports
//! datapath   admit, transmit, receive, deliver, release
//! sockets | peers | links      three tables, none of which knows another
//! state      mapped files, the journal, `Txn`
//! ```

pub mod bonding;
pub mod cli;
mod clock;
pub mod config;
pub mod control;
mod counters;
mod datapath;
pub mod engine;
pub mod events;
mod links;
pub mod live;
pub mod logging;
pub mod metrics;
mod peers;
mod runtime;
#[cfg(test)]
mod sim;
mod sockets;
pub mod state;
pub mod systemd;
mod table;
mod throttle;

pub use runtime::main;
