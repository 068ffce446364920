//! What keeps a socket from sending, and since when.

use std::net::{IpAddr, SocketAddr};

use rds_ipc::control::{SocketWait, WaitCause};
use rds_proto::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// A congested port that has refused the socket.
    Port(SocketAddr),
    /// One of several congested ports, of which some have.
    PossiblePort(SocketAddr),
    /// The send buffer for an address is full.
    Buffer(IpAddr),
    /// The socket's total is used up.
    Total,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub(super) obstacle: Obstacle,
    /// The first of the reviews in a row that have found it.
    pub(crate) since: Time,
}

impl Wait {
    /// The address whose send buffer is full, if that is the obstacle.
    pub(crate) fn full_buffer(self) -> Option<IpAddr> {
        if let Obstacle::Buffer(address) = self.obstacle { Some(address) } else { None }
    }

    /// The cause and the destination, as far as the socket alone shows them.
    pub(crate) fn outline(self) -> SocketWait {
        let mut wait = SocketWait::default();
        (wait.cause, wait.address, wait.port) = match self.obstacle {
            Obstacle::Port(to) | Obstacle::PossiblePort(to) => {
                (WaitCause::CongestedPort, Some(to.ip()), Some(to.port()))
            }
            Obstacle::Buffer(address) => (WaitCause::PeerSlow, Some(address), None),
            Obstacle::Total => (WaitCause::SocketTotal, None, None),
        };
        wait.guessed = matches!(self.obstacle, Obstacle::PossiblePort(_));
        wait
    }
}

/// What the last review found for one socket.
#[derive(Debug, Default)]
pub(crate) struct Waits {
    pub(super) list: Vec<Wait>,
    /// The count of clearings then.
    pub(super) clearings: u64,
}

impl Waits {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Wait> + '_ {
        self.list.iter().copied()
    }
}
