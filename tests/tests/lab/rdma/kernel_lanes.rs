//! Eight lanes to Linux that drop at once.
//!
//! On soft-RoCE, Linux takes a second to tear a link down, and 6.12 does one link at a time.

use std::net::IpAddr;

use rds_client::RdsSocket;
use rds_client::control::{ConnectionReport, ConnectionState};
use rds_proto::transport::LinkInfo;
use rds_tests::lab::Remote;
use rds_tests::{scale, wait_for};

use super::node::Node;

const LANES: u8 = 8;
/// What rdsd leaves a kernel before each attempt of its own.
const HEAD_START_MS: u64 = 250;

/// `local` and `remote` have had no connection before.
pub fn reconnect(node: &Node, kernel: &Remote, local: IpAddr, remote: IpAddr) {
    let sockets: Vec<_> = (0..LANES)
        .map(|tos| {
            let socket = RdsSocket::bind_at(node.socket(), (local, 0)).unwrap();
            socket.set_tos(tos).unwrap();
            socket
        })
        .collect();
    let ping = || {
        sockets.iter().for_each(|socket| _ = socket.send_to(b"", (remote, 0)).unwrap());
        sockets.iter().for_each(|socket| _ = socket.recv(&mut []).unwrap());
    };
    ping();
    for _ in 0..scale("RDS_LANE_DROPS", 1) {
        node.control().reset(local, Some(remote), None).unwrap();
        let lanes = wait_for("every lane", || {
            let mut lanes = node.report().connections;
            lanes.retain(|lane| (lane.local, lane.remote) == (local, remote));
            lanes.iter().all(|lane| lane.state == ConnectionState::Up).then_some(lanes)
        });
        assert_eq!(lanes.len(), usize::from(LANES));
        lanes.iter().for_each(check);
        let slowest = lanes.iter().filter_map(|lane| lane.down_ms).max().unwrap();
        let attempts: u32 = lanes.iter().map(|lane| lane.attempts).sum();
        println!("eight lanes from {local} to {remote}: {slowest} ms, {attempts} attempts by rdsd");
        ping();
    }
    let log = kernel.sh("dmesg");
    let links = format!("conn connected <::ffff:{remote},::ffff:{local},");
    let links: Vec<_> = log.lines().filter(|line| line.contains(&links)).collect();
    assert!(links.len() >= 2 * usize::from(LANES), "{log}");
    assert!(links.iter().all(|line| line.contains("version 4.1")), "{log}");
}

fn check(lane: &ConnectionReport) {
    let Some(LinkInfo::Rdma(link)) = &lane.link else { panic!("{lane:?}") };
    assert_eq!((&*link.version, link.recv_depth), ("4.1", 1024), "{lane:?}");
    // Whichever side dialled has set this.
    assert_eq!(link.service_level, lane.tos, "{lane:?}");
    // The report rounds down.
    assert!(u64::from(lane.attempts) * HEAD_START_MS <= lane.down_ms.unwrap() + 1, "{lane:?}");
}
