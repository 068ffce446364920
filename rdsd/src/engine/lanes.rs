//! Branches, which are the lanes and paths over TCP beside the base: when one may dial, how an
//! incoming link finds its branch, and what becomes of one that is not wanted after all.

use std::time::Duration;

use rds_proto::connection::{Connection, Fanout};
use rds_proto::transport::Greeting;
use rds_proto::{DropReason, PathKey};

use super::routes::{self, Limit};
use super::{actions, choice, connections, drops, teardown};
use crate::datapath::{Context, Tables, commit, commit_if_full};
use crate::links::Link;
use crate::peers::Stuck;
use crate::state::Txn;
use crate::table::{ConnId, LinkKey};

/// A peer that has dialled a surplus path gets this long to use it.
const SURPLUS_GRACE: Duration = Duration::from_secs(1);

/// Has the branches dial that a base's peer has asked for, as it cannot dial them itself.
pub(super) fn serve_dial_requests(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    base: ConnId,
) {
    // Making room for a branch may remove the base.
    while tables.peers.contains(base)
        && let Some(key) = tables.peers.edit(base, txn).protocol.poll_dial_request()
    {
        // A refusal has been logged, and the peer asks again.
        if let Ok(branch) = routes::wanted(tables, txn, cx, key, Limit::Strict) {
            actions::tell(tables, txn, cx, branch, |protocol, _| protocol.handle_dial_request());
        }
    }
}

/// Has a branch that is down follow the base. It may be gone afterwards.
pub(super) fn tend(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let branch = tables.peers[id].protocol();
    if !branch.is_branch() || branch.primary().is_some() {
        return;
    }
    let (key, has_messages) = (branch.path_key(), tables.peers[id].has_messages());
    let base = match has_messages {
        true => routes::wanted(tables, txn, cx, key.base(), Limit::Stretched).ok(),
        false => tables.peers.find(key.base()),
    };
    let Some(base) = base else {
        tables.peers.edit(id, txn).protocol.set_base_lane_ready(false, cx.now);
        if has_messages {
            tables.peers.stalled.add(id, cx.now);
        }
        return;
    };
    let features = tables.peers[base].protocol().features();
    tables.peers.edit(id, txn).protocol.set_features(features, cx.now);
    if tables.peers.edit(id, txn).protocol.take_dial_request_due() {
        tables.peers.edit(base, txn).protocol.request_dial(key);
        tables.peers.pending.add(base);
    }
    let is_needed = has_messages || tables.peers[id].protocol().is_asked_to_dial();

    let (peers, fanout) = (&tables.peers, tables.peers[base].protocol().fanout());
    let is_up = |id: ConnId| peers[id].protocol().primary().is_some();
    let is_taken = fanout.map(|fanout| is_taken(peers[id].protocol(), fanout));
    let ready = is_taken == Some(true)
        && match key.path {
            0 => is_up(base),
            _ if features.numbers_paths => peers[base].lets_kernel_paths_dial(),
            // Any link shows that the peer is still that rdsd.
            _ => peers.lanes(key.conn).any(is_up) && (is_needed || !is_surplus(tables, id)),
        };
    let is_refused = is_taken == Some(false) && is_up(base) && !has_incoming_link(tables, id);
    tables.peers.edit(id, txn).protocol.set_base_lane_ready(ready, cx.now);
    if is_refused {
        merge(tables, txn, cx, id, base);
    }
}

/// A path that has carried messages keeps them if it can, as only its own sequences tell which of
/// them the peer has.
fn is_taken(branch: &Connection, fanout: Fanout) -> bool {
    let PathKey { conn, path } = branch.path_key();
    let has_carried = branch.durable().synchronised || branch.is_asked_to_dial();
    let paths = if has_carried { fanout.open_paths } else { fanout.paths };
    (conn.tos == 0 || fanout.lanes) && (path < paths || is_kernel_path(branch, fanout))
}

fn is_kernel_path(branch: &Connection, fanout: Fanout) -> bool {
    branch.features().numbers_paths && branch.path_key().path < fanout.open_paths
}

fn has_incoming_link(tables: &Tables, id: ConnId) -> bool {
    let protocol = tables.peers[id].protocol();
    let mut rows =
        protocol.links().filter_map(|link| tables.links.find(protocol.transport(), link));
    rows.any(|row| tables.links[row].in_handshake)
}

/// Whether it is a path to an rdsd, beyond those that new messages take.
fn is_surplus(tables: &Tables, id: ConnId) -> bool {
    let base = tables.peers.base_of(id).map(|base| tables.peers[base].protocol());
    let fanout = base.filter(|base| !base.features().numbers_paths).and_then(Connection::fanout);
    fanout.is_some_and(|fanout| tables.peers[id].path_key().path >= fanout.paths)
}

/// For the sweep: closes a surplus path once neither side has used it since the last call.
pub(super) fn close_if_surplus(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let conn = &mut tables.peers[id];
    let received = conn.traffic.received.messages;
    let is_quiet = std::mem::replace(&mut conn.branching.received_at_sweep, received) == received
        && !conn.has_messages()
        && conn.accounts.is_empty()
        && conn.protocol().connected_at().is_none_or(|at| cx.now - at >= SURPLUS_GRACE);
    if is_quiet && is_surplus(tables, id) {
        let failure = DropReason::Reconfigured.with("there are fewer paths now");
        teardown::forget(tables, txn, cx, id, &failure);
    }
}

/// Moves a branch's messages to the base, and removes it.
fn merge(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, branch: ConnId, base: ConnId) {
    commit(tables, txn, cx);
    while let Some([mut from, mut to]) = tables.peers.edit_both([branch, base], txn) {
        match to.take_from(&mut from, txn) {
            Ok(()) => commit_if_full(tables, txn, cx),
            Err(Stuck::Empty) => break,
            Err(_) => return tables.peers.stalled.add(branch, cx.now),
        }
    }
    let failure = DropReason::ConnDestroy.with("the peer does not take this lane or path");
    teardown::destroy(tables, txn, cx, branch, &failure);
    choice::choose_again(tables, cx, tables.peers[base].key());
}

/// Takes an incoming link from the base, and gives it to the branch that its greeting names.
pub(super) fn hand_over(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    row: LinkKey,
    key: PathKey,
) {
    let Link { kind, id: link, conn: base, .. } = tables.links[row];
    let branch = routes::for_link(tables, txn, cx, kind, key);
    // Making room for the branch may have removed the base, with its links.
    if tables.links.get(row).is_none() {
        return;
    }
    tables.peers.edit(base, txn).protocol.hand_over(link, cx.now);
    match branch {
        Ok(branch) => {
            tables.links.move_to_branch(row, branch, key);
            tables.links.readable.add(row);
            let stopping = cx.stopping;
            actions::tell(tables, txn, cx, branch, |protocol, now| {
                if stopping {
                    protocol.shut_down(connections::stopping(), now);
                }
                protocol.handle_incoming(link, now);
                protocol.handle_established(link, Greeting::Rdsd, now);
            });
        }
        Err(why) => {
            let committed = commit(tables, txn, cx);
            actions::close_link(&committed, tables, base, link);
            drops::note_refused_link(&mut tables.links.listeners, cx, key.conn, why);
        }
    }
}
