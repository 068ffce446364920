//! Direct placement: reading a long message from its link straight into its socket's receive ring.
//!
//! The payload goes beyond the ring's head while the header waits in the link's inbox. If anything
//! else needs the ring before the last byte has come, the placement is **evicted**: what has
//! arrived moves to the inbox, and the message goes on as a short one would.
//!
//! An operation's data goes likewise into the ring of the service whose job it will be.

#![allow(unsafe_code)]

use std::net::SocketAddr;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::Job;
use rds_ipc::shm::{QueueFile, Space};
use rds_proto::operation::Descriptor;
use rds_proto::wire::{DESCRIPTOR_LEN, HEADER_LEN, Header, flag};
use rds_proto::{Failure, Time};
use zerocopy::{FromBytes, IntoBytes};

use crate::datapath::{Context, Tables};
use crate::links::{Link, Links};
use crate::peers::Peers;
use crate::sockets::{INCOMING_PREFIX as PREFIX, Placement, Sockets, incoming};
use crate::state::Txn;
use crate::table::{LinkKey, SocketId};

/// With fewer bytes to come, the copy costs less than a read of its own.
const WORTHWHILE: usize = 64 << 10;
/// Where an operation's payload begins in the record of its job.
const JOB_START: usize = PREFIX + std::mem::offset_of!(Job, descriptor);

#[derive(Debug)]
pub(crate) struct DirectPlacement {
    enabled: bool,
}

impl DirectPlacement {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled }
    }

    /// The socket that the link's next bytes go to. A placement starts if the inbox holds the
    /// beginning of a long, ordinary message, or of an operation with much data.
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
        let to = (protocol.key().local, header.destination.get()).into();
        let (target, start) = match header.has(flag::OPERATION) {
            true => (sockets.target_of(service_for(sockets, to, &header, arrived)?.0), JOB_START),
            false => (sockets.target(to)?, PREFIX),
        };
        let (page, receive) = (&sockets[target.socket].page, &sockets[target.socket].receive);
        if receive.placement.is_some() || receive.is_capped(target) && !protocol.has_grants() {
            return None;
        }
        let filled = start + arrived.len();
        let (len, grow) = (filled + missing + HEADER_LEN, |span| page.grow_ring(span, false));
        let space = page.ring().reserve(receive.head(), target.tail, len, grow)?;
        // SAFETY: the space is kept only beside the mapping, and is evicted before anything else
        // is reserved in the ring.
        let mut space = unsafe { std::mem::transmute::<Space<'_>, Space<'static>>(space) };
        space.body()[start..filled].copy_from_slice(arrived);
        // A truncated file must fault here, where `SIGBUS` is handled, and not fail the link's read.
        space.body()[len - 1] = 0;
        *sockets.placement_mut(target.socket) =
            Some(Placement { link: key, header, space, start, filled });
        link.inbox.keep(HEADER_LEN);
        link.placing_in = Some(target.socket);
        sockets.recount(target.socket);
        sockets.watch(target.socket, now);
        link.placing_in
    }
}

/// The service for an operation whose payload begins so, and its descriptor, if its data is long.
fn service_for(
    sockets: &Sockets,
    to: SocketAddr,
    header: &Header,
    payload: &[u8],
) -> Option<(SocketId, Descriptor)> {
    let (descriptor, _) = Descriptor::read_from_prefix(payload).ok()?;
    descriptor.check(header.len.get() as usize - DESCRIPTOR_LEN)?;
    let service = sockets.service_for(to, &descriptor);
    service.filter(|_| descriptor.data_len() >= WORTHWHILE).map(|service| (service, descriptor))
}

/// An operation that has been read whole, and taken off its link. Its data is still in the placement,
/// which the caller makes into a job or else clears.
#[derive(Debug)]
pub(crate) struct PlacedOperation {
    pub(crate) header: Header,
    pub(crate) descriptor: Descriptor,
    pub(crate) message: Vec<u8>,
}

/// What one read for a placement brought.
#[derive(Debug, Default)]
pub(crate) struct Placed {
    pub(crate) count: usize,
    /// Whether the link may have more bytes, or its inbox a whole frame.
    pub(crate) more: bool,
    pub(crate) operation: Option<PlacedOperation>,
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
        return Ok(Placed { count, ..Placed::default() });
    }
    let (Link { id: link, conn, .. }, len) = (&links[key], header.len.get() as usize);
    let (link, conn_id, protocol) = (*link, *conn, peers[*conn].protocol());
    let to = (protocol.key().local, header.destination.get()).into();
    let Some(mut placement) = slot.take() else { return Ok(Placed::default()) };
    let (payload, next) = placement.space.body()[placement.start..placement.filled].split_at(len);
    let is_operation = header.has(flag::OPERATION);
    let found = is_operation.then(|| service_for(sockets, to, &header, payload)).flatten();
    let descriptor = found.filter(|&(service, _)| service == id).map(|(_, descriptor)| descriptor);
    if !protocol.is_next_message(link, &header) || is_operation && descriptor.is_none() {
        *sockets.placement_mut(id) = Some(placement);
        evict(sockets, links, id);
        return Ok(Placed { count, more: true, operation: None });
    }

    let (inbox, pool) = links.inbox(key);
    inbox.consume(HEADER_LEN);
    inbox.extend(next, pool);
    inbox.expect_long();
    links[key].placing_in = None;
    links.trace_taken(key, header.bytes());
    let conn = peers.edit(conn_id, txn);
    conn.protocol.handle_frame(link, &header, cx.now);
    conn.protocol.handle_consumed(link, &header);
    conn.traffic.received.add(1, len as u64);
    cx.counters.recv_landed += 1;
    let operation = descriptor.map(|descriptor| {
        let message = payload[DESCRIPTOR_LEN + descriptor.data_len()..].to_vec();
        PlacedOperation { header, descriptor, message }
    });
    if operation.is_some() {
        *sockets.placement_mut(id) = Some(placement);
    } else {
        let from: SocketAddr = (conn.protocol.key().remote, header.source.get()).into();
        let (prefix, mut space) =
            (incoming(Incoming::MESSAGE, from, cx.clock.wall()), placement.space);
        space.body()[..PREFIX].copy_from_slice(prefix.as_bytes());
        let receive = sockets.edit(id, txn).receive;
        receive.publish(space.finish(PREFIX + len), len);
        receive.ledger.arrived(conn_id, HEADER_LEN + len);
        sockets.note_peer(id, from.ip());
        cx.counters.count_received(1, len as u64);
    }
    Ok(Placed { count, more: count == asked, operation })
}

/// Frees a socket's ring for some other use.
#[inline]
pub(crate) fn evict(sockets: &mut Sockets, links: &mut Links, id: SocketId) {
    if let Some(Placement { link, header, mut space, start, filled }) =
        sockets.placement_mut(id).take()
    {
        let (inbox, pool) = links.inbox(link);
        inbox.extend(&space.body()[start..filled], pool);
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
    placement.map_or(0, |placement| placement.filled - placement.start)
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
