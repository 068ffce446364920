//! This checkout against a release, with the real programs of both. `make compat` runs it.

mod clients;
mod config;
mod fabric;
mod flow;
mod names;
mod new_clients;
mod operations;
mod packages;
mod peers;
mod state;
mod support;
mod waits;
