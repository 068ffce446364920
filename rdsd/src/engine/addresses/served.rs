//! Serving the addresses that a wildcard or an interface covers, as they come and go.
//!
//! One that goes stays this host's while a socket is bound to it or it has messages to send, just as
//! a listed one would. Its connections wait without dialling.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rds_proto::{DropReason, TransportKind};
use rds_transport_tls::Policy;

use crate::config::{HostAddresses, Origin, Served};
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables, backpressure, commit};
use crate::engine::{actions, connections, discard, teardown};
use crate::state::Txn;

/// The host's addresses have changed.
pub(in crate::engine) fn update(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    host: HostAddresses,
) {
    let before = tables.links.replace_host_addresses(host).unwrap_or_default();
    follow_host(tables, txn, cx, &before);
}

/// For the sweep: lets go of the addresses that are gone, once nothing waits for them.
pub(in crate::engine) fn sweep(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    if tables.links.listeners.served().with_origin(Origin::Gone).next().is_some() {
        follow_host(tables, txn, cx, &HostAddresses::new());
    }
}

/// After a take-over: only now is it known which addresses have gone while no daemon ran.
pub(in crate::engine) fn recall(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    follow_host(tables, txn, cx, &HostAddresses::new());
}

/// `before` tells where an address that has gone was.
fn follow_host(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, before: &HostAddresses) {
    if !cx.config.follows_host() || cx.stopping {
        return;
    }
    tables.links.review_interfaces(&cx.config);
    let (old, new) = (tables.links.listeners.served().clone(), to_serve(tables, cx));
    if new != old {
        tables.links.serve(new, &cx.config);
        connections::publish_settings(tables, &cx.config);
        follow(tables, txn, cx, &old, before);
        fit_connections(tables, txn, cx);
    }
}

fn to_serve(tables: &Tables, cx: &Context) -> Served {
    let bound = tables.sockets.iter().filter_map(|(_, socket)| Some(socket.address?.ip()));
    let busy = tables.peers.iter().filter(|(_, conn)| conn.has_messages_of_sockets());
    let in_use: BTreeSet<_> =
        bound.chain(busy.flat_map(|(_, conn)| [conn.key().local, conn.receiver()])).collect();
    tables.links.to_serve(&cx.config, in_use)
}

/// Stops the connections from addresses that have gone since `old`, and starts those from addresses
/// that have come.
pub(in crate::engine) fn follow(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    old: &Served,
    before: &HostAddresses,
) {
    let new = tables.links.listeners.served().clone();
    for address in old.with_origin(Origin::Found).filter(|&address| new.is_absent(address)) {
        tracing::info!("{}", removal(address, before));
    }
    let is_new = |&address: &IpAddr| old.origin(address).is_none_or(|was| was == Origin::Gone);
    for address in new.with_origin(Origin::Found).filter(is_new) {
        warn_of_certificate(tables.links.policy(), &new, cx, address);
        // It may have been a peer's, whose congested ports nothing else would clear.
        if old.transport(address).is_none() && tables.sockets.maps.ports(address) > 0 {
            backpressure::take_map(&mut tables.sockets, cx, address, &[]);
            commit(tables, txn, cx);
        }
    }
    let has_changed = |local| old.is_absent(local) != new.is_absent(local);
    for id in tables.peers.select(|conn| !conn.is_same_host() && has_changed(conn.key().local)) {
        actions::tell(tables, txn, cx, id, |protocol, now| {
            let local = protocol.key().local;
            let reason = super::loss_reason(protocol.transport());
            match new.is_absent(local) {
                true => protocol.suspend(reason.with(removal(local, before)), now),
                false => protocol.wake(now),
            }
        });
    }
}

fn removal(address: IpAddr, before: &HostAddresses) -> String {
    match before.iter().find(|(_, addresses)| addresses.contains(&address)) {
        Some((name, _)) => format!("{address} was removed from {name}"),
        None => format!("{address} is no longer served"),
    }
}

/// No peer sees a loopback address.
pub(in crate::engine) fn warn_of_certificate(
    policy: &Policy,
    served: &Served,
    cx: &Context,
    address: IpAddr,
) {
    let matters = !address.is_loopback() && served.transport(address) == Some(TransportKind::Tcp);
    let credentials = policy.credentials.as_ref().filter(|_| matters);
    if let Some(why) = credentials.and_then(|own| own.doubt(address, cx.clock.wall())) {
        tracing::warn!("peers may refuse this host at {address}: its {why}");
    }
}

/// A peer's address may have come to this host, and this host's may now be a peer's.
fn fit_connections(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    for id in tables.peers.select(|_| true) {
        if !tables.peers.contains(id) {
            continue;
        }
        let (conn, served) = (&tables.peers[id], tables.links.listeners.served());
        let (key, kind) = (conn.key(), conn.protocol().transport());
        let carrier = served.carrier(key.local, key.remote);
        if carrier == Some(kind) {
            continue;
        }
        // One whose own address has gone stays for a while, to show its drop. The pongs and notices
        // that it still has can never leave.
        if carrier.is_none() && !conn.is_same_host() {
            discard::segments(tables, txn, cx, id, Why::Unreachable, |origin| origin.is_answer());
            continue;
        }
        let failure = DropReason::ConnDestroy.with("one of its addresses has moved");
        match carrier.filter(|_| conn.has_messages()) {
            Some(carrier) => {
                if teardown::close_links(tables, txn, cx, id, &failure) {
                    connections::change_transport(tables, txn, cx, id, carrier);
                }
            }
            None if conn.has_messages() => {}
            None => teardown::forget(tables, txn, cx, id, &failure),
        }
    }
}
