//! Reading a long message from its link straight into its socket's receive ring.
//!
//! The payload lands beyond the ring's head while the header waits in the link's inbox. If anything
//! else needs the ring before the last byte has come, what has landed moves to the inbox, and the
//! message goes on as a short one would.

#![allow(unsafe_code)]

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{QueueFile, Space};
use rds_proto::wire::{HEADER_LEN, Header};
use zerocopy::IntoBytes;

use super::Engine;
use super::deliver::prefix;
use super::inbound::Progress;

/// With fewer bytes to come, the copy costs less than a read of its own.
const WORTHWHILE: usize = 64 << 10;
const PREFIX: usize = size_of::<Incoming>();

#[derive(Debug)]
pub(super) struct Landing {
    link: usize,
    header: Header,
    /// For the prefix, the payload and the next header.
    space: Space<'static>,
    /// Bytes of it that are in use.
    filled: usize,
}

impl Landing {
    /// Bytes of the payload so far.
    pub(super) fn landed(&self) -> usize {
        self.filled - PREFIX
    }
}

impl Engine {
    /// Starts a landing if the link's inbox holds the beginning of a long, ordinary message.
    #[inline]
    pub(super) fn begin_landing(&mut self, index: usize) {
        let link = &self.links[index];
        let Some(&header) = Header::peek(link.inbox.bytes()) else { return };
        let (come, missing) = (&link.inbox.bytes()[HEADER_LEN..], link.inbox.missing().1);
        let protocol = &self.conns[link.conn].protocol;
        if missing < WORTHWHILE
            || link.evicted == header.sequence.get()
            || !protocol.is_next_message(link.id, &header)
        {
            return;
        }
        let to = (protocol.key().local, header.destination.get()).into();
        let Some(target) = self.target(to) else { return };
        let socket = &mut self.sockets[target.socket];
        let (page, queued) = (&socket.page, socket.receive_head.queued(target.tail));
        if socket.landing.is_some() || u64::from(queued) > target.cap {
            return;
        }
        let (uid, held, filled) = (socket.uid, page.size(), PREFIX + come.len());
        let (len, grow) = (filled + missing + HEADER_LEN, |span| page.grow_ring(span, false));
        let Some(space) = page.ring().reserve(socket.receive_head, target.tail, len, grow) else {
            return;
        };
        // SAFETY: the space is kept only beside the mapping, and is evicted before anything else
        // is reserved in the ring.
        let mut space = unsafe { std::mem::transmute::<Space<'_>, Space<'static>>(space) };
        space.body()[PREFIX..filled].copy_from_slice(come);
        // A truncated file must fault here, where that is mended, and not fail the link's read.
        space.body()[len - 1] = 0;
        let now_held = page.size();
        socket.landing = Some(Landing { link: index, header, space, filled });
        let link = &mut self.links[index];
        link.inbox.keep(HEADER_LEN);
        link.lands_at = Some(target.socket);
        self.account(uid, held as u64, now_held as u64);
        self.watch(target.socket);
    }

    /// One read for the landing at this socket, if there is one.
    pub(super) fn land(&mut self, socket: usize) -> Option<Progress> {
        let landing = self.sockets[socket].landing.as_mut()?;
        let (index, header) = (landing.link, landing.header);
        let (kind, id, conn) =
            (self.links[index].kind, self.links[index].id, self.links[index].conn);
        let space = &mut landing.space.body()[landing.filled..];
        let asked = space.len();
        let count = match self.transports.get(kind).read(id, space) {
            Err(failure) => return Some(Progress::Failed(failure)),
            Ok(0) => return Some(Progress::Drained),
            Ok(count) => count,
        };
        landing.filled += count;
        let mut progress = if count < asked { Progress::Drained } else { Progress::More };
        if count + HEADER_LEN >= asked {
            if self.conns[conn].protocol.is_next_message(id, &header) {
                self.touch_down(socket);
            } else {
                self.evict_landing(socket);
                progress = Progress::More;
            }
        }
        self.note_read(index, count);
        Some(progress)
    }

    /// Stages the message that has landed whole.
    fn touch_down(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        let Some(Landing { link, header, mut space, filled }) = socket.landing.take() else {
            return;
        };
        let (link, len) = (&mut self.links[link], header.len.get() as usize);
        let conn = &mut self.conns[link.conn];
        let from = (conn.protocol.key().remote, header.source.get()).into();
        space.body()[..PREFIX].copy_from_slice(prefix(Incoming::MESSAGE, from).as_bytes());
        link.inbox.consume(HEADER_LEN);
        link.inbox.extend(&space.body()[PREFIX + len..filled], &mut self.pool);
        link.inbox.expect_long();
        link.lands_at = None;
        socket.publish(space.finish(PREFIX + len), len);
        conn.protocol.handle_frame(link.id, &header, self.now);
        conn.protocol.handle_consumed(link.id, &header);
        conn.received.add(len);
        self.batch.conns.add(link.conn);
        self.batch.sockets.add(index);
        self.counters.recv_messages += 1;
        self.counters.recv_bytes += len as u64;
        self.counters.recv_landed += 1;
    }

    /// Frees a socket's ring for some other use.
    #[inline]
    pub(super) fn evict_landing(&mut self, socket: usize) {
        if let Some(Landing { link, header, mut space, filled }) =
            self.sockets[socket].landing.take()
        {
            let link = &mut self.links[link];
            link.inbox.extend(&space.body()[PREFIX..filled], &mut self.pool);
            (link.lands_at, link.evicted) = (None, header.sequence.get());
        }
    }
}
