//! Draining a send ring one destination at a time.
//!
//! A sender that goes round many peers puts each message in another log, whose pages have left the
//! cache and the TLB since its last turn. So a **batch** of the ring's messages is indexed first,
//! and then each log gets all of its messages together. The batch is taken whole or not at all,
//! because the ring has only one tail.

use std::net::SocketAddr;

use rds_ipc::shm::{Head, MAX_DESTINATIONS, QueueFile};
use rds_proto::wire::HEADER_LEN;

use crate::counters::Counters;
use crate::peers::Peers;
use crate::sockets::{OUTGOING_PREFIX, Socket, SocketEdit, Sockets, read_prefix};
use crate::state::{Added, Journal, MAX_SEGMENT, Origin, Txn};
use crate::table::{ConnId, SocketId, Worklist};

/// Sorting pays for a socket with this many destinations,
const DESTINATIONS: usize = 8;
/// this many bytes in its ring,
const BACKLOG: u32 = 16 << 10;
/// and messages up to this size.
const SHORT: usize = 2048;
/// The most messages in a batch, whose part of the ring should stay in the cache,
const MAX_MESSAGES: usize = 32 << 10;
/// the most bytes,
const MAX_BYTES: u32 = 16 << 20;
/// and the most destinations, which must fit one commit.
const MAX_GROUPS: usize = Journal::CAPACITY / 8;
/// How many messages ahead of the copy the ring is prefetched.
const AHEAD: usize = 12;

/// The messages of a batch that go to one destination.
#[derive(Clone, Copy, Debug)]
struct Group {
    slot: u16,
    port: u16,
    /// Bytes of frames that the port has room for beyond them.
    room: usize,
    conn: ConnId,
    /// Where its positions end in [`Index::sorted`].
    end: u32,
    added: Added,
}

/// The index of a batch. It is kept between drains only for its memory.
#[derive(Debug, Default)]
struct Index {
    groups: Vec<Group>,
    /// By slot, one more than the index of its group.
    by_slot: Vec<u16>,
    conns: Worklist<ConnId>,
    /// Each message's position in the ring, and its group.
    found: Vec<(u32, u16)>,
    /// The positions, group by group.
    sorted: Vec<u32>,
}

#[derive(Debug)]
pub(crate) struct Sorter {
    enabled: bool,
    index: Index,
    used: bool,
}

impl Sorter {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled, index: Index::default(), used: false }
    }

    /// Gives its memory back, unless it was used since the last call.
    pub(crate) fn trim(&mut self) {
        if !std::mem::take(&mut self.used) {
            self.index = Index::default();
        }
    }

    /// Stages a batch of short messages with known routes, from before `head`, and says whether
    /// they are a stream. `None` leaves everything to the plain drain, which deals with whatever is
    /// unusual or wrong. Nothing may be staged yet.
    #[inline]
    pub(crate) fn drain(
        &mut self,
        sockets: &mut Sockets,
        peers: &mut Peers,
        txn: &mut Txn,
        counters: &mut Counters,
        (id, source, head): (SocketId, SocketAddr, Head),
    ) -> Option<bool> {
        let send = &sockets[id].send;
        if send.slots.len() < DESTINATIONS || head.queued(send.tail) < BACKLOG || !self.enabled {
            return None;
        }
        self.used = true;
        let index = &mut self.index;
        let tail = index.build(&sockets[id], peers, head);
        if index.found.len() < 2 * index.groups.len().max(DESTINATIONS) {
            return None;
        }
        index.sort();
        let (socket, mut streaming) = (sockets.edit(id, txn), false);
        if index.copy(&socket, peers, txn, source, head).is_none() {
            index.groups.iter().for_each(|group| peers.edit(group.conn, txn).log.take_back());
            return None;
        }
        for &Group { slot, port, conn, added, .. } in &index.groups {
            let conn = peers.edit(conn, txn);
            conn.protocol.take_sequences(added.count);
            conn.protocol
                .spend_room(port, added.bytes as usize + added.count as usize * HEADER_LEN);
            conn.traffic.sent.add(added.count, added.bytes);
            counters.count_sent(added.count, added.bytes);
            streaming |= socket.send.charge(slot, added);
        }
        socket.send.tail = tail;
        counters.send_sorted += index.found.len() as u64;
        Some(streaming)
    }
}

