//! The RDS daemon, as a library.

pub mod bonding;
pub mod cli;
pub mod config;
pub mod control;
pub mod engine;
pub mod events;
pub mod live;
pub mod logging;
pub mod metrics;
mod run;
pub mod state;
pub mod systemd;

pub use run::main;
