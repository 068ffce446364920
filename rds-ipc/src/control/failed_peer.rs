//! The part of a report about peers that have no connection.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::DropRecord;

/// A peer's failures for one reason, which belong to no connection: it was refused, or it asked to
/// be dialled back in vain. They also count among its listener's `failures`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FailedPeer {
    /// The listener's address.
    pub local: IpAddr,
    /// The peer's address.
    pub remote: IpAddr,
    /// The latest failure, and how many there have been.
    pub failure: DropRecord,
}

impl FailedPeer {
    /// One row of a report.
    pub fn new(local: IpAddr, remote: IpAddr, failure: DropRecord) -> Self {
        Self { local, remote, failure }
    }
}
