//! One group at work: it carries out what the policy decides.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant, SystemTime};

use ipnet::IpNet;
use nix::libc;
use rds_ipc::control::{BondedAddress, BondedPort, GroupReport, PortState};
use rds_proto::DropReason;
use tracing::{info, warn};

use super::announce::Announcer;
use super::host::{Host, Link, Snapshot};
use super::policy::{Cause, Health, Move, Policy};
use super::{Notice, Outbox};
use crate::config;

/// The wait after a move that the kernel refused.
const RETRY: Duration = Duration::from_secs(1);
/// The waits between announcements. A switch may drop the first from a port that just came up.
const REPEATS: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(2)];

struct Address {
    network: IpNet,
    home: usize,
    report: BondedAddress,
    retry_at: Option<Instant>,
    /// The port that it was announced from, and since when that port had been up.
    announced: Option<(usize, Instant)>,
    announcements: usize,
    announce_at: Option<Instant>,
}

pub(super) struct Group {
    pub config: config::Group,
    /// Those of its addresses that are served over RDMA.
    pub rdma: Vec<IpAddr>,
    pub policy: Policy,
    ports: Vec<BondedPort>,
    addresses: Vec<Address>,
    announcer: Announcer,
}

impl Group {
    pub fn new(config: config::Group, rdma: Vec<IpAddr>, hold_down: Duration) -> Self {
        let mut addresses = Vec::new();
        for (home, port) in config.ports.iter().enumerate() {
            addresses.extend(port.addresses.iter().map(|&network| Address {
                network,
                home,
                report: BondedAddress::new(network.addr(), port.interface.clone()),
                retry_at: None,
                announced: None,
                announcements: 0,
                announce_at: None,
            }));
        }
        let needs = |address: &Address| match rdma.contains(&address.network.addr()) {
            true => (address.home, Health::Rdma),
            false => (address.home, Health::Link),
        };
        let policy = Policy::new(hold_down, config.ports.len(), addresses.iter().map(needs));
        Self { config, rdma, policy, ports: Vec::new(), addresses, announcer: Announcer::default() }
    }

    fn interface(&self, port: usize) -> &str {
        &self.config.ports[port].interface
    }

    /// Records the ports' states. `outages` names interfaces that were down since the last call.
    pub fn observe(
        &mut self,
        snapshot: &Snapshot,
        outages: &BTreeSet<String>,
        now: Instant,
        outbox: &Outbox,
    ) {
        let look =
            |port: &config::Port| port_state(&port.interface, snapshot, !self.rdma.is_empty());
        let ports: Vec<_> = self.config.ports.iter().map(look).collect();
        for (number, port) in ports.iter().enumerate() {
            if outages.contains(&port.interface) {
                self.policy.observe(number, Health::Down, now);
            }
            let health = match port.state {
                PortState::Up => Health::Rdma,
                PortState::RdmaDown | PortState::NoRdma => Health::Link,
                PortState::Down | PortState::Absent => Health::Down,
            };
            self.policy.observe(number, health, now);
            if port.state != self.ports.get(number).map_or(PortState::Up, |before| before.state) {
                info!(group = self.config.name, port = port.interface, state = %port.state, "bonding: port changed");
                // Linux answers ARP on every port by default, so a peer may have been reaching
                // any of the addresses through this one.
                self.addresses.iter_mut().for_each(|address| address.announced = None);
                outbox.send(Notice::Device {
                    name: port.interface.clone(),
                    change: port.state.to_string(),
                });
            }
        }
        self.ports = ports;
    }

    /// Makes the moves that are due, and gives the addresses that it changed.
    pub fn act(
        &mut self,
        host: &mut Host,
        snapshot: &Snapshot,
        now: Instant,
        outbox: &Outbox,
    ) -> Vec<IpAddr> {
        let mut touched = Vec::new();
        for number in 0..self.addresses.len() {
            let Address { network, retry_at, .. } = self.addresses[number];
            let holders = self.holders(network.addr(), snapshot);
            // Whoever put it on an interface outside the group has taken charge of it.
            if holders.is_empty() && snapshot.copies(network.addr()).next().is_some() {
                continue;
            }
            let Some(step) = self.policy.decide(number, &holders, now) else {
                (self.addresses[number].retry_at, self.addresses[number].report.problem) =
                    (None, None);
                continue;
            };
            if retry_at.is_some_and(|at| now < at) {
                continue;
            }
            match self.apply_move(number, step, host, snapshot, outbox) {
                Ok(()) => touched.push(network.addr()),
                Err(error) => {
                    self.addresses[number].retry_at = Some(now + RETRY);
                    self.report_problem(
                        number,
                        format!("cannot move it to {}: {error}", self.interface(step.to)),
                    );
                }
            }
        }
        touched
    }

