//! The stages that a message goes through.
//!
//! ```text
//! send ring --admit--> log --transmit--> link ... link --receive--> deliver --> receive ring
//!                       |  \------------- loopback ------------------/
//!                       \--release--> credit for the sender
//! ```
//!
//! A message with no room at its port goes from `admit` to a `backlog`, and into the log once the
//! receiver's `grants` stage has made room.
//!
//! Each stage is a function of the tables that it needs. A stage stages its changes in the
//! [`Txn`](crate::state::Txn) and never commits; the engine calls [`commit`] between stages.

pub(crate) mod admit;
pub(crate) mod backlog;
pub(crate) mod backpressure;
mod commit;
pub(crate) mod completion;
pub(crate) mod deliver;
pub(crate) mod expiry;
pub(crate) mod grants;
pub(crate) mod heuristics;
pub(crate) mod loopback;
pub(crate) mod operations;
pub(crate) mod pause;
pub(crate) mod peer_notices;
pub(crate) mod receive;
pub(crate) mod release;
pub(crate) mod transmit;

pub(crate) use commit::{commit, commit_if_full};
use heuristics::Heuristics;
use rds_proto::Time;

use crate::clock::Clock;
use crate::config::ExtendedConfig;
use crate::counters::Counters;
use crate::events::Hub;
use crate::links::Links;
use crate::logging::audit::Audit;
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::Folder;
use crate::throttle::Throttle;

/// A read or write of this many bytes is part of a stream rather than of a conversation.
const LONG: usize = 16 << 10;

/// The three tables, for the functions that need them all.
pub(crate) struct Tables {
    pub(crate) sockets: Sockets,
    pub(crate) peers: Peers,
    pub(crate) links: Links,
}

/// What every stage may use besides its tables: the time, the settings, and ways to report.
pub(crate) struct Context {
    /// When the present turn or request began.
    pub(crate) now: Time,
    pub(crate) clock: Box<dyn Clock>,
    pub(crate) random: fastrand::Rng,
    pub(crate) config: ExtendedConfig,
    pub(crate) folder: Folder,
    pub(crate) heuristics: Heuristics,
    pub(crate) counters: Counters,
    pub(crate) hub: Hub,
    /// For log lines that belong to no connection.
    pub(crate) throttle: Throttle,
    pub(crate) audit: Audit,
    /// The daemon is closing its links in order to exit.
    pub(crate) stopping: bool,
}
