//! Into a socket's receive ring, from a link or from a same-host log.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::record::Incoming;
use rds_proto::ConnKey;
use rds_proto::connection::{Connection, Undelivered};
use rds_proto::operation::Cookie;
use rds_proto::wire::bundle::Bundle;
use rds_proto::wire::{HEADER_LEN, Header, PING_PORT};

use super::Context;
use super::heuristics::placement;
use super::operations::bounce;
use crate::counters::Counters;
use crate::links::Links;
use crate::sockets::{Sockets, Target, incoming};
use crate::state::Txn;
use crate::table::{ConnId, SocketId};

/// What a batch of messages from one connection has in common.
#[derive(Debug)]
pub(crate) struct Arrival {
    local: IpAddr,
    remote: IpAddr,
    conn: ConnId,
    /// The messages were granted their room.
    granted: bool,
    prefix: Incoming,
    /// The messages cannot wait, so they pass the hard cap, and are dropped if even that fails.
    last_chance: bool,
    /// The port that the last message went to, and its socket.
    target: Option<(u16, Target)>,
}

impl Arrival {
    /// For messages to the local address of `key`.
    #[inline]
    pub(crate) fn new(
        key: ConnKey,
        (conn, granted): (ConnId, bool),
        last_chance: bool,
        cx: &Context,
    ) -> Self {
        let prefix = incoming(Incoming::MESSAGE, (key.remote, 0).into(), cx.clock.wall());
        Self {
            local: key.local,
            remote: key.remote,
            conn,
            granted,
            prefix,
            last_chance,
            target: None,
        }
    }

    /// The limit for its messages.
    #[inline(always)]
    fn limit(&self, target: Target) -> Target {
        if self.granted || self.last_chance { target.uncapped() } else { target }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Done,
    NoSocket,
    /// The message must be presented again later.
    NoRoom,
}

/// Stages one message from the port `source` for the socket at `port`.
#[inline(always)]
pub(crate) fn message(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    arrival: &mut Arrival,
    (source, port): (u16, u16),
    payload: &[u8],
) -> Delivery {
    if arrival.target.is_none_or(|(last, _)| last != port) {
        let target = sockets.target((arrival.local, port).into());
        if let Some(target) = target {
            placement::evict(sockets, links, target.socket);
            sockets.note_peer(target.socket, arrival.remote);
        }
        arrival.target = target.map(|target| (port, target));
    }
    let Some((_, target)) = arrival.target else {
        cx.counters.recv_drop_no_sock += u64::from(source != PING_PORT);
        return Delivery::NoSocket;
    };
    // Storing only on a change avoids a store-forwarding stall when the prefix is copied.
    if arrival.prefix.port != source {
        arrival.prefix.port = source.into();
    }
    let socket = sockets.edit(target.socket, txn);
    let is_pong = source == PING_PORT;
    let capped = socket.receive.is_capped(if is_pong {
        target.for_notices()
    } else {
        arrival.limit(target)
    });
    if capped || !socket.receive.push(socket.page, target.tail, &arrival.prefix, payload) {
        return no_room(sockets, cx, arrival, target.socket, is_pong && capped);
    }
    if !is_pong {
        socket.receive.ledger.arrived(arrival.conn, HEADER_LEN + payload.len());
    }
    cx.counters.count_received(1, payload.len() as u64);
    Delivery::Done
}

/// The same, for a message whose header has extensions.
#[inline(never)]
pub(crate) fn extended(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    arrival: &mut Arrival,
    header: &Header,
    payload: &[u8],
) -> Delivery {
    let ports = (header.source.get(), header.destination.get());
    let (from, to) = ((arrival.remote, ports.0).into(), (arrival.local, ports.1).into());
    let Some(Target { socket: id, tail, .. }) = sockets.target(to) else {
        return message(sockets, links, txn, cx, arrival, ports, payload);
    };
    if header
        .used_key()
        .is_some_and(|key| !bounce::take_writes(sockets, links, txn, (from, to), key))
    {
        return no_room(sockets, cx, arrival, id, false);
    }
    let Some((key, offset)) = header.cookie() else {
        return message(sockets, links, txn, cx, arrival, ports, payload);
    };
    // The cookie is a record of its own, which the first release's library skips.
    placement::evict(sockets, links, id);
    let (kind, time) = (Incoming::COOKIE.into(), Cookie::new(key, offset).0.into());
    let socket = sockets.edit(id, txn);
    let before = socket.receive.mark();
    if !socket.receive.push(socket.page, tail, &Incoming { kind, time, ..arrival.prefix }, &[]) {
        return no_room(sockets, cx, arrival, id, false);
    }
    let between = socket.receive.mark();
    let delivery = message(sockets, links, txn, cx, arrival, ports, payload);
    let receive = sockets.edit(id, txn).receive;
    if receive.mark() == between {
        receive.take_back(before);
    }
    delivery
}

#[cold]
fn no_room(
    sockets: &mut Sockets,
    cx: &mut Context,
    arrival: &mut Arrival,
    id: SocketId,
    expendable: bool,
) -> Delivery {
    arrival.target = None;
    if arrival.last_chance || expendable {
        cx.counters.recv_drop_no_room += 1;
        return Delivery::Done;
    }
    sockets.await_reader(id, cx.now);
    Delivery::NoRoom
}

/// What [`alike`] has delivered.
#[derive(Debug)]
pub(crate) struct Alike<'a> {
    /// The last header, which is the one given if there was none.
    pub(crate) last: &'a Header,
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
}

