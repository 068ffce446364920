//! The client libraries: one behaviour suite for all of them, and what is particular to some.

mod behaviour;
mod driver;
mod go;
mod python;
