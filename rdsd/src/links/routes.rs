//! The addresses served, and what carries messages from each to a peer.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::address;
use rds_proto::connection::{Entry, History};
use rds_proto::{ConnKey, Failure, Time, TransportKind};

use super::failed_peers::FailedPeers;
use crate::clock::OneShot;
use crate::config::{self, Origin, Served};

/// An RDMA device learns of a new address a moment after its interface does.
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// Why an address that has gone is not listened on.
pub(super) const GONE: &str = "no interface that rdsd serves has it now";

#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) kind: TransportKind,
    /// Why it is not listening yet.
    pub(crate) waiting: Option<String>,
    pub(crate) failures: History,
    /// Those of the `failures` that had a peer.
    pub(crate) failed_peers: FailedPeers,
}

impl Listener {
    pub(super) fn new(kind: TransportKind, waiting: Option<String>) -> Self {
        Self { kind, waiting, failures: History::default(), failed_peers: FailedPeers::default() }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Listeners {
    pub(super) by_address: BTreeMap<IpAddr, Listener>,
    /// It has the same addresses.
    served: Served,
    /// The configured interfaces that have nothing to serve, in words.
    pub(super) idle_interfaces: Vec<String>,
    /// When to try those that wait, ahead of the next sweep.
    pub(crate) retry: OneShot,
}

impl Listeners {
    pub(crate) fn served(&self) -> &Served {
        &self.served
    }

    /// Call it once each of the addresses has its listener, and no other has.
    pub(crate) fn set_served(&mut self, served: Served) {
        self.served = served;
    }

    /// What an operator should see to.
    pub(crate) fn problem(&self) -> Option<String> {
        let held = self.served.with_origin(Origin::Gone).map(|address| {
            format!(
                "{address} has left this host, but its sockets have not closed; until they do, \
                 messages for it stay here, and no other host is reached at it"
            )
        });
        let all: Vec<_> = self.idle_interfaces.iter().cloned().chain(held).collect();
        (!all.is_empty()).then(|| all.join("; "))
    }

    pub(crate) fn get(&self, address: IpAddr) -> Option<&Listener> {
        self.by_address.get(&address)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (IpAddr, &Listener)> {
        self.by_address.iter().map(|(&address, listener)| (address, listener))
    }

    /// The transport of a local address, if it is served. With no listeners, loopback is.
    pub(crate) fn serving(&self, address: IpAddr) -> Option<TransportKind> {
        self.served.transport(address)
    }

    pub(crate) fn not_served(&self, address: IpAddr) -> Refusal {
        if self.served.origin(address) == Some(Origin::Gone) {
            return RefusalCode::AddressNotServed.because(format_args!("{address}: {GONE}"));
        }
        RefusalCode::AddressNotServed
            .because(format_args!("rdsd does not serve {address}; it serves {}", self.describe()))
    }

    /// The addresses served, in words.
    pub(crate) fn describe(&self) -> String {
        const SHOWN: usize = 8;
        let mut names: Vec<_> =
            self.iter().take(SHOWN).map(|(ip, l)| format!("{ip} ({})", l.kind)).collect();
        match self.by_address.len() {
            0 if self.served.follows_host => names.push("no address yet".into()),
            0 => names.push("loopback only".into()),
            1..=SHOWN => {}
            all => names.push(format!("and {} more", all - SHOWN)),
        }
        names.join(", ")
    }

    /// What carries messages between two addresses, if anything may. A client that cannot wait
    /// applies the same rules itself: see `rds_ipc::shm::Routes`.
    pub(crate) fn transport_between(
        &self,
        local: IpAddr,
        remote: IpAddr,
        allowed: &config::Peers,
    ) -> Result<TransportKind, Refusal> {
        let refuse = |why: String| Err(RefusalCode::Unreachable.because(why));
        match self.serving(local) {
            _ if !address::is_unicast(remote) || local.is_ipv4() != remote.is_ipv4() => {
                refuse(format!("{remote} cannot be reached from {local}"))
            }
            None => refuse(self.not_served(local).message),
            Some(_) if self.serving(remote).is_some() => Ok(TransportKind::Loop),
            Some(TransportKind::Loop) => refuse(format!(
                "rdsd serves loopback only; start it with --listen to reach {remote}"
            )),
            Some(_) if !allowed.allows(remote) => {
                refuse(format!("{remote} is outside peers.allow"))
            }
            Some(kind) => Ok(kind),
        }
    }

    /// The connection that would carry a socket's messages, if the peer takes its lane.
    pub(crate) fn key_for(
        &self,
        local: IpAddr,
        remote: IpAddr,
        tos: u8,
        allowed: &config::Peers,
    ) -> Result<ConnKey, Refusal> {
        let lanes = self.transport_between(local, remote, allowed)? != TransportKind::Loop;
        Ok(ConnKey { local, remote, tos: if lanes { tos } else { 0 } })
    }

    /// Keeps a failure that no connection does, for `rds-info`.
    pub(crate) fn record_failure(
        &mut self,
        local: IpAddr,
        remote: Option<IpAddr>,
        failure: Failure,
        at: Time,
    ) {
        let Some(listener) = self.by_address.get_mut(&local) else { return };
        listener.failures.record(failure.clone(), false, at);
        listener.failures.recover(at);
        if let Some(remote) = remote {
            let entry = Entry { failure, at, was_up: false, count: 1, down: None };
            listener.failed_peers.record(remote, entry);
        }
    }

    /// Something has changed that may let a waiting listener start.
    pub(crate) fn retry_soon(&mut self, now: Time) {
        self.retry.start(now + RETRY_DELAY);
    }
}
