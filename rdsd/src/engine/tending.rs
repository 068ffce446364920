//! What a connection needs now and then before its log is written: grants, backlogs, deadlines, a
//! pause, its other paths, or a reason to dial.

use super::{actions, choice, discard, kernel_paths, lanes, operations};
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables, backlog, commit, commit_if_full, expiry, grants, pause};
use crate::state::Txn;
use crate::table::ConnId;

/// The connection may be gone afterwards.
#[inline(never)]
pub(super) fn tend(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let conn = &mut tables.peers[id];
    if conn.protocol().is_dormant() && conn.has_messages() {
        conn.expires = None;
        tables.peers.edit(id, txn).protocol.want(cx.now);
    }
    grants::take_events(&mut tables.sockets, &mut tables.peers, txn, cx, id);
    if tables.peers[id].backlogs().has_due() {
        serve_backlogs(tables, txn, cx, id);
    }
    if tables.peers[id].expiry.earliest.is_some() {
        discard_expired(tables, txn, cx, id);
    }
    if tables.peers[id].unvetted {
        operations::vet(tables, txn, cx, id, false);
    }
    if tables.peers[id].pause.is_some() {
        commit(tables, txn, cx);
        pause::tend(tables, txn, cx, id);
        commit(tables, txn, cx);
    }
    // On one host, a request is answered in the next pass.
    if tables.peers[id].protocol().has_grant_events() {
        tables.peers.pending.add(id);
    }
    if tables.peers[id].protocol().has_path_news() {
        tables.peers.edit(id, txn).protocol.take_path_news();
        tables.peers[id].store_features();
        if tables.peers.base_of(id) == Some(id) {
            kernel_paths::tend(tables, txn, cx, id);
            choice::review_fanout(tables, cx, id);
            lanes::serve_dial_requests(tables, txn, cx, id);
        }
    }
    if tables.peers.contains(id) {
        lanes::tend(tables, txn, cx, id);
    }
    actions::run(tables, txn, cx, id);
}

/// Freeing segments brings others within reach of the next write, so this goes on until none of
/// those has expired.
fn discard_expired(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    loop {
        commit(tables, txn, cx);
        discard::free_finished(tables, txn, cx, id);
        commit(tables, txn, cx);
        let expired = expiry::find(&mut tables.peers[id], cx);
        if expired.is_empty() {
            return;
        }
        discard::places(tables, txn, cx, id, Why::Expired, expired);
    }
}

fn serve_backlogs(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    for port in tables.peers.edit(id, txn).backlogs.take_due() {
        commit(tables, txn, cx);
        backlog::promote(&mut tables.peers, txn, cx, id, port);
        let committed = commit(tables, txn, cx);
        backlog::drop_empty(&committed, tables, cx, id, port);
        for place in backlog::pin_if_congested(tables, txn, id, port) {
            backlog::advance(tables, txn, id, place);
            commit_if_full(tables, txn, cx);
        }
    }
    commit(tables, txn, cx);
}
