//! The thread's loop: look at the host, act, tell the engine, and wait for news.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_ipc::control::GroupReport;
use tracing::{error, warn};

use super::group::Group;
use super::host::{Capability, Host, View};
use super::{Notice, Outbox, Settings};

/// How often groups are looked at without news. RDMA ports send none, and Linux may hold back
/// news of a lost carrier for a second.
const TICK_MS: u8 = 100;

const NO_ADMIN: &str = "rdsd lacks CAP_NET_ADMIN, so it will move no address";
const NO_RAW: &str =
    "rdsd lacks CAP_NET_RAW, so it cannot announce a move, and peers will be slow to follow";
const REMEDY: &str = "under systemd, install the drop-in bonding.conf";

/// The interfaces that have each address, by index, with their names.
type Places = BTreeMap<IpAddr, BTreeMap<u32, String>>;

fn places(view: &View) -> Places {
    let mut places = Places::new();
    for copy in view.addresses.iter().filter(|copy| copy.usable) {
        let name = view.name(copy.index).unwrap_or("an interface that is gone");
        places.entry(copy.network.addr()).or_default().insert(copy.index, name.to_owned());
    }
    places
}

pub(super) struct Watcher {
    host: Host,
    outbox: Outbox,
    groups: Vec<Group>,
    problem: Option<&'static str>,
    /// Interfaces that were down at some time since the last look that succeeded.
    outages: BTreeSet<String>,
    places: Places,
    reported: Vec<GroupReport>,
}

impl Watcher {
    pub fn new(outbox: Outbox) -> io::Result<Self> {
        let mut host = Host::open()?;
        // A busy host can tear a list, and the first step then finds every address new.
        let places = host.look(false).map(|view| places(&view)).unwrap_or_default();
        let (groups, problem, outages, reported) = Default::default();
        Ok(Self { host, outbox, groups, problem, outages, places, reported })
    }

    /// Runs until the other end of `bell` is closed. A byte on it means new settings.
    pub fn run(mut self, settings: &Receiver<Settings>, mut bell: UnixStream) {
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
            let mut waits =
                [bell.as_fd(), self.host.news()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let rang = poll(&mut waits, timeout).is_ok() && waits[0].any() == Some(true);
            if rang && matches!(bell.read(&mut [0; 64]), Ok(0)) {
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
        let lacks = [(Capability::NetAdmin, NO_ADMIN), (Capability::NetRaw, NO_RAW)];
        let lack = lacks
            .into_iter()
            .find(|(capability, _)| !self.groups.is_empty() && capability.is_lacking());
        let problem = lack.map(|(_, problem)| problem);
        if let Some(problem) = problem.filter(|_| problem != self.problem) {
            error!("bonding: {problem}; {REMEDY}");
        }
        self.problem = problem;
    }

    fn step(&mut self) -> io::Result<()> {
        let with_rdma = self.groups.iter().any(|group| !group.rdma.is_empty());
        self.outages.extend(self.host.take_outages());
        let mut view = self.host.look(with_rdma)?;
        let outages = std::mem::take(&mut self.outages);
        let now = Instant::now();
        let mut touched = BTreeSet::new();
        for group in &mut self.groups {
            group.observe(&view, &outages, now, &self.outbox);
            if self.problem != Some(NO_ADMIN) {
                touched.extend(group.act(&mut self.host, &view, now, &self.outbox));
            }
        }
        if !touched.is_empty() {
            // What rdsd moved itself is not a loss.
            self.places.retain(|address, _| !touched.contains(address));
            view = self.host.look(with_rdma)?;
        }
        self.notice_changes(places(&view), &touched);
        if self.problem.is_none() {
            self.groups.iter_mut().for_each(|group| group.announce(&view, now));
        }
        let reports: Vec<_> = self
            .groups
            .iter()
            .map(|group| group.report(&view, Instant::now(), self.problem))
            .collect();
        if reports != self.reported {
            self.reported.clone_from(&reports);
            self.outbox.send(Notice::Groups(reports));
        }
        Ok(())
    }

    fn notice_changes(&mut self, now: Places, touched: &BTreeSet<IpAddr>) {
        let before = std::mem::replace(&mut self.places, now);
        for (&address, was_on) in &before {
            let is_on = self.places.get(&address);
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
            .places
            .keys()
            .filter(|address| !before.contains_key(address) && !touched.contains(address));
        new.for_each(|&address| self.outbox.send(Notice::Arrived(address)));
    }
}
