//! Peers that never come up, and what `rds-info` says of them.

use rds_tests::peer::{Listener, PORT, Peer};
use rds_tests::{Daemon, address, address_pair, run};

use super::support::*;
use crate::hosts::support::assert_contains;
use crate::support::report;

#[test]
fn a_peer_that_cannot_be_dialled_back_is_named_and_keeps_no_connection() {
    let (lower, higher) = address_pair();
    let daemon = Daemon::builder().listen(lower).start();
    // As a kernel asks, from behind NAT: nothing listens at the address that it comes from.
    Peer::dial(higher, lower).close();
    assert_contains(&wait_until_named(&daemon, higher, "dial_back_failed"), "refused");
    assert_contains(&run(daemon.tool("rds-info").arg("-d")), "NAT");
    assert_eq!(report(&daemon).connections, []);
}

#[test]
fn a_peer_that_does_not_dial_back_is_named() {
    let (lower, higher) = address_pair();
    let daemon = Daemon::builder().listen(higher).set("reconnect.timeout", "600ms").start();
    let (_listener, socket) = (Listener::bind(lower), daemon.bind(0));
    socket.send_to(b"waits", (lower, PORT)).unwrap();
    assert_contains(&wait_until_named(&daemon, lower, "no_dial_back"), "did not connect back");
}

#[test]
fn each_refused_peer_has_its_own_row() {
    let daemon = Daemon::builder().set("peers.allow", "[]").start();
    let [once, twice] = [address(), address()];
    for peer in [twice, once, twice] {
        assert!(Peer::dial(peer, daemon.address()).frame().is_none());
    }
    assert_contains(&wait_until_named(&daemon, once, "peer_refused"), "outside peers.allow");
    let sums = run(daemon.tool("rds-info").arg("-d"));
    let rows = sums.lines().filter(|row| row.starts_with("peer_refused"));
    let mut rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    rows.sort_by_key(|row| row[2]);
    let rows: Vec<_> = rows.iter().map(|row| (row[1].parse().unwrap(), row[2])).collect();
    assert_eq!(rows, [(once, "1"), (twice, "2")]);

    let history = run(daemon.tool("rds-info").args(["-H", "--peer", &once.to_string()]));
    assert_eq!(history.matches("peer_refused").count(), 1, "{history}");
    assert_contains(&history, &once.to_string());
}
