//! Lanes over TCP: when one may dial, how an incoming link finds its lane, and what becomes of a
//! lane whose peer turns out to take none.

use rds_proto::transport::Greeting;
use rds_proto::{ConnKey, DropReason};

use super::routes::{self, Limit};
use super::{actions, connections, drops, teardown};
use crate::datapath::{Context, Tables, commit, commit_if_full};
use crate::links::Link;
use crate::peers::Stuck;
use crate::state::Txn;
use crate::table::{ConnId, LinkKey};

/// Has a lane that is down follow lane 0. It may be gone afterwards.
pub(super) fn tend(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let lane = tables.peers[id].protocol();
    if !lane.is_tcp_lane() || lane.primary().is_some() {
        return;
    }
    let key = ConnKey { tos: 0, ..lane.key() };
    let base = match tables.peers[id].has_messages() {
        true => routes::wanted(tables, txn, cx, key, Limit::Stretched).ok(),
        false => tables.peers.find(key),
    };
    let up = base.filter(|&base| tables.peers[base].protocol().primary().is_some());
    let takes_lanes = up.and_then(|base| tables.peers[base].protocol().takes_lanes());
    tables.peers.edit(id, txn).protocol.set_base_lane_ready(takes_lanes == Some(true), cx.now);
    match up {
        Some(base) if takes_lanes == Some(false) => merge(tables, txn, cx, id, base),
        None if base.is_none() && tables.peers[id].has_messages() => {
            tables.peers.stalled.add(id, cx.now)
        }
        _ => {}
    }
}

/// Moves a lane's messages to lane 0, and removes it.
fn merge(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, lane: ConnId, base: ConnId) {
    commit(tables, txn, cx);
    while let Some([mut from, mut to]) = tables.peers.edit_both([lane, base], txn) {
        match to.take_from(&mut from, txn) {
            Ok(()) => commit_if_full(tables, txn, cx),
            Err(Stuck::Empty) => break,
            Err(_) => return tables.peers.stalled.add(lane, cx.now),
        }
    }
    teardown::destroy(
        tables,
        txn,
        cx,
        lane,
        &DropReason::ConnDestroy.with("the peer takes no lanes"),
    );
}

/// Takes an incoming link from lane 0, and gives it to the lane that its greeting names.
pub(super) fn hand_over(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    row: LinkKey,
    tos: u8,
) {
    let Link { kind, id: link, conn: base, .. } = tables.links[row];
    let key = ConnKey { tos, ..tables.peers[base].key() };
    let lane = routes::for_link(tables, txn, cx, kind, key);
    // Making room for the lane may have removed lane 0, with its links.
    if tables.links.get(row).is_none() {
        return;
    }
    tables.peers.edit(base, txn).protocol.hand_over(link, cx.now);
    match lane {
        Ok(lane) => {
            tables.links.move_to_lane(row, lane, tos);
            tables.links.readable.add(row);
            let stopping = cx.stopping;
            actions::tell(tables, txn, cx, lane, |protocol, now| {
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
            drops::note_refused_link(&mut tables.links.listeners, cx, key, why);
        }
    }
}
