//! A request or an answer that has come from a link, or from a same-host log.

use std::net::SocketAddr;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::OperationId;
use rds_proto::ConnKey;
use rds_proto::operation::{Descriptor, Kind, Status};
use rds_proto::wire::{HEADER_LEN, Header};
use zerocopy::FromBytes;

use super::jobs::{self, Order};
use super::started;
use crate::datapath::Context;
use crate::links::Links;
use crate::sockets::{Sockets, incoming};
use crate::state::Txn;
use crate::table::ConnId;

/// Stages what a frame for the local address of `key` leads to. It never has to wait: a request that
/// cannot be taken is refused, and the answer that says so is returned.
#[inline(never)]
pub(crate) fn frame(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (key, conn): (ConnKey, ConnId),
    header: &Header,
    payload: &[u8],
) -> Option<Descriptor> {
    let from = SocketAddr::new(key.remote, header.source.get());
    let to = SocketAddr::new(key.local, header.destination.get());
    let parsed = Descriptor::read_from_prefix(payload).ok();
    if let Some((descriptor, data)) = parsed.filter(|(descriptor, _)| descriptor.is_answer()) {
        answer(sockets, links, txn, cx, (from, to), &descriptor, data);
        return None;
    }
    if let Some(socket) = sockets.bound_to(to) {
        sockets.ledger(socket).arrived(conn, HEADER_LEN + payload.len());
        sockets.note_peer(socket, key.remote);
    }
    cx.counters.count_received(1, payload.len() as u64);
    let taken = parsed.ok_or(Status::RemoteError).and_then(|(descriptor, rest)| {
        request(sockets, links, txn, cx, (from, to), descriptor, rest)
    });
    let status = taken.err()?;
    cx.counters.rdma_refused += 1;
    // Its room is free again, which nothing else would announce.
    sockets.bound_to(to).into_iter().for_each(|socket| sockets.review_waiters(socket, txn));
    Some(Descriptor::answer(parsed?.0.id.get(), status, 0))
}

fn request(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (from, to): (SocketAddr, SocketAddr),
    descriptor: Descriptor,
    rest: &[u8],
) -> Result<(), Status> {
    descriptor.check(rest.len()).ok_or(Status::RemoteError)?;
    let Some(socket) = sockets.bound_to(to) else {
        cx.counters.recv_drop_no_sock += 1;
        return Err(Status::RemoteError);
    };
    let owner = sockets.owner_of(descriptor.key.get(), socket).map(|(service, _)| service);
    let service =
        owner.filter(|&id| !sockets.service(id).is_unresponsive()).ok_or(Status::RemoteError)?;
    let (data, message) = rest.split_at(descriptor.data_len());
    let record = descriptor
        .has_message()
        .then(|| (incoming(Incoming::MESSAGE, from, cx.clock.wall()), message));
    let order = Order {
        holds: Some(socket),
        record,
        ..Order::new(Incoming::REQUEST, from, descriptor, data)
    };
    jobs::queue(sockets, links, txn, service, order).then_some(()).ok_or(Status::OtherError)
}

/// Ends the operation that an answer is for, unless that has ended or was sent elsewhere.
pub(crate) fn answer(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (from, to): (SocketAddr, SocketAddr),
    descriptor: &Descriptor,
    data: &[u8],
) {
    let id = OperationId(descriptor.id.get());
    let found = sockets.bound_to(to).and_then(|socket| started::find(sockets, socket, id));
    let Some(found) = found.filter(|(_, started)| started.to.ip() == from.ip()) else { return };
    let outcome = match descriptor.check(data.len()) {
        Some(Kind::Answer(status)) => (status, data),
        _ => (Status::OtherError, &[][..]),
    };
    started::end(sockets, links, txn, cx, found, outcome);
}