    fn holders(&self, address: IpAddr, snapshot: &Snapshot) -> Vec<usize> {
        let holds = |&port: &usize| {
            snapshot
                .copies(address)
                .any(|copy| snapshot.name(copy.index) == Some(self.interface(port)))
        };
        (0..self.config.ports.len()).filter(holds).collect()
    }

    fn report_problem(&mut self, number: usize, problem: String) {
        let report = &mut self.addresses[number].report;
        if report.problem.as_ref() != Some(&problem) {
            warn!(group = self.config.name, address = %report.address, "bonding: {problem}");
            report.problem = Some(problem);
        }
    }

    /// Adds before it removes: a refusal then costs no connection, and a crash leaves two
    /// copies rather than none.
    fn apply_move(
        &mut self,
        number: usize,
        step: Move,
        host: &mut Host,
        snapshot: &Snapshot,
        outbox: &Outbox,
    ) -> io::Result<()> {
        let network = self.addresses[number].network;
        let address = network.addr();
        let link = snapshot
            .link(self.interface(step.to))
            .ok_or(io::Error::from_raw_os_error(libc::ENODEV))?;
        if !snapshot.copies(address).any(|copy| copy.index == link.index) {
            host.add(network, link.index)?;
        }
        self.policy.moved(number, step.to);
        // A peer redials the moment that it sees the drop, and must not pick the old port. Errors
        // are ignored here, because the address is announced again after the removal.
        let _ = self.announcer.send(address, link);
        self.report_move(number, step, outbox);
        let in_group = |index| {
            self.config.ports.iter().any(|port| snapshot.name(index) == Some(&port.interface))
        };
        let mut others = snapshot
            .copies(address)
            .filter(|copy| copy.index != link.index && in_group(copy.index));
        let removed = others.try_for_each(|copy| host.remove(copy, snapshot));
        self.addresses[number].announced = None;
        self.announce_from(number, step.to, link, Instant::now());
        outbox.send(Notice::Arrived(address));
        removed
    }

    /// Logs and counts a move, and has its connections dropped before the move can break them.
    fn report_move(&mut self, number: usize, Move { to, cause }: Move, outbox: &Outbox) {
        let address = self.addresses[number].network.addr();
        let (group, name) = (&self.config.name, &self.config.ports[to].interface);
        let report = &mut self.addresses[number].report;
        let failure = match cause {
            Cause::Failover { from } => {
                report.failovers += 1;
                let BondedPort { interface, state, .. } = &self.ports[from];
                let detail = format!("{address} moved from {interface} ({state}) to {name}");
                warn!(group, "bonding: failover: {detail}");
                DropReason::IbActiveBondFailover.with(detail)
            }
            Cause::Failback { from } => {
                report.failbacks += 1;
                let detail =
                    format!("{address} moved back from {} to {name}", self.ports[from].interface);
                info!(group, "bonding: failback: {detail}");
                DropReason::IbActiveBondFailback.with(detail)
            }
            Cause::Missing => {
                return info!(group, "bonding: {address} was on no port; put it on {name}");
            }
            Cause::Duplicated => {
                return warn!(group, "bonding: {address} was on several ports; kept it on {name}");
            }
        };
        outbox.send(Notice::Device { name: name.clone(), change: failure.detail.clone() });
        outbox.send_and_wait(|done| Notice::Leaving { address, failure, done });
    }

    /// Announces each address anew at start-up and whenever its port has been down, and sends
    /// the repeats that are due.
    pub fn announce(&mut self, snapshot: &Snapshot, now: Instant) {
        for number in 0..self.addresses.len() {
            if let [port] = self.holders(self.addresses[number].network.addr(), snapshot)[..]
                && let Some(link) = snapshot.link(self.interface(port))
            {
                self.announce_from(number, port, link, now);
            }
        }
    }

