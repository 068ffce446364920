//! Adding connections to their table and removing them, with what that means for the others.

use rds_ipc::shm::Routes;
use rds_proto::connection::{Connection, Durable, Settings};
use rds_proto::{ConnKey, DropReason, Failure, TransportKind};

use crate::config::Config;
use crate::datapath::{Context, Tables, backpressure, commit};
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
    (key, kind): (ConnKey, TransportKind),
    durable: Durable,
    log: Log,
) -> ConnId {
    let mut protocol = Connection::new(key, kind, settings(&cx.config), durable, cx.random.u64(..));
    if cx.stopping {
        protocol.shut_down(stopping(), cx.now);
    }
    let id = tables.peers.insert(protocol, log);
    publish_settings(tables, &cx.config);
    id
}

/// For a connection with no links and no messages.
pub(super) fn remove(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let committed = commit(tables, txn, cx);
    let Tables { sockets, peers, links } = tables;
    let (remote, wanted) = (peers[id].key().remote, peers[id].protocol().is_wanted());
    peers.remove(&committed, id, &cx.folder);
    // Nothing would ever clear the ports in its peer's map.
    if wanted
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
    // With a wide margin: many sockets can add a destination before the engine has seen any.
    let near_limit = 2 * tables.peers.len() + 64 >= config.limits.connections as usize;
    let routes = Routes::new(&served, &config.peers.allow, near_limit);
    tables.sockets.maps.publish_settings(config.spin.max, routes);
}
