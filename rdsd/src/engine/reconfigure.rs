//! Taking up a new configuration, wholly or not at all.
//!
//! [`Engine::reconfigure`] checks, allocates, checks again and swaps, all within one call on the
//! engine's thread. Only the last step changes what a client or a peer can use, and it cannot fail.

use std::net::IpAddr;

use rds_proto::connection::History;
use rds_proto::transport::ListenError;
use rds_proto::{ConnKey, DropReason, TransportKind};

use super::transports::rdma_settings;
use super::{Engine, Listener};
use crate::config::{Config, Error};

/// What has been allocated for a change that may yet be abandoned.
struct Prepared {
    listeners: Vec<(IpAddr, Listener)>,
    /// How many transports there were before.
    transports: usize,
}

/// [`Engine::serving`], for any configuration.
fn serving(config: &Config, address: IpAddr) -> Option<TransportKind> {
    if config.listen.is_empty() {
        return address.is_loopback().then_some(TransportKind::Loop);
    }
    config.listeners().find(|&(served, _)| served == address).map(|(_, kind)| kind)
}

/// What would carry a connection, if `peers.allow` lets it be.
fn carrier(config: &Config, key: ConnKey) -> Option<TransportKind> {
    match (serving(config, key.local)?, serving(config, key.remote)) {
        (_, Some(_)) => Some(TransportKind::Loop),
        (TransportKind::Loop, None) => None,
        (kind, None) => Some(kind),
    }
}

impl Engine {
    /// Runs on `new` from now on, or says why not and leaves everything as it was.
    pub fn reconfigure(&mut self, new: Config) -> Result<(), Error> {
        self.check_state(&new)?;
        let mut prepared = Prepared { listeners: Vec::new(), transports: self.transports.len() };
        // Allocating can take a while, and clients go on filling their rings meanwhile.
        match self.allocate(&new, &mut prepared).and_then(|()| self.check_state(&new)) {
            Ok(()) => {
                self.swap(new, prepared);
                Ok(())
            }
            Err(error) => {
                self.abandon(prepared);
                Err(error)
            }
        }
    }

    fn check_state(&mut self, new: &Config) -> Result<(), Error> {
        if self.stopping {
            return Err(Error::new("rdsd is stopping"));
        }
        if new.listen != self.config.listen || new.limits != self.config.limits {
            self.reap_closed();
            self.serve_sockets();
            self.serve_connections();
            self.commit();
        }
        self.check_limits(new)?;
        self.check_addresses(new).map_err(|problem| Error::refused(new, "listen", problem))
    }

    fn check_limits(&self, new: &Config) -> Result<(), Error> {
        let (old, limits, connections) = (&self.config.limits, &new.limits, self.conns.len());
        if limits.connections < old.connections && connections > limits.connections as usize {
            let problem = format!("there are {connections} connections already");
            return Err(Error::refused(new, "limits.connections", problem));
        }
        let lowered = limits.sockets_per_user < old.sockets_per_user;
        match self.users.iter().max_by_key(|(_, user)| user.sockets) {
            Some((uid, user)) if lowered && user.sockets > limits.sockets_per_user => {
                let problem = format!("user {uid} has {} sockets already", user.sockets);
                Err(Error::refused(new, "limits.sockets_per_user", problem))
            }
            _ => Ok(()),
        }
    }

    /// No socket may lose its address, and no message its connection.
    fn check_addresses(&self, new: &Config) -> Result<(), String> {
        if new.listen == self.config.listen {
            return Ok(());
        }
        let is_lost = |address| match (self.serving(address), serving(new, address)) {
            (None, _) => false,
            (Some(_), None) => true,
            (Some(old), Some(new)) => old != new && ![old, new].contains(&TransportKind::Loop),
        };
        let open = self.sockets.iter().filter(|(_, socket)| socket.is_open());
        if let Some(bound) = open.filter_map(|(_, s)| s.address).find(|at| is_lost(at.ip())) {
            return Err(format!("a socket is bound to {bound}; `rds-info -k` shows whose"));
        }
        let mut stale = self.stale_connections(new).into_iter().map(|index| &self.conns[index]);
        match stale.find(|conn| conn.log.queued() > 0) {
            Some(conn) => Err(format!("{} still has messages to deliver", conn.protocol.key())),
            None => Ok(()),
        }
    }

