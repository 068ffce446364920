//! From a connection's log to its link, and out of the log once acknowledged.

use std::io::IoSlice;
use std::net::SocketAddr;

use rds_proto::TransportKind;
use rds_proto::connection::{Flight, Peer};
use rds_proto::transport::LinkId;
use rds_proto::wire::{Header, PROBE_PORT};

use super::sockets::FIRST_EPHEMERAL;
use super::{Conn, Engine};
use crate::state::{Log, Run};

/// Runs in one write.
const SLICES: usize = 64;
/// A write takes no more runs once it has this many bytes.
const WRITE_SIZE: usize = 512 << 10;
/// A write lends its pages if it has this many bytes, and a quarter of that for each run.
const LOAN_SIZE: usize = 32 << 10;

/// How far a log has been written to the primary link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Writer {
    /// The run being written.
    pub(super) cursor: u32,
    /// Bytes of it that are written.
    offset: usize,
    /// Runs before this position have their headers finished for this link.
    stamped: u32,
    pub(super) owe_map: bool,
    /// Messages gather for a larger write. None is partly written.
    pub(super) held: bool,
}

impl Writer {
    pub(super) fn rewind(&mut self, start: u32) {
        (self.cursor, self.offset, self.stamped) = (start, 0, start);
    }

    fn pass(&mut self, next: u32) {
        if self.stamped == self.cursor {
            self.stamped = next;
        }
        (self.cursor, self.offset) = (next, 0);
    }
}

impl Conn {
    #[inline]
    fn may_write(&self) -> bool {
        self.protocol.may_write() && !self.writer.held
    }

    /// Tombstones stay off the wire, and so do notices that a kernel would take for messages.
    #[inline]
    fn sends(&self, run: &Run<'_>) -> bool {
        run.origin().is_some()
            && (self.protocol.durable().peer == Peer::Rdsd || !Log::is_notice(run))
    }

    /// Decides whether the link borrows the runs up to `end`, or copies them. Only an rdsd says
    /// when it has read something.
    #[inline]
    fn lends(&mut self, end: u32) -> bool {
        let mut at = self.writer.cursor;
        let len = (end.wrapping_sub(at) as usize).saturating_sub(self.writer.offset);
        if len < LOAN_SIZE
            || self.protocol.transport() != TransportKind::Tcp
            || self.protocol.durable().peer != Peer::Rdsd
        {
            return false;
        }
        let (mut runs, mut bytes, mut last) = (0, 0, 0);
        while let Some(run) = self.log.run(at).filter(|_| at != end) {
            if run.is_repeat() || run.origin().is_none() {
                return false;
            }
            (runs, bytes, last, at) = (runs + 1, bytes + run.frames.len(), run.last(), run.next);
        }
        let bytes = bytes - self.writer.offset;
        bytes >= LOAN_SIZE.max(runs * LOAN_SIZE / 4) && self.log.lend(last, bytes)
    }
}

impl Engine {
    pub(super) fn serve_connections(&mut self) {
        let mut written = 0;
        for _ in 0..self.pending.len() {
            let Some(index) = self.pending.pop() else { break };
            if self.conns[index].protocol.transport() == TransportKind::Loop {
                self.loop_back(index);
            }
            self.run_actions(index);
            if self.conns.contains(index) {
                self.release(index);
                let before = self.conns[index].writer.cursor;
                self.transmit(index);
                written += usize::from(self.conns[index].writer.cursor != before);
                self.schedule(index);
            }
        }
        self.commit();
        self.gather_after_pass(written);
    }

    /// Stages the freeing of the runs that are acknowledged or cancelled.
    pub(super) fn release(&mut self, index: usize) {
        loop {
            let conn = &mut self.conns[index];
            let start = conn.log.start();
            let Some(run) = conn.log.run(start) else { return };
            let in_use = conn.writer.cursor == start
                && conn.writer.offset > 0
                && conn.protocol.primary().is_some();
            let origin = run.origin();
            if in_use || (origin.is_some() && run.last() > conn.protocol.acknowledged()) {
                return;
            }
            let (count, charge) = (run.count(), run.charge());
            if conn.writer.cursor == start {
                conn.writer.pass(run.next);
            }
            conn.log.release_first(conn.protocol.acknowledged());
            self.batch.conns.add(index);
            match origin.map(|origin| (origin, self.by_number.get(&origin.socket))) {
                Some((origin, Some(&socket))) => {
                    self.counters.send_acknowledged += count;
                    self.credit(socket, origin.slot, charge);
                }
                Some((origin, None)) if origin.socket == 0 => {
                    conn.answers = conn.answers.saturating_sub(count)
                }
                _ => {}
            }
            self.commit_if_full();
        }
    }

