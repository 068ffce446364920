//! From a link's bytes to frames, and from each frame to whatever it is for.

use rds_proto::connection::Verdict;
use rds_proto::wire::bundle::Bundle;
use rds_proto::wire::{HEADER_LEN, Header};
use rds_proto::{Failure, PathKey};

use super::deliver::{self, Arrival, Delivery};
use super::heuristics::placement::{self, PlacedOperation};
use super::operations::Data;
use super::operations::arrival::{self, Parts};
use super::{Context, LONG, Tables, backpressure};
use crate::links::Link;
use crate::state::Txn;
use crate::table::{ConnId, LinkKey};

/// How a call of [`read`] ended.
#[derive(Debug)]
pub(crate) enum Progress {
    /// Everything that had arrived is dealt with.
    Drained,
    /// There may be more.
    More,
    /// The connection has actions to be carried out first.
    Deferred,
    /// The socket at this port has no room.
    Paused(u16),
    /// The connection holds its input, to keep a kernel's messages in order.
    Held,
    /// The link's greeting, which is still in its inbox, is for this lane and path.
    OtherBranch(PathKey),
    /// The link is plain, and its first bytes show that the peer has TLS on.
    NeedsTls(Failure),
    /// The connection wants nothing more from this link.
    Abandoned,
    Failed(Failure),
}

/// Deals with the frames that are waiting, and then with one read.
///
/// `last_chance` says that the link is about to be closed and its peer will not send again, so
/// hard caps give way.
pub(crate) fn read(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: LinkKey,
    last_chance: bool,
) -> Progress {
    let Link { id, conn, .. } = tables.links[key];
    if tables.peers[conn].protocol().holds_input() && !last_chance {
        return Progress::Held;
    }
    let (used, stop) = take_frames(tables, txn, cx, key, last_chance);
    if used > 0 {
        tables.peers.edit(conn, txn).protocol.handle_activity(id, used, cx.now);
    }
    let progress = stop.unwrap_or_else(|| {
        read_once(tables, txn, cx, key, last_chance).unwrap_or_else(Progress::Failed)
    });
    let (inbox, pool) = tables.links.inbox(key);
    inbox.return_buffer(pool);
    progress
}

#[inline]
fn read_once(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: LinkKey,
    last_chance: bool,
) -> Result<Progress, Failure> {
    let Tables { sockets, peers, links } = tables;
    let placing = if last_chance {
        links[key].placing_in.inspect(|&socket| placement::evict(sockets, links, socket));
        None
    } else {
        cx.heuristics.placement.begin(sockets, peers, links, key, cx.now)
    };
    let before = cx.counters.recv_messages;
    let (count, more, stop) = match placing {
        Some(socket) => {
            let placed = placement::read(tables, txn, cx, socket)?;
            if let Some(PlacedOperation { header, descriptor, message }) = &placed.operation {
                let data = Data::Placed(descriptor.data_len());
                let parts = Parts { descriptor: Some(*descriptor), data, message };
                take_operation(tables, txn, cx, tables.links[key].conn, header, parts);
                *tables.sockets.placement_mut(socket) = None;
            }
            (placed.count, placed.more, None)
        }
        None => match links.fill_inbox(key)? {
            (0, _) => (0, false, None),
            (count, asked) => {
                let (_, stop) = take_frames(tables, txn, cx, key, last_chance);
                (count, count == asked || last_chance, stop)
            }
        },
    };
    if count > 0 {
        let (link, long) = (&mut tables.links[key], count >= LONG);
        // The end of a long message can come by itself, too.
        let follows_long = std::mem::replace(&mut link.read_long, long);
        let is_lone = !(long || follows_long) && cx.counters.recv_messages == before + 1;
        cx.counters.link_lone_reads += u64::from(is_lone);
        cx.counters.link_reads += 1;
        cx.counters.link_long_reads += u64::from(long);
        cx.heuristics.busy_poll.note_read(key, link.capabilities.busy_poll && !long);
        tables.peers.edit(link.conn, txn).protocol.handle_activity(link.id, count, cx.now);
    }
    Ok(stop.unwrap_or(if more { Progress::More } else { Progress::Drained }))
}