    /// The connections that `new` leaves without their transport.
    fn stale_connections(&self, new: &Config) -> Vec<usize> {
        let is_stale = |key, kind| {
            let next = carrier(new, key);
            next != Some(kind) && next != carrier(&self.config, key)
        };
        let stale = self.conns.iter().filter(|(_, conn)| {
            new.listen != self.config.listen
                && is_stale(conn.protocol.key(), conn.protocol.transport())
        });
        stale.map(|(index, _)| index).collect()
    }

    fn allocate(&mut self, new: &Config, prepared: &mut Prepared) -> Result<(), Error> {
        for (address, kind) in new.listeners() {
            if self.listeners.get(&address).is_some_and(|listener| listener.kind == kind) {
                continue;
            }
            let transport = self.transports.find_or_make(kind, new, &self.epoll);
            let result = transport.and_then(|transport| transport.listen(address));
            let waiting = result.as_ref().err().map(ListenError::to_string);
            // A transport may remember even an address that it could not listen on.
            prepared
                .listeners
                .push((address, Listener { kind, waiting, failures: History::default() }));
            match result {
                Ok(()) => {}
                // Bonding puts the address in place once it has the new configuration.
                Err(ListenError::Absent(_)) if new.is_bonded(address) => {}
                Err(error) => return Err(Error::refused(new, "listen", error)),
            }
        }
        if new.rdma != self.config.rdma {
            for rdma in self.transports.rdma() {
                let checked = rdma.check_settings(rdma_settings(new));
                checked.map_err(|error| Error::refused(new, error.key, error.limit))?;
            }
        }
        Ok(())
    }

    fn abandon(&mut self, prepared: Prepared) {
        for (address, listener) in prepared.listeners {
            if let Some(transport) = self.transports.find(listener.kind) {
                transport.unlisten(address);
            }
        }
        self.transports.truncate(prepared.transports);
    }

    fn swap(&mut self, new: Config, prepared: Prepared) {
        for index in self.stale_connections(&new) {
            if self.conns.contains(index) {
                self.destroy_connection(index, DropReason::ConnDestroy.with("listen changed"));
            }
        }
        let kept = |address, kind| new.listeners().any(|listener| listener == (address, kind));
        let gone =
            self.listeners.iter().filter(|&(&address, listener)| !kept(address, listener.kind));
        for address in gone.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.unlisten(address);
            self.listeners.remove(&address);
        }
        self.listeners.extend(prepared.listeners);

        let timers = self.settings();
        let old = std::mem::replace(&mut self.config, new);
        for rdma in self.transports.rdma() {
            rdma.set_settings(rdma_settings(&self.config)).expect("the settings were checked");
        }
        self.publish_settings();
        if let Some(bonding) = &self.bonding {
            bonding.configure(&self.config);
        }
        if self.settings() != timers {
            self.retime_connections();
        }
        self.reset_outdated_connections(&old);
        // Whatever a limit held back may go now.
        self.retry_soon();
        self.sweep.look_soon(self.now);
    }

    fn retime_connections(&mut self) {
        let settings = self.settings();
        for (index, conn) in &mut self.conns {
            conn.protocol.reconfigure(settings, self.now);
            self.pending.add(index);
        }
    }

    /// A barred peer's connection keeps its messages and sequences, so that nothing is lost if the
    /// peer is allowed again.
    fn reset_outdated_connections(&mut self, old: &Config) {
        let (peers, resized) = (self.config.peers.clone(), self.config.rdma != old.rdma);
        self.reset_connections(|ConnKey { remote, .. }, kind| {
            if kind != TransportKind::Loop && old.peers.allows(remote) && !peers.allows(remote) {
                return Some(
                    DropReason::PeerRefused.with(format_args!("{remote} left peers.allow")),
                );
            }
            (resized && kind.is_rdma()).then(|| DropReason::Reconfigured.with("rdma.* changed"))
        });
    }
}
