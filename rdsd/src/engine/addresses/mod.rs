//! Following local addresses as bonding, or something else, moves them.

pub(super) mod served;

use std::net::IpAddr;

use rds_proto::{DropReason, Failure, TransportKind};

use super::{actions, teardown};
use crate::datapath::{Context, Tables};
use crate::state::Txn;

/// What has happened to an address of the host, served or not.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    /// Bonding is about to move it, which drops its connections with this failure.
    Leaving(Failure),
    /// Something else took it off its interface. The text says where it was, and is.
    Lost(String),
    /// It is ready for use in a new place.
    Arrived,
}

pub(super) fn follow(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    address: IpAddr,
    change: Change,
) {
    match change {
        _ if cx.stopping || tables.links.listeners.served().is_absent(address) => {}
        Change::Leaving(failure) => leaving(tables, txn, cx, address, &failure),
        Change::Lost(detail) => lost(tables, txn, cx, address, &detail),
        Change::Arrived => arrived(tables, txn, cx, address),
    }
}

fn leaving(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, address: IpAddr, why: &Failure) {
    for id in tables.peers.select(|conn| conn.key().local == address) {
        actions::tell(tables, txn, cx, id, |protocol, now| protocol.suspend(why.clone(), now));
    }
    teardown::reset(tables, txn, cx, |key, kind| {
        let toward_it =
            kind == TransportKind::Loop && key.remote == address && key.local != address;
        toward_it.then(|| DropReason::IbLoopbackConnDrop.with(&why.detail))
    });
    tables.links.leave_device(address, &why.detail);
}

/// Its connections go on dialling: Linux can still treat an address that is on no interface as
/// local.
fn lost(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, address: IpAddr, detail: &str) {
    let Some(listener) = tables.links.listeners.get(address) else { return };
    tracing::warn!("{detail}, and not by rdsd");
    let reason = loss_reason(listener.kind);
    teardown::reset(tables, txn, cx, |key, _| (key.local == address).then(|| reason.with(detail)));
    tables.links.leave_device(address, detail);
}

/// Why a connection drops when its local address leaves its interface.
fn loss_reason(kind: TransportKind) -> DropReason {
    if kind.is_rdma() { DropReason::IbAddrChange } else { DropReason::LocalAddrLost }
}

fn arrived(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, address: IpAddr) {
    let links = &mut tables.links;
    if links.listeners.get(address).is_some() {
        links.leave_device(address, "it has just moved");
        links.retry_listeners(&cx.config);
        links.listeners.retry_soon(cx.now);
    }
    for id in tables.peers.select(|conn| conn.key().local == address) {
        actions::tell(tables, txn, cx, id, |protocol, now| protocol.wake(now));
    }
}
