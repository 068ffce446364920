//! A request or an answer that has come from a link, or from a same-host log.

use std::net::SocketAddr;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::OperationId;
use rds_proto::ConnKey;
use rds_proto::operation::{Descriptor, Kind, Status};
use rds_proto::wire::{HEADER_LEN, Header};
use zerocopy::FromBytes;

use super::jobs::{self, Data, Order};
use super::started;
use crate::datapath::Context;
use crate::links::Links;
use crate::sockets::{Sockets, incoming};
use crate::state::Txn;
use crate::table::ConnId;

/// The payload of an operation's frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts<'a> {
    /// `None` if the payload is too short for one.
    pub(crate) descriptor: Option<Descriptor>,
    pub(crate) data: Data<'a>,
    pub(crate) message: &'a [u8],
}

impl<'a> Parts<'a> {
    /// Nothing is checked yet.
    pub(crate) fn of(payload: &'a [u8]) -> Self {
        let Ok((descriptor, rest)) = Descriptor::read_from_prefix(payload) else {
            return Self { descriptor: None, data: Data::NONE, message: &[] };
        };
        let (data, message) = rest.split_at(descriptor.data_len().min(rest.len()));
        Self { descriptor: Some(descriptor), data: Data::Bytes(data), message }
    }

    fn checked(&self) -> Option<(Descriptor, Kind)> {
        let descriptor = self.descriptor?;
        Some((descriptor, descriptor.check(self.data.len() + self.message.len())?))
    }
}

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
    parts: Parts<'_>,
) -> Option<Descriptor> {
    let from = SocketAddr::new(key.remote, header.source.get());
    let to = SocketAddr::new(key.local, header.destination.get());
    if parts.descriptor.is_some_and(|descriptor| descriptor.is_answer()) {
        answer(sockets, links, txn, cx, (from, to), parts);
        return None;
    }
    if let Some(socket) = sockets.bound_to(to) {
        sockets.ledger(socket).arrived(conn, HEADER_LEN + header.len.get() as usize);
        sockets.note_peer(socket, key.remote);
    }
    cx.counters.count_received(1, header.len.get().into());
    let status = request(sockets, links, txn, cx, (from, to), parts).err()?;
    cx.counters.rdma_refused += 1;
    // Its room is free again, which nothing else would announce.
    sockets.bound_to(to).into_iter().for_each(|socket| sockets.review_waiters(socket, txn));
    Some(Descriptor::answer(parts.descriptor?.id.get(), status, 0))
}

fn request(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    (from, to): (SocketAddr, SocketAddr),
    parts @ Parts { data, message, .. }: Parts<'_>,
) -> Result<(), Status> {
    let (descriptor, _) = parts.checked().ok_or(Status::RemoteError)?;
    let Some(socket) = sockets.bound_to(to) else {
        cx.counters.recv_drop_no_sock += 1;
        return Err(Status::RemoteError);
    };
    let owner = sockets.service_for(to, &descriptor);
    let service =
        owner.filter(|&id| !sockets.service(id).is_unresponsive()).ok_or(Status::RemoteError)?;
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
    parts: Parts<'_>,
) {
    let Some(descriptor) = parts.descriptor else { return };
    let id = OperationId(descriptor.id.get());
    let found = sockets.bound_to(to).and_then(|socket| started::find(sockets, socket, id));
    let Some(found) = found.filter(|(_, started)| started.to.ip() == from.ip()) else { return };
    let outcome = match parts.checked() {
        Some((_, Kind::Answer(status))) => (status, parts.data),
        _ => (Status::OtherError, Data::NONE),
    };
    started::end(sockets, links, txn, cx, found, outcome);
}
