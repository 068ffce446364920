//! The commonest shape of RDS program: clients that send requests to an echo server, and wait for
//! its answers.

use fastrand::Rng;
use rds_proto::TransportKind::{self, Ib, Tcp};

use super::app::{App, Role};
use super::faults::Fault;
use super::linux::Linux;
use super::setup::{any_wiring, config, plain_wiring, rdsd, socket};
use super::world::{Stack, World};
use super::{Host, MICROSECOND, MILLISECOND, SECOND, between, explore, explore_fully, span};

/// As with the defaults, a buffer holds one client's requests. Everything is smaller, so that it
/// runs quickly.
fn daemon(host: Host, kind: TransportKind, buffer: usize, overrun: usize) -> Stack {
    let mut config = config(host, kind);
    let buffer = buffer.max(4096) as u32;
    (config.socket.send_buffer, config.socket.receive_buffer) = (buffer, buffer);
    config.limits.receive_overrun = overrun as u64;
    rdsd(config)
}

/// A server, and clients on `from` that have `window` requests of this length outstanding.
fn service(from: Host, to: Host, clients: usize, (window, len): (usize, usize)) -> Vec<App> {
    let client = |number| {
        let mut app = App::new(socket(from, 1 + 100 * to + number), Role::Requester(window));
        app.plan.extend(std::iter::repeat_n((socket(to, 0), len), window + 2));
        app
    };
    (0..clients).map(client).chain([App::new(socket(to, 0), Role::Echo)]).collect()
}

#[test]
fn with_no_fault_nothing_waits_for_a_timer() {
    explore(&["blocked in send", "cong_ports_marked", "recv_grant_waits"], |mut rng| {
        let (clients, len) = (between(&mut rng, 1, 32), between(&mut rng, 4096, 128 << 10));
        let stacks = (0..2).map(|host| daemon(host, Tcp, len, 4 * len)).collect();
        let apps = service(rng.usize(..2), 1, clients, (1, len));
        let mut world = World::new(plain_wiring(Tcp), stacks, apps, rng);
        // Every half second, the daemon's sweep repeats a wake-up that may have been missed.
        let messages = 2 * world.apps().map(|app| app.plan.len() as u64).sum::<u64>();
        let answered = |world: &World| world.audit.tally.get("received") == Some(&messages);
        assert!(world.run_until(400 * MILLISECOND, answered), "a wake-up was late");
        world.settle(10 * SECOND);
        world.finish()
    });
}

fn any_shape(mut rng: Rng) -> World {
    let (wiring, window) = (any_wiring(&mut rng), between(&mut rng, 1, 8));
    let len = between(&mut rng, 64, (8 * wiring.window).min(128 << 10) / window);
    let (buffer, overrun) = (window * len * between(&mut rng, 1, 4), rng.usize(..5) * len);
    let stacks = (0..2).map(|host| daemon(host, wiring.kind, buffer, overrun)).collect();
    let mut apps = Vec::new();
    for to in 0..rng.usize(1..=2) {
        let from = if rng.u8(..4) == 0 { to } else { 1 - to };
        apps.extend(service(from, to, between(&mut rng, 1, 24), (window, len)));
    }
    apps.iter_mut().for_each(|app| app.tos = rng.u8(..8) / 7);
    World::new(wiring, stacks, apps, rng)
}

#[test]
fn it_keeps_running_in_any_shape_and_through_restarts_with_no_pause() {
    explore_fully(&["recv_grant_waits", "send_backlogged", "killed in a commit"], |mut rng| {
        let mut world = any_shape(rng.fork());
        for _ in 0..rng.u32(..4) {
            world.run_for(span(&mut rng, 10 * MICROSECOND, 100 * MILLISECOND));
            let host = rng.usize(..2);
            let faults = [
                Fault::Stop(host),
                Fault::Kill(host, rng.u64(..100)),
                Fault::Reset(host, 1 - host),
            ];
            faults[rng.usize(..3)].inflict(&mut world, span(&mut rng, MILLISECOND, SECOND));
        }
        world.settle(20 * SECOND);
        let tally = world.finish();
        assert_eq!(tally["recv_pauses"], 0);
        tally
    });
}

/// Linux takes no grants. Its acknowledgements, and the end of its congestion, are behind the pause.
#[test]
fn a_server_gets_through_the_pause_that_linux_causes() {
    explore(&["recv_pauses", "blocked in send"], |mut rng| {
        let (kind, here) = ([Tcp, Ib][rng.usize(..2)], rng.usize(..2));
        let (server, clients) = (socket(here, 0), socket(1 - here, 0));
        let len = between(&mut rng, 4096, 128 << 10);
        let stack = |host| match host == here {
            true => daemon(host, kind, len, 0),
            false => Stack::Linux(Linux::new(clients)),
        };
        let apps = vec![App::new(server, Role::Echo)];
        let mut world = World::new(plain_wiring(kind), vec![stack(0), stack(1)], apps, rng.fork());
        if rng.bool() {
            Fault::Distract(clients).inflict(&mut world, span(&mut rng, MILLISECOND, SECOND));
        }
        (0..(2 << 20) / len).for_each(|_| world.send(clients, server, len));
        world.settle(10 * SECOND);
        world.finish()
    });
}
