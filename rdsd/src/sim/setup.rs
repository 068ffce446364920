//! The parts that scenarios make their worlds from.

use std::net::SocketAddr;

use fastrand::Rng;
use rds_proto::TransportKind::{self, Ib, Iwarp, Tcp};

use super::app::{App, Role};
use super::daemon::Daemon;
use super::net::Wiring;
use super::world::{Stack, World};
use super::{Host, MICROSECOND, MILLISECOND, SECOND, address_of, between, span};
use crate::config::{Config, Listen};

/// A socket on a host's first address.
pub fn socket(host: Host, number: usize) -> SocketAddr {
    (address_of(host, 0), 4000 + number as u16).into()
}

pub fn two_of(rng: &mut Rng, hosts: usize) -> (Host, Host) {
    let first = rng.usize(..hosts);
    (first, (first + rng.usize(1..hosts)) % hosts)
}

pub fn any_wiring(rng: &mut Rng) -> Wiring {
    let window = between(rng, 2 << 10, 1 << 20);
    Wiring {
        kind: [Tcp, Tcp, Ib, Iwarp][rng.usize(..4)],
        latency: span(rng, 2 * MICROSECOND, 5 * MILLISECOND),
        pace: span(rng, MICROSECOND, 200 * MICROSECOND),
        packet: window / between(rng, 1, 16) + 1,
        window,
        retry_limit: span(rng, 500 * MILLISECOND, 8 * SECOND),
    }
}

/// A network with nothing odd about it.
pub fn plain_wiring(kind: TransportKind) -> Wiring {
    let (latency, pace, retry_limit) = (20 * MICROSECOND, 10 * MICROSECOND, 8 * SECOND);
    Wiring { kind, latency, pace, packet: 64 << 10, window: 256 << 10, retry_limit }
}

/// The defaults, but that nothing spins and no closed socket's time runs out.
pub fn config(host: Host, kind: TransportKind) -> Config {
    let listen = vec![Listen { address: address_of(host, 0), transport: Some(kind) }];
    let mut config = Config { listen, ..Config::default() };
    (config.spin.max, config.socket.linger) = (Default::default(), 3600 * SECOND);
    config
}

pub fn rdsd(config: Config) -> Stack {
    Stack::Rdsd(Box::new(Daemon::new(config)))
}

/// Hosts with the default settings, and one application on each.
pub fn plain_world(wiring: Wiring, hosts: usize, rng: Rng) -> World {
    let stacks = (0..hosts).map(|host| rdsd(config(host, wiring.kind))).collect();
    let apps = (0..hosts).map(|host| App::new(socket(host, 0), Role::Threads)).collect();
    World::new(wiring, stacks, apps, rng)
}
