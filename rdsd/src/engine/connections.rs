//! Adding connections to their table and removing them, with what that means for the others.

use rds_ipc::shm::{MAX_DESTINATIONS, Routes};
use rds_proto::connection::{Connection, Durable, Peer, PeerFeatures, Settings};
use rds_proto::{DropReason, Failure, PathKey, TransportKind};

use super::drops;
use crate::config::Config;
use crate::datapath::{Context, Tables, backlog, backpressure, commit, commit_if_full, grants};
use crate::state::{Log, Txn};
use crate::table::ConnId;

pub(super) fn settings(config: &Config) -> Settings {
    let Config { heartbeat, reconnect, .. } = config;
    Settings {
        heartbeat_interval: heartbeat.interval,
        heartbeat_timeout: heartbeat.timeout,
        min_delay: reconnect.min_delay,
        max_delay: reconnect.max_delay,
        attempt_timeout: reconnect.timeout,
    }
}

/// The cause of every drop while the daemon stops.
pub(super) fn stopping() -> Failure {
    DropReason::DaemonRestart.with("rdsd is stopping")
}

pub(super) fn insert(
    tables: &mut Tables,
    cx: &mut Context,
    (key, kind): (PathKey, TransportKind),
    durable: Durable,
    log: Log,
) -> ConnId {
    let protocol = state_machine(tables, cx, (key, kind), durable, log.features());
    let id = tables.peers.insert(protocol, log);
    publish_settings(tables, &cx.config);
    id
}

fn state_machine(
    tables: &Tables,
    cx: &mut Context,
    (key, kind): (PathKey, TransportKind),
    durable: Durable,
    stored: PeerFeatures,
) -> Connection {
    let (settings, seed) = (settings(&cx.config), cx.random.u64(..));
    let mut protocol = Connection::new(key.conn, kind, settings, durable, seed).on_path(key.path);
    let base = tables.peers.find(key.base()).filter(|_| protocol.is_branch());
    let features = base.map_or(stored, |base| tables.peers[base].protocol().features());
    protocol.set_features(features, cx.now);
    protocol.set_wanted_paths(cx.config.added.tcp.paths, cx.now);
    protocol.set_offers_tls(tables.links.policy().credentials.is_some());
    let local = key.conn.local;
    if cx.stopping {
        protocol.shut_down(stopping(), cx.now);
    } else if kind != TransportKind::Loop && tables.links.listeners.served().is_absent(local) {
        let detail = format_args!("no interface that rdsd serves has {local}");
        protocol.suspend(DropReason::LocalAddrLost.with(detail), cx.now);
    }
    protocol
}

/// Gives a connection a new state machine, as a restart would. It keeps its messages.
pub(super) fn change_transport(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    kind: TransportKind,
) {
    commit(tables, txn, cx);
    grants::void(&mut tables.sockets, &mut tables.peers, id, cx.now);
    let (key, old) = (tables.peers[id].path_key(), tables.peers[id].protocol());
    let (mut durable, features) = (*old.durable(), old.features());
    fit_sequences(tables, txn, cx, (key, kind), &mut durable);
    let mut protocol = state_machine(tables, cx, (key, kind), durable, features);
    tables.peers[id].backlogs().ports().for_each(|port| protocol.recall_no_room(port));
    protocol.want(cx.now);
    *tables.peers.edit(id, txn).protocol = protocol;
    tables.peers[id].start_link();
    tables.peers[id].review_backlogs();
    tables.peers.pending.add(id);
    tables.sockets.forget_routes(key.conn);
    commit(tables, txn, cx);
}

/// A same-host connection counts its own messages. So while a peer's address is on this host, what
/// was received from that peer is kept in a retired file: if the address goes back, the peer sends
/// again what it has not seen acknowledged.
pub(super) fn fit_sequences(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    (key, kind): (PathKey, TransportKind),
    durable: &mut Durable,
) {
    let (retired, knows_peer) = (&mut tables.peers.retired, durable.peer != Peer::Unknown);
    if kind == TransportKind::Loop && knows_peer {
        match Log::create_retired(&cx.folder, txn.journal().take_number(), key, durable) {
            Ok(log) => retired.keep(key, &log, cx.config.limits.connections as usize, &cx.folder),
            Err(error) => _ = drops::out_of_resources(cx, "keep a peer's sequences", &error),
        }
        (durable.peer, durable.next_rx) = (Peer::Unknown, 0);
    } else if kind != TransportKind::Loop
        && !knows_peer
        && let Some(Durable { peer, peer_generation, next_rx, .. }) = retired.peek(key, &cx.folder)
    {
        *durable = Durable { peer, peer_generation, next_rx, ..*durable };
    }
}

/// What becomes of the sequence numbers of a connection that is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sequences {
    /// They are there again if the peer returns.
    Kept,
    Lost,
}

/// For a connection with no links and no messages.
pub(super) fn remove(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    sequences: Sequences,
) {
    for port in tables.peers[id].backlogs().ports().collect::<Vec<_>>() {
        // Frees the segments that were discarded.
        while tables.peers.edit(id, txn).promote(port, txn).is_ok() {
            commit_if_full(tables, txn, cx);
        }
        let committed = commit(tables, txn, cx);
        backlog::drop_empty(&committed, tables, cx, id, port);
    }
    let committed = commit(tables, txn, cx);
    let Tables { sockets, peers, links } = tables;
    grants::void(sockets, peers, id, cx.now);
    let Some(conn) = peers.remove(&committed, id, &cx.folder) else { return };
    let (key, wanted) = (conn.key(), conn.protocol().is_wanted());
    if sequences == Sequences::Kept && conn.protocol().durable().peer != Peer::Unknown {
        let limit = cx.config.limits.connections as usize;
        peers.retired.keep(conn.path_key(), conn.log(), limit, &cx.folder);
    } else {
        cx.folder.remove(conn.log().id());
    }
    if peers.lanes(key).next().is_none() {
        sockets.watchers.remove_peer(key);
    }
    let remote = key.remote;
    // Nothing would ever clear the ports in its peer's map.
    if wanted
        && sockets.maps.ports(remote) > 0
        && links.listeners.serving(remote).is_none()
        && !peers.iter().any(|(_, other)| other.key().remote == remote)
    {
        backpressure::take_map(sockets, cx, remote, &[]);
        sockets.announce_cleared(&committed, cx.now);
    }
    publish_settings(tables, &cx.config);
}

/// Tells the clients how long to spin, and which destinations are refused.
pub(super) fn publish_settings(tables: &Tables, config: &Config) {
    let served: Vec<_> = tables.links.listeners.iter().map(|(address, _)| address).collect();
    // With a wide margin: a socket can add all its destinations before the engine has seen any.
    let margin = tables.peers.len().max(MAX_DESTINATIONS) + 64;
    let near_limit = tables.peers.len() + margin >= config.limits.connections as usize;
    let routes = Routes::new(&served, &config.peers.allow, near_limit);
    tables.sockets.maps.publish_settings(config.spin.max, routes);
}
