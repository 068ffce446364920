//! The transports in use. Each is made when an address first needs it, by whoever runs the engine.

use rds_proto::TransportKind;
use rds_proto::transport::{ListenError, Transport};

use crate::config::{Config, Error};

/// A transport, with the settings that can change while it runs.
pub(crate) trait Backend {
    fn transport(&mut self) -> &mut dyn Transport;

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
}

impl Transports {
    pub(crate) fn new(
        factory: impl FnMut(TransportKind, &Config) -> Result<Box<dyn Backend>, ListenError> + 'static,
    ) -> Self {
        Self { made: Vec::new(), factory: Box::new(factory) }
    }

    /// Adds a transport that exists already.
    pub(crate) fn add(&mut self, kind: TransportKind, backend: Box<dyn Backend>) {
        self.made.push((kind, backend));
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
