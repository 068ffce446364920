//! Hosts on a network, and the faults that befall them.

use std::time::Duration;

use fastrand::Rng;
use rds_proto::Time;
use rds_proto::connection::{Settings, State};

use crate::audit::Audit;
use crate::daemon::{Daemon, Engine, Folder, Step};
use crate::net::{Due, Net, Wiring};
use crate::{Host, MICROSECOND, MILLISECOND, SECOND, span, trace};

/// No run needs a tenth of this, so one that gets there is going round in circles.
const MAX_STEPS: u64 = 500_000;

/// Something that goes wrong. Some faults last for a time.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// `rds-ctl reset`.
    Reset(Host, Host),
    /// One of the host's links dies, perhaps without the other end hearing.
    Sever { host: Host, silently: bool },
    /// Packets from one host to another vanish.
    Cut(Host, Host),
    /// Bonding moves the host's address to another port.
    Failover(Host),
    /// `SIGSTOP`: the kernel goes on.
    Freeze(Host),
    /// The application does not read.
    Clog(Host),
    /// `SIGTERM`, and then a new daemon.
    Stop(Host),
    /// `kill -9` after this many steps of committing, and then a new daemon.
    Kill(Host, u32),
    /// `kill -9`, and the state folder is lost.
    Wipe(Host),
    /// The host goes silent, and comes back with nothing.
    PowerCut(Host),
}

struct Machine {
    settings: Settings,
    daemon: Option<Daemon>,
    folder: Folder,
    /// Faults in force: those that keep the daemon away, stopped, and without a reader.
    absent: u32,
    frozen: u32,
    clogged: u32,
    next_turn: Option<Time>,
}

pub struct World {
    pub net: Net,
    pub audit: Audit,
    pub steps: u64,
    machines: Vec<Machine>,
    faults: Vec<Fault>,
    /// When the last fault ends.
    pub calm_at: Time,
}

impl World {
    /// One host for each of `settings`, in the order of their addresses.
    pub fn new(wiring: Wiring, settings: &[Settings], rng: Rng) -> Self {
        trace!(Time::default(), "{wiring:?} {settings:?}");
        let machine = |&settings| Machine {
            settings,
            daemon: None,
            folder: Folder::default(),
            absent: 0,
            frozen: 0,
            clogged: 0,
            next_turn: None,
        };
        let mut world = Self {
            net: Net::new(wiring, rng),
            audit: Audit::default(),
            steps: 0,
            machines: settings.iter().map(machine).collect(),
            faults: Vec::new(),
            calm_at: Time::default(),
        };
        (0..settings.len()).for_each(|host| world.supervise(host));
        world
    }

    pub fn send(&mut self, from: Host, to: Host, count: u32, longest: u32) {
        trace!(self.net.now, "{from} sends {count} to {to}");
        for _ in 0..count {
            let message = self.audit.send(from, to, self.net.rng.u32(1..=longest));
            self.machines[from].folder.ring.push_back((to, message));
        }
    }

    pub fn reconfigure(&mut self, host: Host, settings: Settings) {
        if self.machines[host].frozen == 0 {
            trace!(self.net.now, "{host} takes {settings:?}");
            self.machines[host].settings = settings;
            self.drive(host, |engine| engine.reconfigure());
        }
    }

    pub fn inflict(&mut self, fault: Fault, lasting: Duration) {
        trace!(self.net.now, "{fault:?} for {lasting:?}");
        match fault {
            Fault::Reset(host, peer) => self.drive(host, |engine| engine.reset(peer)),
            Fault::Sever { host, silently } => {
                let links = self.net.links_of(host);
                self.net.rng.choice(links).inspect(|&link| self.net.sever(link, silently));
            }
            Fault::Cut(from, to) => self.net.cuts[from][to] += 1,
            Fault::Failover(host) => self.drive(host, |engine| engine.move_address(false)),
            Fault::Freeze(host) => self.machines[host].frozen += 1,
            Fault::Clog(host) => self.machines[host].clogged += 1,
            Fault::Stop(host) => {
                self.machines[host].absent += 1;
                self.drive(host, |engine| engine.begin_stop());
            }
            Fault::Kill(host, fuse) => {
                self.machines[host].absent += 1;
                self.machines[host].daemon.iter_mut().for_each(|daemon| daemon.fuse = Some(fuse));
            }
            Fault::Wipe(host) | Fault::PowerCut(host) => {
                if let Fault::PowerCut(_) = fault {
                    self.net.forget_links(host);
                    self.net.cuts.iter_mut().for_each(|from| from[host] += 1);
                }
                self.kill(host);
                self.machines[host].absent += 1;
                self.machines[host].folder = Folder::default();
                self.audit.lose_state(host);
            }
        }
        self.prolong(fault, lasting);
    }

    fn prolong(&mut self, fault: Fault, lasting: Duration) {
        self.calm_at = self.calm_at.max(self.net.now + lasting);
        self.net.schedule(self.net.now + lasting, Due::Recovery(self.faults.len()));
        self.faults.push(fault);
    }

