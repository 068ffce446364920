//! Which sockets a run has, and on which daemons.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use rds_client::{Daemon, RdsSocket};

use super::cli::{Cli, Place};
use super::daemons::Daemons;
use super::report::Shape;
use super::site::Site;
use crate::interrupt::Interrupt;

pub(super) struct Topology {
    senders: Vec<Site>,
    receivers: Vec<Site>,
    /// Hosts that run `--serve`, in place of `receivers`.
    peers: Vec<IpAddr>,
    tos: u8,
    daemons: Option<Daemons>,
}

impl Topology {
    pub fn new(cli: &Cli, interrupt: &Interrupt) -> Result<Self> {
        let (peers, tos) = (BTreeSet::from_iter(&cli.peer).into_iter().copied().collect(), cli.tos);
        if let Some(spawn) = cli.spawn {
            let (daemons, mut senders) = Daemons::start(cli, spawn, interrupt)?;
            let receivers = senders.split_off(cli.senders.into());
            return Ok(Self { senders, receivers, peers, tos, daemons: Some(daemons) });
        }
        let from = if cli.from.is_empty() { vec![usual_place(cli)?] } else { cli.from.clone() };
        let to = if cli.to.is_empty() && cli.peer.is_empty() { &from[..1] } else { &cli.to };
        let sites = |places: &[Place], each: u16| -> Result<Vec<Site>> {
            let mut sites = Vec::new();
            for Place { address, socket } in places {
                let daemon = socket.as_ref().map_or_else(|| cli.daemon.connect(), Daemon::at)?;
                let site = Site { address: *address, daemon: daemon.path().into() };
                sites.extend(std::iter::repeat_n(site, each.into()));
            }
            Ok(sites)
        };
        let (senders, receivers) = (sites(&from, cli.senders)?, sites(to, cli.receivers)?);
        Ok(Self { senders, receivers, peers, tos, daemons: None })
    }

    fn bind_each(&self, sites: &[Site], most: usize) -> Result<Vec<RdsSocket>> {
        let bind = |site: &Site| {
            let socket = site.bind()?;
            socket.set_tos(self.tos)?;
            Ok(socket)
        };
        sites.iter().take(most).map(bind).collect()
    }

    /// Up to `most` sending sockets.
    pub fn senders(&self, most: usize) -> Result<Vec<RdsSocket>> {
        self.bind_each(&self.senders, most)
    }

    /// Up to `most` receivers: the sockets that are this process's, and the addresses of all.
    pub fn receivers(&self, most: usize, port: u16) -> Result<(Vec<RdsSocket>, Vec<SocketAddr>)> {
        let sockets = self.bind_each(&self.receivers, most)?;
        let far = self.peers.iter().take(most).map(|&peer| Ok(SocketAddr::new(peer, port)));
        let addresses = sockets.iter().map(RdsSocket::local_addr).chain(far);
        let addresses = addresses.collect::<Result<_, _>>()?;
        Ok((sockets, addresses))
    }

    pub fn idle_sockets(&self, on_each_daemon: u16) -> Result<Vec<RdsSocket>> {
        let sites = self.senders.iter().chain(&self.receivers);
        let one_each: BTreeMap<_, _> = sites.map(|site| (&site.daemon, site)).collect();
        one_each.values().flat_map(|site| (0..on_each_daemon).map(|_| site.bind())).collect()
    }

    pub fn shape(&self, idle_sockets: u16) -> Shape {
        let [from, to] = [&self.senders, &self.receivers].map(BTreeSet::from_iter);
        let remote = |a: &&Site| to.iter().filter(|b| a.daemon != b.daemon).count();
        Shape {
            senders: self.senders.len(),
            receivers: self.receivers.len() + self.peers.len(),
            connections: from.iter().map(|site| remote(site) + self.peers.len()).sum(),
            idle_sockets,
        }
    }

    /// Known only when the daemons work for this run alone.
    pub fn cpu_time(&self) -> Option<Duration> {
        self.daemons.as_ref()?.cpu_time()
    }
}

/// The daemon's first address in the family of the receivers.
fn usual_place(cli: &Cli) -> Result<Place> {
    let goal = cli.peer.first().or(cli.to.first().map(|place| &place.address));
    let listeners = cli.daemon.connect()?.report()?.listeners;
    let served = listeners.iter().map(|listener| listener.address);
    // Under a wildcard the daemon serves loopback too, which reaches no other host.
    let address = served.min_by_key(|a| {
        goal.map(|goal| (goal.is_ipv4() != a.is_ipv4(), goal.is_loopback() != a.is_loopback()))
    });
    let loopback = goal.copied().filter(IpAddr::is_loopback);
    Ok(Place { address: address.or(loopback).unwrap_or(Ipv4Addr::LOCALHOST.into()), socket: None })
}