impl Index {
    /// Finds the messages of a batch, and returns the position after them.
    fn build(&mut self, socket: &Socket, peers: &Peers, head: Head) -> u32 {
        self.by_slot.resize(MAX_DESTINATIONS, 0);
        self.groups.drain(..).for_each(|group| self.by_slot[usize::from(group.slot)] = 0);
        self.found.clear();
        while self.conns.pop().is_some() {}

        let (ring, mut tail) = (socket.client.ring(), socket.send.tail);
        while self.found.len() < MAX_MESSAGES
            && tail.wrapping_sub(socket.send.tail) < MAX_BYTES
            && let Ok(Some(record)) = ring.peek(head, tail)
            && let Some((prefix, len)) = read_prefix(&record).filter(|&(_, len)| len <= SHORT)
            && let Some(number) = self.by_slot.get_mut(usize::from(prefix.slot.get()))
        {
            if *number == 0 {
                let (slot, port) = (prefix.slot.get(), prefix.port.get());
                // Only one group may give out a connection's sequences.
                let is_new = |&conn: &ConnId| peers.contains(conn) && self.conns.add(conn);
                let route = socket.route(slot).filter(|_| self.groups.len() < MAX_GROUPS);
                let Some(conn) = route.filter(is_new) else { break };
                let room = peers[conn].room(port);
                if room < HEADER_LEN + len {
                    break;
                }
                self.groups.push(Group { slot, port, room, conn, end: 0, added: Added::default() });
                *number = self.groups.len() as u16;
            }
            let Group { port, room, added, .. } = &mut self.groups[usize::from(*number - 1)];
            let left = room.checked_sub(HEADER_LEN + len).filter(|_| prefix.port == *port);
            let Some(left) = left else { break };
            *room = left;
            (added.count, added.bytes) = (added.count + 1, added.bytes + len as u64);
            self.found.push((tail, *number - 1));
            tail = record.next;
        }
        tail
    }

    /// A counting sort, which keeps the order within each group.
    fn sort(&mut self) {
        let mut start = 0;
        for group in &mut self.groups {
            (group.end, start) = (start, start + group.added.count as u32);
        }
        self.sorted.resize(self.found.len(), 0);
        for &(position, group) in &self.found {
            let end = &mut self.groups[usize::from(group)].end;
            self.sorted[*end as usize] = position;
            *end += 1;
        }
    }

    /// The client may have changed its ring since it was indexed, so each message is read afresh.
    fn copy(
        &mut self,
        socket: &SocketEdit<'_>,
        peers: &mut Peers,
        txn: &mut Txn,
        source: SocketAddr,
        head: Head,
    ) -> Option<()> {
        let (ring, report, urgent_at) =
            (socket.client.ring(), socket.wants_reports(), socket.urgent_at());
        for group in &mut self.groups {
            let (conn, count) = (peers.edit(group.conn, txn), group.added.count as usize);
            let mut header = conn.protocol.next_header(source.port(), report);
            let origin =
                Origin { socket: socket.number, slot: group.slot, port: group.port, report };
            let frames = group.added.bytes as usize + count * HEADER_LEN;
            conn.log.prepare(origin, header.sequence.get(), frames.min(MAX_SEGMENT))?;
            let mut added = Added::default();
            for at in group.end as usize - count..group.end as usize {
                self.sorted.get(at + AHEAD).inspect(|&&later| ring.prefetch(head, later));
                let record = ring.peek(head, self.sorted[at]).ok()??;
                let (_, len) = read_prefix(&record).filter(|&(_, len)| len <= SHORT)?;
                (header.destination, header.len) = (origin.port.into(), (len as u32).into());
                record.copy_to(OUTGOING_PREFIX, conn.log.append(origin, &header)?);
                header.sequence += 1;
                added = added + Added::one(len);
            }
            if socket.send.slots[usize::from(group.slot)].outstanding + added.charge >= urgent_at {
                conn.log.mark_urgent();
            }
            // More than was indexed could exceed the port's room.
            (added.bytes == group.added.bytes).then_some(())?;
            // Now, while its header is still in the cache.
            conn.log.close_segment();
            group.added = added;
        }
        socket.client.is_intact().then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::heuristics::Heuristic;
    use crate::sim::burst::Burst;

    #[test]
    fn only_a_backlog_of_short_messages_for_many_peers_is_sorted_and_each_keeps_its_order() {
        let burst = Burst { destinations: DESTINATIONS as u8, ..Burst::of(50, 100) };
        let sorted = |burst: Burst| burst.run()["send_sorted"];
        assert_eq!(sorted(burst), 50 * DESTINATIONS as u64);
        assert_eq!(sorted(Burst { destinations: burst.destinations - 1, ..burst }), 0);
        assert_eq!(sorted(Burst { len: SHORT + 1, ..burst }), 0);
        assert_eq!(sorted(Burst { rounds: 5, ..burst }), 0);
        assert_eq!(sorted(Burst { without: Some(Heuristic::Sorter), ..burst }), 0);
    }
}
