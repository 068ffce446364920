//! Ending connections on purpose: for a moment, for good, or because the daemon is stopping.

use rds_proto::{ConnKey, Failure, TransportKind};

use super::connections::{self, Sequences};
use super::{actions, discard};
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables};
use crate::state::Txn;
use crate::table::ConnId;

/// Drops the connections that `cause` gives a failure for, and returns how many. They reconnect.
pub(super) fn reset(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    cause: impl Fn(ConnKey, TransportKind) -> Option<Failure>,
) -> u32 {
    let all = tables.peers.iter().map(|(id, conn)| (id, conn.protocol()));
    let chosen: Vec<_> =
        all.filter_map(|(id, conn)| Some((id, cause(conn.key(), conn.transport())?))).collect();
    let count = chosen.len() as u32;
    for (id, failure) in chosen {
        actions::tell(tables, txn, cx, id, |protocol, now| protocol.reset(failure, now));
    }
    count
}

/// Closes a connection's links, discards what it has queued, and removes it.
pub(super) fn destroy(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    failure: &Failure,
) {
    if close_links(tables, txn, cx, id, failure) {
        discard::segments(tables, txn, cx, id, Why::Unreachable, |_| true);
        connections::remove(tables, txn, cx, id, Sequences::Lost);
    }
}

/// Removes a connection that has no messages, and keeps its sequence numbers.
pub(super) fn forget(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    failure: &Failure,
) {
    if close_links(tables, txn, cx, id, failure) {
        // A kernel's last frames may have been pings, whose answers are now in the log.
        discard::segments(tables, txn, cx, id, Why::Unreachable, |_| true);
        connections::remove(tables, txn, cx, id, Sequences::Kept);
    }
    cx.counters.conn_forgotten += 1;
}

/// Returns whether the connection still exists.
pub(super) fn close_links(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    failure: &Failure,
) -> bool {
    actions::tell(tables, txn, cx, id, |protocol, now| {
        protocol.shut_down(failure.clone(), now);
        // There is no time for an orderly close.
        for link in protocol.links().collect::<Vec<_>>() {
            protocol.handle_link_failed(link, failure.clone(), now);
        }
    });
    tables.peers.contains(id)
}

/// Stops listening, and starts to close every link in good order.
pub(super) fn stop(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    cx.stopping = true;
    tables.links.unlisten_all();
    for id in tables.peers.select(|_| true) {
        actions::tell(tables, txn, cx, id, |protocol, now| {
            protocol.shut_down(connections::stopping(), now);
        });
    }
}
