//! Several TCP paths between two daemons.

use std::net::SocketAddr;

use rds_client::control::{ConnectionState, DetailedConnection};
use rds_proto::transport::LinkInfo;
use rds_tests::audit::{Stream, figure};
use rds_tests::{Daemon, Netns, address_pair, scale, wait_for, wait_until};

use crate::support::{address_of, receive};

/// Between them these ports take each of eight paths.
const PORTS: [u16; 8] = [4000, 4001, 4002, 4003, 4004, 4005, 4006, 4007];

fn pair(netns: Option<&Netns>, paths: [u8; 2]) -> [Daemon; 2] {
    let (lower, higher) = address_pair();
    [(lower, paths[0]), (higher, paths[1])].map(|(address, paths)| {
        let builder = Daemon::builder().listen(address).set("tcp.paths", paths);
        netns.into_iter().fold(builder, |builder, netns| builder.netns(netns)).start()
    })
}

fn paths(daemon: &Daemon) -> Vec<DetailedConnection> {
    daemon.control().detailed_report(false).unwrap().connections
}

/// A stream on each port, half of them each way.
fn streams([a, b]: &[Daemon; 2], sending: &str) -> Vec<Stream> {
    let ends = [(a, b), (b, a)].into_iter().cycle();
    ends.zip(PORTS).map(|((from, to), port)| Stream::open_ended(from, to, port, sending)).collect()
}

fn finish(streams: Vec<Stream>) -> u64 {
    streams.into_iter().map(|stream| figure(&stream.finish(), "received")).sum()
}

/// Waits until there are exactly `count` paths, and more messages have passed on each.
#[track_caller]
fn wait_for_traffic(daemon: &Daemon, count: usize) {
    let totals = || -> Option<Vec<u64>> {
        let all = paths(daemon);
        let totals = all.iter().map(|path| path.sent_messages + path.received_messages);
        (all.len() == count).then(|| totals.collect())
    };
    let before = wait_for(&format!("{count} paths"), totals);
    wait_until("traffic on each path", || {
        totals().is_some_and(|now| now.iter().zip(&before).all(|(now, before)| *now > before + 2))
    });
}

/// Both ends of a path's TCP connection, while it is up.
fn ends(path: &DetailedConnection) -> Option<(SocketAddr, SocketAddr)> {
    match path.link {
        Some(LinkInfo::Tcp { local, remote }) => Some((local, remote)),
        _ => None,
    }
}

#[test]
fn the_smaller_count_is_used_and_each_path_has_its_own_tcp_connection() {
    for (counts, expected) in [([8, 8], 8), ([8, 3], 3), ([2, 8], 2), ([1, 8], 1), ([8, 1], 1)] {
        let [a, b] = pair(None, counts);
        let (senders, reader) = (PORTS.map(|port| a.bind(port)), b.bind(0));
        for round in 0..2 {
            for sender in &senders {
                sender.send_to(&[round], address_of(&reader)).unwrap();
            }
            senders.iter().for_each(|sender| sender.flush().unwrap());
            senders.iter().for_each(|_| assert_eq!(receive(&reader), [round]));
        }
        for daemon in [&a, &b] {
            let all = paths(daemon);
            let numbers: Vec<_> = all.iter().map(|path| path.details.path).collect();
            assert_eq!(numbers, (0..expected).collect::<Vec<_>>(), "{counts:?}");
            let mut links: Vec<_> = all.iter().map(|path| ends(path).unwrap()).collect();
            links.sort_unstable();
            links.dedup();
            assert_eq!(links.len(), usize::from(expected));
        }
    }
}

#[test]
fn resets_of_random_paths_lose_repeat_and_reorder_nothing() {
    let Some(netns) = Netns::new() else { return };
    let seed = scale("RDS_SEED", 1);
    let (mut random, daemons) = (fastrand::Rng::with_seed(seed), pair(Some(&netns), [8, 8]));
    let streams = streams(&daemons, "-r 1000 -m 8192");
    wait_for_traffic(&daemons[0], 8);
    let (resets, mut hits) = (scale("RDS_PATH_RESETS", 500), [0; 8]);
    while hits.iter().sum::<u64>() < resets {
        let (daemon, number) = (&daemons[random.usize(..2)], random.usize(..8));
        if let Some((local, remote)) = ends(&paths(daemon)[number]) {
            let killed = netns.sh(&format!("ss -HKtn state established src {local} dst {remote}"));
            hits[number] += u64::from(!killed.is_empty());
        }
    }
    wait_for_traffic(&daemons[0], 8);
    println!("{} messages through {hits:?} resets of each path", finish(streams));
    for (path, hits) in paths(&daemons[0]).iter().zip(hits) {
        assert!(hits > 0 && path.drops.values().sum::<u64>() > 0, "{path:?}");
    }
}

#[test]
fn streams_stay_in_order_and_move_when_the_count_changes() {
    let mut daemons = pair(None, [1, 8]);
    // These never have a moment with nothing outstanding, in which they could move unaided.
    let streams = streams(&daemons, "-m 2048");
    wait_for_traffic(&daemons[0], 1);
    for count in [8, 2, 5, 1] {
        daemons[0].control().set(&[format!("tcp.paths={count}")]).unwrap();
        daemons.iter().for_each(|daemon| wait_for_traffic(daemon, count));
    }
    daemons[0].control().set(&["tcp.paths=8".to_owned()]).unwrap();
    wait_for_traffic(&daemons[0], 8);
    daemons[1].kill();
    daemons[1].launch();
    wait_for_traffic(&daemons[1], 8);
    // It comes back with the count that it started with, and with messages on every path.
    daemons[0].kill();
    daemons[0].launch();
    wait_for_traffic(&daemons[0], 1);
    finish(streams);
}

#[test]
fn the_other_paths_go_on_while_one_is_cut() {
    let Some(netns) = Netns::new() else { return };
    let daemons = pair(Some(&netns), [8, 8]);
    let streams = streams(&daemons, "-r 500");
    for cut in [5, 0] {
        wait_for_traffic(&daemons[0], 8);
        let before = paths(&daemons[0]);
        let (local, remote) = ends(&before[cut]).unwrap();
        // No new link can be made, and this one is killed.
        netns.sh(&format!(
            "nft 'add table ip cut
                  add chain ip cut out {{ type filter hook output priority 0; }}
                  add rule ip cut out tcp flags & (syn | ack) == syn drop'
             ss -HKtn state established src {local} dst {remote}"
        ));
        let messages = |path: &DetailedConnection| path.sent_messages + path.received_messages;
        let start = wait_for("the drop", || {
            Some(paths(&daemons[0])).filter(|all| all[cut].state != ConnectionState::Up)
        });
        let others = || (0..8).filter(|&number| number != cut);
        let end = wait_for("traffic on the other paths", || {
            let all = paths(&daemons[0]);
            others().all(|n| messages(&all[n]) > messages(&start[n]) + 100).then_some(all)
        });
        assert_ne!(end[cut].state, ConnectionState::Up);
        others().for_each(|number| assert_eq!(end[number].link, before[number].link));
        netns.sh("nft delete table ip cut");
        wait_until("the path to return", || paths(&daemons[0])[cut].state == ConnectionState::Up);
    }
    finish(streams);
}
