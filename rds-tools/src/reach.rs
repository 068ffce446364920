//! Choosing among the addresses of a host name, by what the daemon serves and can reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::ifaddrs::getifaddrs;
use rds_client::control::ConnectionState;
use rds_client::{Daemon, RdsSocket};

use crate::args::{self, Host};

/// How long one of a peer's addresses has to answer before the next is tried too, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
/// How often the probes are looked at.
const PROBE_TICK: Duration = Duration::from_millis(10);

/// A local address, and a peer's.
pub(crate) type Ends = (IpAddr, IpAddr);

/// What a daemon serves, and has connections to.
pub(crate) struct Reach {
    daemon: PathBuf,
    /// Empty if it serves loopback alone.
    served: Vec<IpAddr>,
    up: Vec<Ends>,
}

impl Reach {
    pub fn of(daemon: &mut Daemon) -> Result<Self> {
        let report = daemon.report()?;
        let served = report.listeners.iter().map(|listener| listener.address).collect();
        let up = report.connections.iter().filter(|c| c.state == ConnectionState::Up);
        let up = up.map(|c| (c.local, c.remote)).collect();
        Ok(Self { daemon: daemon.path().into(), served, up })
    }

    fn serves(&self, address: IpAddr) -> bool {
        self.served.contains(&address) || self.served.is_empty() && address.is_loopback()
    }

    /// The addresses served, in words.
    fn describe(&self) -> String {
        let addresses = self.served.iter().map(IpAddr::to_string);
        addresses.reduce(|all, next| format!("{all}, {next}")).unwrap_or("loopback only".into())
    }

    /// The address of `host` to bind: one that is served, and if possible in the family of `like`.
    pub fn local(&self, host: &Host, like: Option<IpAddr>) -> IpAddr {
        let wants_ipv4 = like.is_none_or(|like| like.is_ipv4());
        host.best_by(|&address| (!self.serves(address), address.is_ipv4() != wants_ipv4))
    }

    /// The address to send to `peer` from: the one that the routing table
    /// suggests if that is served, or else another in its family.
    pub fn source_for(&self, peer: IpAddr) -> Option<IpAddr> {
        let (any, loopback): (IpAddr, IpAddr) = match peer {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        if self.served.is_empty() {
            return Some(loopback);
        }
        // Connecting a UDP socket looks the route up, and sends nothing.
        let probe = UdpSocket::bind((any, 0)).ok().filter(|probe| probe.connect((peer, 1)).is_ok());
        let routed = probe.and_then(|probe| Some(probe.local_addr().ok()?.ip()));
        let family = self.served.iter().filter(|a| a.is_ipv4() == peer.is_ipv4()).copied();
        family.min_by_key(|&a| (Some(a) != routed, a.is_loopback() != peer.is_loopback()))
    }

    /// The daemon's first address.
    pub fn first(&self) -> IpAddr {
        self.served.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The addresses to talk to `peer` between. Where that leaves a choice, they are the first to
    /// answer a ping within `timeout`, or failing that the most likely.
    pub fn ends(&self, local: Option<&Host>, peer: &Host, timeout: Duration) -> Result<Ends> {
        let source = |peer: IpAddr| match local {
            Some(local) => Some(self.local(local, Some(peer))),
            None => self.source_for(peer),
        };
        let mut all: Vec<_> = peer.addresses().filter_map(|to| Some((source(to)?, to))).collect();
        all.retain(|(from, to)| from.is_ipv4() == to.is_ipv4());
        let is_certain = |ends: &Ends| self.serves(ends.1) || self.up.contains(ends);
        all.sort_by_key(|ends| (!self.serves(ends.0), !is_certain(ends), self.is_own(ends.1)));
        match (&all[..], local) {
            ([], Some(local)) => bail!("{peer} is not in the address family of {local}"),
            ([], None) => {
                bail!(
                    "rdsd serves no address in the family of {peer}; it serves {}",
                    self.describe()
                )
            }
            ([best, others @ ..], _) if others.is_empty() || is_certain(best) => Ok(*best),
            ([best, ..], _) => Ok(self.first_to_answer(&all, timeout).unwrap_or(*best)),
        }
    }

    /// Pings between each pair in turn, and goes on waiting for the earlier ones.
    pub fn first_to_answer(&self, candidates: &[Ends], timeout: Duration) -> Option<Ends> {
        let ping = |ends @ (from, to): Ends| {
            let socket = args::bind(&self.daemon, from, 0).ok()?;
            socket.try_send_to(&[], (to, 0).into()).ok().map(|_| (ends, socket))
        };
        let (start, mut untried) = (Instant::now(), candidates.iter().copied());
        let mut probes: Vec<(Ends, RdsSocket)> = Vec::new();
        let answered = loop {
            if start.elapsed() >= HEAD_START * probes.len() as u32 {
                probes.extend(untried.find_map(ping));
            }
            let answered = probes.iter().find(|(_, socket)| socket.try_recv_from(&mut []).is_ok());
            if answered.is_some() || probes.is_empty() || start.elapsed() >= timeout {
                break answered.map(|&(ends, _)| ends);
            }
            std::thread::sleep(PROBE_TICK);
        };
        // Or the daemon would go on trying to deliver them.
        for (_, socket) in &probes {
            let _ = socket.cancel_all();
        }
        answered
    }

    /// Whether an address stands for this host. Among daemons that share a host, each with only
    /// loopback addresses, the rest of 127.0.0.0/8 stands for the others.
    fn is_own(&self, address: IpAddr) -> bool {
        let is_shared = address.is_loopback() && self.served.iter().all(IpAddr::is_loopback);
        let is_localhost = address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST;
        is_localhost || !is_shared && (address.is_loopback() || is_on_an_interface(address))
    }

    /// Why `peer` does not answer, if that is because it is this host's and is not served.
    pub fn explain_silence(&self, peer: IpAddr) -> Option<String> {
        (!self.serves(peer) && self.is_own(peer)).then(|| {
            format!(
                "{peer} is this host, but rdsd does not serve that address; it serves {}. \
                 Use one of those, or add {peer} to listen.",
                self.describe()
            )
        })
    }
}

/// Binding the address would not tell, as `ip_nonlocal_bind` lets any be bound.
fn is_on_an_interface(address: IpAddr) -> bool {
    let mut all = getifaddrs().into_iter().flatten().filter_map(|entry| entry.address);
    all.any(|own| match address {
        IpAddr::V4(v4) => own.as_sockaddr_in().is_some_and(|own| own.ip() == v4),
        IpAddr::V6(v6) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == v6),
    })
}
