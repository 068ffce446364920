//! The real transports, made from the configuration.

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rds_proto::TransportKind;
use rds_proto::transport::{ListenError, Transport};
use rds_transport_ib::{IbTransport, Settings};
use rds_transport_tcp::TcpTransport;
use rds_transport_tls::TlsTransport;

use crate::config::{Config, Error};
use crate::links::Backend;

/// The epoll token of every transport. No socket's id has this value.
const TOKEN: u64 = 0;

/// Makes a transport whose descriptor wakes whoever waits for `epoll`.
pub(super) fn make(
    kind: TransportKind,
    config: &Config,
    epoll: &Epoll,
) -> Result<Box<dyn Backend>, ListenError> {
    let make = || {
        let mut backend: Box<dyn Backend> = match kind {
            TransportKind::Tcp => Box::new(TlsTransport::new(TcpTransport::new(config.tcp.port)?)),
            _ => Box::new(IbTransport::new(kind, rdma_settings(config))?),
        };
        epoll.add(backend.transport().descriptor(), EpollEvent::new(EpollFlags::EPOLLIN, TOKEN))?;
        anyhow::Ok(backend)
    };
    make().map_err(|error| ListenError::Fatal(format!("{error:#}")))
}

impl<T: Transport + 'static> Backend for TlsTransport<T> {
    #[inline]
    fn transport(&mut self) -> &mut dyn Transport {
        self
    }

    fn tls(&mut self) -> Option<&mut TlsTransport<dyn Transport>> {
        Some(self)
    }
}

impl Backend for IbTransport {
    #[inline]
    fn transport(&mut self) -> &mut dyn Transport {
        self
    }

    fn check(&mut self, old: &Config, new: &Config) -> Result<(), Error> {
        if new.rdma == old.rdma {
            return Ok(());
        }
        let checked = self.check_settings(rdma_settings(new));
        checked.map_err(|error| Error::refused(new, error.key, error.limit))
    }

    fn apply(&mut self, new: &Config) {
        self.set_settings(rdma_settings(new)).expect("the settings were checked");
    }
}

fn rdma_settings(config: &Config) -> Settings {
    let rdma = &config.rdma;
    Settings {
        send_depth: rdma.send_depth,
        recv_depth: rdma.recv_depth,
        fragment_size: rdma.fragment_size,
    }
}
