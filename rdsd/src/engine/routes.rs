//! Finding the connection for a key or an incoming link, and making it if there is none.

use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::MAX_DESTINATIONS;
use rds_proto::connection::Durable;
use rds_proto::{DropReason, Failure, PathKey, Time, TransportKind};

use super::{connections, drops, teardown};
use crate::datapath::{Context, Tables};
use crate::state::{Log, Txn};
use crate::table::ConnId;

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

/// A connection that dials from now on, until it is left to rest.
pub(super) fn wanted(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: PathKey,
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
    key: PathKey,
) -> Result<ConnId, Failure> {
    let refuse = |why: String| DropReason::PeerRefused.with(why);
    let Tables { peers, links, .. } = tables;
    let carrier =
        links.listeners.transport_between(key.conn.local, key.conn.remote, &cx.config.peers);
    let carrier = carrier.map_err(|refusal| refuse(refusal.message))?;
    if carrier != kind {
        return Err(refuse(format!("{} is reached over {carrier}, not {kind}", key.conn.remote)));
    }
    links.check_protection(kind, key.conn.remote)?;
    // A flood from strangers must not keep a known peer from reconnecting.
    let known = peers.find(key).is_some_and(|id| peers[id].protocol().is_wanted());
    let limit = cx.config.limits.pending_handshakes;
    if !known && links.handshakes() >= limit {
        return Err(refuse(format!("rdsd has reached limits.pending_handshakes ({limit})")));
    }
    let id = find_or_make(tables, txn, cx, key, Limit::Strict)
        .map_err(|refusal| refuse(refusal.message))?;
    match tables.peers[id].protocol().transport() {
        same if same == kind => Ok(id),
        other => Err(refuse(format!("the connection to {} still uses {other}", key.conn.remote))),
    }
}

fn find_or_make(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    key: PathKey,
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
    let kind = tables.links.listeners.transport_between(
        key.conn.local,
        key.conn.remote,
        &cx.config.peers,
    )?;
    // What was kept of a peer is of no use while its address is this host's.
    let kept = match kind {
        TransportKind::Loop => None,
        _ => tables.peers.retired.revive(key, &cx.folder).transpose(),
    };
    let made = kept.unwrap_or_else(|| {
        let durable = Durable::new(cx.random.u32(..));
        Ok((Log::create_for_path(&cx.folder, txn.journal().take_number(), key, &durable)?, durable))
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