/// Deals with the whole frames in a link's inbox. Returns how many bytes that was, and why it
/// stopped early if it did.
#[inline]
fn take_frames(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: LinkKey,
    last_chance: bool,
) -> (usize, Option<Progress>) {
    if tables.links[key].inbox.bytes().is_empty() {
        return (0, None);
    }
    // Delivery may add to the inbox of another link, so this one is taken out of the table.
    let mut inbox = std::mem::take(&mut tables.links[key].inbox);
    let mut rest = inbox.bytes();
    let stop = dispatch(tables, txn, cx, key, &mut rest, last_chance);
    let used = inbox.bytes().len() - rest.len();
    tables.links.trace_taken(key, &inbox.bytes()[..used]);
    inbox.consume(used);
    tables.links[key].inbox = inbox;
    if used > 0 {
        tables.links.finish_handshake(key);
    }
    (used, stop)
}

/// Takes frames off the front of `bytes`, and does with each what the connection says.
#[inline]
fn dispatch(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: LinkKey,
    bytes: &mut &[u8],
    last_chance: bool,
) -> Option<Progress> {
    let Link { kind, id: link, conn: id, .. } = tables.links[key];
    let mut arrival = None;
    if tables.links[key].may_need_tls
        && let Some(failure) = tables.links.needs_tls(key, tables.peers[id].key().remote, bytes)
    {
        return Some(Progress::NeedsTls(failure));
    }
    if tables.links[key].in_handshake
        && let Some(branch) = tables.peers[id].protocol().other_branch(Header::peek(bytes)?)
    {
        return Some(Progress::OtherBranch(branch));
    }
    loop {
        let header = Header::peek(bytes)?;
        let len = match header.check() {
            Ok(len) => len,
            Err(error) => {
                let detail = format_args!("{error} ({header:?})");
                return Some(Progress::Failed(kind.bad_header_reason().with(detail)));
            }
        };
        let (payload, mut rest) = bytes[HEADER_LEN..].split_at_checked(len)?;
        let mut conn = tables.peers.edit(id, txn);
        // Each message of a bundle gets a verdict of its own.
        let is_bundle = conn.protocol.is_bundle(header);
        let verdict = match is_bundle {
            true => Verdict::Deliver,
            false => conn.protocol.handle_frame(link, header, cx.now),
        };
        match verdict {
            Verdict::Deliver => {
                let arrival = arrival.get_or_insert_with(|| {
                    let from = (id, conn.protocol.has_grants());
                    Arrival::new(conn.protocol.key(), from, last_chance, cx)
                });
                let taken = match is_bundle {
                    true => take_bundle(tables, txn, cx, key, arrival, header, payload),
                    false => take_run(tables, txn, cx, key, arrival, (header, payload), &mut rest),
                };
                if let Err(stop) = taken {
                    return Some(stop);
                }
            }
            Verdict::Answer => {
                cx.counters.recv_ping += 1;
                let pong = conn.protocol.answer(header);
                cx.counters.recv_drop_no_room += u64::from(!conn.append_answer(pong));
                conn.protocol.handle_consumed(link, header);
            }
            Verdict::Map => {
                cx.counters.cong_update_received += 1;
                take_map(tables, cx, id, payload);
            }
            Verdict::Duplicate => cx.counters.recv_duplicates += 1,
            Verdict::Done if conn.protocol.holds_input() && !last_chance => {
                *bytes = rest;
                return Some(Progress::Held);
            }
            Verdict::Done => {}
            Verdict::Defer => return Some(Progress::Deferred),
            Verdict::Abandon => return Some(Progress::Abandoned),
        }
        *bytes = rest;
        if txn.is_full() {
            return Some(Progress::More);
        }
    }
}

/// Delivers a message, and those like it at the front of `rest`.
#[inline]
fn take_run<'a>(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: LinkKey,
    arrival: &mut Arrival,
    (header, payload): (&'a Header, &[u8]),
    rest: &mut &'a [u8],
) -> Result<(), Progress> {
    let Link { id: link, conn: id, .. } = tables.links[key];
    if !take_message(tables, txn, cx, id, arrival, header, payload) {
        return Err(Progress::Paused(header.destination.get()));
    }
    let alike = deliver::alike(&mut tables.sockets, txn, &mut cx.counters, arrival, header, rest);
    let conn = tables.peers.edit(id, txn);
    conn.traffic.received.add(alike.messages, alike.bytes);
    conn.protocol.handle_consumed(link, alike.last);
    Ok(())
}

