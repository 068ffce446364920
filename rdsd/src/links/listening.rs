//! Starting and stopping listeners: at start-up, as addresses move, and for a new configuration.

use std::net::IpAddr;

use rds_proto::TransportKind;
use rds_proto::transport::ListenError;

use super::Links;
use super::routes::{GONE, Listener};
use crate::config::{Config, Error, ExtendedConfig, HostAddresses, Origin, Served};

/// What has been allocated for a new configuration that may yet be abandoned.
pub(crate) struct Prepared {
    listeners: Vec<(IpAddr, Listener)>,
    /// How many transports there were before.
    transports: usize,
}

impl Links {
    /// Returns what they were, if that was known.
    pub(crate) fn replace_host_addresses(&mut self, new: HostAddresses) -> Option<HostAddresses> {
        self.transports.host_addresses.replace(new)
    }

    /// What `config` serves on this host at present, with those addresses `in_use` that have gone.
    pub(crate) fn to_serve(
        &self,
        config: &ExtendedConfig,
        in_use: impl IntoIterator<Item = IpAddr>,
    ) -> Served {
        let with_kind = |address| (address, self.listeners.get(address).map(|it| it.kind));
        let host = self.transports.host_addresses.as_ref();
        config.served(host.unwrap_or(&HostAddresses::new()), in_use.into_iter().map(with_kind))
    }

    /// The configured interfaces that the host lacks, each with a complaint.
    pub(crate) fn unknown_interfaces<'a>(
        &self,
        config: &'a ExtendedConfig,
    ) -> impl Iterator<Item = (&'a str, String)> {
        let names = config.interfaces().map(|(name, _)| name);
        let unknown = names.filter(|name| self.addresses_of(name).is_none());
        unknown.map(|name| (name, format!("no interface is named {name}")))
    }

    fn addresses_of(&self, interface: &str) -> Option<&Vec<IpAddr>> {
        self.transports.host_addresses.as_ref()?.get(interface)
    }

    /// Notes the configured interfaces that have nothing to serve, and logs those that are new.
    pub(crate) fn review_interfaces(&mut self, config: &ExtendedConfig) {
        let mut idle: Vec<_> = self.unknown_interfaces(config).map(|(_, why)| why).collect();
        let bare =
            config.interfaces().filter(|it| self.addresses_of(it.0).is_some_and(Vec::is_empty));
        idle.extend(bare.map(|(name, _)| format!("{name} has no address to serve")));
        for problem in idle.iter().filter(|it| !self.listeners.idle_interfaces.contains(it)) {
            tracing::warn!("{problem}; waiting for one");
        }
        self.listeners.idle_interfaces = idle;
    }

    /// Follows a change of the host's addresses. Nobody can be refused, so a listener that fails
    /// waits and says why.
    pub(crate) fn serve(&mut self, new: Served, config: &Config) {
        self.keep_only(&new);
        for (&address, &(kind, origin)) in &new.addresses {
            let old = self.listeners.served().addresses.get(&address);
            if old == Some(&(kind, origin)) {
                continue;
            }
            let waiting = match origin {
                Origin::Gone => {
                    self.unlisten(address);
                    Some(GONE.to_owned())
                }
                Origin::Listed | Origin::Found => {
                    let failure = self.start_listener(address, kind, config).err();
                    match &failure {
                        Some(why) => tracing::warn!("cannot serve {address} over {kind}: {why}"),
                        None => tracing::info!(%address, transport = %kind, "listening"),
                    }
                    failure.map(|why| why.to_string())
                }
            };
            let entry = self.listeners.by_address.entry(address);
            entry.or_insert(Listener::new(kind, None)).waiting = waiting;
        }
        self.listeners.set_served(new);
    }

    fn keep_only(&mut self, new: &Served) {
        let gone = self.listeners.iter().filter(|&(ip, it)| new.transport(ip) != Some(it.kind));
        for address in gone.map(|(address, _)| address).collect::<Vec<_>>() {
            self.unlisten(address);
            self.listeners.by_address.remove(&address);
        }
    }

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
        let is_there = |address| !self.listeners.served().is_absent(address);
        let waiting =
            self.listeners.iter().filter(|&(ip, it)| it.waiting.is_some() && is_there(ip));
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
    pub(crate) fn prepare(
        &mut self,
        old: &ExtendedConfig,
        new: &ExtendedConfig,
        served: &Served,
    ) -> Result<Prepared, Error> {
        if new.follows_host() && self.transports.host_addresses.is_none() {
            return Err(Error::new("rdsd cannot follow the host's addresses; its log says why"));
        }
        let is_added = |name| old.interfaces().all(|(listed, _)| listed != name);
        if let Some((_, why)) = self.unknown_interfaces(new).find(|&(name, _)| is_added(name)) {
            return Err(Error::new(format!("interfaces.listen: {why}")));
        }
        let mut prepared = Prepared { listeners: Vec::new(), transports: self.transports.len() };
        let result = self
            .start_added(new, served, &mut prepared)
            .and_then(|()| self.transports.backends().try_for_each(|each| each.check(old, new)));
        match result {
            Ok(()) => Ok(prepared),
            Err(error) => {
                self.abandon(prepared);
                Err(error)
            }
        }
    }

    fn start_added(
        &mut self,
        new: &Config,
        served: &Served,
        prepared: &mut Prepared,
    ) -> Result<(), Error> {
        for (&address, &(kind, _)) in &served.addresses {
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

    /// Serves what was prepared for, and nothing else.
    pub(crate) fn adopt(&mut self, new: &ExtendedConfig, served: Served, prepared: Prepared) {
        self.keep_only(&served);
        self.listeners.set_served(served);
        self.review_interfaces(new);
        self.listeners.by_address.extend(prepared.listeners);
        self.transports.backends().for_each(|backend| backend.apply(new));
    }
}
