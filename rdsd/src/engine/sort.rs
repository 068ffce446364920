//! Draining a send ring one destination at a time.
//!
//! A sender that goes round many peers puts each message in another log, whose pages have left the
//! cache and the TLB since its last turn. So a stretch of the ring is indexed first, and then each
//! log gets all of its messages together. The stretch is taken whole or not at all, because the
//! ring has only one tail.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::{self, Head, MAX_DESTINATIONS, QueueFile};
use rds_proto::wire::HEADER_LEN;

use super::Engine;
use super::outbound::{PREFIX, STREAM, prefix_of};
use crate::state::{Journal, MAX_RUN, Origin};

/// Sorting pays for a socket with this many destinations,
const DESTINATIONS: usize = 8;
/// this many bytes in its ring,
const BACKLOG: u32 = 16 << 10;
/// and messages up to this size.
const SHORT: usize = 2048;
/// The most messages in a stretch, whose part of the ring should stay in the cache,
const MESSAGES: usize = 32 << 10;
/// the most bytes,
const STRETCH: u32 = 16 << 20;
/// and the most destinations, which must fit one commit.
const GROUPS: usize = Journal::CAPACITY / 8;
/// How many messages ahead of the copy the ring is fetched.
const AHEAD: usize = 12;

/// The messages of a stretch that go to one destination.
#[derive(Clone, Copy, Debug)]
struct Group {
    slot: u16,
    /// That of its first message.
    port: u16,
    conn: usize,
    count: u32,
    /// Where its positions end in [`Sorter::sorted`].
    end: u32,
    bytes: usize,
    charge: u64,
}

/// The index of a stretch. It is kept between drains only for its memory.
#[derive(Debug, Default)]
pub(super) struct Sorter {
    groups: Vec<Group>,
    /// By slot, one more than the index of its group.
    by_slot: Vec<u16>,
    /// Each message's position in the ring, and its group.
    found: Vec<(u32, u16)>,
    sorted: Vec<u32>,
    used: bool,
}

impl Sorter {
    /// Gives its memory back, unless it was used since the last call.
    pub(super) fn trim(&mut self) {
        if !std::mem::take(&mut self.used) {
            *self = Self::default();
        }
    }

    fn clear(&mut self) {
        self.used = true;
        self.by_slot.resize(MAX_DESTINATIONS, 0);
        self.groups.drain(..).for_each(|group| self.by_slot[usize::from(group.slot)] = 0);
        self.found.clear();
    }

    fn sort(&mut self) {
        let mut start = 0;
        for group in &mut self.groups {
            (group.end, start) = (start, start + group.count);
        }
        self.sorted.resize(self.found.len(), 0);
        for &(position, group) in &self.found {
            let end = &mut self.groups[usize::from(group)].end;
            self.sorted[*end as usize] = position;
            *end += 1;
        }
    }
}

impl Engine {
    /// Stages a stretch of short messages with known routes, and says whether they are a stream.
    /// `None` leaves everything to the plain drain, which deals with whatever is unusual or wrong.
    #[inline]
    pub(super) fn drain_sorted(
        &mut self,
        index: usize,
        source: SocketAddr,
        head: Head,
    ) -> Option<bool> {
        let socket = &self.sockets[index];
        if socket.slots.len() < DESTINATIONS || head.queued(socket.send_tail) < BACKLOG {
            return None;
        }
        self.commit();
        let tail = self.index_stretch(index, head);
        let pays = self.sorter.found.len() >= 2 * self.sorter.groups.len().max(DESTINATIONS);
        if !pays || self.copy_stretch(index, source, head).is_none() {
            while let Some(conn) = self.batch.conns.pop() {
                self.conns[conn].log.take_back();
            }
            return None;
        }
        let (socket, mut streaming) = (&mut self.sockets[index], false);
        for &Group { slot, conn, count, bytes, charge, .. } in &self.sorter.groups {
            let (conn, slot) = (&mut self.conns[conn], &mut socket.slots[usize::from(slot)]);
            conn.protocol.take_sequences(count.into());
            conn.sent.add_many(count.into(), bytes as u64);
            self.counters.send_messages += u64::from(count);
            self.counters.send_bytes += bytes as u64;
            slot.outstanding += charge;
            socket.taken = socket.taken.wrapping_add(charge);
            streaming |= slot.outstanding * u64::from(count) >= STREAM * charge;
        }
        socket.send_tail = tail;
        self.batch.sockets.add(index);
        self.counters.send_sorted += self.sorter.found.len() as u64;
        Some(streaming)
    }

