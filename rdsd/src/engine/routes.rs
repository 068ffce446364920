//! Finding the connection for a message or an incoming link, and making it if there is none.

use std::net::IpAddr;
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::MAX_DESTINATIONS;
use rds_proto::connection::Durable;
use rds_proto::{ConnKey, DropReason, Time, TransportKind};

use super::{connections, drops, teardown};
use crate::datapath::{Context, Tables, commit};
use crate::state::{Log, Txn};
use crate::table::{ConnId, SocketId};

/// At the limit, a connection with nothing queued gives way once it has been down this long.
const ABANDONED: Duration = Duration::from_secs(60);

pub(super) fn not_bound() -> Refusal {
    RefusalCode::NotBound.because("the socket is not bound")
}

/// How `limits.connections` applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limit {
    Strict,
    /// For a message that was accepted while the daemon could not be asked. It cannot be refused
    /// any more, and would hold up its socket, so the limit gives way by one socket's destinations.
    Stretched,
}

/// The connection for a socket's messages to an address, which is now wanted, and whether that is
/// lane 0 in place of the socket's own.
pub(super) fn for_socket(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    to: IpAddr,
    limit: Limit,
) -> Result<(ConnId, bool), Refusal> {
    let local = tables.sockets[socket].address.ok_or_else(not_bound)?.ip();
    let listeners = &tables.links.listeners;
    let mut key = listeners.key_for(local, to, tables.sockets[socket].tos(), &cx.config.peers)?;
    let detour = key.tos != 0
        && listeners.serving(local) == Some(TransportKind::Tcp)
        && must_use_base_lane(tables, txn, cx, socket, key);
    key.tos = if detour { 0 } else { key.tos };
    Ok((wanted(tables, txn, cx, key, limit)?, detour))
}

/// Whether a socket's next message takes lane 0 in place of its own lane over TCP. It must follow
/// the socket's earlier messages. Until the peer is known it waits in its own lane, which is merged
/// into lane 0 if the peer takes none.
fn must_use_base_lane(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    key: ConnKey,
) -> bool {
    let Some(base) = tables.peers.find(ConnKey { tos: 0, ..key }) else { return false };
    let (own, refused) =
        (tables.peers.find(key), tables.peers[base].protocol().takes_lanes() == Some(false));
    if own.is_none() && refused || tables.sockets[socket].send.outstanding() == 0 {
        return refused;
    }
    commit(tables, txn, cx);
    let number = tables.sockets[socket].number;
    let has_earlier = |conn: ConnId| {
        let mut origins = tables.peers[conn].segments().filter_map(|(_, segment)| segment.origin());
        origins.any(|origin| origin.socket == number)
    };
    !own.is_some_and(has_earlier) && (refused || has_earlier(base))
}

/// A connection that dials from now on, until it is left to rest.
pub(super) fn wanted(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: ConnKey,
    limit: Limit,
) -> Result<ConnId, Refusal> {
    let id = find_or_make(tables, txn, cx, key, limit)?;
    let protocol = tables.peers[id].protocol();
    if !protocol.is_wanted() || protocol.is_dormant() {
        tables.peers.edit(id, txn).protocol.want(cx.now);
        tables.peers.pending.add(id);
    }
    Ok(id)
}

/// The connection for an incoming link, or why it is turned away. Nothing is made for one that is.
pub(super) fn for_link(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    kind: TransportKind,
    key: ConnKey,
) -> Result<ConnId, String> {
    let Tables { peers, links, .. } = tables;
    let carrier = links.listeners.transport_between(key.local, key.remote, &cx.config.peers);
    let carrier = carrier.map_err(|refusal| refusal.message)?;
    if carrier != kind {
        return Err(format!("{} is reached over {carrier}, not {kind}", key.remote));
    }
    // A flood from strangers must not keep a known peer from reconnecting.
    let known = peers.find(key).is_some_and(|id| peers[id].protocol().is_wanted());
    let limit = cx.config.limits.pending_handshakes;
    if !known && links.handshakes() >= limit {
        return Err(format!("rdsd has reached limits.pending_handshakes ({limit})"));
    }
    let id =
        find_or_make(tables, txn, cx, key, Limit::Strict).map_err(|refusal| refusal.message)?;
    match tables.peers[id].protocol().transport() {
        same if same == kind => Ok(id),
        other => Err(format!("the connection to {} still uses {other}", key.remote)),
    }
}

fn find_or_make(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: ConnKey,
    rule: Limit,
) -> Result<ConnId, Refusal> {
    if let Some(id) = tables.peers.find(key) {
        tables.peers[id].expires = None;
        return Ok(id);
    }
    let limit = cx.config.limits.connections as usize;
    if tables.peers.len() >= limit {
        let unneeded = tables.peers.iter().find(|&(id, _)| is_unneeded(tables, id, cx.now));
        if let Some((id, _)) = unneeded {
            let failure = DropReason::ConnDestroy.with("limits.connections was reached");
            teardown::forget(tables, txn, cx, id, &failure);
        } else if rule == Limit::Strict || tables.peers.len() >= limit + MAX_DESTINATIONS {
            let why = format_args!("rdsd has reached limits.connections ({limit})");
            let refusal = RefusalCode::Limit.because(why);
            drops::note_refusal(cx, &refusal);
            return Err(refusal);
        }
    }
    let kind = tables.links.listeners.transport_between(key.local, key.remote, &cx.config.peers)?;
    if kind == TransportKind::Loop {
        // The sequences that a peer had mean nothing now that its address is this host's.
        tables.peers.retired.discard(key, &cx.folder);
    }
    let made = tables.peers.retired.revive(key, &cx.folder).transpose().unwrap_or_else(|| {
        let durable = Durable::new(cx.random.u32(..));
        Ok((Log::create(&cx.folder, txn.journal().take_number(), key, &durable)?, durable))
    });
    let (log, durable) =
        made.map_err(|error| drops::out_of_resources(cx, "make a connection's log", &error))?;
    Ok(connections::insert(tables, cx, (key, kind), durable, log))
}

/// Whether nobody would miss a connection that is removed to make room for another.
fn is_unneeded(tables: &Tables, id: ConnId, now: Time) -> bool {
    let conn = &tables.peers[id];
    let down_since = conn.protocol().history().down_since();
    let abandoned = down_since.is_some_and(|since| now - since > ABANDONED);
    (abandoned || conn.is_same_host() || conn.expires.is_some())
        && !tables.peers.is_needed(id)
        && !tables.sockets.watchers.any(conn.key())
}
