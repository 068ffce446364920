//! The end of a socket's life: closed, lingering while its messages are delivered, and gone.

use std::net::SocketAddr;

use super::discard::Filter;
use super::{sending, services};
use crate::datapath::heuristics::placement;
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables, backpressure, commit, grants, pause};
use crate::sockets::Fault;
use crate::state::Txn;
use crate::table::SocketId;

/// Closes a socket if its application holds no descriptor any more. Returns whether it did.
pub(super) fn close_if_abandoned(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
) -> bool {
    let abandoned = tables.sockets[id].is_abandoned(&cx.folder);
    if abandoned {
        close(tables, txn, cx, id);
    }
    abandoned
}

pub(super) fn close_all_abandoned(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    let abandoned = tables.sockets.iter().filter(|(_, socket)| socket.is_abandoned(&cx.folder));
    for id in abandoned.map(|(id, _)| id).collect::<Vec<_>>() {
        // A service socket goes with the one that it serves.
        if tables.sockets.get(id).is_some() {
            close(tables, txn, cx, id);
        }
    }
}

/// Gives up on a client that has damaged its shared memory. What it sent before still goes.
pub(super) fn cut_off(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    fault: Fault,
) {
    let socket = &tables.sockets[id];
    if socket.is_cut_off() {
        return;
    }
    cx.counters.sockets_cut_off += 1;
    if let Some(suppressed) = cx.throttle.admit(cx.now) {
        let (bound, pid) = (socket.address.map(tracing::field::display), socket.pid());
        tracing::warn!(bound, pid, uid = socket.uid, suppressed, "cut a socket off: {fault}");
    }
    socket.abort();
    close(tables, txn, cx, id);
}

/// Frees the port and the receive ring. What the socket has sent lingers.
pub(super) fn close(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) {
    for service in tables.sockets[id].services.clone() {
        close(tables, txn, cx, service);
    }
    if tables.sockets[id].service.is_some() {
        // Its thread may still run, and then keeps the pages that it is reading.
        tables.sockets[id].abort();
        services::wind_up(tables, txn, cx, id);
    }
    let committed = commit(tables, txn, cx);
    let Tables { sockets, peers, links } = tables;
    placement::evict(sockets, links, id);
    // The port is about to be somebody else's, so it must not stay marked.
    sockets.stop_awaiting(id);
    grants::close_port(sockets, peers, id);
    backpressure::set_congested(&committed, sockets, peers, cx, id, false);
    cx.counters.recv_drop_unread += sockets.close(&committed, id, &cx.folder, cx.clock.uptime());
    // If this drain stops at its budget or for want of room, later turns carry on with it.
    sockets.watch(id, cx.now);
    let _ = sending::drain(tables, txn, cx, id, None);
    pause::resume_all(&mut tables.peers, &mut tables.links, cx.now);
    remove_if_finished(tables, txn, cx, id);
}

/// Removes a closed socket once its messages are acknowledged, or its time is up.
pub(super) fn remove_if_finished(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
) {
    let Some(socket) = tables.sockets.get(id).filter(|socket| !socket.is_open()) else { return };
    if socket.send.outstanding() != 0 || socket.has_unsent() {
        let lingered = cx.clock.uptime().abs_diff(socket.closed_at().unwrap_or_default());
        if lingered < cx.config.socket.linger {
            return;
        }
        let (bound, before) = (socket.address, cx.counters.send_drop_linger);
        sending::discard(tables, txn, cx, id, Filter { to: None, why: Why::Linger });
        if let Some(suppressed) = cx.throttle.admit(cx.now) {
            tracing::warn!(
                bound = bound.map(tracing::field::display),
                messages = cx.counters.send_drop_linger - before,
                suppressed,
                "socket.linger ran out: discarded the messages of a closed socket"
            );
        }
    }
    let committed = commit(tables, txn, cx);
    tables.sockets.remove(&committed, id, &cx.folder);
}

pub(super) fn note_abandoned_send(cx: &mut Context, bound: SocketAddr) {
    cx.counters.send_drop_linger += 1;
    if let Some(suppressed) = cx.throttle.admit(cx.now) {
        tracing::warn!(%bound, suppressed, "socket.linger ran out: discarded a message of a closed socket");
    }
}
