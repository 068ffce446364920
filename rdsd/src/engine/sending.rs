//! Draining one socket's send ring: the `admit` stage, with the routes that it asks for.

use rds_ipc::control::RefusalCode;
use rds_ipc::shm::record::Incoming;

use super::choice::{self, Choice};
use super::discard::{self, Filter};
use super::routes::Limit;
use super::{operations, services};
use crate::datapath::admit::{self, Drain, Stop, Unrouted};
use crate::datapath::operations::{bounce, started};
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables, commit, commit_if_full, completion, deliver};
use crate::sockets::{DAMAGED, Fault};
use crate::state::Txn;
use crate::table::SocketId;

const NO_CONNECTION: &str = "no connection can be made for its next message";
/// This is brief and no fault, so it is neither counted nor logged.
const MOVING: &str = "it is moving to another lane or path";

/// Moves a socket's messages into logs, and commits. With a filter it takes all that are there,
/// and discards those that match.
pub(super) fn drain(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    filter: Option<Filter>,
) -> Result<(), Fault> {
    if tables.sockets[id].service.is_some() {
        return services::drain(tables, txn, cx, id);
    }
    // From here on, the connections in the transaction are those that this drain has added to.
    commit(tables, txn, cx);
    let Tables { sockets, peers, .. } = tables;
    let Some(mut drain) = admit::begin(sockets, cx, id, filter.is_some())? else { return Ok(()) };
    let ring = (id, drain.source, drain.head);
    let sorted = match filter.is_some() || drain.over_limit {
        true => None,
        false => cx.heuristics.sorter.drain(sockets, peers, txn, &mut cx.counters, ring),
    };
    let stop = sorted.map_or_else(|| in_order(tables, txn, cx, &mut drain, filter), |_| Stop::Done);
    let emptied = admit::finish(&mut tables.sockets, txn, &drain).then_some(id);
    let streaming = sorted.unwrap_or(drain.streaming);
    cx.heuristics.coalescer.after_drain(&mut tables.peers, txn, streaming, emptied, cx.now);
    commit(tables, txn, cx);
    let cause = match stop {
        _ if !tables.sockets[id].client.is_intact() => return Err(DAMAGED),
        Stop::Fault(fault) => return Err(fault),
        Stop::NoRoom(cause) => Some(cause),
        Stop::Done | Stop::Ask(_) | Stop::Started(..) | Stop::Refresh(..) => None,
    };
    let is_fault = cause.is_some_and(|cause| cause != MOVING);
    cx.counters.send_stalls += u64::from(is_fault);
    if tables.sockets.set_stalled(id, cause, cx.now)
        && is_fault
        && let Some(suppressed) = cx.throttle.admit(cx.now)
    {
        let (bound, cause) = (drain.source, cause.unwrap_or_default());
        tracing::warn!(%bound, suppressed, "a socket's messages wait: {cause}");
    }
    Ok(())
}

#[inline]
fn in_order(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    drain: &mut Drain,
    filter: Option<Filter>,
) -> Stop {
    // A sort that failed has taken its messages back, and left their connections staged.
    commit(tables, txn, cx);
    loop {
        match admit::copy(&mut tables.sockets, &mut tables.peers, txn, cx, drain) {
            Stop::Ask(message) => {
                if let Err(cause) = decide(tables, txn, cx, drain, message, filter) {
                    return Stop::NoRoom(cause);
                }
            }
            Stop::Started(request, to) => {
                started::begin(&mut tables.sockets, txn, cx, drain.socket, request, to)
            }
            Stop::Refresh(key, patch) => {
                bounce::refresh(&mut tables.sockets, &mut tables.links, drain.socket, key, &patch)
            }
            stop => return stop,
        }
        commit_if_full(tables, txn, cx);
    }
}

/// Routes the next message, or discards it. The error is why it must wait.
#[cold]
fn decide(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    drain: &mut Drain,
    message: Unrouted,
    filter: Option<Filter>,
) -> Result<(), &'static str> {
    let to = message.destination();
    if let Some(filter) = filter.filter(|filter| filter.matches(to)) {
        *filter.why.counter(&mut cx.counters) += 1;
        skip(tables, txn, cx, drain, message, filter.why);
        return Ok(());
    }
    match choice::for_socket(tables, txn, cx, drain.socket, to.ip(), Limit::Stretched) {
        // A filter has to see every message now.
        Ok(Choice { may_wait: true, .. }) if filter.is_none() => return Err(MOVING),
        Ok(Choice { conn, detour, .. }) => {
            admit::route(&mut tables.sockets, txn, drain, message, (conn, detour));
            tables.sockets.note_peer(drain.socket, to.ip());
        }
        Err(refusal) if refusal.code == RefusalCode::Unreachable => {
            cx.counters.send_drop_unreachable += 1;
            if let Some(suppressed) = cx.throttle.admit(cx.now) {
                tracing::warn!(%to, suppressed, "discarded a message: {}", refusal.message);
            }
            let what = (Incoming::UNDELIVERED, to);
            deliver::report(&mut tables.sockets, &mut tables.links, txn, cx, drain.socket, what);
            skip(tables, txn, cx, drain, message, Why::Unreachable);
        }
        Err(_) => return Err(NO_CONNECTION),
    }
    Ok(())
}

/// Discards the next message of a ring.
fn skip(
    Tables { sockets, links, .. }: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    drain: &mut Drain,
    message: Unrouted,
    why: Why,
) {
    if let Some(request) = message.request {
        started::begin(sockets, txn, cx, drain.socket, request, message.destination());
    }
    completion::report(sockets, links, txn, cx, drain.socket, message.ended(why));
    admit::skip(sockets, txn, cx, drain, message);
}

/// Discards a socket's messages that match a filter, in logs, backlogs and its ring.
pub(super) fn discard(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    filter: Filter,
) {
    let socket = &tables.sockets[id];
    let (number, local) = (socket.number, socket.address.map(|bound| bound.ip()));
    let involved = tables.peers.select(|conn| {
        conn.has_messages()
            && Some(conn.key().local) == local
            && filter.to.is_none_or(|to| to.ip() == conn.key().remote)
    });
    for conn in involved {
        let remote = tables.peers[conn].key().remote;
        discard::segments(tables, txn, cx, conn, filter.why, |origin| {
            origin.socket == number && filter.matches((remote, origin.port).into())
        });
    }
    operations::cancel(tables, txn, cx, id, filter);
    // Last, as the room just made may be what the rest of the ring was waiting for. Damage is left
    // for the next ordinary drain to find.
    let _ = drain(tables, txn, cx, id, Some(filter));
}
