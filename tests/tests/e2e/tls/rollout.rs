//! Changing a live cluster, one host at a time.

use std::fs;
use std::net::IpAddr;

use rds_tests::audit::Stream;
use rds_tests::certificates::Authority;
use rds_tests::peer::{Listener, Peer};
use rds_tests::{Daemon, Traffic, address, address_pair, wait_until};

use super::{configure, connections, reload, wait_for_reason, wait_until_up};
use crate::support::{address_of, receive};

const LENIENT: &str = "plaintext_peers = ['127.0.0.0/8']";

fn pairs(hosts: &[Daemon]) -> impl Iterator<Item = ((usize, &Daemon), (usize, &Daemon))> {
    let all = || hosts.iter().enumerate();
    all().flat_map(move |from| all().filter(move |to| to.0 != from.0).map(move |to| (from, to)))
}

/// Waits until every pair carries messages, with TLS if both are among the first `secured`.
#[track_caller]
fn wait_for_flow(hosts: &[Daemon], secured: usize) {
    for ((m, host), (n, peer)) in pairs(hosts) {
        let received = || wait_until_up(host, peer, m.max(n) < secured).received_messages;
        let before = received();
        wait_until("more messages", || received() > before + 5);
    }
}

#[test]
fn three_hosts_go_from_plain_to_required_and_then_to_a_new_ca_with_nothing_lost() {
    let hosts = [(); 3].map(|()| Daemon::start());
    let start = |((m, from), (n, to))| {
        Stream::open_ended(from, to, (4000 + 10 * m + n) as u16, "-r 1000 -m 40000")
    };
    let streams: Vec<_> = pairs(&hosts).map(start).collect();
    wait_for_flow(&hosts, 0);

    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let first = hosts.each_ref().map(|host| old.issue(&[host.address()]));
    for (done, (host, identity)) in (1..).zip(hosts.iter().zip(&first)) {
        identity.install(host.folder());
        configure(host, LENIENT);
        reload(host);
        wait_for_flow(&hosts, done);
    }
    let second = hosts.each_ref().map(|host| new.issue(&[host.address()]));
    for (identities, trusted) in [
        (&first, &[&old][..]),
        (&first, &[&old, &new]),
        (&second, &[&old, &new]),
        (&second, &[&new]),
    ] {
        for (host, identity) in hosts.iter().zip(identities) {
            identity.clone().trusting(trusted).install(host.folder());
            configure(host, "");
            reload(host);
            wait_for_flow(&hosts, 3);
        }
    }
    assert_eq!(streams.into_iter().map(Stream::finish).count(), 6);
    for ((_, host), (_, peer)) in pairs(&hosts) {
        let connection = wait_until_up(host, peer, true);
        assert_eq!(connection.details.tls.as_ref().unwrap().peer.issuer, "CN=new");
        assert!(
            connection.drops.keys().all(|reason| !reason.starts_with("tls_")),
            "{connection:?}"
        );
    }
}

#[test]
fn a_listed_host_can_go_back_to_plain_and_an_unlisted_one_is_cut_off_with_nothing_lost() {
    let (authority, (lower, higher)) = (Authority::new("ours"), address_pair());
    for (stays, leaves) in [(lower, higher), (higher, lower)] {
        let [stays, leaves] = [stays, leaves].map(|ip| authority.start(Daemon::builder(), ip));
        configure(&stays, LENIENT);
        reload(&stays);
        let stream = Traffic::start(&stays, &leaves);
        wait_until_up(&stays, &leaves, true);

        fs::write(leaves.config_path(), "").unwrap();
        reload(&leaves);
        wait_until_up(&stays, &leaves, false);
        stream.flows();

        configure(&stays, "");
        reload(&stays);
        let connection = connections(&stays).remove(0);
        assert!(
            connection.history.iter().any(|drop| drop.was_up && drop.reason == "tls_plain_refused")
        );
        wait_for_reason(&leaves, "tls_required");
        configure(&stays, LENIENT);
        reload(&stays);
        stream.finish();
    }
}

#[test]
fn two_hosts_that_list_each_other_first_meet_with_no_timeout_whichever_sends() {
    let (authority, (lower, higher)) = (Authority::new("ours"), address_pair());
    let options = || {
        Daemon::builder().set("reconnect.timeout", "1h").set("tls.plaintext_peers", "127.0.0.0/8")
    };
    // The close of the first link races with the greeting before it.
    for addresses in [[lower, higher], [higher, lower]].repeat(10) {
        let [from, to] = addresses.map(|ip| authority.start(options(), ip));
        let (sender, reader) = (from.bind(0), to.bind(0));
        sender.send_to(b"hello", address_of(&reader)).unwrap();
        assert_eq!(receive(&reader), b"hello");
        wait_until_up(&from, &to, true);
    }
}

fn lenient(address: IpAddr) -> Daemon {
    Authority::new("ours")
        .start(Daemon::builder().set("tls.plaintext_peers", "127.0.0.0/8"), address)
}

#[test]
fn a_listed_peer_that_has_not_offered_tls_is_sent_no_hello() {
    let (lower, kernel) = address_pair();
    let (daemon, listener) = (lenient(lower), Listener::bind(kernel));
    let socket = daemon.bind(5000);
    socket.send_to(b"in clear", (kernel, 4000)).unwrap();
    let mut peer = listener.accept();
    assert!(peer.frame().unwrap().header.is_probe());
    peer.send(5000, b"and back");
    assert_eq!(receive(&socket), b"and back");
    assert_eq!(peer.message().payload, b"in clear");
    assert_eq!(daemon.connection(kernel).unwrap().get("tls"), Some(&serde_json::Value::Null));
}

#[test]
fn what_a_listed_kernel_sent_is_delivered_even_if_the_daemon_stops_before_it_looks() {
    let mut daemon = lenient(address());
    let socket = daemon.bind(0);
    daemon.freeze();
    let mut peer = Peer::dial(address(), daemon.address());
    peer.send(address_of(&socket).port(), b"acknowledged by TCP");
    daemon.signal(rds_tests::Signal::SIGTERM);
    daemon.signal(rds_tests::Signal::SIGCONT);
    peer.close();
    assert!(daemon.wait().success());
    assert_eq!(receive(&socket), b"acknowledged by TCP");
}
