//! From a socket's send ring into the logs of its connections.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::control::RefusalCode;
use rds_ipc::shm::record::Outgoing;
use rds_ipc::shm::{self, ClientPage, Head, MAX_DESTINATIONS, QueueFile, QueuePage, Record};
use rds_proto::connection::Peer;
use rds_proto::wire::{HEADER_LEN, Header, MAX_PAYLOAD, flag};
use zerocopy::{FromZeros, IntoBytes};

use super::discard::Filter;
use super::socket::{DAMAGED, Slot};
use super::{Conn, Engine};
use crate::state::{Added, Origin, Series};

/// Bytes of frames that a socket may add to each connection in one turn: one packet, as TCP hands
/// them to a device. Where TCP paces, the next is then copied while it waits, and needs no timer.
const BUDGET: usize = 48 << 10;
pub(super) const PREFIX: usize = size_of::<Outgoing>();
/// With this many messages outstanding to one address, a socket is not waiting for answers.
pub(super) const STREAM: u64 = 3;

/// The state of one [`Engine::drain`].
struct Drain {
    source: SocketAddr,
    head: Head,
    /// Bytes of frames that it has added or discarded.
    frames: usize,
    filtering: bool,
    /// The socket may add nothing more to logs.
    broke: bool,
    streaming: bool,
}

/// Why [`Engine::copy_messages`] stopped.
enum Stop {
    /// The ring is empty, or the budget or the journal is used up.
    Done,
    /// The next message needs a route, or must be looked at for a filter.
    Special {
        slot: u16,
        port: u16,
        len: usize,
        next: u32,
    },
    NoRoom,
    Fault(&'static str),
}

/// A record's prefix and the size of its payload, if that is in range.
#[inline(always)]
pub(super) fn prefix_of(record: &Record<'_>) -> Option<(Outgoing, usize)> {
    let len = record.size().checked_sub(PREFIX).filter(|&len| len <= MAX_PAYLOAD)?;
    let mut prefix = Outgoing::new_zeroed();
    record.copy_to(0, prefix.as_mut_bytes());
    Some((prefix, len))
}

/// Copies records for as long as they have this prefix, and returns the position after the last.
/// They follow the message with this header.
#[inline(never)]
fn copy_series<'a>(
    records: impl Iterator<Item = Record<'a>>,
    prefix: Outgoing,
    mut header: Header,
    series: &mut Series<'_>,
) -> Option<u32> {
    let mut end = None;
    for record in records {
        let same = |(next, _): &(Outgoing, usize)| next.as_bytes() == prefix.as_bytes();
        let Some((_, len)) = prefix_of(&record).filter(same) else { break };
        (header.sequence, header.len) = (header.sequence + 1, (len as u32).into());
        let Some(payload) = series.push(&header) else { break };
        record.copy_to(PREFIX, payload);
        end = Some(record.next);
    }
    end
}

impl Conn {
    /// The header of its next message, still without a destination port or a length.
    #[inline(always)]
    pub(super) fn next_header(&self, source: u16, report: bool) -> Header {
        let durable = self.protocol.durable();
        let flags = if report && durable.peer == Peer::Rdsd { flag::REPORT } else { 0 };
        Header { sequence: durable.next_tx.into(), flags, ..Header::new(source, 0, 0) }
    }
}

