//! Running the engine on a real host: tokio, the clock, the transports, spinning and signals.

mod addresses;
mod clock;
mod driver;
mod environment;
mod limits;
mod pace;
mod run;
mod transports;

pub use run::main;
