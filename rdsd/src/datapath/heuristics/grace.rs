//! Time for a reader to catch up before its port is marked as congested.
//!
//! Marking a port and clearing it sends two maps to every peer of its address. Where those are
//! many, the reader first gets about the time that this would take.

use std::time::Duration;

use rds_proto::Time;
use slotmap::SecondaryMap;

use super::MANY_CONNECTIONS;
use crate::peers::Peers;
use crate::sockets::Socket;
use crate::table::SocketId;

/// About what it takes to send one peer two maps.
const PER_PEER: Duration = Duration::from_micros(50);

#[derive(Debug)]
pub(crate) struct Grace {
    enabled: bool,
    /// When each socket that holds too much is marked, unless it has been read by then.
    ends: SecondaryMap<SocketId, Time>,
}

impl Grace {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled, ends: SecondaryMap::default() }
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
        self.end(id, now, audience) <= now || space > socket.page.space_limit() + overrun / 4
    }

    fn end(&mut self, id: SocketId, now: Time, audience: impl FnOnce() -> usize) -> Time {
        let Some(entry) = self.ends.entry(id).filter(|_| self.enabled) else { return now };
        *entry.or_insert_with(|| match audience() {
            ..MANY_CONNECTIONS => now,
            peers => now + PER_PEER * peers as u32,
        })
    }

    /// The socket holds no more than its buffer.
    #[inline]
    pub(crate) fn cancel(&mut self, id: SocketId) {
        self.ends.remove(id);
    }

    /// Whether the socket needs another look, even if nothing more arrives for it.
    pub(crate) fn is_running(&self, id: SocketId) -> bool {
        self.ends.contains_key(id)
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;

    #[test]
    fn only_a_port_with_many_peers_gets_time_and_only_once_until_it_is_read() {
        let (mut grace, id) = (Grace::new(true), SlotMap::<SocketId, ()>::default().insert(()));
        let (start, later) = (Time::from_nanos(1), Time::from_nanos(1000));
        assert_eq!(grace.end(id, start, || MANY_CONNECTIONS - 1), start);
        grace.cancel(id);
        assert!(!grace.is_running(id));
        assert_eq!(grace.end(id, start, || 100), start + 100 * PER_PEER);
        assert_eq!(grace.end(id, later, || 100), start + 100 * PER_PEER);
        assert_eq!(Grace::new(false).end(id, start, || 100), start);
    }
}
