//! From links to frames.

use std::net::SocketAddr;

use rds_proto::connection::Verdict;
use rds_proto::transport::{Event, LinkId};
use rds_proto::wire::{HEADER_LEN, Header, flag};
use rds_proto::{DropReason, Failure, TransportKind};

use super::deliver::{Arrival, Delivery};
use super::{Engine, Link};
use crate::state::Origin;

/// Answers that may wait in one log. A peer that pings and never acknowledges gets no more.
const MAX_ANSWERS: u64 = 16_384;
/// A read of this many bytes is part of a stream rather than of a conversation.
const LONG_READ: usize = 16 << 10;

/// How a spell of reading ended.
#[derive(Debug)]
pub(super) enum Progress {
    /// Everything that had arrived is dealt with.
    Drained,
    /// There may be more.
    More,
    /// The connection has actions to be carried out first.
    Deferred,
    /// A socket has no room.
    Paused,
    Abandoned,
    Failed(Failure),
}

impl Engine {
    pub(super) fn poll_transports(&mut self) {
        let mut events = std::mem::take(&mut self.events);
        for kind in [TransportKind::Tcp, TransportKind::Ib, TransportKind::Iwarp] {
            if let Some(transport) = self.transports.find(kind) {
                transport.poll(self.now, &mut events);
                events.drain(..).for_each(|event| self.handle_event(kind, event));
            }
        }
        self.events = events;
    }

    fn handle_event(&mut self, kind: TransportKind, event: Event) {
        let find =
            |id: LinkId| self.by_link.get(&(kind, id)).map(|&link| (link, self.links[link].conn));
        match event {
            Event::Readable(id) => drop(find(id).map(|(link, _)| self.readable.add(link))),
            Event::Writable(id) => {
                let Some((link, conn)) = find(id) else { return };
                self.links[link].blocked = false;
                if self.conns[conn].protocol.primary() != Some(id) {
                    self.flush_outbox(link);
                }
                self.pending.add(conn);
            }
            Event::Established { link: id, greeting } => {
                let Some((link, conn)) = find(id) else { return };
                self.conns[conn].protocol.handle_established(id, greeting, self.now);
                self.readable.add(link);
                self.settle(conn);
            }
            Event::Failed { link: id, failure } => {
                let Some((_, conn)) = find(id) else { return };
                self.conns[conn].protocol.handle_link_failed(id, failure, self.now);
                self.settle(conn);
            }
            Event::Incoming { link, key } => self.admit(kind, link, key),
            Event::ListenerFailed { local, remote, failure } => {
                self.listener_failed(local, remote, failure)
            }
            Event::Device { name, change } => self.device_changed(name, change),
        }
    }

    pub(super) fn serve_links(&mut self) {
        for _ in 0..self.readable.len() {
            let Some(link) = self.readable.pop() else { break };
            let (conn, id) = (self.links[link].conn, self.links[link].id);
            match self.read_link(link, false) {
                Progress::Drained | Progress::Abandoned => {}
                Progress::More | Progress::Deferred => drop(self.readable.add(link)),
                Progress::Paused => self.pause(conn),
                Progress::Failed(failure) => {
                    self.conns[conn].protocol.handle_link_failed(id, failure, self.now)
                }
            }
            self.settle(conn);
        }
    }

    /// Deals with what is waiting, and then with one read. The link of a `last_chance` is about to
    /// be closed and its peer will not send again, so hard caps give way.
    pub(super) fn read_link(&mut self, index: usize, last_chance: bool) -> Progress {
        let (id, conn) = (self.links[index].id, self.links[index].conn);
        let (used, stop) = self.present_inbox(index, last_chance);
        if used > 0 {
            self.conns[conn].protocol.handle_activity(id, used, self.now);
        }
        let progress = stop.unwrap_or_else(|| {
            if last_chance {
                self.links[index].lands_at.inspect(|&socket| self.evict_landing(socket));
            } else if self.links[index].lands_at.is_none() {
                self.begin_landing(index);
            }
            let landed = self.links[index].lands_at.and_then(|socket| self.land(socket));
            landed.unwrap_or_else(|| self.read_to_inbox(index, last_chance))
        });
        self.links[index].inbox.rest(&mut self.pool);
        self.commit();
        progress
    }

    #[inline]
    fn read_to_inbox(&mut self, index: usize, last_chance: bool) -> Progress {
        let link = &mut self.links[index];
        let space = link.inbox.space(&mut self.pool);
        let asked = space.len();
        let count = match self.transports.get(link.kind).read(link.id, space) {
            Err(failure) => return Progress::Failed(failure),
            Ok(0) => return Progress::Drained,
            Ok(count) => count,
        };
        link.inbox.filled(count, &mut self.pool);
        let (_, stop) = self.present_inbox(index, last_chance);
        self.note_read(index, count);
        stop.unwrap_or(if count < asked && !last_chance {
            Progress::Drained
        } else {
            Progress::More
        })
    }

    /// To be called after the frames of a read have been dealt with.
    #[inline]
    pub(super) fn note_read(&mut self, index: usize, count: usize) {
        let Link { kind, id, conn, .. } = self.links[index];
        let long = count >= LONG_READ;
        self.counters.link_reads += 1;
        self.counters.link_long_reads += u64::from(long);
        self.favourite.note_read(kind, id, long);
        self.conns[conn].protocol.handle_activity(id, count, self.now);
    }

    #[inline]
    fn present_inbox(&mut self, index: usize, last_chance: bool) -> (usize, Option<Progress>) {
        if self.links[index].inbox.bytes().is_empty() {
            return (0, None);
        }
        let mut inbox = std::mem::take(&mut self.links[index].inbox);
        let (used, stop) = self.present(index, inbox.bytes(), last_chance);
        inbox.consume(used);
        self.links[index].inbox = inbox;
        (used, stop)
    }

