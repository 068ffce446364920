//! Reads, writes and atomics through faults: each has one status, and memory agrees with those.

use std::net::SocketAddr;

use fastrand::Rng;
use rds_proto::TransportKind::{Ib, Iwarp, Tcp};

use super::app::{App, Role};
use super::audit::SHORTEST;
use super::faults::Fault;
use super::net::Wiring;
use super::operator::{MAX_INITIATORS, Operator};
use super::setup::{any_wiring, config, plain_wiring, rdsd, socket};
use super::world::World;
use super::{MICROSECOND, MILLISECOND, SECOND, Tally, between, explore, span};

fn owner() -> SocketAddr {
    socket(1, 0)
}

/// Two are on the other host, and one on the owner's.
fn initiators() -> [SocketAddr; MAX_INITIATORS] {
    [socket(0, 0), socket(0, 1), socket(1, 1)]
}

fn operator(world: &mut World, address: SocketAddr) -> &mut Operator {
    world.app(address).operator.as_mut().expect("each has one")
}

fn start(wiring: Wiring, words_in_block: usize, has_messages: bool, rng: &mut Rng) -> World {
    let stack = |host| {
        let mut config = config(host, wiring.kind);
        (config.socket.receive_buffer, config.limits.receive_overrun) = (4096, 0);
        rdsd(config)
    };
    let app = |address| {
        let mut app = App::new(address, if rng.bool() { Role::Threads } else { Role::EventLoop });
        app.operator = Some(Operator::new(words_in_block, rng.fork()));
        app
    };
    let apps = initiators().into_iter().chain([owner()]).map(app).collect();
    let mut world = World::new(wiring, vec![stack(0), stack(1)], apps, rng.fork());
    let cookie = operator(&mut world, owner()).cookie.expect("it has registered");
    for (index, address) in initiators().into_iter().enumerate() {
        let initiator = operator(&mut world, address);
        (initiator.target, initiator.has_messages) = (Some((cookie, index)), has_messages);
    }
    world
}

fn finish(mut world: World) -> Tally {
    let memory = operator(&mut world, owner()).memory.with(|bytes| bytes.to_vec());
    let (mut fetched, mut in_doubt) = (Vec::new(), 0);
    for address in initiators() {
        let (values, more) = operator(&mut world, address).check(&memory);
        fetched.extend(values);
        in_doubt += more;
    }
    let counter = u64::from_ne_bytes(*memory.first_chunk().expect("it has a counter"));
    fetched.sort_unstable();
    assert!(fetched.is_sorted_by(|a, b| a < b) && fetched.last() < Some(&counter), "{fetched:?}");
    let possible = fetched.len()..=fetched.len() + in_doubt;
    assert!(possible.contains(&(counter as usize)), "{counter} additions ran, not {possible:?}");
    for host in 0..2 {
        let sockets = world.report(host).expect("it runs").sockets;
        for rdma in sockets.iter().map(|socket| socket.details.rdma.as_ref().expect("each has")) {
            assert_eq!((rdma.regions, rdma.in_flight, rdma.waiting), (1, 0, 0));
        }
    }
    world.finish()
}

/// Unless `may_fail`, only faults that no operation should notice.
fn through_faults(mut rng: Rng, may_fail: bool) -> Tally {
    let mut wiring = any_wiring(&mut rng);
    // There a registration waits for the daemon, which no simulated application can.
    wiring.kind = if wiring.kind == Ib { Iwarp } else { wiring.kind };
    let longest = (2 * wiring.window).min(300 << 10);
    let mut world = start(wiring, between(&mut rng, 1, longest / 8), !may_fail, &mut rng);
    for _ in 0..rng.u32(1..12) {
        let (from, host) = (initiators()[rng.usize(..MAX_INITIATORS)], rng.usize(..2));
        for _ in 0..rng.u32(1..16) {
            world.send(from, owner(), between(&mut rng, SHORTEST, longest));
            world.send(owner(), from, SHORTEST);
        }
        world.run_for(span(&mut rng, 10 * MICROSECOND, SECOND / 8));
        let faults = [
            Fault::Distract(owner()),
            Fault::Distract(from),
            Fault::Cut(host, 1 - host),
            Fault::Freeze(host),
            Fault::Reset(host, 1 - host),
            Fault::Stop(host),
            Fault::Kill(host, rng.u64(..60)),
            Fault::Kill(host, rng.u64(..200)),
            Fault::StopThread(from),
            Fault::StopThread(owner()),
            Fault::Cancel(from, None),
        ];
        let (kinds, longest) = if may_fail { (faults.len(), 16) } else { (faults.len() - 2, 4) };
        faults[rng.usize(..kinds)]
            .inflict(&mut world, span(&mut rng, MILLISECOND, longest * SECOND));
    }
    world.settle(20 * SECOND);
    // Packets of dead links may still turn up, and end the one that is alive.
    world.run_for(20 * SECOND);
    world.settle(20 * SECOND);
    finish(world)
}

#[test]
fn drops_and_restarts_fail_no_operation() {
    let expected =
        ["rdma_served", "rdma_refused", "recv_landed", "send_backlogged", "killed in a commit"];
    explore(&expected, |rng| through_faults(rng, false));
}

#[test]
fn memory_agrees_with_the_statuses_of_operations_that_fail() {
    explore(&["rdma_timeouts", "send_cancelled", "rdma_succeeded"], |rng| {
        through_faults(rng, true)
    });
}

#[test]
fn a_crash_at_any_step_fails_no_operation_and_repeats_none() {
    let run = |host, first| {
        // The same seed each time, so that the runs are alike up to the crash.
        let mut world = start(plain_wiring(Tcp), 100, true, &mut Rng::with_seed(3));
        let daemon = world.daemon(host).expect("it runs rdsd");
        (daemon.crash_after, daemon.next_crash_after) = (first, first % 8);
        for _ in 0..3 {
            initiators().repeat(2).into_iter().for_each(|from| world.send(from, owner(), 100));
            world.run_for(2 * MILLISECOND);
        }
        world.settle(10 * SECOND);
        let daemon = world.daemon(host).expect("it runs rdsd");
        (daemon.crash_after, daemon.next_crash_after) = (u64::MAX, u64::MAX);
        finish(world).contains_key("killed in a commit")
    };
    for host in 0..2 {
        let points = (0..).take_while(|&first| run(host, first)).count();
        println!("{points} crash points on host {host}");
        assert!(points > 100);
    }
}
