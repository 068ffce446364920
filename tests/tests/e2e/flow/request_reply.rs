//! Clients that wait for the replies of a blocking echo server.

use std::time::Instant;

use rds_tests::requests::{Clients, Server, Shape, assert_never_paused};
use rds_tests::{Daemon, scale};

use super::{KIB, MIB, hosts};

/// Clients, size, window and buffer. Those with over 35 MiB outstanding overfill the server's port.
const SHAPES: [Shape; 9] = [
    Shape::new(1, 64, 1, 4 * KIB),
    Shape::new(1, MIB, 8, 16 * MIB),
    Shape::new(8, 64, 1000, 4 * KIB),
    Shape::new(20, 5000, 16, 4 * KIB),
    Shape::new(64, MIB, 1, MIB),
    Shape::new(40, MIB, 1, 4 * KIB),
    Shape::new(40, 64 * KIB, 16, MIB),
    Shape::new(1000, 64, 4, MIB),
    Shape::new(1000, 40 * KIB, 1, 4 * KIB),
];

/// [`SHAPES`], and every combination that has at most `RDS_OUTSTANDING_MIB` of requests at a time.
/// The test needs about five times as much memory.
fn shapes(both_ways: bool) -> Vec<Shape> {
    let most = scale("RDS_OUTSTANDING_MIB", 0) * MIB / (1 + u64::from(both_ways));
    let mut all = SHAPES.to_vec();
    for clients in [1, 40, 1000] {
        for size in [64, 4 * KIB, 64 * KIB, MIB] {
            for window in [1, 16].into_iter().filter(|window| clients * size * window <= most) {
                all.extend([4 * KIB, MIB, 16 * MIB].map(|b| Shape::new(clients, size, window, b)));
            }
        }
    }
    all
}

/// A server on the last host for clients on the first, and if `both_ways` the reverse as well.
fn servers(hosts: &[Daemon], port: u16, shape: Shape, both_ways: bool) -> Vec<(Server, &Daemon)> {
    let (first, last) = (&hosts[0], &hosts[hosts.len() - 1]);
    let ways = [(port, last, first), (port + 1, first, last)];
    let ways = ways.into_iter().take(1 + usize::from(both_ways));
    ways.map(|(port, at, clients_at)| (Server::start(at, port, shape), clients_at)).collect()
}

fn every_shape(host_count: usize, both_ways: bool) {
    for shape in shapes(both_ways) {
        let (hosts, start) = (hosts(host_count), Instant::now());
        let requests = shape.window * scale("RDS_WINDOWS", 2);
        let servers = servers(&hosts, 4000, shape, both_ways);
        let clients: Vec<_> = servers.iter().map(|(to, at)| to.clients(at, requests)).collect();
        let replies: u64 = clients.into_iter().map(Clients::finish).sum();
        println!("{replies} replies in {:.1?}: {shape:?}", start.elapsed());
        hosts.iter().for_each(assert_never_paused);
    }
}

#[test]
fn every_shape_is_answered_on_one_host() {
    every_shape(1, false);
}

#[test]
fn every_shape_is_answered_over_tcp() {
    every_shape(2, false);
}

#[test]
fn every_shape_is_answered_in_both_directions_at_once() {
    every_shape(2, true);
}

/// Each daemon in turn is stopped, and then each is killed.
fn through_restarts(host_count: usize) {
    let shapes = [
        Shape::new(40, MIB, 1, MIB),
        Shape::new(20, 5000, 16, 4 * KIB),
        Shape::new(scale("RDS_RESTART_CLIENTS", 200), 64, 4, MIB),
    ];
    for shape in shapes {
        let mut hosts = hosts(host_count);
        let (_servers, mut clients): (Vec<_>, Vec<_>) = servers(&hosts, 4000, shape, true)
            .into_iter()
            .map(|(server, at)| {
                let clients = server.open_ended_clients(at);
                (server, clients)
            })
            .unzip();
        for round in 0..scale("RDS_RESTARTS", 2) as usize * host_count {
            clients.iter_mut().for_each(Clients::flow);
            let daemon = &mut hosts[round % host_count];
            assert_never_paused(daemon);
            match round / host_count % 2 {
                0 => daemon.stop(),
                _ => daemon.kill(),
            }
            daemon.launch();
        }
        clients.iter_mut().for_each(Clients::flow);
        let replies: u64 = clients.into_iter().map(Clients::finish).sum();
        println!("{replies} replies: {shape:?}");
        hosts.iter().for_each(assert_never_paused);
    }
}

#[test]
fn replies_go_on_through_restarts_on_one_host() {
    through_restarts(1);
}

#[test]
fn replies_go_on_through_restarts_of_either_daemon() {
    through_restarts(2);
}
