//! What idle sockets and connections cost, and that churn costs nothing.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rds_client::RdsSocket;
use rds_client::control::{ConnectionState, Frame, Request};
use rds_proto::wire::TCP_PORT;
use rds_tests::{Daemon, DaemonBuilder, TIMEOUT, address, c_program, run, scale, wait_until};

use super::support::*;

/// Pages that an idle queue file has.
const IDLE_FILE: u64 = 2 * 4096;
const PEERS: usize = 25;

/// The least of some readings, over the two sweeps that it takes to give read buffers back.
fn at_rest(daemon: &Daemon) -> Usage {
    let readings = (0..24).map(|_| {
        sleep(Duration::from_millis(50));
        Usage::of(daemon)
    });
    readings.min_by_key(|usage| usage.private).unwrap()
}

/// Waits until `files` more queue files than in `before` have shrunk to their idle size.
fn cost_since(before: Usage, daemon: &Daemon, files: usize) -> (Usage, u64) {
    let idle = before.state + files as u64 * IDLE_FILE;
    wait_until("the queues to shrink", || Usage::of(daemon).state <= idle);
    let after = at_rest(daemon);
    (after, after.state + after.private - before.state - before.private)
}

/// Bytes for each connection and for each socket. All have carried messages, and some large ones.
fn idle_costs(connections: usize, sockets: usize) -> [u64; 2] {
    let mut addresses = BTreeSet::new();
    while addresses.len() < PEERS + connections / PEERS {
        addresses.insert(address());
    }
    let mut addresses: Vec<IpAddr> = addresses.into_iter().collect();
    fastrand::shuffle(&mut addresses);
    let (theirs, ours) = addresses.split_at(PEERS);
    let [peer, daemon] = [theirs, ours]
        .map(|all| all.iter().copied().fold(Daemon::builder(), DaemonBuilder::listen).start());
    let bind = |daemon: &Daemon, address: &IpAddr| {
        let socket = RdsSocket::bind_at(daemon.socket(), (*address, 0)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket
    };
    let exchange = |serial: usize, here: &RdsSocket, there: &RdsSocket| {
        let len = if serial.is_multiple_of(50) { 200_000 } else { 100 };
        for (from, to) in [(here, there), (there, here)] {
            send_all(from, name(to), 0..1, len);
            expect_all(to, 0..1, len);
        }
    };
    let remotes: Vec<_> = theirs.iter().map(|address| bind(&peer, address)).collect();
    // The first connection brings in what all of them share.
    let first = bind(&daemon, &ours[0]);
    exchange(1, &first, &remotes[0]);
    let base = at_rest(&daemon);

    for (serial, local) in ours.iter().enumerate() {
        let local = bind(&daemon, local);
        remotes.iter().zip(serial * PEERS..).for_each(|(to, n)| exchange(n, &local, to));
    }
    let (connected, for_connections) = cost_since(base, &daemon, connections - 1);
    let all: Vec<_> = ours.iter().cycle().take(sockets).map(|local| bind(&daemon, local)).collect();
    all.iter().enumerate().for_each(|(n, socket)| exchange(n, socket, &remotes[n % PEERS]));
    let (_, for_sockets) = cost_since(connected, &daemon, 2 * sockets);

    let report = report(&daemon);
    let up = report.connections.iter().filter(|c| c.state == ConnectionState::Up).count();
    assert_eq!((up, report.sockets.len()), (connections, sockets + 1));
    [for_connections / (connections as u64 - 1), for_sockets / sockets as u64]
}

#[test]
fn an_idle_socket_or_connection_costs_at_most_64_kib_at_any_scale() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (small, large) = (idle_costs(100, 500), idle_costs(1000, 5000));
    for (what, small, large) in [("connection", small[0], large[0]), ("socket", small[1], large[1])]
    {
        println!("a {what}: {large} bytes, and {small} at a tenth of the size");
        assert!(small.max(large) <= 64 << 10 && small.max(large) < 2 * small.min(large));
    }
}

