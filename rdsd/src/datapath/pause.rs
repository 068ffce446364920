//! The last resort, for a peer that takes no grants or a state folder that is full: not reading a
//! connection until the socket that it feeds has room.
//!
//! The peer's acknowledgements and congestion maps are then not read either, and the socket's owner
//! may need them before it reads again. So until the link has been read to its end, local senders
//! get their credit back once the transport has delivered their messages, and are not held to a map
//! that may be out of date.

use std::time::Duration;

use rds_proto::{ConnKey, Time};

use super::{Context, Tables, release};
use crate::links::Links;
use crate::peers::{Conn, Pause, Peers, Place, Queue};
use crate::sockets::Sockets;
use crate::state::{Advance, Txn};
use crate::table::ConnId;

/// With this many bytes that wait only for their acknowledgement, a log is nearly full.
const LOG_FULL: u32 = 96 << 20;

/// How often the transport is asked what it has delivered, while senders wait for that.
const POLL_PERIOD: Duration = Duration::from_millis(1);

/// Stops reading a connection until the next [`resume_all`].
pub(crate) fn stop_reading(peers: &mut Peers, txn: &mut Txn, now: Time, id: ConnId) {
    peers.paused.add(id, now);
    peers.edit(id, txn).protocol.set_paused(true, now);
}

/// Stops reading a connection whose next message found no room at a port.
pub(crate) fn begin(
    sockets: &mut Sockets,
    peers: &mut Peers,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    port: u16,
) {
    stop_reading(peers, txn, cx.now, id);
    let conn = &mut peers[id];
    let (received, start, key) = (conn.traffic.received.messages, conn.log().start(), conn.key());
    let same_host = conn.is_same_host();
    // A retry that got nowhere is still the same pause.
    if let Some(pause) = conn.pause.as_mut().filter(|pause| pause.received == received) {
        if pause.lifted_map.is_none() && !same_host && sockets.maps.ports(key.remote) > 0 {
            pause.lifted_map = Some(sockets.maps.lift(key.remote));
        }
        return;
    }
    let new = Pause {
        port,
        received,
        advanced_to: start,
        due: None,
        lifted_map: None,
        log_full_at: None,
    };
    let pause = conn.pause.get_or_insert(Box::new(new));
    (pause.port, pause.received) = (port, received);
    cx.counters.recv_pauses += 1;
    if let Some(suppressed) = conn.throttle.admit(cx.now) {
        let ConnKey { local, remote, tos } = key;
        tracing::warn!(%local, %remote, tos, port, suppressed, "connection paused: a socket has no room for its next message");
    }
}

/// Tries every paused connection again.
pub(crate) fn resume_all(peers: &mut Peers, links: &mut Links, now: Time) {
    while let Some(id) = peers.paused.ids.pop() {
        peers[id].resume(now);
        let protocol = peers[id].protocol();
        for link in protocol.links() {
            links.find(protocol.transport(), link).map(|key| links.readable.add(key));
        }
        peers.pending.add(id);
    }
}

/// Nothing is left to read, or the link is gone.
#[inline]
pub(crate) fn end(sockets: &mut Sockets, conn: &mut Conn) {
    if let Some(map) = conn.pause.take().and_then(|pause| pause.lifted_map) {
        sockets.maps.replace(conn.key().remote, &map, |_, _| ());
    }
}

/// Stages the credit for what the transport has delivered, and keeps the heartbeat going. Commit
/// afterwards.
pub(crate) fn tend(tables: &mut Tables, txn: &mut Txn, cx: &Context, id: ConnId) {
    let Tables { sockets, peers, links } = tables;
    let (conn, protocol) = (&peers[id], peers[id].protocol());
    let link = protocol.primary().and_then(|link| links.find(protocol.transport(), link));
    let Some((link, pause)) = link.zip(conn.pause.as_deref()) else {
        return peers[id].pause.iter_mut().for_each(|pause| pause.due = None);
    };
    // RDMA takes no more than its send queue holds, and fails the link itself if that is stuck.
    let in_flight = links.in_flight(link);

    let (start, position) = (conn.log().start(), conn.cursor().position());
    let is_freed = pause.advanced_to.wrapping_sub(start) > position.wrapping_sub(start);
    let (mut at, mut through) = (if is_freed { start } else { pause.advanced_to }, 0);
    let delivered = conn.cursor().delivered(protocol, conn.log(), at, in_flight.unwrap_or(0));
    for (next, last) in delivered.map(|segment| (segment.next, segment.last)).collect::<Vec<_>>() {
        if txn.is_full() {
            break;
        }
        release::advance(sockets, peers, txn, id, Place { queue: Queue::Log, at }, Advance::Whole);
        (at, through) = (next, last);
    }

    let (received, has_more) = (peers[id].traffic.received.messages, at != peers[id].log().end());
    let Some(pause) = &mut peers[id].pause else { return };
    (pause.advanced_to, pause.due) = (at, has_more.then(|| cx.now + POLL_PERIOD));
    // Only while the socket is being read: without its congestion maps, the peer could be flooded.
    let is_full = through > 0
        && at.wrapping_sub(start) >= LOG_FULL
        && pause.log_full_at.replace(received) != Some(received);
    let is_paused = peers.paused.ids.contains(id);
    let protocol = peers.edit(id, txn).protocol;
    if is_full {
        protocol.handle_log_full_while_paused(through, cx.now);
    } else if let Some(in_flight) = in_flight.filter(|_| is_paused) {
        let probe = protocol.handle_paused_link(links[link].written, in_flight, cx.now);
        peers[id].owes_map |= probe;
    }
}
