//! Out of a log: segments that the peer has acknowledged, and those that will not be sent after
//! all. Either way their sender gets the credit back.

use super::{Context, Tables, deliver};
use crate::counters::Counters;
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::{Staging, Txn};
use crate::table::ConnId;

/// Why messages are discarded. Each reason has its counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    Cancelled,
    Linger,
    Unreachable,
}

impl Why {
    pub(crate) fn counter(self, counters: &mut Counters) -> &mut u64 {
        match self {
            Self::Cancelled => &mut counters.send_cancelled,
            Self::Linger => &mut counters.send_drop_linger,
            Self::Unreachable => &mut counters.send_drop_unreachable,
        }
    }
}

/// Stages the freeing of the oldest segments, as far as they are acknowledged or cancelled.
#[inline]
pub(crate) fn finished(
    sockets: &mut Sockets,
    peers: &mut Peers,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
) -> Staging {
    if !peers[id].can_release() {
        return Staging::Done;
    }
    let mut conn = peers.edit(id, txn);
    while let Some(freed) = conn.release_oldest() {
        if let Some(origin) = freed.origin
            && let Some(socket) = sockets.numbered(origin.socket)
        {
            cx.counters.send_acknowledged += freed.count;
            sockets.credit(socket, txn, origin.slot, freed.charge, cx.now);
        }
        if txn.is_full() {
            return Staging::JournalFull;
        }
    }
    Staging::Done
}

/// Stages a tombstone on the segment at a position. One that is partly written is still finished.
pub(crate) fn discard(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    at: u32,
    why: Why,
) {
    let Tables { sockets, peers, links } = tables;
    let conn = peers.edit(id, txn);
    let Some(segment) = conn.log.segment(at) else { return };
    let (Some(origin), count, charge) = (segment.origin(), segment.count(), segment.charge())
    else {
        return;
    };
    conn.log.cancel(at);
    txn.add_word();
    let Some(socket) = sockets.numbered(origin.socket) else { return };
    *why.counter(&mut cx.counters) += count;
    sockets.credit(socket, txn, origin.slot, charge, cx.now);
    if why == Why::Unreachable {
        let to = (conn.protocol.key().remote, origin.port).into();
        (0..count).for_each(|_| deliver::notice(sockets, links, txn, cx, socket, to));
    }
}
