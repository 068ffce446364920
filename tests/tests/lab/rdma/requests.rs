//! Request and reply between two daemons, with more outstanding than the server's port takes.

use rds_tests::lab::v4;
use rds_tests::requests::{Clients, Server, Shape, assert_never_paused};

use super::node::{Node, builder};
use super::{Device, case};

/// Guests are slow, so the ports are made small rather than the load large.
const SHAPES: [Shape; 3] = [
    Shape::new(4, 1 << 20, 1, 4096),
    Shape::new(8, 16 << 10, 8, 4096),
    Shape::new(40, 64, 4, 1 << 20),
];

pub fn keep_running(device: Device) {
    let mut nodes =
        [1, 2].map(|host| Node::start(builder(device, v4(host)).set("limits.receive_overrun", 0)));
    for (port, shape) in (4000..).zip(SHAPES) {
        case(&format!("both ways, {shape:?}"), || {
            let servers = nodes.each_ref().map(|node| Server::start(node, port, shape));
            let clients = [0, 1].map(|at| servers[1 - at].clients(&nodes[at], 2 * shape.window));
            _ = clients.map(Clients::finish);
        });
    }
    case("through a crash of each daemon", || {
        let server = Server::start(&nodes[1], 4100, SHAPES[1]);
        let mut clients = server.open_ended_clients(&nodes[0]);
        for node in &mut nodes {
            clients.flow();
            assert_never_paused(node);
            node.kill();
            node.launch();
        }
        clients.flow();
        clients.finish();
    });
    nodes.iter().for_each(|node| assert_never_paused(node));
}
