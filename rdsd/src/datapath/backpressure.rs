//! What happens when a socket is not read.
//!
//! First its port is marked in the congestion map, which every peer is sent, and senders stop.
//! Messages that they had sent by then are still taken, up to a hard cap. Beyond that a peer gets
//! no more [`grants`], or if it takes none, its connection gets a [`pause`].

use std::net::IpAddr;

use rds_ipc::control::EventKind;

use super::{Context, Tables, grants, pause};
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::Committed;
use crate::table::SocketId;

/// One map from a peer can change every port. Subscribers hear of this many.
const EVENTS_PER_MAP: usize = 64;

/// Marks or clears a socket's port, according to what it holds, and grants the room that it has.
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
            pause::resume_all(peers, links, cx.now);
        }
    }
    if sockets[id].receive.ledger.has_waiters() {
        grants::serve_port(sockets, peers, id, cx.now);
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
