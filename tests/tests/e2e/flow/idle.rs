//! Connections that have nothing to do.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rds_client::control::ConnectionState;
use rds_tests::{Daemon, DaemonBuilder, Netns, address_pair, scale, wait_until};

use crate::support::{address_of, receive, report};

/// The longest time between two attempts to connect.
const REDIAL: Duration = Duration::from_millis(100);

fn redialling(address: IpAddr) -> Daemon {
    let builder = Daemon::builder().listen(address).set("socket.linger", 0);
    builder.set("reconnect.max_delay", format_args!("{REDIAL:?}")).start()
}

fn failed_attempts(daemon: &Daemon) -> u64 {
    report(daemon).counters["conn_attempts_failed"]
}

fn is_dormant(daemon: &Daemon, remote: IpAddr) -> bool {
    let connection = daemon.connection(remote).expect("the connection is known");
    connection["dormant"].as_bool().expect("the report says whether it is dormant")
}

#[test]
fn a_dead_peer_that_nobody_needs_is_left_alone_until_the_next_send() {
    // From the lower and the higher address; to a peer that never answered, and one that died.
    let cases = [(true, false), (true, true), (false, false), (false, true)];
    let cases = cases.map(|(from_lower, was_up)| {
        let (lower, higher) = address_pair();
        let (own, other) = if from_lower { (lower, higher) } else { (higher, lower) };
        let (daemon, mut peer) = (redialling(own), Daemon::builder().listen(other).stopped());
        let socket = daemon.bind(0);
        socket.send_to(b"", (other, 9)).unwrap();
        if was_up {
            peer.launch();
            socket.flush().unwrap();
            peer.kill();
        }
        let before = failed_attempts(&daemon);
        wait_until("an attempt to fail", || failed_attempts(&daemon) > before);
        (daemon, peer)
    });
    let closed = Instant::now();
    // For comparison, one whose message still waits.
    let (own, absent) = address_pair();
    let needy = redialling(own);
    let waiting = needy.bind(0);
    waiting.send_to(b"", (absent, 9)).unwrap();

    for (daemon, peer) in &cases {
        wait_until("the connection to be dormant", || is_dormant(daemon, peer.address()));
    }
    println!("dormant {:.1?} after the sockets closed", closed.elapsed());
    // An attempt may have been under way.
    sleep(REDIAL);
    let attempts = || cases.each_ref().map(|(daemon, _)| failed_attempts(daemon));
    let (before, goal) = (attempts(), failed_attempts(&needy) + 10);
    wait_until("the needed peer to be dialled", || failed_attempts(&needy) >= goal);
    assert_eq!(attempts(), before);
    assert!(!is_dormant(&needy, absent));

    for (daemon, mut peer) in cases {
        // With these delays, only an attempt that the send itself causes can succeed.
        let delays = ["reconnect.max_delay=1h", "reconnect.min_delay=1h"].map(String::from);
        daemon.control().set(&delays).unwrap();
        peer.launch();
        let (sender, reader) = (daemon.bind(0), peer.bind(0));
        sender.send_to(b"again", address_of(&reader)).unwrap();
        assert_eq!(receive(&reader), b"again");
        assert!(!is_dormant(&daemon, peer.address()));
    }
}

/// The time that its threads have run.
fn processor_time(daemon: &Daemon) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.id())).unwrap();
    let nanoseconds = threads.map(|thread| {
        let times = fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
        times.split(' ').next().unwrap().parse::<u64>().unwrap()
    });
    Duration::from_nanos(nanoseconds.sum())
}

#[test]
#[ignore = "it measures a release build on a quiet machine; `make flow` runs it"]
fn idle_connections_take_under_a_twentieth_of_a_core() {
    let Some(netns) = Netns::new() else { return };
    let count = scale("RDS_IDLE_CONNECTIONS", 5000) as u32;
    let first = u32::from(Ipv4Addr::new(127, 1, 0, 1));
    let addresses =
        (0..count).map(|n| IpAddr::from(Ipv4Addr::from(first + n / 250 * 256 + n % 250)));
    let inside = Daemon::builder().netns(&netns);
    let daemons = [
        inside.clone().listen(Ipv4Addr::LOCALHOST.into()).start(),
        addresses.clone().fold(inside, DaemonBuilder::listen).start(),
    ];
    let socket = daemons[0].bind(0);
    for address in addresses {
        socket.send_to(b"hello", (address, 9)).unwrap();
    }
    socket.flush().unwrap();
    let up = |daemon: &Daemon| {
        report(daemon).connections.iter().filter(|c| c.state == ConnectionState::Up).count() as u32
    };
    wait_until("every connection", || daemons.each_ref().map(up) == [count; 2]);

    let period = Duration::from_secs(scale("RDS_IDLE_SECONDS", 20));
    sleep(period / 2);
    let (before, start) = (daemons.each_ref().map(processor_time), Instant::now());
    sleep(period);
    let shares = [0, 1].map(|index| {
        100.0 * (processor_time(&daemons[index]) - before[index]).div_duration_f64(start.elapsed())
    });
    println!("{count} idle connections: {:.1}% and {:.1}% of a core", shares[0], shares[1]);
    assert_eq!(daemons.each_ref().map(up), [count; 2]);
    assert!(shares.iter().all(|&share| 0.0 < share && share < 5.0), "{shares:?}");
}