    /// One write to the primary link, of the connection's own frames and of the log.
    fn transmit(&mut self, index: usize) {
        let protocol = &self.conns[index].protocol;
        let primary =
            protocol.primary().and_then(|id| self.by_link.get(&(protocol.transport(), id)));
        let Some(&link) = primary.filter(|&&link| !self.links[link].blocked) else { return };
        if self.batch.conns.contains(index) && self.conns[index].log.has_staged_runs() {
            self.commit();
        }
        let end = self.stamp_runs(index);
        self.queue_control(index, link);
        let lends = self.links[link].outbox.is_empty() && self.conns[index].lends(end);

        let (conn, link_state) = (&self.conns[index], &self.links[link]);
        let mut slices = [IoSlice::new(&[]); SLICES + 1];
        let (mut count, mut at) = (0, conn.writer.cursor);
        let mut push = |bytes| {
            slices[count] = IoSlice::new(bytes);
            count += usize::from(!<[u8]>::is_empty(bytes));
        };
        // A run that is partly written must be finished before anything else can go.
        if let Some(run) = conn.log.run(at).filter(|_| conn.writer.offset > 0) {
            push(&run.frames[conn.writer.offset..]);
            at = run.next;
        }
        push(&link_state.outbox);
        while let Some(run) = conn.log.run(at).filter(|_| at != end) {
            if conn.sends(&run) {
                push(run.frames);
            }
            at = run.next;
        }
        let (kind, id) = (link_state.kind, link_state.id);
        let offered: usize = slices[..count].iter().map(|slice| slice.len()).sum();
        let written = match offered {
            0 => Ok(0),
            _ if lends => self.transports.get(kind).lend(id, &slices[..count]),
            _ => self.transports.get(kind).write(id, &slices[..count]),
        };
        self.counters.link_loans += u64::from(lends);
        self.counters.link_writes += u64::from(offered > 0);
        match written {
            Ok(written) => {
                self.advance(index, link, written, end);
                self.links[link].blocked = written < offered;
                let conn = &self.conns[index];
                // A kernel's ping waits for the log to be written, so there may be more now.
                let more = (conn.may_write() && conn.writer.cursor != conn.log.end())
                    || conn.writer.owe_map
                    || conn.protocol.owes_control();
                if written == offered
                    && more
                    && (offered > 0 || conn.writer.cursor != conn.log.end() && conn.may_write())
                {
                    self.pending.add(index);
                }
            }
            Err(failure) => {
                self.conns[index].protocol.handle_link_failed(id, failure, self.now);
                self.pending.add(index);
            }
        }
    }

    /// Finishes the headers of the runs for the next write, and returns the position after them.
    fn stamp_runs(&mut self, index: usize) -> u32 {
        let conn = &mut self.conns[index];
        let (mut at, mut bytes) = (conn.writer.cursor, 0);
        for _ in 0..if conn.may_write() { SLICES } else { 0 } {
            let Some(run) = conn.log.run(at).filter(|_| bytes < WRITE_SIZE) else { break };
            let (next, count, sends) = (run.next, run.count(), conn.sends(&run));
            bytes += if sends { run.frames.len() } else { 0 };
            if at == conn.writer.stamped {
                if sends {
                    let stamp =
                        conn.protocol.stamp(run.first(), run.last(), run.is_urgent(), self.now);
                    conn.log.stamp(at, stamp);
                    let repeated = if stamp.retransmitted { count } else { 0 };
                    conn.retransmitted += repeated;
                    self.counters.send_retransmitted += repeated;
                }
                conn.writer.stamped = next;
            }
            at = next;
        }
        at
    }