    fn announce_from(&mut self, number: usize, port: usize, link: &Link, now: Instant) {
        let Some(since) = self.policy.healthy_since(number, port) else { return };
        let address = &mut self.addresses[number];
        if address.announced.replace((port, since)) != Some((port, since)) {
            (address.announcements, address.announce_at) = (0, Some(now));
        }
        if address.announce_at.is_none_or(|at| now < at) {
            return;
        }
        let sent = self.announcer.send(address.network.addr(), link);
        // A new IPv6 address is unusable for a moment, and a notification comes when that ends.
        if sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable) {
            return;
        }
        address.announce_at = REPEATS.get(address.announcements).map(|&wait| now + wait);
        address.announcements += 1;
        if let (Err(error), None) = (sent, address.announce_at) {
            warn!("bonding: cannot announce {} on {}: {error}", address.network.addr(), link.name);
        }
    }

    pub fn report(&self, snapshot: &Snapshot, now: Instant, problem: Option<&str>) -> GroupReport {
        let address = |(number, address): (usize, &Address)| {
            let copies = snapshot.copies(address.network.addr());
            let failback_at =
                self.policy.failback_at(number).and_then(|at| at.checked_duration_since(now));
            BondedAddress {
                on: copies
                    .filter_map(|copy| snapshot.name(copy.index))
                    .map(str::to_owned)
                    .collect(),
                failback_at: failback_at.map(|wait| {
                    humantime::format_rfc3339_seconds(SystemTime::now() + wait).to_string()
                }),
                ..address.report.clone()
            }
        };
        GroupReport {
            name: self.config.name.clone(),
            problem: problem.map(str::to_owned),
            ports: self.ports.clone(),
            addresses: self.addresses.iter().enumerate().map(address).collect(),
        }
    }
}

fn port_state(interface: &str, snapshot: &Snapshot, needs_rdma: bool) -> BondedPort {
    let link = snapshot.link(interface);
    let rdma = link.and_then(|link| snapshot.rdma_port(link));
    let state = match (link, rdma) {
        (None, _) => PortState::Absent,
        (Some(link), _) if !link.live => PortState::Down,
        _ if !needs_rdma => PortState::Up,
        (_, Some(port)) if !port.active => PortState::RdmaDown,
        // The kernel may not say which port is IPoIB's, but its carrier follows that port.
        (Some(link), None) if link.hardware != libc::ARPHRD_INFINIBAND => PortState::NoRdma,
        _ => PortState::Up,
    };
    BondedPort { interface: interface.to_owned(), state, rdma: rdma.map(|port| port.name.clone()) }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, RecvTimeoutError};
    use std::thread;

    use super::*;

    /// Otherwise the address could go first, and its connections would drop for some other reason.
    #[test]
    fn a_move_pauses_until_the_engine_has_dropped_the_connections() {
        let network: IpNet = "10.0.0.1/24".parse().unwrap();
        let port = |name: &str, addresses| config::Port { interface: name.into(), addresses };
        let ports = vec![port("p0", vec![network]), port("p1", Vec::new())];
        let mut group = Group::new(config::Group { name: "g".into(), ports }, Vec::new(), RETRY);
        let down =
            |name: &str| BondedPort { interface: name.into(), state: PortState::Down, rdma: None };
        group.ports = vec![down("p0"), down("p1")];

        let ((outbox, mut notices), (report, went_on)) =
            (tokio::sync::mpsc::channel(8), mpsc::channel());
        thread::spawn(move || {
            let step = Move { to: 1, cause: Cause::Failover { from: 0 } };
            group.report_move(0, step, &Outbox(outbox));
            report.send(())
        });
        assert!(matches!(notices.blocking_recv(), Some(Notice::Device { .. })));
        let Some(Notice::Leaving { address, failure, done }) = notices.blocking_recv() else {
            panic!("the engine was not told");
        };
        assert_eq!((address, failure.reason), (network.addr(), DropReason::IbActiveBondFailover));
        assert_eq!(
            went_on.recv_timeout(Duration::from_millis(100)),
            Err(RecvTimeoutError::Timeout)
        );
        drop(done);
        assert_eq!(went_on.recv(), Ok(()));
    }
}
