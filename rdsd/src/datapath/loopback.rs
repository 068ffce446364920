//! A connection between two addresses of this daemon: its log is delivered directly, and delivering
//! a message is also its acknowledgement.

use rds_proto::ConnKey;
use rds_proto::connection::Undelivered;
use rds_proto::wire::{Header, PING_PORT, flag};
use zerocopy::IntoBytes;

use super::deliver::{self, Arrival, Delivery};
use super::operations::arrival::{self, Parts};
use super::{Context, Tables, pause};
use crate::links::Links;
use crate::peers::ConnEdit;
use crate::sockets::Sockets;
use crate::state::Txn;
use crate::table::ConnId;

/// Bytes that one connection moves in one turn.
const BUDGET: usize = 512 << 10;

/// Stages the delivery of some of the log, and leaves the connection pending if there is more.
pub(crate) fn deliver_log(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let Tables { sockets, peers, links } = tables;
    if peers.paused.ids.contains(id) {
        return;
    }
    if peers[id].log().queued() == 0 {
        return pause::end(sockets, &mut peers[id]);
    }
    let conn = peers.edit(id, txn);
    match deliver_segments(sockets, links, txn, cx, id, conn) {
        Left::Nothing => pause::end(sockets, &mut peers[id]),
        Left::OverBudget => _ = peers.pending.add(id),
        Left::WithoutRoom(port) => pause::begin(sockets, peers, txn, cx, id, port),
    }
}

/// What is still in the log.
enum Left {
    Nothing,
    OverBudget,
    /// At this port, which only a full state folder can bring about.
    WithoutRoom(u16),
}

fn deliver_segments(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    conn: ConnEdit<'_>,
) -> Left {
    let key = conn.protocol.key();
    let (mut forward, mut back) = (Arrival::new(key.reversed(), (id, true), false, cx), None);
    let (mut at, mut moved) = (conn.log.start(), 0);
    while let Some(segment) = conn.log.segment(at) {
        if moved > BUDGET || txn.is_full() {
            return Left::OverBudget;
        }
        at = segment.next;
        let Some(origin) = segment.origin() else { continue };
        let mut rest = segment.frames;
        while let Some((mut header, payload)) = Header::take_frame(&mut rest) {
            let (source, port) = (header.source.get(), header.destination.get());
            // After a pause or a restart, the start of a segment may have been delivered already.
            if header.sequence.get() >= conn.protocol.durable().next_rx {
                let delivery = if header.has(flag::OPERATION) {
                    take_operation(sockets, links, txn, cx, (key, id), header, payload);
                    Delivery::Done
                } else if port == PING_PORT {
                    let back = back.get_or_insert_with(|| Arrival::new(key, (id, true), false, cx));
                    deliver::message(sockets, links, txn, cx, back, (PING_PORT, source), &[])
                } else if header.has_no_extensions() {
                    deliver::message(sockets, links, txn, cx, &mut forward, (source, port), payload)
                } else {
                    deliver::extended(sockets, links, txn, cx, &mut forward, header, payload)
                };
                match delivery {
                    Delivery::NoRoom => {
                        return Left::WithoutRoom(if port == PING_PORT { source } else { port });
                    }
                    _ if port == PING_PORT => cx.counters.recv_ping += 1,
                    Delivery::NoSocket if origin.report => {
                        let (sender, to) = ((key.local, source).into(), (key.remote, port).into());
                        deliver::undelivered(sockets, links, txn, cx, Undelivered { sender, to });
                    }
                    Delivery::NoSocket | Delivery::Done => {}
                }
                let alike =
                    deliver::alike(sockets, txn, &mut cx.counters, &forward, header, &mut rest);
                conn.traffic.received.add(1 + alike.messages, payload.len() as u64 + alike.bytes);
                header = alike.last;
            }
            conn.protocol.handle_looped(header.sequence.get());
            if txn.is_full() && !rest.is_empty() {
                return Left::OverBudget;
            }
        }
        moved += segment.frames.len();
    }
    Left::Nothing
}

/// A request that is refused ends at once, with no frame for the answer.
#[inline(never)]
fn take_operation(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (key, id): (ConnKey, ConnId),
    header: &Header,
    payload: &[u8],
) {
    if let Some(refusal) =
        arrival::frame(sockets, links, txn, cx, (key.reversed(), id), header, Parts::of(payload))
    {
        let ends = (
            (key.remote, header.destination.get()).into(),
            (key.local, header.source.get()).into(),
        );
        arrival::answer(sockets, links, txn, cx, ends, Parts::of(refusal.as_bytes()));
    }
}
