//! What the timers promise: silence is noticed in time, slowness is not taken for it, and races
//! end soon.

use std::time::Duration;

use rds_proto::{DropReason, TransportKind};

use super::audit::SHORTEST;
use super::faults::Fault;
use super::net::Wiring;
use super::setup::{any_wiring, plain_world, socket, two_of};
use super::world::World;
use super::{MAX_HOSTS, MICROSECOND, MILLISECOND, SECOND, between, explore, span};
use crate::config::Config;
use crate::engine::Engine;
use crate::peers::TIMER_GRANULARITY;

#[test]
fn a_silent_peer_is_named_and_traffic_resumes_when_it_returns() {
    explore(&["hb_timeout"], |mut rng| {
        let wiring = Wiring { retry_limit: 8 * SECOND, ..any_wiring(&mut rng) };
        let mut world = plain_world(wiring, 2, rng.fork());
        let (host, peer) = two_of(&mut rng, 2);
        let (near, far) = (socket(host, 0), socket(peer, 0));
        world.send(near, far, SHORTEST);
        world.run_for(SECOND + span(&mut rng, MILLISECOND, 2 * SECOND));
        (0..rng.u32(..3)).for_each(|_| world.send(far, near, 1000));
        world.run_for(span(&mut rng, MICROSECOND, SECOND));

        assert_eq!(world.drops(host), []);
        let lasting = span(&mut rng, 4 * SECOND, 25 * SECOND);
        let faults: &[_] = match rng.u8(..3) {
            0 => &[Fault::Freeze(peer)],
            1 => &[Fault::PowerCut(peer)],
            _ => &[Fault::Cut(host, peer), Fault::Cut(peer, host)],
        };
        faults.iter().for_each(|fault| fault.inflict(&mut world, lasting));
        (0..rng.u32(..100)).for_each(|_| world.send(near, far, 1000));
        // An idle link's heartbeat waits for the next fifth of a second.
        let rounding = 3 * Duration::from_nanos(TIMER_GRANULARITY) + SECOND / 5;
        world.run_for(Config::default().heartbeat.timeout + rounding);
        assert_eq!(world.drops(host), [(DropReason::HbTimeout, 1)]);

        world.run_for(world.calm_at - world.now());
        let received = |world: &World| world.audit.tally.get("received").copied();
        let before = received(&world);
        world.send(near, far, SHORTEST);
        let limit = if wiring.kind == TransportKind::Tcp { 2 * SECOND } else { 4 * SECOND };
        let resumed = world.run_until(limit, |world| received(world) > before);
        assert!(resumed, "nothing arrived within {limit:?}");
        // Packets of dead links may still turn up, and end the one that is alive.
        world.run_for(30 * SECOND);
        world.settle(5 * SECOND);
        world.finish()
    });
}

#[test]
fn slow_links_and_slow_readers_are_not_taken_for_silence() {
    explore(&["recv_grant_waits"], |mut rng| {
        let pace = span(&mut rng, MILLISECOND, 200 * MILLISECOND);
        let wiring = Wiring { pace, packet: 16 << 10, window: 64 << 10, ..any_wiring(&mut rng) };
        let mut world = plain_world(wiring, 2, rng.fork());
        for host in 0..2 {
            let number = world.app(socket(host, 0)).number().expect("it is open");
            let shrink = |engine: &mut Engine| {
                let mut config = engine.config().clone();
                config.limits.receive_overrun = 0;
                engine.reconfigure(config).expect("that can change live");
                engine.set_buffers(number, None, Some(4096)).expect("a buffer can shrink");
            };
            world.call(host, shrink);
        }
        world.send(socket(0, 0), socket(1, 0), SHORTEST);
        world.settle(10 * SECOND);
        for _ in 0..6 {
            let (host, peer) = two_of(&mut rng, 2);
            // One message can take longer than the timeout, and a heartbeat cannot pass it.
            for _ in 0..rng.u32(..4) {
                world.send(
                    socket(host, 0),
                    socket(peer, 0),
                    between(&mut rng, 32 << 10, 400 << 10),
                );
            }
            match rng.u8(..3) {
                0 => Fault::Freeze(host).inflict(&mut world, span(&mut rng, MILLISECOND, SECOND)),
                _ => Fault::Distract(socket(peer, 0))
                    .inflict(&mut world, span(&mut rng, SECOND, 10 * SECOND)),
            }
            world.run_for(span(&mut rng, 3 * SECOND, 6 * SECOND));
        }
        world.settle(20 * SECOND);
        assert_eq!([world.drops(0), world.drops(1)], [[], []]);
        world.finish()
    });
}

#[test]
fn hosts_that_dial_each_other_at_once_soon_agree_on_one_link() {
    explore(&["ib_req_while_connecting"], |mut rng| {
        let wiring = any_wiring(&mut rng);
        let mut world = plain_world(wiring, MAX_HOSTS, rng.fork());
        for _ in 0..20 {
            let (from, to) = two_of(&mut rng, MAX_HOSTS);
            world.send(socket(from, 0), socket(to, 0), SHORTEST);
            world.run_for(span(&mut rng, MICROSECOND, 2 * wiring.latency));
            world.send(socket(to, 0), socket(from, 0), SHORTEST);
        }
        let arrived = |world: &World| world.audit.tally.get("received") == Some(&40);
        assert!(world.run_until(SECOND / 2, arrived), "the race went on");
        world.settle(SECOND);
        world.finish()
    });
}
