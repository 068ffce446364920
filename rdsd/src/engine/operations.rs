//! The operations that sockets here have started, where their connection decides how they end.

use rds_ipc::shm::service::OperationId;
use rds_proto::ConnKey;
use rds_proto::connection::State;
use rds_proto::operation::{Performed, Status};
use rds_proto::transport::LinkId;

use super::discard::{self, Filter};
use crate::datapath::operations::{Data, started};
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables, commit, commit_if_full};
use crate::peers::{Place, Queue};
use crate::sockets::Started;
use crate::state::{Segment, Txn};
use crate::table::{ConnId, SocketId};

/// An answer is given up after this many sweeps, which is ten minutes. Only a peer that has lost its
/// files, or is gone for good, never sends one.
const ANSWER_SWEEPS: u32 = 1200;
/// A sweep in which the connection is up counts for this many, which makes it 30 s.
const WHILE_UP: u32 = 20;

/// Ends the operation of a request in a log or backlog, unless it has ended.
fn end_at(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    (id, place): (ConnId, Place),
    outcome: (Status, Data<'_>),
) {
    let Tables { sockets, peers, links } = tables;
    if let Some(segment) = peers[id].segment(place)
        && let Some(socket) = segment.origin().and_then(|origin| sockets.numbered(origin.socket))
        && let Some(request) = segment.terms().completion
        && let Some(found) = started::find(sockets, socket, OperationId(request.token))
    {
        started::end(sockets, links, txn, cx, found, outcome);
    }
}

/// Discards the operations that the peer of a connection that is up cannot take. Those that may have
/// left on an earlier link are not repeated to a kernel, whose keys do not outlast a link, nor to an
/// rdsd that has lost its sequence numbers, and might carry them out twice.
pub(super) fn vet(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    is_new_link: bool,
) {
    tables.peers[id].unvetted = false;
    let protocol = tables.peers[id].protocol();
    let (to_kernel, to_rdsd) = (protocol.reaches_kernel_memory(), protocol.has_operations());
    let why = match (to_kernel, to_rdsd) {
        _ if protocol.state() != State::Up => return,
        (true, _) if is_new_link => "the link to the kernel dropped before they had finished",
        (_, true) if is_new_link && protocol.peer_has_new_state() => "the peer has lost its state",
        (false, false) => "the peer is an older rdsd, or a kernel over TCP",
        _ => return,
    };
    commit(tables, txn, cx);
    let status_for = |segment: &Segment<'_>| {
        let (origin, terms) =
            (segment.origin()?, Some(segment.terms()).filter(|terms| terms.operation)?);
        match (to_kernel || to_rdsd) && !origin.is_answer() {
            true => (terms.stamped && !segment.is_performed()).then_some(Status::Dropped),
            false if to_rdsd => None,
            false => Some(if terms.stamped { Status::Dropped } else { Status::RemoteError }),
        }
    };
    let found = tables.peers[id]
        .segments()
        .filter_map(|(place, segment)| Some((place, status_for(&segment)?)));
    let found: Vec<_> = found.collect();
    if !found.is_empty()
        && let Some(suppressed) = tables.peers[id].throttle.admit(cx.now)
    {
        let (ConnKey { local, remote, .. }, operations) = (tables.peers[id].key(), found.len());
        tracing::warn!(%local, %remote, operations, suppressed, "discarded RDMA operations: {why}");
    }
    for &(place, status) in &found {
        end_at(tables, txn, cx, (id, place), (status, Data::NONE));
        commit_if_full(tables, txn, cx);
    }
    commit(tables, txn, cx);
    discard::places(
        tables,
        txn,
        cx,
        id,
        Why::Failed,
        found.into_iter().map(|(place, _)| place).collect(),
    );
}

/// Ends the operations that the verbs transport has finished on a link to a kernel.
pub(super) fn take_performed(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    link: LinkId,
) {
    while let Some(Performed { header, request, status, data }) = tables.links.take_performed(link)
    {
        commit(tables, txn, cx);
        let sequence = header.sequence.get();
        let found =
            tables.peers[id].log().segments().find(|(_, segment)| segment.last() >= sequence);
        let is_it =
            |segment: &Segment<'_>| segment.first() == sequence && segment.terms().operation;
        let Some((at, _)) = found.filter(|(_, segment)| is_it(segment)) else { continue };
        let place = Place { queue: Queue::Log, at };
        end_at(tables, txn, cx, (id, place), (status, Data::Bytes(&data)));
        if status == Status::Success && request.has_message() {
            tables.peers.edit(id, txn).log.mark_performed(at);
        } else {
            // The kernel gets no frame for it, and so would never acknowledge it.
            let why = if status == Status::Success { Why::Performed } else { Why::Failed };
            commit(tables, txn, cx);
            discard::places(tables, txn, cx, id, why, vec![place]);
        }
    }
}

/// Ends those of a service's operations that are `chosen`.
fn end_all(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    service: SocketId,
    status: Status,
    chosen: impl Fn(&Started) -> bool,
) -> usize {
    let found: Vec<_> =
        tables.sockets.service(service).in_flight.iter().copied().filter(chosen).collect();
    for &operation in &found {
        started::end(
            &mut tables.sockets,
            &mut tables.links,
            txn,
            cx,
            (service, operation),
            (status, Data::NONE),
        );
        commit_if_full(tables, txn, cx);
    }
    found.len()
}

/// After a socket's queued messages have been cancelled: ends its operations that had left.
pub(super) fn cancel(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    filter: Filter,
) {
    let has_left = |operation: &Started| operation.acknowledged && filter.matches(operation.to);
    for service in tables.sockets[socket].services.clone() {
        end_all(tables, txn, cx, service, Status::Cancelled, has_left);
    }
}

/// A peer has lost its state, and with it the requests that it had acknowledged. The next sweep
/// ends them.
pub(super) fn forget_answers_from(tables: &mut Tables, key: ConnKey) {
    let sockets = &mut tables.sockets;
    for service in sockets.services() {
        let local = sockets.served_by(service).and_then(|socket| sockets[socket].address);
        for (operation, waited) in sockets.service_mut(service).in_flight.timers() {
            let ends = (local.map(|local| local.ip()), operation.to.ip());
            if operation.acknowledged && ends == (Some(key.local), key.remote) {
                *waited = ANSWER_SWEEPS;
            }
        }
    }
}

/// For each sweep: ends a service's operations whose answers will not come.
pub(super) fn time_answers(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    service: SocketId,
) {
    let Tables { sockets, peers, .. } = tables;
    let Some(bound) = sockets.served_by(service).and_then(|socket| sockets[socket].address) else {
        return;
    };
    for (operation, waited) in sockets.service_mut(service).in_flight.timers() {
        if operation.acknowledged {
            let key = ConnKey { local: bound.ip(), remote: operation.to.ip(), tos: 0 };
            let is_up = peers.lanes(key).all(|lane| peers[lane].protocol().state() == State::Up);
            *waited = waited.saturating_add(if is_up { WHILE_UP } else { 1 });
        }
    }
    let operations =
        end_all(tables, txn, cx, service, Status::Dropped, |it| it.waited > ANSWER_SWEEPS);
    if operations > 0
        && let Some(suppressed) = cx.throttle.admit(cx.now)
    {
        tracing::warn!(%bound, operations, suppressed, "gave up RDMA operations whose answers were lost");
    }
}
