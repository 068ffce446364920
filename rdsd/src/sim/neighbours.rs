//! What a stopped reader or a dead peer costs everybody else: nothing.

use rds_proto::DropReason;
use rds_proto::TransportKind::{Ib, Tcp};
use rds_proto::grants::{MAX_NEED, STANDING};

use super::app::{App, Role};
use super::audit::SHORTEST;
use super::faults::Fault;
use super::linux::Linux;
use super::setup::{config, plain_wiring, plain_world, rdsd, socket};
use super::world::{Stack, World};
use super::{MICROSECOND, MILLISECOND, SECOND, between, explore, span};

fn received(world: &World) -> u64 {
    world.audit.tally.get("received").copied().unwrap_or(0)
}

#[test]
fn a_stopped_reader_holds_up_no_other_port_and_stays_within_its_bound() {
    explore(&["recv_grant_waits", "send_backlogged", "killed in a commit"], |mut rng| {
        let (kind, from) = ([Tcp, Ib][rng.usize(..2)], rng.usize(..2));
        let (len, senders) = (between(&mut rng, 32 << 10, 128 << 10), rng.usize(16..32));
        let (stopped, other) = (socket(1, 0), socket(1, 1));
        let stack = |host| {
            let mut config = config(host, kind);
            (config.socket.send_buffer, config.socket.receive_buffer) = (len as u32, 4096);
            config.limits.receive_overrun = 0;
            rdsd(config)
        };
        let sources: Vec<_> = (0..senders).map(|number| socket(from, 2 + number)).collect();
        let apps = sources.iter().chain([&stopped, &other]).map(|&at| App::new(at, Role::Threads));
        let mut world =
            World::new(plain_wiring(kind), vec![stack(0), stack(1)], apps.collect(), rng.fork());
        Fault::Distract(stopped).inflict(&mut world, 30 * SECOND);
        for &source in &sources {
            world.send(source, stopped, len);
            world.flush_plan(source);
        }
        // Links that drop while the port fills must not each add a grant to it.
        for _ in 0..rng.u32(..4) {
            world.run_for(span(&mut rng, 100 * MICROSECOND, MILLISECOND));
            Fault::Reset(0, 1).inflict(&mut world, MICROSECOND);
        }
        for _ in 0..rng.u32(..8) {
            world.run_for(span(&mut rng, MILLISECOND, 3 * SECOND));
            let faults = [Fault::Reset(0, 1), Fault::Kill(rng.usize(..2), rng.u64(..40))];
            faults[rng.usize(..2)].inflict(&mut world, 10 * MILLISECOND);
        }
        world.run_for(4 * SECOND);

        // Each of these had its whole buffer for that address in use.
        sources.iter().for_each(|&source| world.send(source, other, SHORTEST));
        let all = |world: &World| received(world) == senders as u64;
        assert!(world.run_until(20 * MILLISECOND, all), "the other port had to wait");
        let report = world.report(1).expect("its daemon runs");
        let unread = report.sockets.iter().map(|socket| socket.receive_queued).max();
        let bound = 2 * 4096 + (256 << 10) + MAX_NEED + 2 * STANDING;
        assert!(unread.is_some_and(|unread| unread <= bound as u64), "{unread:?}");
        world.settle(10 * SECOND);
        let tally = world.finish();
        assert_eq!(tally["recv_pauses"], 0);
        tally
    });
}

