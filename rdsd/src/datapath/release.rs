//! Out of a log: segments that the peer has acknowledged, and those that will not be sent after
//! all. Either way their sender gets the credit back.

use rds_ipc::shm::record::Incoming;

use super::completion::{self, Ended};
use super::{Context, Tables, deliver};
use crate::counters::Counters;
use crate::peers::{Peers, Place, Queue};
use crate::sockets::{Charge, Sockets};
use crate::state::{Advance, Staging, Txn};
use crate::table::ConnId;

/// Why messages are discarded. Each reason has its counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    Cancelled,
    Expired,
    Linger,
    Unreachable,
    /// An operation that a transport has done to a kernel's memory, and that has no message.
    Performed,
    /// An operation that has failed, or that the peer cannot take.
    Failed,
}

impl Why {
    pub(crate) fn counter(self, counters: &mut Counters) -> &mut u64 {
        match self {
            Self::Cancelled => &mut counters.send_cancelled,
            Self::Expired => &mut counters.send_expired,
            Self::Linger => &mut counters.send_drop_linger,
            Self::Unreachable => &mut counters.send_drop_unreachable,
            Self::Performed => &mut counters.send_acknowledged,
            Self::Failed => &mut counters.send_drop_operation,
        }
    }

    /// The kind of completion for a message that may have been `written` to a link.
    pub(super) fn completion(self, written: bool) -> u16 {
        match self {
            Self::Cancelled | Self::Linger => Incoming::SEND_CANCELLED,
            Self::Expired if written => Incoming::SEND_EXPIRED_IN_DOUBT,
            Self::Expired => Incoming::SEND_EXPIRED,
            Self::Unreachable | Self::Failed => Incoming::SEND_UNREACHABLE,
            Self::Performed => Incoming::SEND_ACKNOWLEDGED,
        }
    }
}

/// Stages the freeing of the oldest segments, as far as they are acknowledged or cancelled.
#[inline]
pub(crate) fn finished(
    Tables { sockets, peers, links }: &mut Tables,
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
            let charge = Charge { slot: origin.slot, bytes: freed.charge, advance: freed.advance };
            sockets.credit(socket, txn, charge, cx.now);
            if let completion @ Some(_) = freed.completion {
                let to = (conn.protocol.key().remote, origin.port).into();
                let (count, kind) = (freed.count, Incoming::SEND_ACKNOWLEDGED);
                let ended = Ended { completion, count, to, kind, operation: freed.operation };
                completion::report(sockets, links, txn, cx, socket, ended);
            }
        }
        if txn.is_full() {
            return Staging::JournalFull;
        }
    }
    Staging::Done
}

/// Stages the return of a segment's credit, or part of it, while the segment stays where it is.
/// Commit before anything else is done with it.
pub(super) fn advance(
    sockets: &mut Sockets,
    peers: &mut Peers,
    txn: &mut Txn,
    id: ConnId,
    place: Place,
    to: Advance,
) {
    let Some(segment) = peers[id].segment(place) else { return };
    let (bytes, advance) = (segment.charge(), segment.terms().advance);
    if let Some(origin) = segment.origin().filter(|_| advance < to)
        && let Some(socket) = sockets.numbered(origin.socket)
        && let Some(file) = peers.edit(id, txn).queue(place.queue, txn)
    {
        file.advance(place.at, to);
        txn.add_word();
        sockets.advance(socket, txn, Charge { slot: origin.slot, bytes, advance }, to);
    }
}

/// Stages a tombstone on a segment. One that is partly written is still finished.
pub(crate) fn discard(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    place: Place,
    why: Why,
) {
    let Tables { sockets, peers, links } = tables;
    let Some(segment) = peers[id].segment(place) else { return };
    let (Some(origin), count, terms) = (segment.origin(), segment.count(), segment.terms()) else {
        return;
    };
    let charge = Charge { slot: origin.slot, bytes: segment.charge(), advance: terms.advance };
    let (first, size, has_left) =
        (segment.first(), segment.frames.len(), peers[id].has_left(place, &segment));

    let mut conn = peers.edit(id, txn);
    conn.queue(place.queue, txn).into_iter().for_each(|file| file.cancel(place.at));
    txn.add_word();
    if place.queue == Queue::Log && !has_left && !origin.is_answer() {
        conn.protocol.refund_room(origin.port, first, size);
    }
    conn.backlogs.set_due(origin.port);
    let Some(socket) = sockets.numbered(origin.socket) else { return };
    *why.counter(&mut cx.counters) += count;
    sockets.credit(socket, txn, charge, cx.now);
    let to = (conn.protocol.key().remote, origin.port).into();
    let (completion, kind) = (terms.completion, why.completion(terms.stamped));
    let ended = Ended { completion, count, to, kind, operation: terms.operation };
    completion::report(sockets, links, txn, cx, socket, ended);
    let kind = match why {
        Why::Unreachable => Incoming::UNDELIVERED,
        Why::Expired if terms.stamped => Incoming::EXPIRED_IN_DOUBT,
        Why::Expired => Incoming::EXPIRED,
        Why::Cancelled | Why::Linger | Why::Performed | Why::Failed => return,
    };
    (0..count).for_each(|_| deliver::report(sockets, links, txn, cx, socket, (kind, to)));
}
