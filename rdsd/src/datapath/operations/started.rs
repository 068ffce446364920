//! The initiator's end: an operation is recorded as it leaves its send ring, and ends once.

use std::net::SocketAddr;
use std::time::SystemTime;

use rds_ipc::shm::record::{Incoming, Report};
use rds_ipc::shm::service::OperationId;
use rds_proto::operation::{Descriptor, Kind, Status};

use super::jobs::{self, Data, Order};
use crate::datapath::Context;
use crate::datapath::heuristics::placement;
use crate::links::Links;
use crate::sockets::{Sockets, Started, incoming};
use crate::state::Txn;
use crate::table::SocketId;

/// What a send ring's record says of its operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) descriptor: Descriptor,
    pub(crate) token: u64,
    pub(crate) report: Report,
}

/// Stages the record of an operation. If its process has gone it is still sent, as its message must
/// be, and nobody is told how it ends.
pub(crate) fn begin(
    sockets: &mut Sockets,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    Request { descriptor, token, report }: Request,
    to: SocketAddr,
) {
    *match descriptor.kind() {
        Some(Kind::Read) => &mut cx.counters.rdma_reads,
        Some(Kind::Write) => &mut cx.counters.rdma_writes,
        _ => &mut cx.counters.rdma_atomics,
    } += 1;
    let id = OperationId(descriptor.id.get());
    if let Some(service) = sockets.service_of_operation(socket, id) {
        let started = Started { id, to, token, report, acknowledged: false, waited: 0 };
        sockets.edit_service(service, txn).in_flight.set(txn, id, Some(started));
    }
}

/// An operation of a socket's that has not ended, and its service.
pub(crate) fn find(
    sockets: &Sockets,
    socket: SocketId,
    id: OperationId,
) -> Option<(SocketId, Started)> {
    let service = sockets.service_of_operation(socket, id)?;
    Some((service, sockets.service(service).in_flight.get(id)?))
}

/// Its request has left the log, so from now on its wait for an answer is timed.
pub(crate) fn await_answer(
    sockets: &mut Sockets,
    txn: &mut Txn,
    (service, started): (SocketId, Started),
) {
    let started = Started { acknowledged: true, ..started };
    sockets.edit_service(service, txn).in_flight.set(txn, started.id, Some(started));
}

/// Stages the end of an operation: its result for the thread, and its status for the socket.
///
/// Whatever the socket gets after a result waits until the thread has copied that. A peer's reply,
/// or a later operation's status, then shows that the data is in place.
pub(crate) fn end(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (service, started): (SocketId, Started),
    (status, data): (Status, Data<'_>),
) {
    let Started { id, to, token, report, .. } = started;
    let socket = sockets.served_by(service);
    let mut order =
        Order::new(Incoming::ANSWER, to, Descriptor::answer(id.0, status, data.len()), data);
    if !data.is_empty() {
        (order.holds, order.job.token, order.job.report) = (socket, token.into(), report as u8);
        order.record = report.of(status).map(|status| (status_prefix(to, token, status), &[][..]));
    }
    if !jobs::queue(sockets, links, txn, service, order) {
        return match data.len() {
            // The sweep tries again.
            0 => await_answer(sockets, txn, (service, started)),
            _ => end(sockets, links, txn, cx, (service, started), (Status::OtherError, Data::NONE)),
        };
    }
    sockets.edit_service(service, txn).in_flight.set(txn, id, None);
    if let Some(socket) = socket.filter(|_| data.is_empty()) {
        count(cx, status);
        tell(sockets, links, txn, cx, socket, (to, token), report.of(status));
    }
}

pub(super) fn count(cx: &mut Context, status: Status) {
    match status {
        Status::Success => cx.counters.rdma_succeeded += 1,
        _ => cx.counters.rdma_failed += 1,
    }
}

fn status_prefix(to: SocketAddr, token: u64, status: Status) -> Incoming {
    Incoming {
        time: token.into(),
        ..incoming(Incoming::kind_for(status), to, SystemTime::UNIX_EPOCH)
    }
}

/// Stages a status, if there is one. It passes the hard cap, as a socket that leaves too much unread
/// cannot start more operations.
pub(super) fn tell(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    (to, token): (SocketAddr, u64),
    status: Option<Status>,
) {
    let Some(status) = status.filter(|_| sockets[id].is_open()) else { return };
    placement::evict(sockets, links, id);
    let (tail, socket) = (sockets.target_of(id).tail, sockets.edit(id, txn));
    let queued = socket.receive.push(socket.page, tail, &status_prefix(to, token, status), &[]);
    cx.counters.recv_drop_no_room += u64::from(!queued);
}

/// Stages the end of an operation whose service is closing. Another process may read the status.
pub(crate) fn abandon(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (service, Started { id, to, token, report, .. }): (SocketId, Started),
) {
    sockets.edit_service(service, txn).in_flight.set(txn, id, None);
    count(cx, Status::Dropped);
    if let Some(socket) = sockets.served_by(service) {
        tell(sockets, links, txn, cx, socket, (to, token), report.of(Status::Dropped));
    }
}
