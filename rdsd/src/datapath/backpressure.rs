//! What happens when a socket is not read.
//!
//! First its port is marked in the congestion map, which every peer is sent, and senders stop.
//! Messages that were already on their way are still taken, up to a hard cap. Beyond that, the
//! connection that feeds the port is paused: its links are not read.

use std::net::IpAddr;

use rds_ipc::control::EventKind;
use rds_proto::{ConnKey, Time};

use super::{Context, Tables};
use crate::links::Links;
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::Committed;
use crate::table::{ConnId, SocketId};

/// One map from a peer can change every port. Subscribers hear of this many.
const EVENTS_PER_MAP: usize = 64;

/// Marks or clears a socket's port, according to what it holds.
#[inline]
pub(crate) fn review_port(
    committed: &Committed<'_>,
    tables: &mut Tables,
    cx: &mut Context,
    id: SocketId,
) {
    let Tables { sockets, peers, links } = tables;
    let (socket, grace) = (&sockets[id], &mut cx.heuristics.grace);
    let overfull = socket.page.is_overfull(socket.read_cursor());
    if !overfull {
        grace.cancel(id);
    }
    let overrun = cx.config.limits.receive_overrun;
    if !socket.congested
        && (sockets.users.is_over_memory(socket.uid)
            || overfull && grace.is_over(id, socket, peers, overrun, cx.now))
    {
        set_congested(committed, sockets, peers, cx, id, true);
        // The reader may have emptied the ring before it could see the mark.
        sockets.watch(id, cx.now);
    } else if (socket.congested || socket.awaited) && sockets.is_relieved(id) {
        let awaited = sockets.stop_awaiting(id);
        set_congested(committed, sockets, peers, cx, id, false);
        if awaited {
            resume_all(peers, links, cx.now);
        }
    }
}

pub(crate) fn set_congested(
    committed: &Committed<'_>,
    sockets: &mut Sockets,
    peers: &mut Peers,
    cx: &mut Context,
    id: SocketId,
    congested: bool,
) {
    let Some(bound) = sockets.set_congested(id, congested) else { return };
    cx.counters.cong_ports_marked += u64::from(congested);
    cx.hub.publish(EventKind::Congestion { address: bound.ip(), port: bound.port(), congested });
    peers.resend_map(bound.ip());
    sockets.announce_cleared(committed, cx.now);
}

/// Takes a peer's map, in wire format. An empty one clears every port. The senders that wait for
/// it are woken by the next commit.
pub(crate) fn take_map(sockets: &mut Sockets, cx: &Context, address: IpAddr, map: &[u8]) {
    let mut left = EVENTS_PER_MAP;
    sockets.maps.replace(address, map, |port, congested| {
        if left > 0 {
            left -= 1;
            cx.hub.publish(EventKind::Congestion { address, port, congested });
        }
    });
}

/// Stops reading a connection whose next message found no room.
pub(crate) fn pause(peers: &mut Peers, cx: &mut Context, id: ConnId) {
    peers.paused.add(id, cx.now);
    let conn = &mut peers[id];
    conn.set_paused(true, cx.now);
    // A retry that got nowhere is still the same pause.
    let received = conn.traffic.received.messages;
    if conn.paused_at.replace(received) != Some(received) {
        cx.counters.recv_pauses += 1;
        if let Some(suppressed) = conn.throttle.admit(cx.now) {
            let ConnKey { local, remote, tos } = conn.key();
            tracing::warn!(%local, %remote, tos, suppressed, "connection paused: a socket has no room for its next message");
        }
    }
}

/// Tries every paused connection again.
pub(crate) fn resume_all(peers: &mut Peers, links: &mut Links, now: Time) {
    while let Some(id) = peers.paused.ids.pop() {
        peers[id].set_paused(false, now);
        let protocol = peers[id].protocol();
        for link in protocol.links() {
            links.find(protocol.transport(), link).map(|key| links.readable.add(key));
        }
        peers.pending.add(id);
    }
}