    fn queue_control(&mut self, index: usize, link: usize) {
        let Self { conns, links, by_address, fence_port, .. } = self;
        let (conn, outbox) = (&mut conns[index], &mut links[link].outbox);
        if !outbox.is_empty() {
            return;
        }
        let local = conn.protocol.key().local;
        if std::mem::take(&mut conn.writer.owe_map) {
            outbox.extend(Header::map().bytes());
            self.congestion.encode(local, outbox);
            self.counters.cong_update_queued += 1;
        }
        let free_port = || {
            let ports = std::iter::repeat_with(|| {
                *fence_port = fence_port.wrapping_add(1) % FIRST_EPHEMERAL;
                *fence_port
            });
            let free = |&port: &u16| {
                port > PROBE_PORT && !by_address.contains_key(&SocketAddr::new(local, port))
            };
            ports.take(FIRST_EPHEMERAL.into()).find(free).unwrap_or(PROBE_PORT)
        };
        let idle = conn.writer.cursor == conn.log.end();
        if let Some(header) = conn.protocol.poll_control(idle, free_port, self.now) {
            outbox.extend(header.bytes());
            // A sequence is stored before it is used. So is whatever the acknowledgement covers.
            if header.sequence != 0 {
                self.batch.conns.add(index);
                self.commit();
            }
        }
    }

    /// Moves the cursors past `written` bytes, in the order that [`Self::transmit`] offered them.
    fn advance(&mut self, index: usize, link: usize, mut written: usize, end: u32) {
        let (conn, link) = (&mut self.conns[index], &mut self.links[link]);
        link.written += written as u64;
        loop {
            if conn.writer.offset == 0 {
                let own = written.min(link.outbox.len());
                link.outbox.drain(..own);
                written -= own;
                if !link.outbox.is_empty() || conn.writer.cursor == end {
                    return;
                }
            }
            let Some(run) = conn.log.run(conn.writer.cursor) else { return };
            if conn.writer.offset > 0 || conn.sends(&run) {
                let left = run.frames.len() - conn.writer.offset;
                if written < left {
                    conn.writer.offset += written;
                    return;
                }
                written -= left;
                conn.protocol.handle_written(run.last());
            }
            conn.writer.pass(run.next);
        }
    }

    /// Writes a link's own frames when it is not, or not yet, the primary one.
    pub(super) fn flush_outbox(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.outbox.is_empty() || link.blocked {
            return;
        }
        match self.transports.get(link.kind).write(link.id, &[IoSlice::new(&link.outbox)]) {
            Ok(written) => {
                link.outbox.drain(..written);
                link.written += written as u64;
                link.blocked = !link.outbox.is_empty();
            }
            Err(failure) => {
                self.conns[link.conn].protocol.handle_link_failed(link.id, failure, self.now)
            }
        }
    }

    /// Works out what the peer's TCP has acknowledged. The connection's own frames count as if
    /// they were messages still in flight, which errs on the side of keeping.
    pub(super) fn measure(&mut self, index: usize, id: LinkId) {
        let conn = &mut self.conns[index];
        let kind = conn.protocol.transport();
        let link = self.by_link.get(&(kind, id)).filter(|_| conn.protocol.primary() == Some(id));
        let Some((&link, in_flight)) = link.zip(self.transports.get(kind).in_flight(id)) else {
            return;
        };
        let link = &self.links[link];
        let written =
            || conn.log.runs().take_while(|&(at, _)| at != conn.writer.cursor).map(|(_, run)| run);
        let live = || written().filter(|run| conn.sends(run));
        let total = live().map(|run| run.frames.len()).sum::<usize>() + conn.writer.offset;
        let mut landed = total.saturating_sub(in_flight);
        let arrived = live().take_while(|run| {
            landed.checked_sub(run.frames.len()).inspect(|&left| landed = left).is_some()
        });
        let flight = Flight {
            through: arrived.last().map_or(0, |run| run.last()),
            bytes: link.written.saturating_sub(in_flight as u64),
            all: in_flight == 0 && link.outbox.is_empty(),
        };
        conn.protocol.handle_flight(flight, self.now);
    }
}
