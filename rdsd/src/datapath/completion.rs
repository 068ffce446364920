//! Giving a sender its token back, once the message is acknowledged or discarded.
//!
//! A completion is a record in the sender's receive ring. It commits together with the end of its
//! message, so a crash neither loses nor repeats it. A sender may wait for it, so it is not dropped
//! where other notices are: instead, a socket that leaves too much unread cannot start more.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use rds_ipc::Completion;
use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::OperationId;
use rds_ipc::shm::total_send_limit;
use rds_proto::operation::Status;

use super::Context;
use super::heuristics::placement;
use super::operations::{Data, started};
use crate::links::Links;
use crate::sockets::{Sockets, Target, incoming};
use crate::state::Txn;
use crate::table::SocketId;

/// Why a socket is stalled when it [`must_wait`].
pub(super) const UNREAD: &str = "it must read its completions before it sends more tokens";

/// The end of some messages that had the same token, or none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ended {
    pub(crate) completion: Option<Completion>,
    pub(crate) count: u64,
    pub(crate) to: SocketAddr,
    /// The kind of [`Incoming`] record that says how they ended.
    pub(crate) kind: u16,
    /// It was an operation's request, whose token is its id.
    pub(crate) operation: bool,
}

/// Whether a socket's messages with tokens must stay in its send ring until it has read some more.
pub(super) fn must_wait(sockets: &Sockets, id: SocketId) -> bool {
    sockets[id].is_open() && sockets[id].receive.is_capped(sockets.target_of(id).for_notices())
}

/// Stages a completion for each message, if its sender has asked for one and is still open.
#[inline]
pub(crate) fn report(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    Ended { completion, count, to, kind, operation }: Ended,
) {
    if let Some(request) = completion.filter(|_| operation) {
        return end_of_request(sockets, links, txn, cx, (id, OperationId(request.token)), kind);
    }
    let is_wanted = |asked: &Completion| asked.on_success || kind != Incoming::SEND_ACKNOWLEDGED;
    let Some(completion) = completion.filter(|asked| is_wanted(asked) && sockets[id].is_open())
    else {
        return;
    };
    placement::evict(sockets, links, id);
    let target = with_room_for_outstanding(sockets, id);
    let prefix =
        Incoming { time: completion.token.into(), ..incoming(kind, to, SystemTime::UNIX_EPOCH) };
    let socket = sockets.edit(id, txn);
    for _ in 0..count {
        let queued = !socket.receive.is_capped(target)
            && socket.receive.push(socket.page, target.tail, &prefix, &[]);
        cx.counters.recv_drop_no_room += u64::from(!queued);
    }
}

/// A request that is acknowledged still needs its answer. One that is discarded will get none.
#[inline(never)]
fn end_of_request(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (socket, id): (SocketId, OperationId),
    kind: u16,
) {
    let Some(found) = started::find(sockets, socket, id) else { return };
    let status = match kind {
        Incoming::SEND_ACKNOWLEDGED => return started::await_answer(sockets, txn, found),
        Incoming::SEND_CANCELLED => Status::Cancelled,
        _ => Status::Dropped,
    };
    started::end(sockets, links, txn, cx, found, (status, Data::NONE));
}

/// Beyond the point at which a socket must wait, there is room for all that it may have outstanding
/// by then. A completion takes less than twice the least that a message is charged.
fn with_room_for_outstanding(sockets: &Sockets, id: SocketId) -> Target {
    let target = sockets.target_of(id).for_notices();
    let outstanding = total_send_limit(sockets[id].page.send_buffer.load(Relaxed));
    Target { cap: target.cap + 2 * outstanding, ..target }
}
