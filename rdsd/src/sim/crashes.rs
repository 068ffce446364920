//! A daemon that dies at every step of every commit, one step for each run.

use fastrand::Rng;
use rds_proto::TransportKind::{self, Ib, Tcp};

use super::app::{App, NOBODY, Role};
use super::faults::Fault;
use super::linux::Linux;
use super::setup::{config, plain_wiring, rdsd, socket};
use super::world::{Stack, World};
use super::{MILLISECOND, SECOND};

/// Host 0 sends, receives, loops back, gets a notice, waits for a grant, cancels and reconnects.
/// Its daemon is killed at crash point `first`, and the next one at a point of the replay. Returns how many died.
fn run(kind: TransportKind, linux: bool, first: u64) -> u64 {
    let (near, neighbour, far) = (socket(0, 0), socket(0, 1), socket(1, 0));
    let mut apps = vec![App::new(near, Role::Threads), App::new(neighbour, Role::EventLoop)];
    apps.extend((!linux).then(|| App::new(far, Role::Threads)));
    let mut small = config(1, kind);
    small.socket.receive_buffer = 4096;
    let peer = if linux { Stack::Linux(Linux::new(far)) } else { rdsd(small) };
    let stacks = vec![rdsd(config(0, kind)), peer];
    // The same seed each time, so that the runs are alike up to the crash.
    let mut world = World::new(plain_wiring(kind), stacks, apps, Rng::with_seed(1));
    let daemon = world.daemon(0).expect("host 0 runs rdsd");
    (daemon.crash_after, daemon.next_crash_after) = (first, first % 8);

    for len in [10, 5000] {
        let nobody = (far.ip(), NOBODY).into();
        for (from, to) in [(near, far), (far, near), (near, neighbour), (near, nobody)] {
            world.send(from, to, len);
        }
        world.run_for(5 * MILLISECOND);
        Fault::Reset(0, 1).inflict(&mut world, MILLISECOND);
    }
    // More than a standing grant, and enough to congest the port.
    (0..2).for_each(|_| world.send(near, far, 70_000));
    Fault::Distract(far).inflict(&mut world, 20 * MILLISECOND);
    world.run_for(MILLISECOND);
    world.send(neighbour, far, 100);
    world.run_for(MILLISECOND / 2);
    Fault::Cancel(neighbour, None).inflict(&mut world, MILLISECOND);
    world.send(neighbour, far, 100);
    world.settle(10 * SECOND);
    let daemon = world.daemon(0).expect("host 0 runs rdsd");
    (daemon.crash_after, daemon.next_crash_after) = (u64::MAX, u64::MAX);
    world.finish().get("killed in a commit").copied().unwrap_or(0)
}

fn crash_at_every_step(kind: TransportKind, linux: bool) {
    let deaths: Vec<_> =
        (0..).map(|first| run(kind, linux, first)).take_while(|&n| n > 0).collect();
    println!("{} crash points", deaths.len());
    assert!(deaths.len() > 50 && deaths.contains(&2), "{deaths:?}");
}

#[test]
fn over_tcp() {
    crash_at_every_step(Tcp, false);
}

#[test]
fn over_rdma() {
    crash_at_every_step(Ib, false);
}

#[test]
fn with_linux_over_tcp() {
    crash_at_every_step(Tcp, true);
}

#[test]
fn with_linux_over_rdma() {
    crash_at_every_step(Ib, true);
}
