//! The half of a turn that goes from sockets to links.

use super::{actions, closing, discard, sending, tending};
use crate::counters::Counters;
use crate::datapath::{Context, Tables, backpressure, commit, commit_if_full, loopback, transmit};
use crate::state::Txn;
use crate::table::{ConnId, SocketId};

/// After about this many bytes from all sockets together, the links have their turn.
const DRAIN_PER_TURN: u64 = 8 << 20;

/// Looks at each watched socket once.
#[inline]
pub(super) fn serve_sockets(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    let drained = |counters: &Counters| counters.send_bytes + 64 * counters.send_messages;
    let enough = drained(&cx.counters) + DRAIN_PER_TURN;
    for _ in 0..tables.sockets.watched().len() {
        let Some(id) = tables.sockets.pop_watched() else { break };
        if !cx.heuristics.coalescer.is_resting(id) && tables.sockets.inspect(id, cx.now) {
            serve_socket(tables, txn, cx, id);
            if drained(&cx.counters) > enough {
                break;
            }
        }
    }
}

fn serve_socket(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) {
    let committed = commit(tables, txn, cx);
    tables.sockets.serve_requests(&committed, id, cx.now);
    tables.sockets.register_waiter(&committed, id, cx.now);
    if tables.sockets[id].congested || tables.sockets[id].awaited {
        backpressure::review_port(&committed, tables, cx, id);
    }
    tables.sockets.unblock_if_room(&committed, id, cx.now);
    if !tables.sockets.is_stalled(id)
        && let Err(fault) = sending::drain(tables, txn, cx, id, None)
    {
        closing::cut_off(tables, txn, cx, id, fault);
    }
}

/// Gives each pending connection one write.
///
/// All of them free what is acknowledged before any of them writes. One commit then covers the lot,
/// and a sender with many peers is woken once.
#[inline]
pub(super) fn serve_connections(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    if tables.peers.pending.is_empty() {
        return;
    }
    let batch = tables.peers.take_pending();
    for &id in &batch {
        actions::run(tables, txn, cx, id);
        if tables.peers.contains(id) && tables.peers[id].needs_tending() {
            tending::tend(tables, txn, cx, id);
        }
        if tables.peers.contains(id) {
            if tables.peers[id].is_same_host() {
                loopback::deliver_log(tables, txn, cx, id);
            }
            discard::free_finished(tables, txn, cx, id);
        }
        commit_if_full(tables, txn, cx);
    }
    let mut written = 0;
    for &id in &batch {
        if tables.peers.contains(id) {
            written += usize::from(write(tables, txn, cx, id));
            tables.peers.schedule(id, cx.now);
        }
    }
    tables.peers.recycle(batch);
    commit(tables, txn, cx);
    cx.now = cx.heuristics.coalescer.after_pass(written, cx.now, &*cx.clock);
}

/// Returns whether it finished any segment of the log.
#[inline]
fn write(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) -> bool {
    let Tables { sockets, peers, links } = tables;
    let before = peers[id].cursor().position();
    let Some(write) = transmit::prepare(sockets, peers, links, txn, cx, id) else { return false };
    let committed = commit(tables, txn, cx);
    let Tables { peers, links, .. } = tables;
    if let Err((link, failure)) = transmit::write(&committed, peers, links, cx, write) {
        peers.edit(id, txn).protocol.handle_link_failed(link, failure, cx.now);
        peers.pending.add(id);
    }
    peers[id].cursor().position() != before
}

/// Takes in what the applications have done, so that a report or a check sees it.
pub(super) fn catch_up(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    closing::close_all_abandoned(tables, txn, cx);
    serve_sockets(tables, txn, cx);
    serve_connections(tables, txn, cx);
    commit(tables, txn, cx);
}
