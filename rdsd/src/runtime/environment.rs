//! Starting an engine on this host.

use std::rc::Rc;

use anyhow::{Context as _, anyhow};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use rds_proto::TransportKind;
use rds_proto::transport::Transport;
use rds_transport_tls::TlsTransport;
use strum::IntoEnumIterator;

use super::clock::HostClock;
use super::transports;
use crate::bonding;
use crate::config::{Config, ExtendedConfig};
use crate::datapath::heuristics::Heuristic;
use crate::engine::{Engine, Environment};
use crate::events::Hub;
use crate::links::{Backend, Transports};
use crate::state::Folder;

/// Names heuristics to turn off, so that the benchmark can measure what each gains.
const WITHOUT: &str = "RDSD_WITHOUT";

impl Engine {
    /// Takes over whatever the last daemon left in `folder`, and starts to listen.
    pub fn start(config: Config, folder: Folder, hub: Hub) -> anyhow::Result<Self> {
        Self::start_with(config, folder, hub, Vec::new())
    }

    /// The same, with stand-ins for some transports. Nothing watches their descriptors, so the
    /// caller must [`step`](Self::step) the engine.
    pub fn start_with(
        config: Config,
        folder: Folder,
        hub: Hub,
        given: Vec<(TransportKind, Box<dyn Transport>)>,
    ) -> anyhow::Result<Self> {
        Self::start_extended(config.into(), folder, hub, given)
    }

    /// The same, with the keys of every release.
    pub fn start_extended(
        config: ExtendedConfig,
        folder: Folder,
        hub: Hub,
        given: Vec<(TransportKind, Box<dyn Transport>)>,
    ) -> anyhow::Result<Self> {
        let given = given.into_iter().map(|(kind, transport)| (kind, Box::new(transport) as _));
        Self::start_with_backends(config, folder, hub, given.collect())
    }

    /// The same, with a stand-in for TCP that gets TLS around its links, as TCP does.
    pub fn start_over(
        config: ExtendedConfig,
        folder: Folder,
        hub: Hub,
        tcp: impl Transport + 'static,
    ) -> anyhow::Result<Self> {
        let backend = Box::new(TlsTransport::new(tcp));
        Self::start_with_backends(config, folder, hub, vec![(TransportKind::Tcp, backend)])
    }

    fn start_with_backends(
        config: ExtendedConfig,
        folder: Folder,
        hub: Hub,
        given: Vec<(TransportKind, Box<dyn Backend>)>,
    ) -> anyhow::Result<Self> {
        let without =
            parse_heuristics(&std::env::var_os(WITHOUT).unwrap_or_default().to_string_lossy())?;
        without.iter().for_each(|name| tracing::info!("{WITHOUT} has turned {name} off"));
        let epoll = Rc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let watched = Rc::clone(&epoll);
        let mut transports =
            Transports::new(move |kind, config| transports::make(kind, config, &watched));
        given.into_iter().for_each(|(kind, backend)| transports.add(kind, backend));
        if config.follows_host() {
            let found = bonding::read_addresses().context("cannot read the host's addresses")?;
            transports.host_addresses = Some(found);
        }
        let (clock, random) = (Box::new(HostClock::new()), fastrand::Rng::new());
        Self::new(config, folder, hub, Environment { clock, random, transports, epoll, without })
    }
}

fn parse_heuristics(list: &str) -> anyhow::Result<Vec<Heuristic>> {
    let parse = |name: &str| {
        name.parse().map_err(|_| {
            let known: Vec<_> = Heuristic::iter().map(|known| known.to_string()).collect();
            anyhow!("{WITHOUT} names {name:?}, which is none of {}", known.join(", "))
        })
    };
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_heuristic_is_an_error_and_not_left_on() {
        let both = [Heuristic::BusyPoll, Heuristic::ZeroCopy];
        assert_eq!(parse_heuristics("busy-poll, zero-copy,").unwrap(), both);
        assert_eq!(parse_heuristics("").unwrap(), []);
        let error = parse_heuristics("zerocopy").unwrap_err().to_string();
        assert!(error.contains("\"zerocopy\"") && error.contains("zero-copy"), "{error}");
    }
}
