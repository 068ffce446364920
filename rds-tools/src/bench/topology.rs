//! Which sockets a run has, and on which daemons.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};
use rds_client::{Daemon, RdsSocket};

use super::cli::{Cli, Place};
use super::daemons::Daemons;
use super::report::Shape;
use super::site::Site;
use crate::args::Host;
use crate::interrupt::Interrupt;
use crate::reach::Reach;

/// How long a peer whose address is in doubt has to answer a ping.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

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
        let tos = cli.tos;
        if let Some(spawn) = cli.spawn {
            let (daemons, mut senders) = Daemons::start(cli, spawn, interrupt)?;
            let receivers = senders.split_off(cli.senders.into());
            return Ok(Self { senders, receivers, peers: Vec::new(), tos, daemons: Some(daemons) });
        }
        let (goal, peers) = choose_peers(cli)?;
        let mut to = sites(cli, &cli.to, None)?;
        let mut from = sites(cli, &cli.from, goal.or(to.first().map(|site| site.address)))?;
        match from.first() {
            Some(first) => to = sites(cli, &cli.to, Some(first.address))?,
            None => from.push(usual_site(cli, goal, to.first())?),
        }
        if to.is_empty() && peers.is_empty() {
            to.push(from[0].clone());
        }
        let repeated = |sites: Vec<Site>, each: u16| {
            sites.into_iter().flat_map(|site| std::iter::repeat_n(site, each.into())).collect()
        };
        let (senders, receivers) = (repeated(from, cli.senders), repeated(to, cli.receivers));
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

fn daemon_of(cli: &Cli, place: Option<&Place>) -> Result<Daemon> {
    let socket = place.and_then(|place| place.socket.as_ref());
    Ok(socket.map_or_else(|| cli.daemon.connect(), Daemon::at)?)
}

/// Each place at an address that its daemon serves, if possible in the family of `like`.
fn sites(cli: &Cli, places: &[Place], like: Option<IpAddr>) -> Result<Vec<Site>> {
    let site = |place: &Place| {
        let mut daemon = daemon_of(cli, Some(place))?;
        let address = Reach::of(&mut daemon)?.local(&place.host, like);
        Ok(Site { address, daemon: daemon.path().into() })
    };
    places.iter().map(site).collect()
}

/// The local address that leads to the first `--peer`, and an address for each of them.
fn choose_peers(cli: &Cli) -> Result<(Option<IpAddr>, Vec<IpAddr>)> {
    let (mut source, mut peers) = (None, BTreeSet::new());
    for host in &cli.peer {
        let reach = Reach::of(&mut daemon_of(cli, cli.from.first())?)?;
        let local = source.map(Host::from).or(cli.from.first().map(|place| place.host.clone()));
        // `--serve` prefers IPv4 too.
        let ends = reach.ends(local.as_ref(), &host.clone().ipv4_first(), PROBE_TIMEOUT)?;
        if let Some(why) = reach.explain_silence(ends.1)
            && reach.first_to_answer(&[ends], PROBE_TIMEOUT).is_none()
        {
            bail!(why);
        }
        source.get_or_insert(ends.0);
        peers.insert(ends.1);
    }
    Ok((source, peers.into_iter().collect()))
}

/// Where to send from if no `--from` says: `source`, or else what leads to the `receiver`.
fn usual_site(cli: &Cli, source: Option<IpAddr>, receiver: Option<&Site>) -> Result<Site> {
    let mut daemon = cli.daemon.connect()?;
    let reach = Reach::of(&mut daemon)?;
    let address = source.or_else(|| reach.source_for(receiver?.address)).unwrap_or(reach.first());
    Ok(Site { address, daemon: daemon.path().into() })
}
