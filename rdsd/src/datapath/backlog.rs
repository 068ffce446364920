//! The sender's side of flow control: from a backlog into the log, as the peer grants room.

use rds_proto::grants::MAX_NEED;

use super::{Context, Tables, release};
use crate::peers::{Peers, Place, Stuck};
use crate::state::{Advance, Committed, Segment, Txn};
use crate::table::ConnId;

/// Bytes that one backlog moves in one turn.
const BUDGET: usize = 512 << 10;

/// Stages as much of a port's backlog as there is room for, and asks for more. Nothing may have been
/// added to the backlog since the last commit.
pub(crate) fn promote(peers: &mut Peers, txn: &mut Txn, cx: &Context, id: ConnId, port: u16) {
    let (mut conn, mut moved) = (peers.edit(id, txn), 0);
    let stuck = loop {
        if moved > BUDGET || txn.is_full() {
            return conn.backlogs.set_due(port);
        }
        match conn.promote(port, txn) {
            Ok(size) => moved += size,
            Err(stuck) => break stuck,
        }
    };
    match stuck {
        Stuck::Empty => {}
        Stuck::LogFull => peers.stalled.add(id, cx.now),
        Stuck::NoGrant if !peers[id].protocol().may_ask_for_room(port) => {}
        Stuck::NoGrant => {
            // Whole segments, so that all of the grant can be used.
            let live = peers[id].backlog(port).filter(|(_, segment)| segment.origin().is_some());
            let sums = live.scan(0, |sum, (_, segment)| {
                *sum += segment.frames.len();
                Some(*sum)
            });
            // An operation can be longer than that by itself.
            let wanted = sums.enumerate().take_while(|&(index, sum)| index == 0 || sum <= MAX_NEED);
            let need = wanted.last().map_or(MAX_NEED, |(_, sum)| sum);
            peers.edit(id, txn).protocol.ask_for_room(port, need);
        }
    }
}

/// Gives up a backlog's empty files. With the last one, its port is no longer held marked.
pub(crate) fn drop_empty(
    committed: &Committed<'_>,
    tables: &mut Tables,
    cx: &Context,
    id: ConnId,
    port: u16,
) {
    let Tables { sockets, peers, .. } = tables;
    let remote = peers[id].key().remote;
    if peers[id].drop_empty_backlog(committed, port, &cx.folder) && sockets.maps.unpin(remote, port)
    {
        sockets.announce_cleared(committed, cx.now);
        if peers[id].is_same_host() {
            peers.resend_map(remote);
        }
    }
}

/// If a backlog waits for a port that has become congested: pins the port, and returns the segments
/// to [`advance`]. They must not keep their senders from the other ports of that address.
pub(crate) fn pin_if_congested(
    tables: &mut Tables,
    txn: &mut Txn,
    id: ConnId,
    port: u16,
) -> Vec<Place> {
    let Tables { sockets, peers, .. } = tables;
    let (conn, remote) = (&peers[id], peers[id].key().remote);
    if !conn.backlogs().has(port)
        || conn.backlogs().is_pinned(port)
        || !sockets.maps.is_congested(remote, port)
    {
        return Vec::new();
    }
    sockets.maps.pin(remote, port);
    peers.edit(id, txn).backlogs.pin(port);
    peers[id].backlog(port).map(|(place, _)| place).collect()
}

/// After a restart: pins again the ports whose backlogs have had their advance.
pub(crate) fn recall_pins(tables: &mut Tables, txn: &mut Txn, id: ConnId) {
    let Tables { sockets, peers, .. } = tables;
    for port in peers[id].backlogs().ports().collect::<Vec<_>>() {
        // An operation has an advance from the start, and so shows nothing.
        let is_message = |it: &Segment<'_>| it.origin().is_some() && !it.terms().operation;
        let messages = peers[id].backlog(port).map(|(_, segment)| segment).filter(is_message);
        let advanced = messages.map(|segment| segment.terms().advance != Advance::None);
        if advanced.reduce(|all, next| all && next) == Some(true) {
            sockets.maps.pin(peers[id].key().remote, port);
            peers.edit(id, txn).backlogs.pin(port);
        }
    }
}

pub(crate) fn advance(tables: &mut Tables, txn: &mut Txn, id: ConnId, place: Place) {
    release::advance(&mut tables.sockets, &mut tables.peers, txn, id, place, Advance::Slot);
}
