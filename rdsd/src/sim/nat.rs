//! Hosts that cannot be dialled, or whose peers see another address than their own.

use std::net::SocketAddr;

use fastrand::Rng;
use rds_proto::TransportKind;

use super::app::{App, Role};
use super::audit::SHORTEST;
use super::daemon::Daemon;
use super::faults::Fault;
use super::net::{Gateway, Inbound, Wiring};
use super::setup::{any_wiring, config, socket, two_of};
use super::world::{Stack, World};
use super::{Host, MICROSECOND, MILLISECOND, SECOND, between, explore_fully, span};

/// On each host. They differ in their lanes, and in the paths that their ports give.
const SOCKETS: usize = 3;

/// Two hosts, one of them behind a gateway.
struct Scene {
    world: World,
    hidden: Host,
    gateway: Gateway,
}

impl Scene {
    fn new(rng: &mut Rng) -> Self {
        let wiring = Wiring { kind: TransportKind::Tcp, ..any_wiring(rng) };
        let (mut stacks, mut apps) = (Vec::new(), Vec::new());
        for host in 0..2 {
            let mut daemon = Daemon::new(config(host, wiring.kind));
            daemon.config.added.tcp.paths = [1, 3, 8][rng.usize(..3)];
            stacks.push(Stack::Rdsd(Box::new(daemon)));
            for number in 0..SOCKETS {
                let mut app = App::new(socket(host, number), Role::Threads);
                // Each host has a lane that the other does not use.
                app.tos = if number == 2 { 4 << host } else { 0 };
                apps.push(app);
            }
        }
        let (world, hidden) = (World::new(wiring, stacks, apps, rng.fork()), rng.usize(..2));
        let inbound = [Inbound::Dropped, Inbound::Refused, Inbound::Forwarded][rng.usize(..3)];
        // Below both hosts' addresses, no translation, or above both.
        let gateway = Gateway { network: rng.u8(9..=11), inbound };
        world.net.borrow_mut().gateways[hidden] = Some(gateway);
        Self { world, hidden, gateway }
    }

    fn send(&mut self, from: Host, rng: &mut Rng) {
        let mut to: SocketAddr = socket(1 - from, rng.usize(..SOCKETS));
        if from != self.hidden {
            to.set_ip(self.gateway.translate(to.ip()));
        }
        self.world.send(socket(from, rng.usize(..SOCKETS)), to, between(rng, SHORTEST, 4096));
    }

    /// Asserts that a message from `from` arrives within the time of one unanswered attempt.
    fn send_promptly(&mut self, from: Host, rng: &mut Rng) {
        let received = |world: &World| world.audit.tally.get("received").copied();
        let before = received(&self.world);
        self.send(from, rng);
        let arrived = self.world.run_until(3 * SECOND / 2, |world| received(world) > before);
        assert!(arrived, "host {from} was slow, with {} behind {:?}", self.hidden, self.gateway);
    }
}

#[test]
fn messages_go_both_ways_through_a_gateway_and_through_faults() {
    let expected = ["daemon_restart", "hb_timeout", "killed in a commit", "user_reset"];
    explore_fully(&expected, |mut rng| {
        let mut scene = Scene::new(&mut rng);
        scene.send_promptly(scene.hidden, &mut rng);
        (0..4).for_each(|_| scene.send_promptly(1 - scene.hidden, &mut rng));
        for _ in 0..rng.u32(..12) {
            (0..rng.u32(..8)).for_each(|_| scene.send(rng.usize(..2), &mut rng));
            scene.world.run_for(span(&mut rng, 5 * MICROSECOND, SECOND));
            let (host, peer) = two_of(&mut rng, 2);
            let fault = match rng.u8(..6) {
                0 => Fault::Reset(host, peer),
                1 => Fault::Sever { host, silently: rng.bool() },
                2 => Fault::Cut(host, peer),
                3 => Fault::Freeze(host),
                4 => Fault::Stop(host),
                _ => Fault::Kill(host, between(&mut rng, 1, 200) as u64 - 1),
            };
            fault.inflict(&mut scene.world, span(&mut rng, MILLISECOND, 8 * SECOND));
        }
        let mut world = scene.world;
        world.settle(20 * SECOND);
        // Packets of dead links may still turn up, and end the one that is alive.
        world.run_for(20 * SECOND);
        world.settle(20 * SECOND);
        world.finish()
    });
}
