//! What a connection keeps because its peer has other lanes and paths.

use std::time::Duration;

use rds_proto::Time;
use rds_proto::connection::Fanout;

/// How long a socket that should move away waits for its messages here to be acknowledged. Its
/// messages to other peers wait too, so after that it stays.
const MOVING_TIME: Duration = Duration::from_millis(500);

/// Two maps that arrive further apart than this were sent in that order.
const MAP_SKEW: Duration = Duration::from_secs(10);
/// A map that may be stale is believed for this long.
const DOUBTFUL_MAP_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Branching {
    /// For the base: what the sockets' routes were chosen by.
    pub(crate) fanout: Option<Fanout>,
    /// For the base.
    pub(crate) merge: Option<Merge>,
    /// For the base: the latest congestion map from a kernel with several paths.
    last_map: Option<MapArrival>,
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

    pub(crate) fn note_map(&mut self, path: u8, now: Time) {
        let before = self.last_map;
        let rival = before.and_then(|map| if map.path == path { map.rival } else { Some(map.at) });
        let rival = rival.filter(|&at| now - at < MAP_SKEW);
        self.last_map = Some(MapArrival { path, at: now, rival });
    }

    /// The path of the latest map, if that has stood for long enough, and may have been sent before
    /// one that came on another path. It is given once.
    pub(crate) fn take_doubtful_map(&mut self, now: Time) -> Option<u8> {
        let is_due =
            |map: &mut MapArrival| map.rival.is_some() && now - map.at >= DOUBTFUL_MAP_TIME;
        self.last_map.take_if(is_due).map(|map| map.path)
    }
}

#[derive(Clone, Copy, Debug)]
struct MapArrival {
    path: u8,
    at: Time,
    /// When one came on another path, if that was shortly before.
    rival: Option<Time>,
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
