//! Hosts and applications on a network, the scheduler that runs them, and the checks of progress.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use rds_ipc::control::{ConnectionState, DetailedReport};
use rds_proto::{DropReason, Time, TransportKind};

use super::app::{App, UPTIME};
use super::audit::Audit;
use super::daemon::{Daemon, Killed};
use super::environment::SharedNet;
use super::linux::Linux;
use super::net::{Due, Net, Wiring};
use super::{Host, MICROSECOND, MILLISECOND, SECOND, Tally, host_of, span, trace};
use crate::engine::Engine;

/// No run needs a fifth of this, so one that gets there is going round in circles.
const MAX_STEPS: u64 = 3_000_000;
/// The longest that the scheduler keeps a process waiting for a core.
const SCHEDULING: Duration = Duration::from_micros(300);

pub enum Stack {
    Rdsd(Box<Daemon>),
    Linux(Linux),
}

pub struct Machine {
    pub stack: Stack,
    /// Faults in force: those that keep the daemon from being started, and those that stop it.
    pub absent: u32,
    pub frozen: u32,
    /// It is closing its links in order to exit.
    pub stopping: bool,
    next_turn: Option<Time>,
}

/// An application, with the scheduler's notes on it.
struct Process {
    app: App,
    is_booked: bool,
    /// An event loop that finds nothing to do waits longer each time, rather than spin.
    delay: Duration,
}

/// Something that is to happen later.
type Deferred = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub net: SharedNet,
    pub audit: Audit,
    pub rng: Rng,
    pub machines: Vec<Machine>,
    /// When the last fault ends.
    pub calm_at: Time,
    pub steps: u64,
    processes: Vec<Process>,
    deferred: Vec<Option<Deferred>>,
}

impl World {
    /// One host for each stack, in the order of their addresses.
    pub fn new(wiring: Wiring, stacks: Vec<Stack>, apps: Vec<App>, mut rng: Rng) -> Self {
        trace!(Time::default(), "{wiring:?}");
        let mut net = Net::new(wiring, rng.fork());
        for (host, stack) in stacks.iter().enumerate() {
            net.is_linux[host] = matches!(stack, Stack::Linux(_));
        }
        net.listening = net.is_linux;
        let machine =
            |stack| Machine { stack, absent: 0, frozen: 0, stopping: false, next_turn: None };
        let process = |app| Process { app, is_booked: false, delay: Duration::ZERO };
        let mut world = Self {
            net: Rc::new(RefCell::new(net)),
            audit: Audit::default(),
            rng,
            machines: stacks.into_iter().map(machine).collect(),
            calm_at: Time::default(),
            steps: 0,
            processes: apps.into_iter().map(process).collect(),
            deferred: Vec::new(),
        };
        (0..world.machines.len()).for_each(|host| world.supervise(host));
        world
    }

    pub fn now(&self) -> Time {
        self.net.borrow().now
    }

    pub fn apps(&mut self) -> impl Iterator<Item = &mut App> {
        self.processes.iter_mut().map(|process| &mut process.app)
    }

    pub fn app(&mut self, address: SocketAddr) -> &mut App {
        self.apps().find(|app| app.address == address).expect("an application is there")
    }

    pub fn daemon(&mut self, host: Host) -> Option<&mut Daemon> {
        match &mut self.machines[host].stack {
            Stack::Rdsd(daemon) => Some(daemon),
            Stack::Linux(_) => None,
        }
    }

    /// Has the application at `from` send a message, as soon as it can.
    pub fn send(&mut self, from: SocketAddr, to: SocketAddr, len: usize) {
        match &mut self.machines[host_of(from.ip())].stack {
            Stack::Linux(linux) => linux.send(to, len),
            Stack::Rdsd(_) => self.app(from).plan.push_back((to, len)),
        }
    }

    /// Lets an application send all that it can before anything else runs.
    pub fn flush_plan(&mut self, address: SocketAddr) {
        UPTIME.set(self.now() - Time::default());
        let process = self.processes.iter_mut().find(|process| process.app.address == address);
        let app = &mut process.expect("an application is there").app;
        while app.run(&mut self.audit, &mut self.rng) {}
        self.daemon(host_of(address.ip())).into_iter().for_each(Daemon::listen_for_doorbells);
    }

    /// Has something happen after a time. The world is not calm before then.
    pub fn after(&mut self, time: Duration, action: impl FnOnce(&mut Self) + 'static) {
        let at = self.now() + time;
        self.calm_at = self.calm_at.max(at);
        self.net.borrow_mut().schedule(at, Due::Deferred(self.deferred.len()));
        self.deferred.push(Some(Box::new(action)));
    }

    /// A request to a host's engine. `None` if it is away or stopped, or dies of it.
    pub fn call<R>(&mut self, host: Host, request: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let awake = self.machines[host].frozen == 0;
        let result = self.daemon(host).filter(|_| awake)?.call(request);
        self.follow_up(host, result).flatten()
    }

