//! Congestion as applications see it: marked ports, and the senders that wait for them to clear.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_proto::Time;

use super::Sockets;
use super::signals::Wake;
use crate::state::Committed;
use crate::table::SocketId;

impl Sockets {
    /// Marks or clears a socket's port. Returns its address if that was a change.
    pub(crate) fn set_congested(&mut self, id: SocketId, congested: bool) -> Option<SocketAddr> {
        let socket = &mut self.rows[id];
        // While this word is set, the reader rings once it has made room.
        socket.page.congested.store((congested || socket.awaited).into(), SeqCst);
        let bound = socket.address.filter(|_| socket.congested != congested)?;
        socket.congested = congested;
        self.maps.set(bound.ip(), bound.port(), congested);
        Some(bound)
    }

    /// A connection is about to be paused because this socket has no room.
    pub(crate) fn await_reader(&mut self, id: SocketId, now: Time) {
        // The socket may be dead, or its cursor a lie that would hold the connection up for ever.
        self.reaper.expect_close(id, now);
        let socket = &self.rows[id];
        if !socket.page.is_relieved(socket.read_cursor()) {
            self.await_relief(id, now);
        }
    }

    /// Has the socket looked at again once it [is relieved](Self::is_relieved).
    pub(crate) fn await_relief(&mut self, id: SocketId, now: Time) {
        let socket = &mut self.rows[id];
        socket.awaited = true;
        socket.page.congested.store(1, SeqCst);
        self.watch(id, now);
    }

    /// Returns whether a connection was waiting for this socket.
    pub(crate) fn stop_awaiting(&mut self, id: SocketId) -> bool {
        std::mem::take(&mut self.rows[id].awaited)
    }

    /// Takes note if a congested port has refused one of the socket's sends.
    #[inline]
    pub(crate) fn register_waiter(&mut self, committed: &Committed<'_>, id: SocketId, now: Time) {
        let word = &self.rows[id].client.congested_since;
        if word.load(Relaxed) == 0 {
            return;
        }
        // The port may have cleared between the refusal and now. The word holds the count of
        // clearings at the refusal, inverted so that zero can mean no refusal.
        let missed = self.maps.cleared_since(!word.swap(0, SeqCst));
        self.lists.congestion_waiters.add(id);
        if missed != 0 {
            self.tell_cleared(committed, id, missed, now);
        }
    }

    /// Tells the senders that wait of the ports that have cleared.
    #[inline]
    pub(crate) fn announce_cleared(&mut self, committed: &Committed<'_>, now: Time) {
        match self.maps.take_cleared() {
            0 => {}
            ports => self.tell_waiters(committed, ports, now),
        }
    }

    #[cold]
    fn tell_waiters(&mut self, committed: &Committed<'_>, ports: u64, now: Time) {
        for _ in 0..self.lists.congestion_waiters.len() {
            let Some(id) = self.lists.congestion_waiters.pop() else { break };
            self.tell_cleared(committed, id, ports, now);
            // A sender that blocks registers again if it must. One that polls does not, so it stays
            // listed while it has ports to wait for.
            if self.rows[id].client.congested_ports.load(SeqCst) != 0 {
                self.lists.congestion_waiters.add(id);
            }
        }
    }

    /// `ports` has bit `port % 64` for each. As in Linux, the end of congestion shows as
    /// readability.
    pub(crate) fn tell_cleared(
        &mut self,
        committed: &Committed<'_>,
        id: SocketId,
        ports: u64,
        now: Time,
    ) {
        let socket = &self.rows[id];
        let awaited = socket.client.congested_ports.fetch_and(!ports, SeqCst) & ports;
        if awaited != 0 && socket.client.monitor_congestion.load(Relaxed) != 0 {
            socket.client.congestion_cleared.fetch_or(awaited, SeqCst);
            socket.wake_readers(Wake::IfNeeded);
            socket.send_token(Wake::IfNeeded);
        } else if awaited != 0 {
            socket.client.hinted.store(1, SeqCst);
            socket.send_token(Wake::Always);
        }
        self.wake_senders(committed, id, now);
    }
}
