//! What a socket is told when it asks: of its messages that expire, and of its peers.

use rds_ipc::PeerChange::{self, Down, LostState, Up};

use super::app::{App, Role};
use super::audit::SHORTEST;
use super::faults::Fault;
use super::setup::{any_wiring, config, plain_wiring, rdsd, socket};
use super::world::World;
use super::{MICROSECOND, MILLISECOND, SECOND, address_of, between, explore, span};

#[test]
fn every_message_with_a_deadline_arrives_or_is_reported() {
    explore(
        &["expired", "expired in doubt", "send_backlogged", "killed in a commit"],
        |mut rng| {
            let wiring = any_wiring(&mut rng);
            let stack = |host| {
                let mut config = config(host, wiring.kind);
                (config.socket.receive_buffer, config.limits.receive_overrun) = (4096, 0);
                rdsd(config)
            };
            let (hasty, patient) = (socket(0, 0), socket(0, 1));
            let readers = [socket(1, 0), socket(0, 2)];
            let mut apps: Vec<_> = [hasty, patient]
                .iter()
                .chain(&readers)
                .map(|&at| App::new(at, Role::Threads))
                .collect();
            (apps[0].expiry, apps[0].tos) =
                (Some(span(&mut rng, MILLISECOND, SECOND)), rng.u8(..2));
            let mut world = World::new(wiring, vec![stack(0), stack(1)], apps, rng.fork());
            world.send(patient, readers[0], SHORTEST);
            for _ in 0..rng.u32(1..12) {
                let (to, host) = (readers[rng.usize(..4) / 3], rng.usize(..2));
                for _ in 0..rng.u32(..12) {
                    let from = if rng.u8(..4) == 0 { patient } else { hasty };
                    world.send(
                        from,
                        to,
                        between(&mut rng, SHORTEST, (2 * wiring.window).min(200 << 10)),
                    );
                }
                world.run_for(span(&mut rng, 10 * MICROSECOND, SECOND));
                let faults = [
                    Fault::Distract(to),
                    Fault::Cut(host, 1 - host),
                    Fault::Freeze(host),
                    Fault::Reset(host, 1 - host),
                    Fault::Kill(host, rng.u64(..60)),
                ];
                faults[rng.usize(..faults.len())]
                    .inflict(&mut world, span(&mut rng, MILLISECOND, 5 * SECOND));
            }
            world.settle(20 * SECOND);
            // Packets of dead links may still turn up, and end the one that is alive.
            world.run_for(20 * SECOND);
            world.settle(20 * SECOND);
            world.finish()
        },
    );
}

#[test]
fn a_message_for_a_peer_that_is_away_expires_on_time_and_is_never_sent() {
    explore(&["expired"], |mut rng| {
        let (wiring, expiry) = (any_wiring(&mut rng), span(&mut rng, 2 * MILLISECOND, 2 * SECOND));
        let mut apps: Vec<_> =
            (0..2).map(|host| App::new(socket(host, 0), Role::Threads)).collect();
        apps[0].expiry = Some(expiry);
        let stacks = (0..2).map(|host| rdsd(config(host, wiring.kind))).collect();
        let mut world = World::new(wiring, stacks, apps, rng.fork());
        Fault::Stop(1).inflict(&mut world, 3 * SECOND);
        (0..3).for_each(|_| {
            world.send(socket(0, 0), socket(1, 0), between(&mut rng, SHORTEST, 100_000))
        });
        world.flush_plan(socket(0, 0));
        if rng.bool() {
            Fault::Kill(0, rng.u64(..20)).inflict(&mut world, expiry / 2);
        }
        let expired = |world: &World| world.audit.tally.get("expired").copied();
        world.run_for(expiry - MICROSECOND);
        assert_eq!(expired(&world), None);
        world.run_for(60 * MILLISECOND);
        assert_eq!(expired(&world), Some(3));
        world.send(socket(1, 0), socket(0, 0), SHORTEST);
        world.settle(20 * SECOND);
        let tally = world.finish();
        assert_eq!(tally["received"], 1);
        tally
    });
}

#[test]
fn a_watcher_hears_of_each_outage_once_and_of_no_flap() {
    explore(&["state lost"], |mut rng| {
        let kind = any_wiring(&mut rng).kind;
        let (here, sends) = (rng.usize(..2), rng.bool());
        let (there, watcher) = (1 - here, socket(here, 0));
        let mut apps: Vec<_> =
            (0..2).map(|host| App::new(socket(host, 0), Role::Threads)).collect();
        (apps[here].peer_notices, apps[here].tos) = (Some(Vec::new()), rng.u8(..2));
        let stacks = (0..2).map(|host| rdsd(config(host, kind))).collect();
        let mut world = World::new(plain_wiring(kind), stacks, apps, rng.fork());
        let (from, to) =
            if sends { (watcher, socket(there, 0)) } else { (socket(there, 0), watcher) };
        world.send(from, to, SHORTEST);
        world.settle(SECOND);
        for _ in 0..4 {
            world.run_for(3 * SECOND);
            let lasting = span(&mut rng, 6 * SECOND, 100 * SECOND);
            let (fault, expected): (_, &[PeerChange]) = match rng.u8(..4) {
                0 => (Fault::Reset(there, here), &[]),
                1 => (Fault::Stop(there), &[Down, Up]),
                2 => (Fault::Freeze(there), &[Down, Up]),
                _ => (Fault::Wipe(there), &[Down, Up, LostState]),
            };
            fault.inflict(&mut world, lasting);
            // A new daemon knows whom a socket has sent to, and not whom it has heard from.
            if sends && rng.bool() && !expected.is_empty() {
                world.after(5 * SECOND, move |world| {
                    Fault::Kill(here, 0).inflict(world, SECOND / 4)
                });
            }
            world.run_for(lasting + 8 * SECOND);
            let told = world.app(watcher).peer_notices.replace(Vec::new()).unwrap_or_default();
            let expected: Vec<_> =
                expected.iter().map(|&change| (address_of(there, 0), change)).collect();
            assert_eq!(told, expected, "after {fault:?}");
        }
        world.settle(20 * SECOND);
        world.finish()
    });
}
