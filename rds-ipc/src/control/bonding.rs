//! Active bonding's part of the report.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Ports that stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupReport {
    /// Its name.
    pub name: String,
    /// What keeps it from working, such as a missing capability.
    pub problem: Option<String>,
    /// Its ports.
    pub ports: Vec<BondedPort>,
    /// Its addresses.
    pub addresses: Vec<BondedAddress>,
}

/// One port of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BondedPort {
    /// The network interface.
    pub interface: String,
    /// Whether it works.
    pub state: PortState,
    /// Its RDMA device and port, such as `mlx5_0/1`, if the group needs one.
    pub rdma: Option<String>,
}

/// Whether a port works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PortState {
    /// It does.
    Up,
    /// It has a link, but its RDMA port is not active.
    RdmaDown,
    /// It has a link, but no RDMA device.
    NoRdma,
    /// It is switched off, or has no carrier.
    Down,
    /// No interface has its name.
    Absent,
}

/// One address of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BondedAddress {
    /// The address.
    pub address: IpAddr,
    /// The interface that it belongs on.
    pub home: String,
    /// The interfaces that have it: one, unless something is amiss.
    pub on: Vec<String>,
    /// When it will go home, if its home stays up.
    pub failback_at: Option<String>,
    /// How often it left a port that had failed.
    pub failovers: u64,
    /// How often it went home after the hold-down.
    pub failbacks: u64,
    /// Why it cannot be put where it belongs.
    pub problem: Option<String>,
}

impl BondedAddress {
    /// An address that has not been looked for yet.
    pub fn new(address: IpAddr, home: String) -> Self {
        let (on, failback_at, failovers, failbacks, problem) = Default::default();
        Self { address, home, on, failback_at, failovers, failbacks, problem }
    }
}
