//! The commonest shape of RDS program, with no fault at all: clients that each send a request to an
//! echo server, and wait for its answer.

use fastrand::Rng;
use rds_ipc::control::ConnectionState;
use rds_proto::TransportKind;

use super::app::{App, Role};
use super::setup::{config, plain_wiring, rdsd, socket};
use super::world::World;
use super::{MILLISECOND, SECOND, between, explore};

/// The first seed whose server deadlocks.
const DEADLOCK: u64 = 1;

/// As with the defaults, a buffer holds one request. Everything is smaller, so that it runs quickly.
fn echo(mut rng: Rng, overrun: Option<u64>) -> World {
    let (clients, len) = (between(&mut rng, 1, 32), between(&mut rng, 4096, 128 << 10));
    let overrun = overrun.unwrap_or(4 * len as u64);
    let daemon = |host| {
        let mut config = config(host, TransportKind::Tcp);
        (config.socket.send_buffer, config.socket.receive_buffer) = (len as u32, len as u32);
        config.limits.receive_overrun = overrun;
        rdsd(config)
    };
    let client = |number| {
        let mut app = App::new(socket(0, number), Role::Requester);
        app.plan.extend([(socket(1, 0), len); 3]);
        app
    };
    let apps = (0..clients).map(client).chain([App::new(socket(1, 0), Role::Echo)]).collect();
    World::new(plain_wiring(TransportKind::Tcp), vec![daemon(0), daemon(1)], apps, rng)
}

#[test]
fn it_keeps_running_while_the_servers_port_has_room_for_every_request() {
    explore(&["blocked in send", "cong_ports_marked"], |rng| {
        let mut world = echo(rng, Some(32 << 20));
        // Every half second, the daemon's sweep repeats a wake-up that may have been missed. With
        // no fault, nothing may have to wait for that.
        let messages = 2 * world.apps().map(|app| app.plan.len() as u64).sum::<u64>();
        let answered = |world: &World| world.audit.tally.get("received") == Some(&messages);
        assert!(world.run_until(400 * MILLISECOND, answered), "a wake-up was late");
        world.settle(10 * SECOND);
        world.finish()
    });
}

/// An expected failure. Flow control that never pauses a link would make it pass.
#[test]
#[should_panic(expected = "no progress")]
fn it_keeps_running_whatever_the_number_of_clients() {
    explore(&[], |rng| {
        let mut world = echo(rng, None);
        world.settle(10 * SECOND);
        world.finish()
    });
}

/// The server's port is full, so its link is paused. The acknowledgements that would let the
/// server's `send` return are behind the pause, and a paused link has no heartbeat timeout.
#[test]
fn the_expected_failure_is_a_server_that_waits_behind_its_own_paused_link() {
    let mut world = echo(Rng::with_seed(DEADLOCK), None);
    assert!(world.try_settle(60 * SECOND).is_err());
    assert!(world.app(socket(1, 0)).is_blocked_in_send());
    let report = world.report(1).expect("its daemon runs");
    let [conn] = &report.connections[..] else { panic!("{report:?}") };
    assert_eq!((conn.state, conn.paused), (ConnectionState::Up, true));
    assert_eq!([world.drops(0), world.drops(1)], [[], []]);
}
