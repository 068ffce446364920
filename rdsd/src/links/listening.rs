//! Starting and stopping listeners: at start-up, as addresses move, and for a new configuration.

use std::net::IpAddr;

use rds_proto::TransportKind;
use rds_proto::transport::ListenError;

use super::Links;
use super::routes::Listener;
use crate::config::{Config, Error};

/// What has been allocated for a new configuration that may yet be abandoned.
pub(crate) struct Prepared {
    listeners: Vec<(IpAddr, Listener)>,
    /// How many transports there were before.
    transports: usize,
}

impl Links {
    /// Serves an address. One that is absent waits for [`Self::retry_listeners`].
    pub(crate) fn listen(
        &mut self,
        address: IpAddr,
        kind: TransportKind,
        config: &Config,
    ) -> Result<(), ListenError> {
        let waiting = match self.start_listener(address, kind, config) {
            Ok(()) => None,
            Err(ListenError::Absent(why)) => Some(why),
            Err(fatal) => return Err(fatal),
        };
        let entry = self.listeners.by_address.entry(address);
        entry.or_insert(Listener::new(kind, None)).waiting = waiting;
        Ok(())
    }

    fn start_listener(
        &mut self,
        address: IpAddr,
        kind: TransportKind,
        config: &Config,
    ) -> Result<(), ListenError> {
        self.transports.find_or_make(kind, config)?.listen(address)
    }

    pub(crate) fn retry_listeners(&mut self, config: &Config) {
        let waiting = self.listeners.iter().filter(|(_, listener)| listener.waiting.is_some());
        for (address, kind) in waiting.map(|(ip, l)| (ip, l.kind)).collect::<Vec<_>>() {
            let waiting = self.start_listener(address, kind, config).err().map(|e| e.to_string());
            if waiting.is_none() {
                tracing::info!(%address, transport = %kind, "listening");
            }
            self.listeners.by_address.entry(address).and_modify(|l| l.waiting = waiting);
        }
    }

    pub(crate) fn unlisten_all(&mut self) {
        for address in self.listeners.by_address.keys().copied().collect::<Vec<_>>() {
            self.unlisten(address);
        }
    }

    /// An address has left its interface. An RDMA listener is tied to a device, so it has to be
    /// made again. A TCP listener follows its address, and closing it would lose its backlog.
    pub(crate) fn leave_device(&mut self, address: IpAddr, why: &str) {
        let listener = self.listeners.by_address.get_mut(&address);
        if let Some(listener) = listener.filter(|listener| listener.kind.is_rdma()) {
            listener.waiting = Some(why.to_owned());
            self.unlisten(address);
        }
    }

    /// Starts the listeners that `new` adds, and checks the transports' settings. Follow it with
    /// [`Self::adopt`] or [`Self::abandon`].
    pub(crate) fn prepare(&mut self, old: &Config, new: &Config) -> Result<Prepared, Error> {
        let mut prepared = Prepared { listeners: Vec::new(), transports: self.transports.len() };
        let result = self
            .start_added(new, &mut prepared)
            .and_then(|()| self.transports.backends().try_for_each(|each| each.check(old, new)));
        match result {
            Ok(()) => Ok(prepared),
            Err(error) => {
                self.abandon(prepared);
                Err(error)
            }
        }
    }

    fn start_added(&mut self, new: &Config, prepared: &mut Prepared) -> Result<(), Error> {
        for (address, kind) in new.listeners() {
            if self.listeners.get(address).is_some_and(|listener| listener.kind == kind) {
                continue;
            }
            let result = self.start_listener(address, kind, new);
            let waiting = result.as_ref().err().map(ListenError::to_string);
            // A transport may remember even an address that it could not listen on.
            prepared.listeners.push((address, Listener::new(kind, waiting)));
            match result {
                Ok(()) => {}
                // Bonding puts the address in place once it has the new configuration.
                Err(ListenError::Absent(_)) if new.is_bonded(address) => {}
                Err(error) => return Err(Error::refused(new, "listen", error)),
            }
        }
        Ok(())
    }

    pub(crate) fn abandon(&mut self, prepared: Prepared) {
        for (address, listener) in prepared.listeners {
            if let Some(transport) = self.transports.find(listener.kind) {
                transport.unlisten(address);
            }
        }
        self.transports.truncate(prepared.transports);
    }

    /// Serves what `new` lists, and nothing else.
    pub(crate) fn adopt(&mut self, new: &Config, prepared: Prepared) {
        let kept = |address, kind| new.listeners().any(|listener| listener == (address, kind));
        let gone = self.listeners.iter().filter(|&(address, l)| !kept(address, l.kind));
        for address in gone.map(|(address, _)| address).collect::<Vec<_>>() {
            self.unlisten(address);
            self.listeners.by_address.remove(&address);
        }
        self.listeners.by_address.extend(prepared.listeners);
        self.transports.backends().for_each(|backend| backend.apply(new));
    }
}
