//! The release takes no grants and has no lanes on TCP. This daemon must do without them.

use rds_tests::Build::{Current, Released};
use rds_tests::audit::Stream;
use rds_tests::requests::{self, HostWithoutGrants, Server, Shape};
use rds_tests::{Daemon, address_pair, sh};

use crate::support::*;

/// This checkout's daemon and the release's, with each as the lower address in turn.
fn both_orders(overrun: &str) -> impl Iterator<Item = (Daemon, Daemon)> {
    let (first, second) = (address_pair(), address_pair());
    [first, (second.1, second.0)].into_iter().map(move |(new, old)| {
        let builder = with_old_clients(Current).clients(Current);
        let new = builder.set("limits.receive_overrun", overrun).listen(new).start();
        (new, with_old_clients(Released).listen(old).start())
    })
}

#[test]
fn old_clients_that_overrun_an_echo_server_cause_a_named_pause_and_no_deadlock() {
    for (mut new, old) in both_orders("0") {
        requests::overrun(&mut new, HostWithoutGrants::Release(&old), 4000);
    }
}

#[test]
fn an_echo_server_answers_old_clients_of_every_shape() {
    let shapes = [
        Shape::new(64, 1 << 20, 1, 1 << 20),
        Shape::new(32, 64 << 10, 16, 1 << 20),
        Shape::new(500, 64, 32, 16 << 10),
    ];
    for (new, old) in both_orders("64KiB") {
        for (port, shape) in (4000..).zip(shapes) {
            Server::start(&new, port, shape).clients(&old, 2 * shape.window).finish();
        }
    }
}

#[test]
fn every_tos_shares_one_unmarked_connection_with_the_release() {
    for (new, old) in both_orders("32MiB") {
        // The first messages are sent before a greeting has shown what the peer is.
        let streams = [
            (4000, &new, &old, "-t tcp -q 40"),
            (4001, &new, &old, ""),
            (4002, &old, &new, "-t tcp -q 8"),
        ]
        .map(|(port, from, to, tos)| Stream::start(from, to, port, 500, [tos, tos]));
        streams.into_iter().for_each(|stream| _ = stream.finish());

        for daemon in [&new, &old] {
            let info = daemon.info();
            let lanes: Vec<_> =
                info["connections"].as_array().unwrap().iter().map(|lane| &lane["tos"]).collect();
            assert_eq!(lanes, [0]);
            let sockets = sh(&format!("ss -Htn --tos state established src {}", daemon.address()));
            let marks: Vec<_> =
                sockets.split_whitespace().filter(|w| w.starts_with("tos:")).collect();
            assert_eq!(marks, ["tos:0"], "{sockets}");
        }
    }
}
