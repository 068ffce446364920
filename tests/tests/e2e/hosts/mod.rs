//! What `docs/hosts.md` and `docs/containers.md` say: the library in other people's processes,
//! and the daemon under other people's policies.

mod checkers;
mod cleaners;
mod containers;
mod layouts;
mod limits;
mod locked_memory;
mod names;
mod privileges;
mod requests;
mod seccomp;
pub mod support;
