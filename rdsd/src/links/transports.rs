//! The transports in use. Each is made when an address first needs it, by whoever runs the engine.

use rds_proto::TransportKind;
use rds_proto::transport::{ListenError, Transport};
use rds_transport_tls::{Policy, TlsTransport};

use crate::config::{Config, Error, HostAddresses};

/// A transport, with the settings that can change while it runs.
pub(crate) trait Backend {
    fn transport(&mut self) -> &mut dyn Transport;

    /// The same transport, if it can put TLS around its links.
    fn tls(&mut self) -> Option<&mut TlsTransport<dyn Transport>> {
        None
    }

    /// Says whether it could take up `new`.
    fn check(&mut self, _old: &Config, _new: &Config) -> Result<(), Error> {
        Ok(())
    }

    /// Takes up a configuration that has passed [`check`](Self::check).
    fn apply(&mut self, _new: &Config) {}
}

impl Backend for Box<dyn Transport> {
    #[inline]
    fn transport(&mut self) -> &mut dyn Transport {
        self.as_mut()
    }
}

type Factory = dyn FnMut(TransportKind, &Config) -> Result<Box<dyn Backend>, ListenError>;

pub(crate) struct Transports {
    made: Vec<(TransportKind, Box<dyn Backend>)>,
    factory: Box<Factory>,
    policy: Policy,
    /// What they can listen on, as last read by whoever runs the engine.
    pub(crate) host_addresses: Option<HostAddresses>,
}

impl Transports {
    pub(crate) fn new(
        factory: impl FnMut(TransportKind, &Config) -> Result<Box<dyn Backend>, ListenError> + 'static,
    ) -> Self {
        Self {
            made: Vec::new(),
            factory: Box::new(factory),
            policy: Policy::default(),
            host_addresses: None,
        }
    }

    /// Adds a transport that exists already.
    pub(crate) fn add(&mut self, kind: TransportKind, mut backend: Box<dyn Backend>) {
        if let Some(tls) = backend.tls() {
            tls.set_policy(self.policy.clone());
        }
        self.made.push((kind, backend));
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.policy
    }

    /// For the transports that there are, and those that are made later.
    pub(super) fn set_policy(&mut self, policy: Policy) {
        for tls in self.backends().filter_map(|backend| backend.tls()) {
            tls.set_policy(policy.clone());
        }
        self.policy = policy;
    }

    pub(super) fn tls(&mut self, kind: TransportKind) -> Option<&mut TlsTransport<dyn Transport>> {
        self.made.iter_mut().find(|(known, _)| *known == kind)?.1.tls()
    }

    pub(super) fn find_or_make(
        &mut self,
        kind: TransportKind,
        config: &Config,
    ) -> Result<&mut dyn Transport, ListenError> {
        if self.find(kind).is_none() {
            let backend = (self.factory)(kind, config)?;
            self.add(kind, backend);
        }
        Ok(self.get(kind))
    }

    #[inline]
    pub(super) fn find(&mut self, kind: TransportKind) -> Option<&mut dyn Transport> {
        let (_, backend) = self.made.iter_mut().find(|(known, _)| *known == kind)?;
        Some(backend.transport())
    }

    /// The transport of a link. One that has had a link is never removed, so it is there.
    #[inline]
    pub(super) fn get(&mut self, kind: TransportKind) -> &mut dyn Transport {
        self.find(kind).expect("a link's transport exists")
    }

    pub(super) fn len(&self) -> usize {
        self.made.len()
    }

    /// Undoes the making of transports that have not been polled yet. An RDMA transport stays:
    /// librdmacm keeps its devices open, and something has to close one that is removed.
    pub(super) fn truncate(&mut self, len: usize) {
        let added = self.made.split_off(len);
        self.made.extend(added.into_iter().filter(|(kind, _)| kind.is_rdma()));
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Transport> {
        self.backends().map(|backend| backend.transport())
    }

    pub(super) fn backends(&mut self) -> impl Iterator<Item = &mut Box<dyn Backend>> {
        self.made.iter_mut().map(|(_, backend)| backend)
    }
}
