//! What a connection keeps while sockets move between the lanes and paths to its peer.

use std::time::Duration;

use rds_proto::Time;
use rds_proto::connection::Fanout;

/// How long a socket that should move away waits for its messages here to be acknowledged. Its
/// messages to other peers wait too, so after that it stays.
const MOVING_TIME: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(crate) struct Branching {
    /// For the base: what the sockets' routes were chosen by.
    pub(crate) fanout: Option<Fanout>,
    /// For the base.
    pub(crate) merge: Option<Merge>,
    /// Some socket has stayed here that belongs on another lane or path.
    pub(crate) has_detours: bool,
    /// How many messages it had received at the last sweep.
    pub(crate) received_at_sweep: u64,
    moving_until: Time,
}

impl Branching {
    pub(crate) fn let_sockets_move(&mut self, now: Time) {
        (self.moving_until, self.has_detours) = (now + MOVING_TIME, false);
    }

    pub(crate) fn lets_sockets_move(&self, now: Time) -> bool {
        now < self.moving_until
    }
}

/// The steps by which a kernel that numbers its paths is brought down to one.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Merge {
    /// The base has offered one path.
    Offered,
    /// The kernel has taken that. The base is not read until the other paths have been emptied.
    Emptying { since: Time },
    /// The other paths stay open for a sender that had chosen one, and was blocked.
    Lingering { since: Time, received: u64 },
}