    /// Ends a host's daemon at once, as `kill -9` does.
    pub fn kill(&mut self, host: Host) {
        let Stack::Rdsd(daemon) = &mut self.machines[host].stack else { return };
        let mut net = self.net.borrow_mut();
        trace!(net.now, "{host} has no daemon");
        daemon.exit(&mut self.audit.tally);
        net.listening[host] = false;
        let links = net.links_of(host);
        if !links.is_empty() {
            // Linux has freed whatever this host's TCP has taken.
            self.audit
                .excuse(|(from, to)| net.is_linux[host_of(from.ip())] && host_of(to.ip()) == host);
        }
        links.into_iter().for_each(|link| net.close(link));
    }

    /// Starts a host's daemon, as systemd would, unless it runs or a fault keeps it away.
    pub fn supervise(&mut self, host: Host) {
        let Machine { stack: Stack::Rdsd(daemon), absent: 0, stopping, .. } =
            &mut self.machines[host]
        else {
            return;
        };
        if daemon.engine().is_some() {
            return;
        }
        trace!(self.net.borrow().now, "{host} starts a daemon");
        *stopping = false;
        let apps = self.processes.iter_mut().map(|process| &mut process.app);
        let local = apps.filter(|app| host_of(app.address.ip()) == host);
        let open = |engine: &mut Engine| local.for_each(|app| app.open(engine));
        let result = daemon.start(&self.net, host).and_then(|()| daemon.call(open));
        self.follow_up(host, result);
    }

