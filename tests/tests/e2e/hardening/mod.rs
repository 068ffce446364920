//! The promises of `docs/guarantees.md`, under abuse.

mod access;
mod bad_clients;
mod congestion;
mod crashes;
mod crowds;
mod damage;
mod deletions;
mod fixture;
mod footprint;
mod limits;
mod liveness;
mod losses;
mod restarts;
mod shortages;
pub(crate) mod support;
