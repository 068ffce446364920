//! Taking messages out of a log or a backlog unsent. Each is counted, and its sender gets the credit back.

use std::net::SocketAddr;

use crate::datapath::release::{self, Why};
use crate::datapath::{Context, Tables, commit, commit_if_full};
use crate::peers::Place;
use crate::state::{Origin, Staging, Txn};
use crate::table::ConnId;

/// Which of a socket's messages to discard, and why.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    /// Those to one destination, or all.
    pub(super) to: Option<SocketAddr>,
    pub(super) why: Why,
}

impl Filter {
    pub(super) fn matches(&self, destination: SocketAddr) -> bool {
        self.to.is_none_or(|to| to == destination)
    }
}

/// Discards the segments of a connection that are `chosen`.
pub(super) fn segments(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    why: Why,
    chosen: impl Fn(Origin) -> bool,
) {
    commit(tables, txn, cx);
    let found = tables.peers[id].segments().filter(|(_, s)| s.origin().is_some_and(&chosen));
    let found = found.map(|(place, _)| place).collect();
    places(tables, txn, cx, id, why, found);
}

/// Discards the segments at these places. Nothing may be staged.
pub(super) fn places(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    why: Why,
    places: Vec<Place>,
) {
    if places.is_empty() {
        return;
    }
    for &place in &places {
        release::discard(tables, txn, cx, id, place, why);
        commit_if_full(tables, txn, cx);
    }
    // A tombstone shows only once it is committed.
    commit(tables, txn, cx);
    free_finished(tables, txn, cx, id);
    commit(tables, txn, cx);
    for same_file in places.chunk_by(|one, other| one.queue == other.queue) {
        tables.peers.edit(id, txn).compact_if_mostly_cancelled(same_file[0].queue, txn);
        commit(tables, txn, cx);
    }
}

/// Stages the freeing of all the oldest segments that are acknowledged or cancelled.
#[inline]
pub(super) fn free_finished(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    while release::finished(tables, txn, cx, id) != Staging::Done {
        commit(tables, txn, cx);
    }
}