    /// Sees to what an engine's work has led to.
    fn follow_up<R>(&mut self, host: Host, result: Result<R, Killed>) -> Option<R> {
        let stopping = self.machines[host].stopping;
        let daemon = self.daemon(host)?;
        if result.is_err() {
            daemon.crash_after = std::mem::replace(&mut daemon.next_crash_after, u64::MAX);
            self.audit.count("killed in a commit");
            self.kill(host);
            self.after(MILLISECOND, move |world| world.supervise(host));
        } else if stopping && daemon.engine().is_some_and(|engine| !engine.has_links()) {
            self.audit.count("stopped");
            self.kill(host);
        }
        self.wake_apps(|app| host_of(app.address.ip()) == host);
        result.ok()
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    /// Returns whether `done` came true in time.
    pub fn run_until(&mut self, time: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.now() + time;
        self.wake_apps(|_| true);
        while !done(self) {
            (0..self.machines.len()).for_each(|host| self.book_turn(host));
            self.steps += 1;
            assert!(self.steps < MAX_STEPS, "it does not come to rest");
            let Some(due) = self.net.borrow_mut().advance(limit) else { return false };
            match due {
                Due::Packet(end) => self.net.borrow_mut().carry(end),
                Due::Turn(host) => self.turn(host),
                Due::App(index) => self.run_app(index),
                Due::Deferred(index) => {
                    self.deferred[index].take().expect("it is due once")(self);
                    self.wake_apps(|_| true);
                }
            }
        }
        true
    }

    fn book_turn(&mut self, host: Host) {
        let (machine, mut net) = (&mut self.machines[host], self.net.borrow_mut());
        let deadline = match &machine.stack {
            _ if machine.frozen > 0 => return,
            Stack::Rdsd(daemon) => daemon.deadline(net.now),
            Stack::Linux(linux) => linux.deadline(net.now),
        };
        let due = if net.events[host].is_empty() { deadline } else { Some(net.now) };
        let Some(due) = due.map(|due| due.max(net.now)) else { return };
        if machine.next_turn.is_none_or(|booked| booked > due + SCHEDULING) {
            let at = due + span(&mut self.rng, MICROSECOND, SCHEDULING);
            machine.next_turn = Some(at);
            net.schedule(at, Due::Turn(host));
        }
    }

    fn turn(&mut self, host: Host) {
        let (now, machine) = (self.now(), &mut self.machines[host]);
        if machine.next_turn.take_if(|at| *at == now).is_none() || machine.frozen > 0 {
            return;
        }
        match &mut machine.stack {
            Stack::Linux(linux) => linux.turn(&mut self.net.borrow_mut(), &mut self.audit),
            Stack::Rdsd(daemon) => {
                let result = daemon.turn(self.rng.u8(..4) == 0);
                self.follow_up(host, result);
            }
        }
    }

    fn wake_apps(&mut self, chosen: impl Fn(&App) -> bool) {
        for (index, process) in self.processes.iter_mut().enumerate() {
            if !process.is_booked && chosen(&process.app) && process.app.is_runnable() {
                process.is_booked = true;
                let mut net = self.net.borrow_mut();
                let at = net.now + process.delay + span(&mut self.rng, MICROSECOND, SCHEDULING);
                net.schedule(at, Due::App(index));
            }
        }
    }

    fn run_app(&mut self, index: usize) {
        UPTIME.set(self.now() - Time::default());
        let process = &mut self.processes[index];
        process.is_booked = false;
        let moved = process.app.run(&mut self.audit, &mut self.rng);
        let spun = !moved && process.app.is_runnable();
        let longer = (2 * process.delay).clamp(SCHEDULING, 100 * MILLISECOND);
        process.delay = if spun { longer } else { Duration::ZERO };
        let address = process.app.address;
        trace!(self.net.borrow().now, "{address} runs, and has {} to send", process.app.plan.len());
        self.daemon(host_of(address.ip())).into_iter().for_each(Daemon::listen_for_doorbells);
        self.wake_apps(|app| app.address == address);
    }

    /// How many connections have dropped on a host, by reason.
    pub fn drops(&self, host: Host) -> Vec<(DropReason, u64)> {
        match &self.machines[host].stack {
            Stack::Rdsd(daemon) => daemon.hub.totals().drops.into_iter().collect(),
            Stack::Linux(_) => Vec::new(),
        }
    }

    pub fn report(&mut self, host: Host) -> Option<DetailedReport> {
        self.call(host, |engine| engine.detailed_report(false))
    }

    /// What keeps the world from being at rest, if anything does.
    fn unfinished(&self) -> Option<Unfinished> {
        let messages =
            || self.audit.outstanding().map(|(pair, count)| Unfinished::Messages(pair, count));
        let sender = || self.processes.iter().find(|process| !process.app.is_finished());
        let is_ready = |machine: &Machine| match &machine.stack {
            Stack::Linux(linux) => linux.is_finished(),
            Stack::Rdsd(daemon) => {
                daemon.engine().map(Engine::connections_up).is_some_and(|(up, all)| up == all)
            }
        };
        messages()
            .or_else(|| sender().map(|process| Unfinished::Sender(process.app.address)))
            .or_else(|| {
                self.machines.iter().position(|machine| !is_ready(machine)).map(Unfinished::Host)
            })
    }

    /// Runs until every message has arrived, every sender has finished and every connection is up.
    /// The error says what was stuck when no message had arrived for a whole `time`.
    pub fn try_settle(&mut self, time: Duration) -> Result<(), Unfinished> {
        self.run_for(self.calm_at - self.now());
        // Not at every step, as looking takes longer than a step does.
        let at_rest = |world: &Self| world.steps.is_multiple_of(16) && world.unfinished().is_none();
        loop {
            let before = self.audit.tally.get("received").copied();
            self.run_until(time, at_rest);
            if let Some(Unfinished::Host(_)) = self.unfinished() {
                // A connection that never came to anything is shown as down for a minute.
                self.run_until(61 * SECOND, at_rest);
            }
            match self.unfinished() {
                None => return Ok(()),
                Some(stuck) if self.audit.tally.get("received").copied() == before => {
                    return Err(stuck);
                }
                Some(_) => {}
            }
        }
    }

    #[track_caller]
    pub fn settle(&mut self, time: Duration) {
        if let Err(stuck) = self.try_settle(time) {
            (0..self.machines.len())
                .for_each(|host| trace!(self.now(), "{:#?}", self.report(host)));
            panic!("no progress in {time:?}: {stuck}");
        }
    }

    /// Checks that a settled world stays so with nothing left over, and gives its tally.
    pub fn finish(mut self) -> Tally {
        let hosts = 0..self.machines.len();
        let before: Vec<_> = hosts.clone().map(|host| self.drops(host)).collect();
        self.run_for(10 * SECOND);
        assert_eq!(self.audit.outstanding(), None);
        let after: Vec<_> = hosts.clone().map(|host| self.drops(host)).collect();
        assert_eq!(before, after, "a connection dropped with nothing wrong");
        for host in hosts.clone() {
            let Some(DetailedReport { mut connections, sockets, .. }) = self.report(host) else {
                continue;
            };
            connections.retain(|conn| !conn.details.dormant || conn.queued_bytes > 0);
            for conn in &connections {
                let state = (conn.state, conn.queued_bytes, conn.paused, conn.congested_ports);
                assert_eq!(state, (ConnectionState::Up, 0, false, 0), "left over: {conn:?}");
            }
            assert!(!sockets.iter().any(|s| s.lingering || s.congested), "left over: {sockets:?}");
            let remote = connections.iter().filter(|conn| conn.transport != TransportKind::Loop);
            assert_eq!(
                self.net.borrow().links_of(host).len(),
                remote.count(),
                "{host} leaks links"
            );
        }
        for host in hosts {
            self.kill(host);
            let totals = self.daemon(host).map(|daemon| daemon.hub.totals()).unwrap_or_default();
            for (reason, count) in totals.drops.into_iter().chain(totals.failed_connects) {
                let vague = [DropReason::Default, DropReason::InvConnState].contains(&reason);
                assert!(!vague, "{host} had no real cause for a drop: {reason}");
                *self.audit.tally.entry(reason.name()).or_default() += count;
            }
        }
        assert!(self.audit.tally.contains_key("received"), "the scenario sent nothing");
        self.audit.tally.insert("steps", self.steps);
        self.audit.tally
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Unfinished {
    #[error("{1} messages have not arrived on {0:?}")]
    Messages(super::audit::Pair, usize),
    #[error("the sender at {0} is blocked, or has not got its buffer back")]
    Sender(SocketAddr),
    #[error("host {0} has no daemon, a connection that is down, or a blocked sender")]
    Host(Host),
}
