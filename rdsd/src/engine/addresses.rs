//! Following local addresses as bonding, or something else, moves them.

use std::net::IpAddr;

use rds_proto::{DropReason, Failure, TransportKind};

use super::{Engine, Handle};
use crate::bonding::{Bonding, Notice};

impl Handle {
    /// Starts to watch the host's addresses, and to bond those that are configured.
    pub fn follow_addresses(&self) {
        let (bonding, mut notices) = match self.with(|engine| Bonding::start(&engine.config)) {
            Ok(started) => started,
            Err(error) => {
                return tracing::warn!(
                    "cannot watch or bond addresses, as netlink failed: {error}"
                );
            }
        };
        self.with(|engine| engine.bonding = Some(bonding));
        let handle = self.clone();
        tokio::task::spawn_local(async move {
            while let Some(notice) = notices.recv().await {
                handle.with(|engine| engine.take_notice(notice));
            }
        });
    }
}

impl Engine {
    fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Groups(groups) => self.groups = groups,
            Notice::Device { name, change } => {
                self.hub.publish(rds_ipc::control::EventKind::Device { name, change })
            }
            _ if self.stopping => {}
            Notice::Leaving { address, failure, done: _done } => {
                self.address_leaves(address, &failure)
            }
            Notice::Lost { address, detail } => self.address_lost(address, detail),
            Notice::Arrived(address) => self.address_arrived(address),
        }
    }

    fn connections_from(&self, address: IpAddr) -> Vec<usize> {
        let from = self.conns.iter().filter(|(_, conn)| conn.protocol.key().local == address);
        from.map(|(index, _)| index).collect()
    }

    fn address_leaves(&mut self, address: IpAddr, failure: &Failure) {
        for index in self.connections_from(address) {
            if let Some(conn) = self.conns.get_mut(index) {
                conn.protocol.suspend(failure.clone(), self.now);
                self.settle(index);
            }
        }
        self.reset_connections(|key, kind| {
            let other_half =
                kind == TransportKind::Loop && key.remote == address && key.local != address;
            other_half.then(|| DropReason::IbLoopbackConnDrop.with(&failure.detail))
        });
        self.leave_device(address, &failure.detail);
    }

    /// Its connections go on dialling: Linux can still treat an address that is on no
    /// interface as local.
    fn address_lost(&mut self, address: IpAddr, detail: String) {
        let Some(kind) = self.listeners.get(&address).map(|listener| listener.kind) else { return };
        tracing::warn!("{detail}, and not by rdsd");
        let reason =
            if kind.is_rdma() { DropReason::IbAddrChange } else { DropReason::LocalAddrLost };
        self.reset_connections(|key, _| (key.local == address).then(|| reason.with(&detail)));
        self.leave_device(address, &detail);
    }

    fn address_arrived(&mut self, address: IpAddr) {
        if self.listeners.contains_key(&address) {
            self.leave_device(address, "it has just moved");
            self.retry_listeners();
            // An RDMA device learns of its new address a moment later.
            self.sweep.look_soon(self.now);
        }
        for index in self.connections_from(address) {
            if let Some(conn) = self.conns.get_mut(index) {
                conn.protocol.wake(self.now);
                self.settle(index);
            }
        }
    }

    /// An RDMA listener is tied to a device, so it has to be made again. A TCP listener follows
    /// its address, and closing it would lose what waits in its backlog.
    fn leave_device(&mut self, address: IpAddr, why: &str) {
        if let Some(listener) = self.listeners.get_mut(&address).filter(|l| l.kind.is_rdma()) {
            listener.waiting = Some(why.to_owned());
            self.unlisten(address);
        }
    }
}
