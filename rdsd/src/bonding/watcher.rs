//! The thread's loop: read the host's state, move addresses, tell the engine, and wait.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_ipc::control::GroupReport;
use rustix::thread::{CapabilitySet, capabilities};
use tokio::sync::watch;
use tracing::{error, warn};

use super::group::Group;
use super::host::{Host, Snapshot};
use super::{Notice, Outbox, Settings};
use crate::config::HostAddresses;

/// How often groups are polled. RDMA ports send no notifications, and Linux may delay that of a
/// lost carrier by a second.
const TICK_MS: u8 = 100;

const NO_ADMIN: &str = "rdsd lacks CAP_NET_ADMIN, so it will move no address";
const NO_RAW: &str =
    "rdsd lacks CAP_NET_RAW, so it cannot announce a move, and peers will be slow to follow";
const REMEDY: &str = "under systemd, install the drop-in bonding.conf";

/// The interfaces that have each address, by index, with their names.
type Locations = BTreeMap<IpAddr, BTreeMap<u32, String>>;

fn locations(snapshot: &Snapshot) -> Locations {
    let mut locations = Locations::new();
    for copy in snapshot.addresses.iter().filter(|copy| copy.usable) {
        let name = snapshot.name(copy.index).unwrap_or("an interface that is gone");
        locations.entry(copy.network.addr()).or_default().insert(copy.index, name.to_owned());
    }
    locations
}

pub(super) struct Watcher {
    host: Host,
    outbox: Outbox,
    /// `None` until they have been read.
    pub addresses: watch::Sender<Option<HostAddresses>>,
    groups: Vec<Group>,
    problem: Option<&'static str>,
    /// Interfaces that were down at some time since the last snapshot.
    outages: BTreeSet<String>,
    locations: Locations,
    reported: Vec<GroupReport>,
}

impl Watcher {
    pub fn new(outbox: Outbox) -> io::Result<Self> {
        let mut host = Host::open()?;
        // This fails if the list changes while it is read. The first step then reports every
        // address as new, which does no harm.
        let snapshot = host.snapshot(false).ok();
        let locations = snapshot.as_ref().map(locations).unwrap_or_default();
        let addresses = watch::Sender::new(snapshot.as_ref().map(Snapshot::host_addresses));
        let (groups, problem, outages, reported) = Default::default();
        Ok(Self { host, outbox, addresses, groups, problem, outages, locations, reported })
    }

    /// Runs until the other end of `wake` is closed. A byte on it means new settings.
    pub fn run(mut self, settings: &Receiver<Settings>, mut wake: UnixStream) {
        let mut failing = false;
        loop {
            settings.try_iter().for_each(|settings| self.configure(settings));
            let result = self.step();
            if let Err(error) = &result
                && error.kind() != io::ErrorKind::Interrupted
                && !failing
            {
                warn!("cannot read the host's interfaces and addresses: {error}");
            }
            failing = result.is_err();
            let timeout =
                if failing || !self.groups.is_empty() { TICK_MS.into() } else { PollTimeout::NONE };
            let mut waits = [wake.as_fd(), self.host.notifications()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let woken = poll(&mut waits, timeout).is_ok() && waits[0].any() == Some(true);
            if woken && matches!(wake.read(&mut [0; 64]), Ok(0)) {
                return;
            }
        }
    }

    /// A group that is unchanged keeps its timers and counts.
    pub fn configure(&mut self, Settings { hold_down, groups }: Settings) {
        let mut old = std::mem::take(&mut self.groups);
        for (config, rdma) in groups {
            let same = old.iter().position(|group| group.config == config && group.rdma == rdma);
            let mut group =
                same.map_or_else(|| Group::new(config, rdma, hold_down), |at| old.swap_remove(at));
            group.policy.hold_down = hold_down;
            self.groups.push(group);
        }
        // If the capabilities cannot be read, a move that fails will report the cause.
        let held = capabilities(None).map_or(CapabilitySet::all(), |sets| sets.effective);
        let needed = [(CapabilitySet::NET_ADMIN, NO_ADMIN), (CapabilitySet::NET_RAW, NO_RAW)];
        let missing = needed.into_iter().find(|&(capability, _)| !held.contains(capability));
        let problem = missing.filter(|_| !self.groups.is_empty()).map(|(_, problem)| problem);
        if let Some(problem) = problem.filter(|_| problem != self.problem) {
            error!("bonding: {problem}; {REMEDY}");
        }
        self.problem = problem;
    }

    fn step(&mut self) -> io::Result<()> {
        let with_rdma = self.groups.iter().any(|group| !group.rdma.is_empty());
        self.outages.extend(self.host.take_outages());
        let mut snapshot = self.host.snapshot(with_rdma)?;
        let outages = std::mem::take(&mut self.outages);
        let now = Instant::now();
        let mut touched = BTreeSet::new();
        for group in &mut self.groups {
            group.observe(&snapshot, &outages, now, &self.outbox);
            if self.problem != Some(NO_ADMIN) {
                touched.extend(group.act(&mut self.host, &snapshot, now, &self.outbox));
            }
        }
        if !touched.is_empty() {
            // What rdsd moved itself is not a loss.
            self.locations.retain(|address, _| !touched.contains(address));
            snapshot = self.host.snapshot(with_rdma)?;
        }
        let addresses = Some(snapshot.host_addresses());
        if *self.addresses.borrow() != addresses {
            self.addresses.send_replace(addresses);
        }
        self.notice_changes(locations(&snapshot), &touched);
        if self.problem.is_none() {
            self.groups.iter_mut().for_each(|group| group.announce(&snapshot, now));
        }
        let reports: Vec<_> = self
            .groups
            .iter()
            .map(|group| group.report(&snapshot, Instant::now(), self.problem))
            .collect();
        if reports != self.reported {
            self.reported.clone_from(&reports);
            self.outbox.send(Notice::Groups(reports));
        }
        Ok(())
    }

    fn notice_changes(&mut self, now: Locations, touched: &BTreeSet<IpAddr>) {
        let before = std::mem::replace(&mut self.locations, now);
        for (&address, was_on) in &before {
            let is_on = self.locations.get(&address);
            let left =
                was_on.iter().find(|(index, _)| is_on.is_none_or(|on| !on.contains_key(index)));
            let Some((_, from)) = left else { continue };
            let to = is_on.and_then(|on| on.values().next());
            let detail = match to {
                Some(to) => format!("{address} was moved from {from} to {to}"),
                None => format!("{address} was removed from {from}"),
            };
            self.outbox.send(Notice::Lost { address, detail });
            if to.is_some() {
                self.outbox.send(Notice::Arrived(address));
            }
        }
        let new = self
            .locations
            .keys()
            .filter(|address| !before.contains_key(address) && !touched.contains(address));
        new.for_each(|&address| self.outbox.send(Notice::Arrived(address)));
    }
}
