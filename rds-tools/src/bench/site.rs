//! Where a socket of the benchmark is bound.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use rds_client::RdsSocket;

use crate::args;

/// A local address, and the Unix socket of the daemon that serves it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Site {
    pub address: IpAddr,
    pub daemon: PathBuf,
}

impl Site {
    pub fn bind(&self) -> Result<RdsSocket> {
        args::bind(&self.daemon, self.address, 0)
    }
}
