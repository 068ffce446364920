//! The transports in use. Each is made when an address first needs it.

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rds_proto::TransportKind;
use rds_proto::transport::{ListenError, Transport};
use rds_transport_ib::{IbTransport, Settings};
use rds_transport_tcp::TcpTransport;

use crate::config::Config;

/// The epoll token of every transport. No socket has this number.
const TOKEN: u64 = 0;

enum Made {
    Tcp(Box<TcpTransport>),
    Rdma(Box<IbTransport>),
    Given(Box<dyn Transport>),
}

impl Made {
    fn new(kind: TransportKind, config: &Config) -> anyhow::Result<Self> {
        Ok(match kind {
            TransportKind::Tcp => Self::Tcp(TcpTransport::new(config.tcp.port)?.into()),
            _ => Self::Rdma(IbTransport::new(kind, rdma_settings(config))?.into()),
        })
    }

    #[inline]
    fn transport(&mut self) -> &mut dyn Transport {
        match self {
            Self::Tcp(tcp) => tcp.as_mut(),
            Self::Rdma(rdma) => rdma.as_mut(),
            Self::Given(given) => given.as_mut(),
        }
    }
}

pub(super) fn rdma_settings(config: &Config) -> Settings {
    let rdma = &config.rdma;
    Settings {
        send_depth: rdma.send_depth,
        recv_depth: rdma.recv_depth,
        fragment_size: rdma.fragment_size,
    }
}

pub(super) struct Transports(Vec<(TransportKind, Made)>);

impl Transports {
    pub(super) fn given(given: Vec<(TransportKind, Box<dyn Transport>)>) -> Self {
        Self(given.into_iter().map(|(kind, transport)| (kind, Made::Given(transport))).collect())
    }

    pub(super) fn find_or_make(
        &mut self,
        kind: TransportKind,
        config: &Config,
        epoll: &Epoll,
    ) -> Result<&mut dyn Transport, ListenError> {
        if self.find(kind).is_none() {
            let fatal = |error: anyhow::Error| ListenError::Fatal(format!("{error:#}"));
            let mut made = Made::new(kind, config).map_err(fatal)?;
            let interest = EpollEvent::new(EpollFlags::EPOLLIN, TOKEN);
            epoll.add(made.transport().descriptor(), interest).map_err(|e| fatal(e.into()))?;
            self.0.push((kind, made));
        }
        Ok(self.get(kind))
    }

    #[inline]
    pub(super) fn find(&mut self, kind: TransportKind) -> Option<&mut dyn Transport> {
        let (_, made) = self.0.iter_mut().find(|(known, _)| *known == kind)?;
        Some(made.transport())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Undoes the making of transports that have not been polled yet.
    pub(super) fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    /// The transport of a link. One that has had a link is never removed, so it is there.
    #[inline]
    pub(super) fn get(&mut self, kind: TransportKind) -> &mut dyn Transport {
        self.find(kind).expect("a link's transport exists")
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Transport> {
        self.0.iter_mut().map(|(_, made)| made.transport())
    }

    /// Those that have settings to check and change.
    pub(super) fn rdma(&mut self) -> impl Iterator<Item = &mut IbTransport> {
        self.0.iter_mut().filter_map(|(_, made)| match made {
            Made::Rdma(rdma) => Some(rdma.as_mut()),
            Made::Tcp(_) | Made::Given(_) => None,
        })
    }
}
