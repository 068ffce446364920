//! Taking up a new configuration, wholly or not at all.
//!
//! [`apply`] checks, allocates, checks again and swaps, all within one call on the engine's thread.
//! Only the last step changes what a client or a peer can use, and it cannot fail.

use rds_proto::{ConnKey, DropReason, TransportKind};
use rds_transport_tls::FileKind;

use super::{actions, addresses, connections, outbound, reserved, teardown, tls};
use crate::config::{Config, Error, ExtendedConfig, HostAddresses, Origin, Served};
use crate::datapath::{Context, Tables};
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::Txn;
use crate::table::ConnId;

/// The TLS files are read if `new` names others, or to `reread` them. Returns those whose contents
/// have changed.
pub(super) fn apply(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    new: ExtendedConfig,
    reread: bool,
) -> Result<Vec<FileKind>, Error> {
    let was_served = tables.links.listeners.served().clone();
    let served = tables.links.to_serve(&new, was_served.with_origin(Origin::Gone));
    check(tables, txn, cx, &new, &served)?;
    let credentials = tls::prepare(&tables.links, cx, &new, reread)?;
    let prepared = tables.links.prepare(&cx.config, &new, &served)?;
    // Allocating can take a while, and clients go on filling their rings meanwhile.
    if let Err(error) = check(tables, txn, cx, &new, &served) {
        tables.links.abandon(prepared);
        return Err(error);
    }
    for id in stranded(&tables.peers, &was_served, &served) {
        teardown::destroy(tables, txn, cx, id, &DropReason::ConnDestroy.with("listen changed"));
    }
    tables.links.adopt(&new, served, prepared);
    tables.sockets.set_limits(&new.limits);
    let old = std::mem::replace(&mut cx.config, new);
    connections::publish_settings(tables, &cx.config);
    let timers = connections::settings(&cx.config);
    if timers != connections::settings(&old) {
        tables.peers.reconfigure(timers, cx.now);
    }
    let changed = tls::adopt(tables, txn, cx, credentials);
    reset_outdated(tables, txn, cx, &old);
    addresses::served::follow(tables, txn, cx, &was_served, &HostAddresses::new());
    let paths = cx.config.added.tcp.paths;
    for id in tables.peers.select(|_| paths != old.added.tcp.paths) {
        actions::tell(tables, txn, cx, id, |protocol, now| protocol.set_wanted_paths(paths, now));
    }
    if cx.config.added.ports != old.added.ports {
        reserved::review_holders(tables, txn, cx);
    }
    // The linger time may be shorter now, and bonding may have addresses to put in place.
    tables.sockets.reaper.look_soon(cx.now);
    tables.links.listeners.retry_soon(cx.now);
    Ok(changed)
}

fn check(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    new: &Config,
    served: &Served,
) -> Result<(), Error> {
    if cx.stopping {
        return Err(Error::new("rdsd is stopping"));
    }
    if served != tables.links.listeners.served() || new.limits != cx.config.limits {
        outbound::catch_up(tables, txn, cx);
    }
    let Tables { sockets, peers, links } = tables;
    check_limits(sockets, peers, &cx.config, new)?;
    check_addresses(sockets, peers, links.listeners.served(), served)
        .map_err(|problem| Error::refused(new, "listen", problem))
}

/// No limit may be lowered below what is in use.
fn check_limits(sockets: &Sockets, peers: &Peers, old: &Config, new: &Config) -> Result<(), Error> {
    let (before, limits) = (&old.limits, &new.limits);
    if limits.connections < before.connections && peers.len() > limits.connections as usize {
        let problem = format!("there are {} connections already", peers.len());
        return Err(Error::refused(new, "limits.connections", problem));
    }
    let lowered = limits.sockets_per_user < before.sockets_per_user;
    match sockets.users.most_sockets() {
        Some((uid, count)) if lowered && count > limits.sockets_per_user => {
            let problem = format!("user {uid} has {count} sockets already");
            Err(Error::refused(new, "limits.sockets_per_user", problem))
        }
        _ => Ok(()),
    }
}

/// No socket may lose its address, and no message its connection.
fn check_addresses(
    sockets: &Sockets,
    peers: &Peers,
    old: &Served,
    new: &Served,
) -> Result<(), String> {
    if new == old {
        return Ok(());
    }
    let is_lost = |address| match (old.transport(address), new.transport(address)) {
        (None, _) => false,
        (Some(_), None) => true,
        (Some(old), Some(new)) => old != new && ![old, new].contains(&TransportKind::Loop),
    };
    let open = sockets.iter().filter(|(_, socket)| socket.is_open());
    if let Some(bound) = open.filter_map(|(_, socket)| socket.address).find(|at| is_lost(at.ip())) {
        return Err(format!("a socket is bound to {bound}; `rds-info -k` shows whose"));
    }
    match stranded(peers, old, new).into_iter().find(|&id| peers[id].has_messages()) {
        Some(id) => Err(format!("{} still has messages to deliver", peers[id].key())),
        None => Ok(()),
    }
}

/// The connections that `new` leaves without their transport.
fn stranded(peers: &Peers, old: &Served, new: &Served) -> Vec<ConnId> {
    if new == old {
        return Vec::new();
    }
    peers.select(|conn| {
        let ConnKey { local, remote, .. } = conn.key();
        let next = new.carrier(local, remote);
        next != Some(conn.protocol().transport()) && next != old.carrier(local, remote)
    })
}

/// A barred peer's connection keeps its messages and sequences, so that nothing is lost if the peer
/// is allowed again.
fn reset_outdated(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, old: &Config) {
    let (allowed, resized) = (cx.config.peers.clone(), cx.config.rdma != old.rdma);
    teardown::reset(tables, txn, cx, |ConnKey { remote, .. }, kind| {
        if kind != TransportKind::Loop && old.peers.allows(remote) && !allowed.allows(remote) {
            return Some(DropReason::PeerRefused.with(format_args!("{remote} left peers.allow")));
        }
        (resized && kind.is_rdma()).then(|| DropReason::Reconfigured.with("rdma.* changed"))
    });
}
