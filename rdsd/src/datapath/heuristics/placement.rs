//! Direct placement: reading a long message from its link straight into its socket's receive ring.
//!
//! The payload goes beyond the ring's head while the header waits in the link's inbox. If anything
//! else needs the ring before the last byte has come, the placement is **evicted**: what has
//! arrived moves to the inbox, and the message goes on as a short one would.

#![allow(unsafe_code)]

use std::net::SocketAddr;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{QueueFile, Space};
use rds_proto::wire::{HEADER_LEN, Header};
use rds_proto::{Failure, Time};
use zerocopy::IntoBytes;

use crate::datapath::{Context, Tables};
use crate::links::{Link, Links};
use crate::peers::Peers;
use crate::sockets::{INCOMING_PREFIX as PREFIX, Placement, Sockets, incoming};
use crate::state::Txn;
use crate::table::{LinkKey, SocketId};

/// With fewer bytes to come, the copy costs less than a read of its own.
const WORTHWHILE: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct DirectPlacement {
    enabled: bool,
}

impl DirectPlacement {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled }
    }

    /// The socket that the link's next bytes go to. A placement starts if the inbox holds the
    /// beginning of a long, ordinary message.
    #[inline]
    pub(crate) fn begin(
        &self,
        sockets: &mut Sockets,
        peers: &Peers,
        links: &mut Links,
        key: LinkKey,
        now: Time,
    ) -> Option<SocketId> {
        let link = &mut links[key];
        if link.placing_in.is_some() {
            return link.placing_in;
        }
        let &header = Header::peek(link.inbox.bytes())?;
        let (arrived, missing) = (&link.inbox.bytes()[HEADER_LEN..], link.inbox.missing().1);
        let protocol = peers[link.conn].protocol();
        if missing < WORTHWHILE
            || !self.enabled
            || link.evicted == header.sequence.get()
            || !protocol.is_next_message(link.id, &header)
        {
            return None;
        }
        let target = sockets.target((protocol.key().local, header.destination.get()).into())?;
        let (page, receive) = (&sockets[target.socket].page, &sockets[target.socket].receive);
        if receive.placement.is_some() || receive.is_capped(target) && !protocol.has_grants() {
            return None;
        }
        let filled = PREFIX + arrived.len();
        let (len, grow) = (filled + missing + HEADER_LEN, |span| page.grow_ring(span, false));
        let space = page.ring().reserve(receive.head(), target.tail, len, grow)?;
        // SAFETY: the space is kept only beside the mapping, and is evicted before anything else
        // is reserved in the ring.
        let mut space = unsafe { std::mem::transmute::<Space<'_>, Space<'static>>(space) };
        space.body()[PREFIX..filled].copy_from_slice(arrived);
        // A truncated file must fault here, where `SIGBUS` is handled, and not fail the link's read.
        space.body()[len - 1] = 0;
        *sockets.placement_mut(target.socket) =
            Some(Placement { link: key, header, space, filled });
        link.inbox.keep(HEADER_LEN);
        link.placing_in = Some(target.socket);
        sockets.recount(target.socket);
        sockets.watch(target.socket, now);
        link.placing_in
    }
}

/// What one read for a placement brought.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placed {
    pub(crate) count: usize,
    /// Whether the link may have more bytes, or its inbox a whole frame.
    pub(crate) more: bool,
}

/// One read for the placement in a socket. The message is staged once it is whole.
pub(crate) fn read(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
) -> Result<Placed, Failure> {
    let Tables { sockets, peers, links } = tables;
    let slot = sockets.placement_mut(id);
    let Some(placement) = slot else { return Ok(Placed::default()) };
    let (key, header) = (placement.link, placement.header);
    let space = &mut placement.space.body()[placement.filled..];
    let (asked, count) = (space.len(), links.read_into(key, space)?);
    placement.filled += count;
    if count == 0 || count + HEADER_LEN < asked {
        return Ok(Placed { count, more: false });
    }
    let Link { id: link, conn, .. } = links[key];
    let still_next = peers[conn].protocol().is_next_message(link, &header);
    let Some(Placement { mut space, filled, .. }) = slot.take_if(|_| still_next) else {
        evict(sockets, links, id);
        return Ok(Placed { count, more: true });
    };

    let (conn, len) = (peers.edit(conn, txn), header.len.get() as usize);
    let from: SocketAddr = (conn.protocol.key().remote, header.source.get()).into();
    let prefix = incoming(Incoming::MESSAGE, from, cx.clock.wall());
    space.body()[..PREFIX].copy_from_slice(prefix.as_bytes());
    let (inbox, pool) = links.inbox(key);
    inbox.consume(HEADER_LEN);
    inbox.extend(&space.body()[PREFIX + len..filled], pool);
    inbox.expect_long();
    links[key].placing_in = None;
    let receive = sockets.edit(id, txn).receive;
    receive.publish(space.finish(PREFIX + len), len);
    receive.ledger.arrived(links[key].conn, HEADER_LEN + len);
    sockets.note_peer(id, from.ip());
    conn.protocol.handle_frame(link, &header, cx.now);
    conn.protocol.handle_consumed(link, &header);
    conn.traffic.received.add(1, len as u64);
    cx.counters.count_received(1, len as u64);
    cx.counters.recv_landed += 1;
    Ok(Placed { count, more: count == asked })
}

/// Frees a socket's ring for some other use.
#[inline]
pub(crate) fn evict(sockets: &mut Sockets, links: &mut Links, id: SocketId) {
    if let Some(Placement { link, header, mut space, filled }) = sockets.placement_mut(id).take() {
        let (inbox, pool) = links.inbox(link);
        inbox.extend(&space.body()[PREFIX..filled], pool);
        (links[link].placing_in, links[link].evicted) = (None, header.sequence.get());
    }
}

/// Drops what a link that has been closed was placing. Its peer sends the message again.
pub(crate) fn discard(sockets: &mut Sockets, closed: &Link) {
    if let Some(id) = closed.placing_in {
        *sockets.placement_mut(id) = None;
    }
}

/// Bytes of the payload that a link has placed so far.
pub(crate) fn placed_bytes(sockets: &Sockets, link: &Link) -> usize {
    let placement = link.placing_in.and_then(|id| sockets[id].receive.placement.as_ref());
    placement.map_or(0, |placement| placement.filled - PREFIX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::heuristics::Heuristic;
    use crate::sim::burst::Burst;

    #[test]
    fn only_a_message_with_much_still_to_come_is_placed() {
        let (burst, placed) = (Burst::of(2, 400 << 10), |burst: Burst| burst.run()["recv_landed"]);
        assert_eq!(placed(burst), 2);
        assert_eq!(placed(Burst { len: WORTHWHILE - 1, ..burst }), 0);
        assert_eq!(placed(Burst { without: Some(Heuristic::DirectPlacement), ..burst }), 0);
    }
}
