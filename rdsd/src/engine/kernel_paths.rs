//! The paths of a kernel that numbers them: opening all that it has, merging them into one, and
//! keeping its messages in order meanwhile.
//!
//! The kernel moves its sockets as soon as it takes a new count. Older messages may then be unread
//! on their old paths, so the new ones **hold their input** until those have passed a barrier.

use std::time::Duration;

use rds_proto::{DropReason, PathKey};

use super::routes::{self, Limit};
use super::{actions, teardown};
use crate::datapath::{Context, Tables};
use crate::peers::{LONGEST_HOLD, Merge};
use crate::state::Txn;
use crate::table::ConnId;

/// How long merged paths must have been silent before they are closed.
const LINGER: Duration = Duration::from_secs(1);

/// For the sweep, and a base whose kernel has several paths.
///
/// The kernel sends each congestion map on any path, so an old one can arrive last, and leave a port
/// marked for good. Only a new link makes it send another.
pub(super) fn review(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, base: ConnId) {
    let (conn, doubtful) =
        (tables.peers[base].key(), tables.peers[base].branching.take_doubtful_map(cx.now));
    let path = doubtful.filter(|_| tables.sockets.maps.ports(conn.remote) > 0);
    if let Some(id) = path.and_then(|path| tables.peers.find(PathKey { conn, path })) {
        let detail = "the kernel's last congestion map may be older than one on another path";
        let failure = DropReason::Reconfigured.with(detail);
        actions::tell(tables, txn, cx, id, |protocol, now| protocol.reset(failure, now));
    }
    // A merge waits for the other paths to be idle, which nothing announces.
    actions::tell(tables, txn, cx, base, |protocol, _| protocol.note_path_news());
}

/// Acts on a base's news.
pub(super) fn tend(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, base: ConnId) {
    let protocol = tables.peers[base].protocol();
    let (conn, count) = (protocol.key(), protocol.features().kernel_paths);
    if count == 0 || protocol.primary().is_none() {
        return;
    }
    if let Some(merge) = tables.peers[base].branching.merge {
        return go_on_merging(tables, txn, cx, base, merge);
    }
    if protocol.has_passed_barrier() {
        for id in tables.peers.other_paths(base) {
            tables.peers.edit(id, txn).protocol.set_holds_input(false);
        }
    }
    // The kernel queues messages on each path, and never asks to be dialled on any but path 0.
    let mut all_idle = true;
    for path in 1..count {
        let id = routes::wanted(tables, txn, cx, PathKey { conn, path }, Limit::Stretched);
        all_idle &= id.is_ok_and(|id| {
            tables.peers.pending.add(id);
            tables.peers[id].protocol().primary().is_some() && !tables.peers[id].has_messages()
        });
    }
    let protocol = tables.peers.edit(base, txn).protocol;
    if all_idle && protocol.has_wrong_path_count() && protocol.has_passed_barrier() {
        protocol.start_merge();
        go_on_merging(tables, txn, cx, base, Merge::Offered);
    }
}

fn go_on_merging(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, base: ConnId, step: Merge) {
    let Tables { sockets, peers, .. } = tables;
    let (paths, now) = (peers.other_paths(base), cx.now);
    let received = paths.iter().map(|&id| peers[id].traffic.received.messages).sum();
    let is_emptied = |&id: &ConnId| {
        peers[id].protocol().primary().is_none() || peers[id].protocol().has_passed_barrier()
    };
    // A sender that waits for a congested port has chosen its path already.
    let may_have_more = sockets.maps.ports(peers[base].key().local) > 0
        || paths.iter().any(|&id| peers[id].has_messages());
    let next = match step {
        Merge::Offered if peers[base].protocol().holds_input() => {
            for &id in &paths {
                peers.edit(id, txn).protocol.start_barrier();
                peers.pending.add(id);
            }
            Merge::Emptying { since: now }
        }
        Merge::Emptying { since } if paths.iter().all(is_emptied) || now - since > LONGEST_HOLD => {
            peers.edit(base, txn).protocol.set_holds_input(false);
            Merge::Lingering { since: now, received }
        }
        Merge::Lingering { received: before, .. } if before != received || may_have_more => {
            Merge::Lingering { since: now, received }
        }
        Merge::Lingering { since, .. } if now - since >= LINGER => {
            return finish_merge(tables, txn, cx, base);
        }
        unchanged => unchanged,
    };
    peers[base].branching.merge = Some(next);
    peers.edit(base, txn).protocol.note_path_news();
    peers.stalled.add(base, now);
}

fn finish_merge(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, base: ConnId) {
    let failure = DropReason::Reconfigured.with("the kernel's paths are now one");
    for id in tables.peers.other_paths(base) {
        teardown::forget(tables, txn, cx, id, &failure);
    }
    // Nothing has been written since, so the kernel still has one path.
    actions::tell(tables, txn, cx, base, |protocol, now| protocol.finish_merge(failure, now));
}
