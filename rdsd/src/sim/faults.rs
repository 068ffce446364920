//! What goes wrong in a world.

use std::net::SocketAddr;
use std::time::Duration;

use rds_proto::{ConnKey, DropReason};

use super::world::{Stack, World};
use super::{Host, MILLISECOND, address_of, host_of, trace};
use crate::engine::{AddressChange, Engine};

/// Most faults last for a time. Those that concern a daemon do nothing to a Linux host.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// `rds-ctl reset`, on the first host for the second.
    Reset(Host, Host),
    /// One of the host's links dies, perhaps without the other end hearing.
    Sever { host: Host, silently: bool },
    /// Packets from one host to another vanish.
    Cut(Host, Host),
    /// Bonding moves the host's address to another port.
    Failover(Host),
    /// `SIGSTOP`: the host's TCP goes on.
    Freeze(Host),
    /// The application does not read.
    Distract(SocketAddr),
    /// Its thread for RDMA operations does not run.
    StopThread(SocketAddr),
    /// The application cancels what it has queued, for one destination or all.
    Cancel(SocketAddr, Option<SocketAddr>),
    /// `SIGTERM`, and then a new daemon.
    Stop(Host),
    /// `kill -9` after this many crash points, and then a new daemon.
    Kill(Host, u64),
    /// `kill -9`, and the state folder is lost.
    Wipe(Host),
    /// The host goes silent, and comes back with nothing.
    PowerCut(Host),
}

impl Fault {
    pub fn inflict(self, world: &mut World, lasting: Duration) {
        trace!(world.now(), "{self:?} for {lasting:?}");
        if self.daemon_host().is_some_and(|host| world.daemon(host).is_none()) {
            return;
        }
        self.begin(world);
        world.after(lasting, move |world| self.end(world));
    }

    fn daemon_host(self) -> Option<Host> {
        match self {
            Self::Sever { .. } | Self::Cut(..) | Self::Distract(_) | Self::StopThread(_) => None,
            Self::Cancel(from, _) => Some(host_of(from.ip())),
            Self::Reset(host, _) | Self::Kill(host, _) => Some(host),
            Self::Failover(host) | Self::Freeze(host) | Self::Stop(host) => Some(host),
            Self::Wipe(host) | Self::PowerCut(host) => Some(host),
        }
    }

    fn begin(self, world: &mut World) {
        match self {
            Self::Reset(host, peer) => {
                let failure = DropReason::UserReset.with("by the simulator");
                let cause =
                    |key: ConnKey, _| (host_of(key.remote) == peer).then(|| failure.clone());
                world.call(host, |engine| engine.reset_connections(cause));
            }
            Self::Sever { host, silently } => {
                let mut net = world.net.borrow_mut();
                world.rng.choice(net.links_of(host)).inspect(|&link| net.sever(link, silently));
            }
            Self::Cut(from, to) => world.net.borrow_mut().cuts[from][to] += 1,
            Self::Failover(host) => {
                let failure = DropReason::IbActiveBondFailover.with("by the simulator");
                move_address(world, host, AddressChange::Leaving(failure));
            }
            Self::Freeze(host) => world.machines[host].frozen += 1,
            Self::Distract(address) => distract(world, address, true),
            Self::StopThread(address) => {
                world.app(address).operator.iter_mut().for_each(|it| it.stops += 1)
            }
            Self::Cancel(from, to) => {
                let Some(number) = world.app(from).number() else { return };
                world.audit.excuse(|pair| pair.0 == from && to.is_none_or(|to| to == pair.1));
                let result = world.call(host_of(from.ip()), |engine| engine.cancel(number, to));
                result.transpose().expect("a bound socket can cancel");
            }
            Self::Stop(host) => {
                world.machines[host].absent += 1;
                world.machines[host].stopping |= world.machines[host].frozen == 0;
                world.call(host, Engine::begin_stop);
            }
            Self::Kill(host, points) => {
                world.machines[host].absent += 1;
                world.daemon(host).into_iter().for_each(|daemon| daemon.crash_after = points);
            }
            Self::PowerCut(host) => {
                let mut net = world.net.borrow_mut();
                net.forget_links(host);
                net.cuts.iter_mut().for_each(|from| from[host] += 1);
                drop(net);
                Self::Wipe(host).begin(world);
            }
            Self::Wipe(host) => {
                world.machines[host].absent += 1;
                world.kill(host);
                world
                    .apps()
                    .filter(|app| host_of(app.address.ip()) == host)
                    .for_each(|app| app.lose_socket());
                world.daemon(host).into_iter().for_each(|daemon| daemon.lose_folder());
                world.audit.lose_state(host);
                world.audit.count("state lost");
            }
        }
    }

    fn end(self, world: &mut World) {
        trace!(world.now(), "{self:?} ends");
        match self {
            Self::Reset(..) | Self::Sever { .. } | Self::Cancel(..) => {}
            Self::Cut(from, to) => world.net.borrow_mut().cuts[from][to] -= 1,
            Self::Failover(host) if world.machines[host].frozen > 0 => {
                world.after(10 * MILLISECOND, move |world| self.end(world));
            }
            Self::Failover(host) => move_address(world, host, AddressChange::Arrived),
            Self::Freeze(host) => world.machines[host].frozen -= 1,
            Self::Distract(address) => distract(world, address, false),
            Self::StopThread(address) => {
                world.app(address).operator.iter_mut().for_each(|it| it.stops -= 1)
            }
            Self::PowerCut(host) => {
                world.net.borrow_mut().cuts.iter_mut().for_each(|from| from[host] -= 1);
                Self::Wipe(host).end(world);
            }
            Self::Stop(host) | Self::Kill(host, _) | Self::Wipe(host) => {
                world.machines[host].absent -= 1;
                // A daemon that has not died by now is killed between two turns.
                world.kill(host);
                world.daemon(host).into_iter().for_each(|daemon| daemon.crash_after = u64::MAX);
                world.supervise(host);
            }
        }
    }
}

fn move_address(world: &mut World, host: Host, change: AddressChange) {
    world.call(host, |engine| engine.address_changed(address_of(host, 0), change));
}

fn distract(world: &mut World, address: SocketAddr, more: bool) {
    if let Stack::Linux(linux) = &mut world.machines[host_of(address.ip())].stack {
        return linux.congest(more);
    }
    let distractions = &mut world.app(address).distractions;
    *distractions = if more { *distractions + 1 } else { *distractions - 1 };
}