/// Delivers the messages of a bundle. One that stops halfway is presented again from its start.
#[inline(never)]
fn take_bundle(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: LinkKey,
    arrival: &mut Arrival,
    frame: &Header,
    payload: &[u8],
) -> Result<(), Progress> {
    let Link { kind, id: link, conn: id, .. } = tables.links[key];
    let malformed = || {
        let detail = format_args!("a bundle is malformed ({frame:?})");
        Progress::Failed(kind.bad_header_reason().with(detail))
    };
    let mut bundle = Bundle::new(frame, payload).ok_or_else(malformed)?;
    while let Some(payload) = bundle.next() {
        let header = Header { len: (payload.len() as u32).into(), ..bundle.last_header() };
        match tables.peers.edit(id, txn).protocol.handle_frame(link, &header, cx.now) {
            Verdict::Deliver => {}
            // Not counted, as it may be one that was delivered before this bundle stopped halfway.
            Verdict::Duplicate => continue,
            Verdict::Defer => return Err(Progress::Deferred),
            Verdict::Abandon => return Err(Progress::Abandoned),
            Verdict::Answer | Verdict::Map | Verdict::Done => return Err(malformed()),
        }
        if !take_message(tables, txn, cx, id, arrival, &header, payload) {
            return Err(Progress::Paused(header.destination.get()));
        }
        let (messages, bytes) =
            deliver::bundled(&mut tables.sockets, txn, &mut cx.counters, arrival, &mut bundle);
        let conn = tables.peers.edit(id, txn);
        conn.traffic.received.add(messages, bytes);
        conn.protocol.handle_consumed(link, &bundle.last_header());
    }
    if bundle.is_empty() { Ok(()) } else { Err(malformed()) }
}

fn take_map(tables: &mut Tables, cx: &Context, id: ConnId, map: &[u8]) {
    let Tables { sockets, peers, .. } = tables;
    let key = peers[id].key();
    // An rdsd sends maps only on the base, or an old one could overtake a newer one. A kernel sends
    // them on any path.
    if !peers[id].protocol().is_tcp_lane() {
        backpressure::take_map(sockets, cx, key.remote, map);
        peers.note_map(key);
    }
    if peers[id].protocol().features().numbers_paths
        && let Some(base) = peers.base_of(id)
    {
        let path = peers[id].path_key().path;
        peers[base].branching.note_map(path, cx.now);
    }
}

#[inline(never)]
fn take_operation(
    Tables { sockets, peers, links }: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    header: &Header,
    parts: Parts<'_>,
) {
    let (from, back) = ((peers[id].key(), id), (header.destination.get(), header.source.get()));
    if let Some(refusal) = arrival::frame(sockets, links, txn, cx, from, header, parts) {
        let appended = peers.edit(id, txn).append_result(&refusal, back, |_| true);
        cx.counters.recv_drop_no_room += u64::from(!appended);
    }
}

/// Delivers a message, a notice or an operation. `false` if it must wait for room.
#[inline]
fn take_message(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    arrival: &mut Arrival,
    header: &Header,
    payload: &[u8],
) -> bool {
    let Tables { sockets, peers, links } = tables;
    if let Some(notice) = peers[id].protocol().read_notice(header) {
        deliver::undelivered(sockets, links, txn, cx, notice);
        return true;
    }
    let ports = (header.source.get(), header.destination.get());
    if peers[id].protocol().is_operation(header) {
        take_operation(tables, txn, cx, id, header, Parts::of(payload));
        return true;
    }
    let delivery = if header.has_no_extensions() {
        deliver::message(sockets, links, txn, cx, arrival, ports, payload)
    } else {
        deliver::extended(sockets, links, txn, cx, arrival, header, payload)
    };
    match delivery {
        Delivery::NoRoom => return false,
        Delivery::NoSocket => {
            if let Some(notice) = peers[id].protocol().notice_for(header) {
                let appended = peers.edit(id, txn).append_answer(notice);
                cx.counters.recv_drop_no_room += u64::from(!appended);
            }
        }
        Delivery::Done => {}
    }
    peers[id].traffic.received.add(1, payload.len() as u64);
    true
}
