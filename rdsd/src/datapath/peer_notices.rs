//! Telling the sockets that asked when a peer goes down, comes back, or has lost its state.
//!
//! A peer is down when none of the lanes to it is up.

use std::time::Duration;

use rds_ipc::shm::record::Incoming;

use super::{Context, Tables, deliver};
use crate::state::{Note, Staging, Txn};
use crate::table::{ConnId, SocketId};

/// A drop that is mended sooner than this is not worth a notice.
const SHORTEST_OUTAGE: Duration = Duration::from_millis(500);

/// Stages a notice for each watcher of a connection's peer that believes something else of it.
pub(crate) fn review(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) -> Staging {
    let Tables { sockets, peers, links } = tables;
    let key = peers[id].key();
    let lanes = || peers.lanes(key).map(|lane| &peers[lane]);
    let up = lanes().any(|lane| lane.protocol().primary().is_some() || lane.is_same_host());
    let since = || lanes().map(|lane| lane.outage_since()).max().flatten();
    let down = !up && since().is_some_and(|since| cx.now - since >= SHORTEST_OUTAGE);
    if !(up || down) || cx.stopping {
        return Staging::Done;
    }
    let mistaken = sockets.watchers.of(key).filter(|&(_, told_down)| told_down != down);
    let (kind, mut all_told) = (if down { Incoming::PEER_DOWN } else { Incoming::PEER_UP }, true);
    for socket in mistaken.map(|(socket, _)| socket).collect::<Vec<_>>() {
        if txn.is_full() {
            // Starting again would try the same full sockets for ever. The next sweep goes on.
            return if all_told { Staging::JournalFull } else { Staging::Done };
        }
        // For the next daemon, which then owes the notice that the peer is back.
        lanes().for_each(|lane| lane.log().set_note(Note::ReportedDown, true));
        let told = deliver::notice(sockets, links, txn, cx, socket, (kind, (key.remote, 0).into()));
        sockets.watchers.set_told_down(key, socket, if told { down } else { !down });
        all_told &= told;
    }
    // Not before the notices are stored.
    if up && all_told && txn.is_empty() {
        lanes().for_each(|lane| lane.log().set_note(Note::ReportedDown, false));
    }
    Staging::Done
}

/// Stages the notice that a connection's peer has lost its state, for one watcher.
pub(crate) fn lost_state(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    socket: SocketId,
) {
    let Tables { sockets, peers, links } = tables;
    let what = (Incoming::PEER_LOST_STATE, (peers[id].key().remote, 0).into());
    deliver::notice(sockets, links, txn, cx, socket, what);
}