/// One round of everything that makes and ends state in `daemon`. Nothing stays behind.
fn churn(round: u32, daemon: &Daemon, peer: &Daemon, absent: SocketAddr) {
    let (sockets, remote) = ([(); 4].map(|()| daemon.bind(0)), peer.bind(0));
    let _subscriber = daemon.control().subscribe().unwrap();
    let len = 1 << fastrand::u8(2..18);
    for (from, to) in [(&sockets[0], &remote), (&remote, &sockets[1]), (&sockets[1], &sockets[2])] {
        send_all(from, name(to), round..round + 3, len);
        if fastrand::u8(..30) == 0 {
            daemon.control().reset(daemon.address(), None, None).unwrap();
        }
        expect_all(to, round..round + 3, len);
    }
    // A port that closes congested and unread, messages for nobody, and some that are discarded.
    sockets[3].set_recv_buffer_size(4096).unwrap();
    send_all(&remote, name(&sockets[3]), 0..1, 8192);
    remote.flush().unwrap();
    sockets[0].set_report_undelivered(true);
    send_all(&sockets[0], (peer.address(), 9).into(), 0..2, 10);
    send_all(&sockets[1], absent, 0..2, len);
    send_all(&sockets[2], absent, 0..2, len);
    sockets[2].cancel(absent).unwrap();

    let (bind, mut frames) = ((daemon.address(), 0).into(), Vec::new());
    let plain =
        Request::Plain { bind, send_buffer: None, receive_buffer: None, report_undelivered: false };
    Frame::encode_json(&plain, &mut frames);
    Frame::Datagram { peer: name(&remote), wait: true, payload: &message(round, len) }
        .encode(&mut frames);
    UnixStream::connect(daemon.socket()).unwrap().write_all(&frames).unwrap();
    expect_all(&remote, round..round + 1, len);
    drop(TcpStream::connect((daemon.address(), TCP_PORT)).unwrap());

    if round.is_multiple_of(10) {
        let words = [
            daemon.address().to_string(),
            peer.address().to_string(),
            name(&remote).port().to_string(),
        ];
        run(daemon.preloaded(c_program("rds-dies")).args(words).arg("alone"));
        expect_all(&remote, 0..2, 100_000);
    }
}

#[test]
fn churn_leaves_memory_and_descriptors_flat() {
    let (daemon, mut peer) = pair(Daemon::builder().set("socket.linger", "1s"));
    let (absent, old, remote) = ((address(), 9).into(), daemon.bind(0), peer.bind(0));
    let period = Duration::from_secs(scale("RDS_SOAK_SECONDS", 8)) / 4;
    let (mut round, mut rested) = (0, Vec::new());
    for _ in 0..4 {
        let start = Instant::now();
        while start.elapsed() < period {
            churn(round, &daemon, &peer, absent);
            expect_no_more(&old, &remote);
            if round % 50 == 25 {
                peer.kill();
                peer.launch();
            }
            round += 1;
            sleep(Duration::from_millis(40));
        }
        wait_until("the closed sockets to go", || report(&daemon).sockets.len() == 1);
        // What is left is three logs and one socket.
        wait_until("the queues to shrink", || {
            let queues = ["log", "tx", "rx"].map(|kind| state_files(&daemon, kind)).concat();
            let blocks = |file| std::fs::metadata(file).map_or(0, |m| m.blocks());
            queues.len() == 5 && queues.iter().all(|file| blocks(file) * 512 <= IDLE_FILE)
        });
        rested.push(at_rest(&daemon));
        println!("after {round} rounds: {:?}", rested.last().unwrap());
    }
    let (first, last) = (rested[0], rested[3]);
    first.wait_for_return(&daemon);
    assert!(last.private < first.private + MIB as u64, "{rested:#?}");
    assert_eq!(counter(&daemon, "sockets_cut_off"), 0);
}