    /// Deals with the whole frames in `bytes`. Returns how many bytes that was, and why it stopped
    /// early if it did.
    #[inline]
    fn present(
        &mut self,
        link: usize,
        bytes: &[u8],
        last_chance: bool,
    ) -> (usize, Option<Progress>) {
        let (id, index) = (self.links[link].id, self.links[link].conn);
        let (mut used, mut arrival) = (0, None);
        let stop = loop {
            let Some(header) = Header::peek(&bytes[used..]) else { break None };
            let len = match header.check() {
                Ok(len) => len,
                Err(error) => {
                    break Some(Progress::Failed(bad_frame(self.links[link].kind, header, error)));
                }
            };
            let Some(payload) = bytes[used + HEADER_LEN..].get(..len) else { break None };
            let arrival = arrival.get_or_insert_with(|| {
                self.batch.conns.add(index);
                Arrival::new(self.conns[index].protocol.key(), last_chance)
            });
            match self.conns[index].protocol.handle_frame(id, header, self.now) {
                Verdict::Deliver => {
                    if !self.take_message(index, arrival, header, payload) {
                        break Some(Progress::Paused);
                    }
                    let rest = &bytes[used + HEADER_LEN + len..];
                    let (last, taken) = self.deliver_series(index, arrival, header, rest);
                    self.conns[index].protocol.handle_consumed(id, last);
                    used += taken;
                }
                Verdict::Answer => {
                    self.counters.recv_ping += 1;
                    self.append_answer(index, self.conns[index].protocol.answer(header));
                    self.conns[index].protocol.handle_consumed(id, header);
                }
                Verdict::Map => {
                    self.counters.cong_update_received += 1;
                    self.take_map(self.conns[index].protocol.key().remote, payload);
                }
                Verdict::Duplicate => self.counters.recv_duplicates += 1,
                Verdict::Done => {}
                Verdict::Defer => break Some(Progress::Deferred),
                Verdict::Abandon => break Some(Progress::Abandoned),
            }
            used += HEADER_LEN + len;
            if self.batch.is_full() {
                self.commit();
                self.batch.conns.add(index);
            }
        };
        if used > 0 && std::mem::take(&mut self.links[link].unproven) {
            self.handshakes -= 1;
        }
        (used, stop)
    }

    /// Returns `false` if the message must wait for room.
    #[inline]
    fn take_message(
        &mut self,
        index: usize,
        arrival: &mut Arrival,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let conn = &self.conns[index];
        let from_rdsd = conn.protocol.durable().peer == rds_proto::connection::Peer::Rdsd;
        if from_rdsd && header.has(flag::UNDELIVERED) {
            let key = conn.protocol.key();
            self.undelivered(
                (key.local, header.destination.get()).into(),
                SocketAddr::new(key.remote, header.source.get()),
            );
            return true;
        }
        match self.deliver(arrival, header.source.get(), header.destination.get(), payload) {
            Delivery::NoRoom => return false,
            Delivery::NoSocket if from_rdsd && header.has(flag::REPORT) => {
                let notice = Header::new(header.destination.get(), header.source.get(), 0);
                self.append_answer(index, Header { flags: flag::UNDELIVERED, ..notice });
            }
            Delivery::NoSocket | Delivery::Done => {}
        }
        self.conns[index].received.add(payload.len());
        true
    }

    /// Adds a frame of the daemon's own to the log, where it is as reliable as any message.
    fn append_answer(&mut self, index: usize, mut header: Header) {
        let conn = &mut self.conns[index];
        header.sequence = conn.protocol.durable().next_tx.into();
        // The slot keeps notices and pongs in runs of their own.
        let origin = Origin { slot: header.has(flag::UNDELIVERED).into(), ..Origin::default() };
        let urgent = conn.answers >= MAX_ANSWERS / 4;
        if conn.answers < MAX_ANSWERS && conn.log.append(origin, &header).is_some() {
            if urgent {
                conn.log.mark_urgent();
            }
            conn.protocol.take_sequences(1);
            conn.answers += 1;
        } else {
            self.counters.recv_drop_no_room += 1;
        }
    }

    pub(super) fn pause(&mut self, index: usize) {
        let conn = &mut self.conns[index];
        conn.protocol.set_paused(true, self.now);
        self.paused.add(index);
        // A retry that got nowhere is still the same pause.
        if conn.paused_at.replace(conn.received.messages) != Some(conn.received.messages) {
            self.counters.recv_pauses += 1;
            if let Some(suppressed) = conn.throttle.admit(self.now) {
                let key = conn.protocol.key();
                tracing::warn!(local = %key.local, remote = %key.remote, tos = key.tos, suppressed, "connection paused: a socket has no room for its next message");
            }
        }
        self.retry_soon();
    }

    pub(super) fn resume_paused(&mut self) {
        while let Some(index) = self.paused.pop() {
            let protocol = &mut self.conns[index].protocol;
            protocol.set_paused(false, self.now);
            for link in
                protocol.links().filter_map(|id| self.by_link.get(&(protocol.transport(), id)))
            {
                self.readable.add(*link);
            }
            self.pending.add(index);
        }
    }
}

fn bad_frame(kind: TransportKind, header: &Header, error: impl std::fmt::Display) -> Failure {
    let reason = match kind {
        TransportKind::Ib => DropReason::IbHeaderCorrupted,
        TransportKind::Iwarp => DropReason::IwHeaderCorrupted,
        TransportKind::Tcp | TransportKind::Loop => DropReason::TcpBadFrame,
    };
    reason.with(format_args!("{error} ({header:?})"))
}
