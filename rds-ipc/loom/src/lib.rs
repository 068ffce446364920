//! The ring and the signals of `rds-ipc`, compiled from the same files on loom's atomics.

#![cfg(all(feature = "models", not(test)))]

use loom::sync::atomic;

#[path = "../../src/shm/copy.rs"]
#[allow(dead_code, reason = "the models have no endpoint")]
pub mod copy;
#[path = "../../src/shm/prefetch.rs"]
pub mod prefetch;
#[path = "../../src/shm/ring.rs"]
#[allow(dead_code, reason = "the models have no read-only mappings")]
pub mod ring;
#[path = "../../src/shm/signal.rs"]
pub mod signal;