impl Engine {
    /// Moves a socket's messages into logs. With a filter it takes all that are there and discards
    /// those that match. Returns what is wrong with the client's memory, if anything is.
    pub(super) fn drain(&mut self, index: usize, filter: Option<Filter>) -> Option<&'static str> {
        let socket = &self.sockets[index];
        if !socket.has_unsent() {
            return (!socket.client.is_intact()).then_some(DAMAGED);
        }
        let Some(source) = socket.address else { return Some("it sent before it was bound") };
        let (head, uid, taken) = (socket.send_head(), socket.uid, socket.taken);
        let limit =
            shm::total_send_limit(self.config.limits.max_buffer.into()) + 2 * MAX_PAYLOAD as u64;
        // A socket with nothing outstanding can always send, so a full account cannot wedge it.
        let broke =
            socket.outstanding() > limit || (socket.outstanding() > 0 && self.is_over_memory(uid));
        let filtering = filter.is_some();
        let sorted = if filtering || broke { None } else { self.drain_sorted(index, source, head) };
        let streaming = sorted.unwrap_or(false);
        let mut drain = Drain { source, head, frames: 0, filtering, broke, streaming };
        let stop = if sorted.is_some() {
            Stop::Done
        } else {
            self.drain_in_order(index, &mut drain, filter)
        };
        let emptied = head.queued(self.sockets[index].send_tail) == 0;
        self.gather_after_drain(index, drain.streaming, emptied);
        let socket = &mut self.sockets[index];
        // Only a ring that cannot grow refuses for want of space.
        socket.made_room |= head.order() >= ClientPage::MAX_ORDER;
        let (added, intact) = (socket.taken.wrapping_sub(taken), socket.client.is_intact());
        self.account(uid, 0, added);
        self.commit();
        match stop {
            _ if !intact => return Some(DAMAGED),
            Stop::Fault(fault) => return Some(fault),
            Stop::NoRoom => self.stall(index),
            Stop::Done | Stop::Special { .. } => {}
        }
        None
    }

    #[inline]
    fn drain_in_order(&mut self, index: usize, drain: &mut Drain, filter: Option<Filter>) -> Stop {
        let mut vetted = None;
        loop {
            let stop = match self.copy_messages(index, drain, vetted.take()) {
                Stop::Special { slot, port, len, next } => {
                    let at = self.vet(index, drain.source, (slot, port, len, next), filter);
                    drain.frames += if matches!(at, Ok(None)) { HEADER_LEN + len } else { 0 };
                    at
                }
                stop => Err(stop),
            };
            match stop {
                Ok(at) => vetted = at,
                Err(stop) => return stop,
            }
            self.commit_if_full();
        }
    }

    /// The inner loop. `vetted` is the position of a message that has been through [`Self::vet`].
    #[inline]
    fn copy_messages(&mut self, index: usize, drain: &mut Drain, vetted: Option<u32>) -> Stop {
        let Drain { source, head, filtering, broke, .. } = *drain;
        let Self { sockets, conns, batch, pending, counters, .. } = self;
        let socket = &mut sockets[index];
        batch.sockets.add(index);
        let (ring, client) = (socket.client.ring(), &**socket.client);
        let report = client.report_undelivered.load(Relaxed) != 0;
        socket.copies += 1;
        let mut last = None;
        let (hurry, serial) = (socket.hurry(), socket.copies);
        loop {
            let record = match ring.peek(head, socket.send_tail) {
                Ok(Some(record)) => record,
                Ok(None) => return Stop::Done,
                Err(corrupt) => return Stop::Fault(corrupt.0),
            };
            let Some((prefix, len)) = prefix_of(&record) else {
                return Stop::Fault("a message's size is out of range");
            };
            let frames = drain.frames + HEADER_LEN + len;
            let budget = BUDGET * batch.conns.len().max(1);
            if (frames > budget || batch.is_full()) && drain.frames > 0 && !filtering {
                return Stop::Done;
            }
            let (slot, port) = (prefix.slot.get(), prefix.port.get());
            let Some(destination) = client.destinations.get(usize::from(slot)) else {
                return Stop::Fault("a message's destination is out of range");
            };
            let checked = vetted == Some(socket.send_tail);
            let entry = socket.slots.get_mut(usize::from(slot)).filter(|_| checked || !filtering);
            // The address cannot change while the slot has messages, and it shares a cache line
            // with a word that every send writes.
            let current = |entry: &Slot, address| {
                checked || entry.compared == serial || address == destination.address.bits()
            };
            let routed = entry.and_then(|e| Some((e.route.filter(|r| current(e, r.0))?.1, e)));
            let Some((target, entry)) = routed else {
                return Stop::Special { slot, port, len, next: record.next };
            };
            entry.compared = serial;

            let conn = &mut conns[target];
            let mut header = conn.next_header(source.port(), report);
            (header.destination, header.len) = (port.into(), (len as u32).into());
            let origin = Origin { socket: socket.number, slot, port, report };
            let Some(payload) = (!broke).then(|| conn.log.append(origin, &header)).flatten() else {
                return Stop::NoRoom;
            };
            record.copy_to(PREFIX, payload);
            if batch.conns.add(target) && !conn.writer.held {
                pending.add(target);
            }
            if !socket.client.is_intact() {
                // The file was cut from under the copy, which is now partly zeros.
                conn.log.retract(len);
                return Stop::Fault(DAMAGED);
            }
            let (mut added, mut next) = (Added::one(len), record.next);
            if !filtering && last.replace((slot, port)) == Some((slot, port)) {
                let (records, room) = (ring.adjacent(head, next), budget.saturating_sub(frames));
                let series = conn.log.extend(room, |series| {
                    let end = copy_series(records, prefix, header, series);
                    end.filter(|_| socket.client.is_intact()).inspect(|&end| next = end).is_some()
                });
                added = added + series;
            }
            let Added { count, bytes, charge } = added;
            if entry.outstanding + charge >= hurry {
                conn.log.mark_urgent();
            }
            conn.protocol.take_sequences(count);
            conn.sent.add_many(count, bytes);
            counters.send_messages += count;
            counters.send_bytes += bytes;
            entry.outstanding += charge;
            drain.streaming |= entry.outstanding * count >= STREAM * charge;
            drain.frames += (bytes + count * HEADER_LEN as u64) as usize;
            socket.taken = socket.taken.wrapping_add(charge);
            socket.send_tail = next;
        }
    }

    /// Finds the next message's connection and returns its position, or discards it.
    #[cold]
    fn vet(
        &mut self,
        index: usize,
        source: SocketAddr,
        (slot, port, len, next): (u16, u16, usize, u32),
        filter: Option<Filter>,
    ) -> Result<Option<u32>, Stop> {
        let socket = &mut self.sockets[index];
        let bits = socket.client.destinations[usize::from(slot) % MAX_DESTINATIONS].address.bits();
        let to = SocketAddr::new(shm::address::from_bytes(bits.to_ne_bytes()), port);
        let tos = socket.client.tos.load(Relaxed) as u8;
        socket.slot(slot.into()).ok_or(Stop::NoRoom)?;
        if let Some(filter) = filter.filter(|filter| filter.matches(to)) {
            *filter.why.counter(&mut self.counters) += 1;
        } else {
            match self.route(source.ip(), to.ip(), tos) {
                Ok(conn) => {
                    let socket = &mut self.sockets[index];
                    socket.slots[usize::from(slot)].route = Some((bits, conn));
                    return Ok(Some(socket.send_tail));
                }
                Err(refusal) if refusal.code == RefusalCode::Unreachable => {
                    self.unreachable(index, to, &refusal.message);
                }
                Err(_) => return Err(Stop::NoRoom),
            }
        }
        let socket = &mut self.sockets[index];
        socket.send_tail = next;
        socket.taken = socket.taken.wrapping_add(shm::charge(len));
        socket.slots[usize::from(slot)].outstanding += shm::charge(len);
        self.credit(index, slot, shm::charge(len));
        Ok(None)
    }

    fn unreachable(&mut self, index: usize, to: SocketAddr, why: &str) {
        self.counters.send_drop_unreachable += 1;
        if let Some(suppressed) = self.throttle.admit(self.now) {
            tracing::warn!(%to, suppressed, "discarded a message: {why}");
        }
        self.notify_undelivered(index, to);
    }

    /// The connection for a socket's messages, made if need be.
    fn route(
        &mut self,
        local: IpAddr,
        remote: IpAddr,
        tos: u8,
    ) -> Result<usize, rds_ipc::control::Refusal> {
        let key = self.key_for(local, remote, tos)?;
        let index = self.connection(key)?;
        self.conns[index].protocol.want(self.now);
        Ok(index)
    }

    fn stall(&mut self, index: usize) {
        self.counters.send_stalls += 1;
        self.stalled.add(index);
        self.retry_soon();
    }

    pub(super) fn retry_stalled(&mut self) {
        while let Some(index) = self.stalled.pop() {
            self.watch(index);
        }
    }
}
