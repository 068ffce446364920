//! Reading from links and writing to them.

use rds_proto::Failure;
use rds_proto::connection::Verdict;
use rds_proto::transport::LinkId;
use rds_proto::wire::Header;

use super::{Engine, Step};
use crate::net::Chunk;
use crate::{Host, trace};

const PORT: u16 = 4000;

impl Engine<'_> {
    pub(super) fn serve_links(&mut self) -> Step {
        let readable = self.daemon.links.iter().filter(|(_, link)| link.readable);
        let mut readable: Vec<_> = readable.map(|(&id, link)| (id, link.peer)).collect();
        self.net.rng.shuffle(&mut readable);
        for (id, peer) in readable {
            if !self.daemon.links.contains_key(&id) {
                continue;
            }
            let (now, more) = (self.net.now, self.read_link(id, false)?);
            self.link(id).readable = more == Ok(true);
            if let Err(failure) = more {
                self.conn(peer).protocol.handle_link_failed(id, failure, now);
            }
            self.settle(peer)?;
        }
        Ok(())
    }

    /// Deals with what is waiting, and then with one read. Returns whether to do so again.
    pub(super) fn read_link(
        &mut self,
        id: LinkId,
        last_chance: bool,
    ) -> Step<Result<bool, Failure>> {
        let (peer, most) = (self.link(id).peer, self.net.rng.usize(1..64));
        let progress = self.present(id, last_chance).map(Ok).unwrap_or_else(|| {
            let chunks = self.net.read(id, most)?;
            self.link(id).inbox.extend(&chunks);
            Ok(self.present(id, last_chance).unwrap_or(chunks.len() == most))
        });
        self.commit(peer).map(|()| progress)
    }

    /// If it stops early, returns whether to come back unprompted.
    fn present(&mut self, id: LinkId, last_chance: bool) -> Option<bool> {
        let (now, link) = (self.net.now, self.daemon.links.get_mut(&id)?);
        let conn = self.daemon.conns.get_mut(&link.peer)?;
        let (waiting, mut stop) = (link.inbox.len(), None);
        while let Some(&chunk) = link.inbox.front() {
            if let Chunk::Frame(header, message) = chunk {
                let verdict = conn.protocol.handle_frame(id, &header, now);
                trace!(now, "{} reads {header:?} from {id:?}: {verdict:?}", self.host);
                match verdict {
                    Verdict::Deliver if self.full && !last_chance => {
                        conn.protocol.set_paused(true, now);
                        self.audit.count("paused");
                        stop = Some(false);
                    }
                    Verdict::Deliver => {
                        conn.staged.push(message.expect("only messages are delivered"));
                        conn.protocol.handle_consumed(id, &header);
                    }
                    Verdict::Duplicate => self.audit.count("duplicate"),
                    Verdict::Map | Verdict::Done => assert!(message.is_none()),
                    Verdict::Answer => panic!("took {header:?} for a ping"),
                    Verdict::Defer => stop = Some(true),
                    Verdict::Abandon => stop = Some(false),
                }
            }
            if stop.is_some() {
                break;
            }
            link.inbox.pop_front();
        }
        if link.inbox.len() < waiting {
            conn.protocol.handle_activity(id, (waiting - link.inbox.len()) << 14, now);
            conn.heard = if conn.protocol.primary() == Some(id) { now } else { conn.heard };
        }
        stop
    }

    pub(super) fn serve_connections(&mut self) -> Step {
        for peer in self.peers(|conn| conn.pending) {
            self.conn(peer).pending = false;
            self.run_actions(peer)?;
            if self.daemon.conns.contains_key(&peer) {
                self.release(peer);
                self.transmit(peer);
                self.schedule(peer);
            }
        }
        Ok(())
    }

    fn release(&mut self, peer: Host) {
        while let Some(&(sequence, message)) = self.log(peer).messages.front() {
            let conn = self.conn(peer);
            let in_use = conn.cursor == 0 && conn.writing.is_some() && conn.up;
            if in_use || sequence > conn.protocol.acknowledged() {
                return;
            }
            conn.cursor = conn.cursor.saturating_sub(1);
            self.log(peer).messages.pop_front();
            self.audit.free(self.host, peer, message);
        }
    }

    fn transmit(&mut self, peer: Host) {
        let Some(id) = self.conn(peer).protocol.primary() else { return };
        let now = self.net.now;
        while !self.link(id).blocked && self.conn(peer).protocol.primary().is_some() {
            let cursor = self.conn(peer).cursor;
            let next = self.log(peer).messages.get(cursor).copied();
            if self.conn(peer).writing.is_none() {
                if self.link(id).outbox.is_empty() {
                    let conn = self.conn(peer);
                    let map = std::mem::take(&mut conn.owe_map).then(Header::map);
                    let own = conn.protocol.poll_control(next.is_none(), || unreachable!(), now);
                    self.link(id).outbox.extend(map.into_iter().chain(own));
                }
                if !self.link(id).outbox.is_empty() {
                    self.flush_outbox(id);
                    continue;
                }
            }
            let (urgent, conn) = (self.net.rng.u8(..) < 16, self.conn(peer));
            let Some((sequence, message)) = next.filter(|_| conn.protocol.may_write()) else {
                return;
            };
            let (header, done) = *conn.writing.get_or_insert_with(|| {
                let mut header = Header { sequence: sequence.into(), ..Header::new(PORT, PORT, 1) };
                let stamp = conn.protocol.stamp(sequence, sequence, urgent, now);
                if stamp.stale {
                    stamp.refresh(&mut header, false);
                }
                stamp.finish(&mut header);
                (header, 0)
            });
            let last = done + 1 == message.chunks;
            if self.write(id, if last { Chunk::Frame(header, Some(message)) } else { Chunk::Part })
            {
                let conn = self.conn(peer);
                conn.writing = (!last).then_some((header, done + 1));
                if last {
                    conn.cursor += 1;
                    conn.protocol.handle_written(sequence);
                }
            }
        }
    }

    pub(super) fn flush_outbox(&mut self, id: LinkId) {
        while let Some(&header) = self.link(id).outbox.front() {
            if !self.write(id, Chunk::Frame(header, None)) {
                return;
            }
            self.link(id).outbox.pop_front();
        }
    }

    fn write(&mut self, id: LinkId, chunk: Chunk) -> bool {
        let (now, peer, result) = (self.net.now, self.link(id).peer, self.net.write(id, chunk));
        let written = result.unwrap_or_else(|failure| {
            let conn = self.conn(peer);
            conn.protocol.handle_link_failed(id, failure, now);
            conn.pending = true;
            false
        });
        self.link(id).blocked = !written;
        written
    }
}
