//! From a connection's log to its link: [`prepare`], a commit, and then [`write`].

use std::io::IoSlice;
use std::net::SocketAddr;

use rds_proto::Failure;
use rds_proto::cursor::{MAX_SEGMENTS, Stamped};
use rds_proto::transport::LinkId;

use super::{Context, LONG};
use crate::links::Links;
use crate::peers::{Conn, Peers};
use crate::sockets::Sockets;
use crate::state::{Committed, Txn};
use crate::table::{ConnId, LinkKey};

/// One write that is ready to be made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Write {
    conn: ConnId,
    link: LinkKey,
    segments: Stamped,
}

/// Chooses what to write to a connection's primary link. `None` if it has none, that is full, or
/// there is nothing to write.
#[inline]
pub(crate) fn prepare(
    sockets: &Sockets,
    peers: &mut Peers,
    links: &mut Links,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
) -> Option<Write> {
    let protocol = peers[id].protocol();
    let link = links.find(protocol.transport(), protocol.primary()?)?;
    if links[link].blocked {
        return None;
    }
    let conn = &peers[id];
    if conn.is_all_written() && !conn.owes_control() && links[link].outbox.is_empty() {
        return None;
    }
    // First, as an acknowledgement that goes with a message needs no frame of its own.
    let segments = peers[id].stamp(cx.now);
    cx.counters.send_retransmitted += segments.retransmitted;
    if links[link].outbox.is_empty() {
        queue_control(sockets, peers, txn, cx, id, &mut links[link].outbox);
    }
    Some(Write { conn: id, link, segments })
}

/// Adds the frames of the connection's own: its congestion map, acknowledgements, grants and
/// heartbeats.
#[inline]
fn queue_control(
    sockets: &Sockets,
    peers: &mut Peers,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    outbox: &mut Vec<u8>,
) {
    let conn = &mut peers[id];
    let (local, idle) = (conn.key().local, conn.is_all_written());
    if std::mem::take(&mut conn.owes_map) {
        sockets.maps.encode(local, outbox);
        cx.counters.cong_update_queued += 1;
    }
    if conn.protocol().owes_control() {
        let mut ports = peers.ping_ports;
        let is_bound = |port| sockets.bound_to(SocketAddr::new(local, port)).is_some();
        // A ping to a kernel takes a sequence, which is stored before it is used.
        let protocol = peers.edit(id, txn).protocol;
        while let Some(header) = protocol.poll_control(idle, || ports.next_free(is_bound), cx.now) {
            outbox.extend(header.bytes());
        }
        peers.ping_ports = ports;
    }
}

/// Makes the write, and leaves the connection pending if it could write more.
#[inline]
pub(crate) fn write(
    committed: &Committed<'_>,
    peers: &mut Peers,
    links: &mut Links,
    cx: &mut Context,
    Write { conn: id, link, segments }: Write,
) -> Result<(), (LinkId, Failure)> {
    let (conn, before) = (&mut peers[id], links[link].written);
    let wrote = match cx.heuristics.bundler.is_worthwhile(conn, segments) {
        true => write_packed(committed, conn, links, cx, link, segments),
        false => write_as_stored(committed, conn, links, cx, link, segments),
    };
    let wrote = wrote.map_err(|failure| (links[link].id, failure))?;
    if links[link].opening_end.is_none() {
        links.end_opening(link);
    }
    cx.counters.link_writes += u64::from(wrote);
    cx.counters.link_long_writes += u64::from(links[link].written - before >= LONG as u64);

    // A ping to a kernel waits until the log is written, so it may be possible only now.
    if !links[link].blocked && (conn.has_writable() || wrote && conn.owes_control()) {
        peers.pending.add(id);
    }
    Ok(())
}

/// Gives the link the log's own bytes. Returns whether there were any.
#[inline]
fn write_as_stored(
    committed: &Committed<'_>,
    conn: &mut Conn,
    links: &mut Links,
    cx: &mut Context,
    link: LinkKey,
    segments: Stamped,
) -> Result<bool, Failure> {
    // A request for room goes by itself, rather than make a long write a copy.
    if !links[link].outbox.is_empty()
        && conn.cursor().offset() == 0
        && cx.heuristics.zero_copy.is_worthwhile(conn, &links[link], segments)
    {
        links.flush_outbox(committed, link)?;
    }
    let zero_copy = cx.heuristics.zero_copy.decide(conn, &links[link], segments);
    let mut control = std::mem::take(&mut links[link].outbox);
    let mut slices = [IoSlice::new(&[]); MAX_SEGMENTS + 1];
    let count = conn.gather(&control, segments, &mut slices);
    let written = match count {
        0 => Ok(0),
        _ => links.write(committed, link, &slices[..count], zero_copy),
    };
    cx.counters.link_loans += u64::from(zero_copy);
    let result = written.map(|written| conn.advance(&mut control, segments, written));
    links[link].outbox = control;
    result.map(|()| count > 0)
}

/// The same with bundles. They cannot be resumed from the log, so all that was packed counts as
/// written, and the link's outbox keeps what it had no room for.
#[inline(never)]
fn write_packed(
    committed: &Committed<'_>,
    conn: &mut Conn,
    links: &mut Links,
    cx: &mut Context,
    link: LinkKey,
    segments: Stamped,
) -> Result<bool, Failure> {
    let mut outbox = std::mem::take(&mut links[link].outbox);
    let mut slices = [IoSlice::new(&[]); MAX_SEGMENTS + 1];
    // The connection's own frames get only into an empty outbox, and must not wait for a stream.
    let segments = match !outbox.is_empty() && conn.owes_control() {
        true => conn.cursor().stamp_nothing(),
        false => segments,
    };
    let count = conn.gather(&[], segments, &mut slices);
    let (packed, taken) = cx.heuristics.bundler.pack(&slices[..count]);
    let written = match outbox.len() + packed.len() {
        0 => 0,
        _ => links.write(committed, link, &[IoSlice::new(&outbox), IoSlice::new(packed)], false)?,
    };
    let own = written.min(outbox.len());
    outbox.drain(..own);
    // A link that has not even taken its outbox gets no more, which keeps that small.
    if outbox.is_empty() {
        conn.advance(&mut outbox, segments, taken);
        outbox.extend(&packed[written - own..]);
    }
    cx.counters.link_bundled_writes += u64::from(taken > 0);
    links[link].outbox = outbox;
    Ok(written > 0)
}

/// Tells a connection what the peer's TCP has acknowledged on its primary link.
pub(crate) fn measure(
    peers: &mut Peers,
    links: &mut Links,
    txn: &mut Txn,
    cx: &Context,
    id: ConnId,
    link: LinkId,
) {
    let protocol = peers[id].protocol();
    let key = links.find(protocol.transport(), link).filter(|_| protocol.primary() == Some(link));
    if let Some(key) = key
        && let Some(in_flight) = links.in_flight(key)
    {
        let flight = peers[id].flight(links[key].written, in_flight, &links[key].outbox);
        peers.edit(id, txn).protocol.handle_flight(flight, cx.now);
    }
}