    fn lift(&mut self, fault: Fault) {
        trace!(self.net.now, "{fault:?} ends");
        match fault {
            Fault::Reset(..) | Fault::Sever { .. } => {}
            Fault::Cut(from, to) => self.net.cuts[from][to] -= 1,
            Fault::Failover(host) if self.machines[host].frozen > 0 => {
                self.prolong(fault, 10 * MILLISECOND)
            }
            Fault::Failover(host) => self.drive(host, |engine| engine.move_address(true)),
            Fault::Freeze(host) => {
                self.machines[host].frozen -= 1;
                self.drive(host, |engine| engine.resume_reading());
            }
            Fault::Clog(host) => {
                self.machines[host].clogged -= 1;
                self.drive(host, |engine| engine.resume_reading());
            }
            Fault::Stop(host)
            | Fault::Kill(host, _)
            | Fault::Wipe(host)
            | Fault::PowerCut(host) => {
                if let Fault::PowerCut(_) = fault {
                    self.net.cuts.iter_mut().for_each(|from| from[host] -= 1);
                }
                self.machines[host].absent -= 1;
                self.kill(host);
                self.supervise(host);
            }
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(self.net.now + time, |_| false);
    }

    /// Returns whether `done` came true by `limit`.
    pub fn run_until(&mut self, limit: Time, done: impl Fn(&Self) -> bool) -> bool {
        while !done(self) {
            (0..self.machines.len()).for_each(|host| self.wake(host));
            self.steps += 1;
            assert!(self.steps < MAX_STEPS, "it does not come to rest");
            match self.net.advance(limit) {
                None => return false,
                Some(Due::Packet(end)) => self.net.carry(end),
                Some(Due::Recovery(fault)) => self.lift(self.faults[fault]),
                Some(Due::Turn(host)) => {
                    let next_turn = &mut self.machines[host].next_turn;
                    if next_turn.take_if(|at| *at == self.net.now).is_some() {
                        self.drive(host, |engine| engine.turn());
                    }
                }
            }
        }
        true
    }

    /// Whether every message has arrived, and every connection is up on one link at both ends.
    pub fn is_settled(&self) -> bool {
        let conn = |host: Host, peer| self.machines[host].daemon.as_ref()?.conns.get(&peer);
        let link = |host, peer| {
            let protocol = &conn(host, peer)?.protocol;
            protocol.primary().filter(|_| protocol.state() == State::Up)
        };
        let mut pairs = (0..self.machines.len())
            .flat_map(|host| (0..self.machines.len()).map(move |peer| (host, peer)));
        self.audit.is_settled()
            && pairs.all(|(host, peer)| match (link(host, peer), link(peer, host)) {
                (Some(ours), Some(theirs)) => ours.0 ^ 1 == theirs.0,
                _ => conn(host, peer).is_none(),
            })
    }

    /// Checks that a settled world stays so, with no drop and no link left over.
    pub fn stays_settled(&mut self) {
        let drops = self.audit.outages.len();
        self.run_for(10 * SECOND);
        assert_eq!(self.audit.outages[drops..], [], "a connection dropped with nothing wrong");
        assert!(self.is_settled());
        for (host, machine) in self.machines.iter().enumerate() {
            let conns = machine.daemon.as_ref().map(|daemon| daemon.conns.len());
            assert_eq!(Some(self.net.links_of(host).len()), conns, "{host} leaks links");
        }
    }

    /// Books a turn for when the daemon has work, allowing for the scheduler's delay.
    fn wake(&mut self, host: Host) {
        let (machine, now) = (&mut self.machines[host], self.net.now);
        let Some(daemon) = machine.daemon.as_ref().filter(|_| machine.frozen == 0) else { return };
        let prompted = !(self.net.notices[host].is_empty() && machine.folder.ring.is_empty());
        let Some(due) = prompted.then_some(now).or_else(|| daemon.deadline()) else { return };
        if machine.next_turn.is_none_or(|booked| booked > due.max(now) + 300 * MICROSECOND) {
            let at = due.max(now) + span(&mut self.net.rng, MICROSECOND, 300 * MICROSECOND);
            machine.next_turn = Some(at);
            self.net.schedule(at, Due::Turn(host));
        }
    }

    fn drive(&mut self, host: Host, work: impl FnOnce(&mut Engine<'_>) -> Step) {
        let Self { machines, net, audit, .. } = self;
        let Machine { settings, daemon: Some(daemon), folder, frozen: 0, clogged, .. } =
            &mut machines[host]
        else {
            return;
        };
        let (settings, full) = (*settings, *clogged > 0);
        let killed =
            work(&mut Engine { host, settings, full, daemon, folder, net, audit }).is_err();
        if killed || (daemon.stopping && !daemon.has_links()) {
            self.audit.count(if killed { "killed in a commit" } else { "stopped" });
            self.kill(host);
        }
    }

    fn kill(&mut self, host: Host) {
        trace!(self.net.now, "{host} has no daemon");
        (self.machines[host].daemon, self.net.listening[host]) = (None, false);
        self.net.links_of(host).into_iter().for_each(|link| self.net.close(link));
    }

    fn supervise(&mut self, host: Host) {
        let machine = &mut self.machines[host];
        if machine.absent == 0 {
            (machine.daemon, self.net.listening[host]) = (Some(Daemon::default()), true);
            let frozen = std::mem::take(&mut machine.frozen);
            self.drive(host, |engine| engine.recover());
            self.machines[host].frozen = frozen;
        }
    }
}
