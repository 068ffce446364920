//! Time for a reader to catch up before its port is marked as congested.
//!
//! Marking a port and clearing it sends two maps to every peer of its address. Where those are
//! many, the reader first gets about the time that this would take. That is of no use while the
//! daemon has the reader's core, so it also **gives way**: it ends its turn early and yields.

use std::time::Duration;

use rds_proto::Time;
use slotmap::SecondaryMap;

use super::MANY_CONNECTIONS;
use crate::peers::Peers;
use crate::sockets::Socket;
use crate::table::SocketId;

/// About what it takes to send one peer two maps.
const PER_PEER: Duration = Duration::from_micros(50);
/// The daemon gives way when a grace begins, and whenever the ring has grown by this many bytes.
const STEP: u64 = 256 << 10;

/// The grace of a socket that holds too much.
#[derive(Debug)]
struct Period {
    /// When it is marked, unless it has been read by then.
    end: Time,
    /// The ring space at which the daemon next gives way.
    next_step: u64,
}

#[derive(Debug)]
pub(crate) struct Grace {
    enabled: bool,
    periods: SecondaryMap<SocketId, Period>,
    gives_way: bool,
}

impl Grace {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled, periods: SecondaryMap::default(), gives_way: false }
    }

    #[inline]
    pub(crate) fn begin_turn(&mut self) {
        self.gives_way = false;
    }

    /// Whether to read no more links in this turn, and to yield after it.
    #[inline]
    pub(crate) fn gives_way(&self) -> bool {
        self.gives_way
    }

    /// Whether to mark a socket that holds more than its buffer. The grace also ends once a quarter
    /// of the `overrun` is used, which leaves the rest for messages on their way.
    #[cold]
    pub(crate) fn is_over(
        &mut self,
        id: SocketId,
        socket: &Socket,
        peers: &Peers,
        overrun: u64,
        now: Time,
    ) -> bool {
        let audience = || socket.address.map_or(0, |bound| peers.map_audience(bound.ip()));
        let (_, space) = socket.page.unread(socket.read_cursor());
        space > socket.page.space_limit() + overrun / 4 || !self.lasts(id, space, now, audience)
    }

    /// Begins or continues the grace of a socket whose ring holds `space` bytes.
    fn lasts(
        &mut self,
        id: SocketId,
        space: u64,
        now: Time,
        audience: impl FnOnce() -> usize,
    ) -> bool {
        let Some(entry) = self.periods.entry(id).filter(|_| self.enabled) else { return false };
        let period = entry.or_insert_with(|| match audience() {
            ..MANY_CONNECTIONS => Period { end: now, next_step: 0 },
            peers => Period { end: now + PER_PEER * peers as u32, next_step: 0 },
        });
        if now < period.end && space >= period.next_step {
            (period.next_step, self.gives_way) = (space + STEP, true);
        }
        now < period.end
    }

    /// The socket holds no more than its buffer.
    #[inline]
    pub(crate) fn cancel(&mut self, id: SocketId) {
        self.periods.remove(id);
    }

    /// Whether the socket needs another look, even if nothing more arrives for it.
    pub(crate) fn is_running(&self, id: SocketId) -> bool {
        self.periods.contains_key(id)
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;

    fn grace() -> (Grace, SocketId) {
        (Grace::new(true), SlotMap::<SocketId, ()>::default().insert(()))
    }

    #[test]
    fn only_a_port_with_many_peers_gets_time_and_only_once_until_it_is_read() {
        let ((mut grace, id), start) = (grace(), Time::from_nanos(1));
        assert!(!grace.lasts(id, 0, start, || MANY_CONNECTIONS - 1));
        grace.cancel(id);
        assert!(!grace.is_running(id));
        let lasts = [0, 99, 100].map(|n| grace.lasts(id, 0, start + n * PER_PEER, || 100));
        assert_eq!(lasts, [true, true, false]);
        assert!(!Grace::new(false).lasts(id, 0, start, || 100));
    }

    #[test]
    fn the_daemon_gives_way_once_for_each_step_while_a_grace_lasts() {
        let ((mut grace, id), start) = (grace(), Time::from_nanos(1));
        let mut gives_way = |space, now| {
            grace.begin_turn();
            grace.lasts(id, space, now, || 100);
            grace.gives_way()
        };
        let turns = [1, STEP, STEP + 1, 2 * STEP].map(|space| gives_way(space, start));
        assert_eq!(turns, [true, false, true, false]);
        assert!(!gives_way(9 * STEP, start + 100 * PER_PEER));
    }
}