    /// Fills the sorter, adds its connections to the batch, and returns the end of the stretch.
    fn index_stretch(&mut self, index: usize, head: Head) -> u32 {
        let Self { sockets, sorter, batch, .. } = self;
        let socket = &sockets[index];
        let (ring, mut tail) = (socket.client.ring(), socket.send_tail);
        sorter.clear();
        while sorter.found.len() < MESSAGES
            && tail.wrapping_sub(socket.send_tail) < STRETCH
            && let Ok(Some(record)) = ring.peek(head, tail)
            && let Some((prefix, len)) = prefix_of(&record).filter(|&(_, len)| len <= SHORT)
            && let Some(number) = sorter.by_slot.get_mut(usize::from(prefix.slot.get()))
        {
            if *number == 0 {
                let slot = prefix.slot.get();
                // Each connection's sequences are given out by one group.
                let alone = |&conn: &usize| sorter.groups.len() < GROUPS && batch.conns.add(conn);
                let Some(conn) = socket.route(slot).filter(alone) else { break };
                sorter.groups.push(Group {
                    slot,
                    port: prefix.port.get(),
                    conn,
                    count: 0,
                    end: 0,
                    bytes: 0,
                    charge: 0,
                });
                *number = sorter.groups.len() as u16;
            }
            let group = &mut sorter.groups[usize::from(*number - 1)];
            (group.count, group.bytes) = (group.count + 1, group.bytes + len);
            sorter.found.push((tail, *number - 1));
            tail = record.next;
        }
        tail
    }

    /// The client may have changed its ring since it was indexed, so each message is read afresh.
    fn copy_stretch(&mut self, index: usize, source: SocketAddr, head: Head) -> Option<()> {
        let Self { sockets, sorter, conns, .. } = self;
        let socket = &sockets[index];
        let (ring, report) =
            (socket.client.ring(), socket.client.report_undelivered.load(Relaxed) != 0);
        let hurry = socket.hurry();
        sorter.sort();
        for group in &mut sorter.groups {
            let (conn, count) = (&mut conns[group.conn], group.count as usize);
            let outstanding = socket.slots[usize::from(group.slot)].outstanding;
            let mut header = conn.next_header(source.port(), report);
            let mut origin =
                Origin { socket: socket.number, slot: group.slot, port: group.port, report };
            let frames = group.bytes + count * HEADER_LEN;
            conn.log.prepare(origin, header.sequence.get(), frames.min(MAX_RUN))?;
            let (mut bytes, mut charge) = (0, 0);
            for at in group.end as usize - count..group.end as usize {
                sorter.sorted.get(at + AHEAD).inspect(|&&later| ring.prefetch(head, later));
                let position = sorter.sorted[at];
                let record = ring.peek(head, position).ok()??;
                let (prefix, len) = prefix_of(&record).filter(|&(_, len)| len <= SHORT)?;
                origin.port = prefix.port.get();
                (header.destination, header.len) = (origin.port.into(), (len as u32).into());
                (bytes, charge) = (bytes + len, charge + shm::charge(len));
                record.copy_to(PREFIX, conn.log.append(origin, &header)?);
                header.sequence += 1;
            }
            if outstanding + charge >= hurry {
                conn.log.mark_urgent();
            }
            // While its header is still in the cache.
            conn.log.close_run();
            (group.bytes, group.charge) = (bytes, charge);
        }
        socket.client.is_intact().then_some(())
    }
}