/// The fast path: takes the frames that continue `last`, which was just delivered, off the front
/// of `bytes` and stages them. Whatever is unusual is left to the caller.
#[inline(never)]
pub(crate) fn alike<'a>(
    sockets: &mut Sockets,
    txn: &mut Txn,
    counters: &mut Counters,
    arrival: &Arrival,
    last: &'a Header,
    bytes: &mut &'a [u8],
) -> Alike<'a> {
    let next = |(last, rest): (&'a Header, &'a [u8])| {
        let header = Header::peek(rest).filter(|header| Connection::continues(last, header))?;
        let (payload, after) = rest[HEADER_LEN..].split_at_checked(header.check().ok()?)?;
        Some((payload, (header, after)))
    };
    let (mut cursor, port) = ((last, *bytes), last.destination.get());
    let (messages, payload) = more(sockets, txn, counters, (arrival, port), &mut cursor, next);
    *bytes = cursor.1;
    Alike { last: cursor.0, messages, bytes: payload }
}

/// The same for the rest of a bundle, whose last message was just delivered. Returns how many
/// messages it took, and their payload.
#[inline(never)]
pub(crate) fn bundled<'a>(
    sockets: &mut Sockets,
    txn: &mut Txn,
    counters: &mut Counters,
    arrival: &Arrival,
    bundle: &mut Bundle<'a>,
) -> (u64, u64) {
    let next = |mut rest: Bundle<'a>| Some((rest.next()?, rest));
    more(sockets, txn, counters, (arrival, bundle.last_header().destination.get()), bundle, next)
}

/// Stages the payloads that `next` finds, for the socket that has just had a message at this port.
#[inline(always)]
fn more<'a, C: Copy>(
    sockets: &mut Sockets,
    txn: &mut Txn,
    counters: &mut Counters,
    (arrival, port): (&Arrival, u16),
    cursor: &mut C,
    next: impl Fn(C) -> Option<(&'a [u8], C)>,
) -> (u64, u64) {
    let Some((_, target)) = arrival.target.filter(|&(last, _)| last == port) else { return (0, 0) };
    let (socket, target) = (sockets.edit(target.socket, txn), arrival.limit(target));
    let (count, bytes) =
        socket.receive.push_each(socket.page, target, arrival.prefix, cursor, next);
    if count > 0 {
        counters.count_received(count as u64, bytes as u64);
        socket.receive.ledger.arrived(arrival.conn, count * HEADER_LEN + bytes);
    }
    (count as u64, bytes as u64)
}

/// A message from this host has found no socket.
pub(crate) fn undelivered(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    message: Undelivered,
) {
    cx.counters.send_undelivered += 1;
    if let Some(id) = sockets.bound_to(message.sender) {
        report(sockets, links, txn, cx, id, (Incoming::UNDELIVERED, message.to));
    }
}

/// Tells a socket, if it wants to know, what became of a message that was not delivered.
pub(crate) fn report(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    what: (u16, SocketAddr),
) {
    if sockets[id].is_open() && sockets[id].client.report_undelivered.load(Relaxed) != 0 {
        notice(sockets, links, txn, cx, id, what);
    }
}

/// Stages an empty record of this kind about an address. Returns whether there was room.
pub(super) fn notice(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    (kind, about): (u16, SocketAddr),
) -> bool {
    placement::evict(sockets, links, id);
    let (target, prefix) = (sockets.target_of(id), incoming(kind, about, cx.clock.wall()));
    let socket = sockets.edit(id, txn);
    let queued = !socket.receive.is_capped(target.for_notices())
        && socket.receive.push(socket.page, target.tail, &prefix, &[]);
    cx.counters.recv_drop_no_room += u64::from(!queued);
    queued
}
