//! Finding the connection for a message or an incoming link, and making it if there is none.

use std::net::IpAddr;
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_proto::connection::Durable;
use rds_proto::{ConnKey, DropReason, Time, TransportKind};

use super::{connections, drops, teardown};
use crate::datapath::{Context, Tables};
use crate::peers::Conn;
use crate::state::{Log, Txn};
use crate::table::{ConnId, SocketId};

/// At the limit, a connection with nothing queued gives way once it has been down this long.
const ABANDONED: Duration = Duration::from_secs(60);

pub(super) fn not_bound() -> Refusal {
    RefusalCode::NotBound.because("the socket is not bound")
}

/// The connection for a socket's messages to an address. From now on it redials for ever.
pub(super) fn for_socket(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    to: IpAddr,
) -> Result<ConnId, Refusal> {
    let socket = &tables.sockets[socket];
    let local = socket.address.ok_or_else(not_bound)?.ip();
    let key = tables.links.listeners.key_for(local, to, socket.tos(), &cx.config.peers)?;
    let id = find_or_make(tables, txn, cx, key)?;
    if !tables.peers[id].protocol().is_wanted() {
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
    let id = find_or_make(tables, txn, cx, key).map_err(|refusal| refusal.message)?;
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
) -> Result<ConnId, Refusal> {
    if let Some(id) = tables.peers.find(key) {
        tables.peers[id].expires = None;
        return Ok(id);
    }
    let limit = cx.config.limits.connections;
    if tables.peers.len() >= limit as usize {
        let Some((id, _)) = tables.peers.iter().find(|(_, conn)| is_unneeded(conn, cx.now)) else {
            let why = format_args!("rdsd has reached limits.connections ({limit})");
            let refusal = RefusalCode::Limit.because(why);
            drops::note_refusal(cx, &refusal);
            return Err(refusal);
        };
        let failure = DropReason::ConnDestroy.with("limits.connections was reached");
        teardown::destroy(tables, txn, cx, id, &failure);
    }
    let kind = tables.links.listeners.transport_between(key.local, key.remote, &cx.config.peers)?;
    let durable = Durable::new(cx.random.u32(..));
    let log = Log::create(&cx.folder, txn.journal().take_number(), key, &durable);
    let log =
        log.map_err(|error| drops::out_of_resources(cx, "make a connection's log", &error))?;
    Ok(connections::insert(tables, cx, (key, kind), durable, log))
}

/// Whether nobody would miss a connection that is removed to make room for another.
fn is_unneeded(conn: &Conn, now: Time) -> bool {
    let down_since = conn.protocol().history().down_since();
    let abandoned = down_since.is_some_and(|since| now - since > ABANDONED);
    conn.log().queued() == 0
        && !conn.log().has_staged_segments()
        && (abandoned || conn.is_same_host() || conn.expires.is_some())
}
