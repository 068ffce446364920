//! A burst of messages from one socket, all in its ring before the daemon sees any. For the tests
//! of heuristics that need a whole engine.

use std::net::SocketAddr;

use fastrand::Rng;
use rds_proto::TransportKind;

use super::app::{App, Role};
use super::audit::SHORTEST;
use super::daemon::Daemon;
use super::linux::Linux;
use super::setup::{config, plain_wiring, socket};
use super::world::{Stack, World};
use super::{MILLISECOND, SECOND, Tally, address_of};
use crate::config::Listen;
use crate::datapath::heuristics::Heuristic;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Burst {
    pub(crate) kind: TransportKind,
    /// The peer's addresses. The sender goes round them.
    pub(crate) destinations: u8,
    /// How many messages each of those gets, and their length.
    pub(crate) rounds: usize,
    pub(crate) len: usize,
    /// How many such bursts there are, half a millisecond apart.
    pub(crate) repeats: usize,
    /// The peer runs Linux, with one address.
    pub(crate) linux: bool,
    pub(crate) without: Option<Heuristic>,
}

impl Burst {
    pub(crate) fn of(rounds: usize, len: usize) -> Self {
        Self {
            kind: TransportKind::Tcp,
            repeats: 1,
            destinations: 1,
            rounds,
            len,
            linux: false,
            without: None,
        }
    }

    /// Checks that all of it arrives in order, and returns the sum of the daemons' counters.
    pub(crate) fn run(self) -> Tally {
        let sender = socket(0, 0);
        let receivers = (0..self.destinations).map(|number| (address_of(1, number), 4000).into());
        let receivers: Vec<SocketAddr> = receivers.collect();
        let [near, mut far] = [0, 1].map(|host| Box::new(Daemon::new(config(host, self.kind))));
        let listen = |to: &SocketAddr| Listen { address: to.ip(), transport: Some(self.kind) };
        far.config.listen = receivers.iter().map(listen).collect();
        let [near, far] = [near, far].map(|mut daemon| {
            daemon.without.extend(self.without);
            Stack::Rdsd(daemon)
        });
        let far = if self.linux { Stack::Linux(Linux::new(receivers[0])) } else { far };
        let apps = [sender].into_iter().chain(receivers.iter().copied().filter(|_| !self.linux));
        let apps = apps.map(|address| App::new(address, Role::Threads)).collect();
        let mut world =
            World::new(plain_wiring(self.kind), vec![near, far], apps, Rng::with_seed(1));

        receivers.iter().for_each(|&to| world.send(sender, to, SHORTEST));
        world.settle(10 * SECOND);
        for _ in 0..self.repeats {
            for _ in 0..self.rounds {
                receivers.iter().for_each(|&to| world.send(sender, to, self.len));
            }
            world.flush_plan(sender);
            world.run_for(MILLISECOND / 2);
        }
        world.settle(10 * SECOND);
        world.finish()
    }
}
