//! Tests with real processes and sockets on this machine: one program, a module for each topic.

mod allocations;
mod bonding;
mod captures;
mod connection_limit;
mod delivery;
mod events;
mod examples;
mod expiry;
mod flow;
mod hardening;
mod install;
mod live_changes;
mod metrics;
mod packages;
mod peer_notices;
mod plain_cancel;
mod plain_mode;
mod preload;
mod socket_api;
mod socket_tokio;
mod support;
mod tcp_peer;
mod tcp_transport;
mod tools;
mod watch;
mod wire;