#[test]
fn a_pause_names_its_port_and_still_notices_a_silent_peer() {
    explore(&["recv_pauses", "hb_timeout"], |mut rng| {
        let here = rng.usize(..2);
        let (reader, linux) = (socket(here, 0), socket(1 - here, 0));
        let stack = |host| {
            let mut config = config(host, Tcp);
            (config.socket.receive_buffer, config.limits.receive_overrun) = (4096, 0);
            if host == here { rdsd(config) } else { Stack::Linux(Linux::new(linux)) }
        };
        let apps = vec![App::new(reader, Role::Threads)];
        let mut world = World::new(plain_wiring(Tcp), vec![stack(0), stack(1)], apps, rng.fork());
        Fault::Distract(reader).inflict(&mut world, 30 * SECOND);
        (0..20).for_each(|_| world.send(linux, reader, 50_000));
        world.run_for(5 * SECOND + span(&mut rng, MILLISECOND, 10 * SECOND));
        let report = world.report(here).expect("its daemon runs");
        assert_eq!(report.connections[0].details.paused_port, Some(reader.port()));
        assert_eq!(world.drops(here), []);

        [Fault::Cut(0, 1), Fault::Cut(1, 0)]
            .into_iter()
            .for_each(|cut| cut.inflict(&mut world, 6 * SECOND));
        world.run_for(5 * SECOND);
        assert_eq!(world.drops(here), [(DropReason::HbTimeout, 1)]);
        world.settle(20 * SECOND);
        world.finish()
    });
}

#[test]
fn an_unused_connection_stops_dialling_is_forgotten_and_still_knows_a_repeat() {
    explore(&["conn_forgotten"], |mut rng| {
        let (kind, from) = ([Tcp, Ib][rng.usize(..2)], rng.usize(..2));
        let (to, mut world) = (1 - from, plain_world(plain_wiring(kind), 2, rng.fork()));
        world.send(socket(from, 0), socket(to, 0), SHORTEST);
        world.settle(SECOND);
        // The second message arrives, and its acknowledgement does not.
        Fault::Cut(to, from).inflict(&mut world, 400 * SECOND);
        world.send(socket(from, 0), socket(to, 0), SHORTEST);
        assert!(world.run_until(SECOND, |world| received(world) == 2));
        Fault::Cut(from, to).inflict(&mut world, 400 * SECOND);

        world.run_for(20 * SECOND);
        let attempts =
            |world: &mut World| world.report(to).expect("it runs").counters["conn_attempts_failed"];
        let before = attempts(&mut world);
        world.run_for(20 * SECOND);
        assert_eq!(attempts(&mut world), before);
        world.run_for(300 * SECOND);
        assert!(world.report(to).expect("it runs").connections.is_empty());
        if rng.bool() {
            Fault::Kill(to, 0).inflict(&mut world, SECOND);
        }
        world.send(socket(from, 0), socket(to, 0), SHORTEST);
        world.settle(30 * SECOND);
        world.run_for(130 * SECOND);
        let tally = world.finish();
        assert_eq!(tally.get("peer_restart"), None);
        tally
    });
}

#[test]
fn lane_0_does_not_give_way_while_another_lane_has_messages() {
    explore(&[], |mut rng| {
        let stack = |host| {
            let mut config = config(host, Tcp);
            config.limits.connections = if host == 0 { 2 } else { config.limits.connections };
            rdsd(config)
        };
        let mut apps: Vec<_> =
            (0..3).map(|host| App::new(socket(host, 0), Role::Threads)).collect();
        apps[0].tos = 1;
        let mut world =
            World::new(plain_wiring(Tcp), (0..3).map(stack).collect(), apps, rng.fork());
        world.send(socket(0, 0), socket(1, 0), SHORTEST);
        world.settle(SECOND);
        Fault::Stop(1).inflict(&mut world, 80 * SECOND);
        world.run_for(SECOND);
        world.send(socket(0, 0), socket(1, 0), SHORTEST);
        world.run_for(70 * SECOND);

        world.send(socket(2, 0), socket(0, 0), SHORTEST);
        world.run_for(3 * SECOND);
        let counters = world.report(0).expect("it runs").counters.clone();
        assert!(counters["conn_forgotten"] == 0 && counters["conn_refused"] > 0, "{counters:?}");
        world.call(0, |engine| engine.reconfigure(config(0, Tcp)).expect("the limit can rise"));
        world.settle(30 * SECOND);
        // `finish` would take the refusals for a fault.
        world.audit.tally.clone()
    });
}
