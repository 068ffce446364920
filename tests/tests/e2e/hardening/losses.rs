//! The exceptions to delivery: each is counted, and none is silent.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use rds_client::{RdsSocket, Undelivered};
use rds_tests::{Daemon, wait_until};

use super::support::*;

#[test]
fn a_closed_socket_lingers_until_its_peer_is_back() {
    let (mut daemon, mut peer) = Daemon::pair();
    let (sender, reader) = (daemon.bind(4000), peer.bind(0));
    peer.stop();
    send_all(&sender, name(&reader), 0..900, 1000);
    drop(sender);
    wait_until("the socket to linger", || report(&daemon).sockets[0].lingering);
    // Its port is free at once, and a crash does not end the lingering.
    let successor = daemon.bind(4000);
    daemon.kill();
    daemon.launch();
    peer.launch();
    expect_all(&reader, 0..900, 1000);
    expect_no_more(&successor, &reader);
    wait_until("the closed socket to go", || report(&daemon).sockets.len() == 1);
    assert_eq!(counter(&daemon, "send_drop_linger"), 0);
}

#[test]
fn what_outlasts_the_linger_time_is_counted_logged_and_never_sent() {
    let (daemon, mut peer) = pair(Daemon::builder().set("socket.linger", "700ms"));
    let (sender, neighbour, reader) = (daemon.bind(0), daemon.bind(0), peer.bind(0));
    peer.stop();
    send_all(&neighbour, name(&reader), 0..1, 1000);
    wait_for_count(&daemon, "send_messages", 1);
    send_all(&sender, name(&reader), 100..525, 1000);
    let closed = Instant::now();
    drop(sender);
    wait_for_count(&daemon, "send_drop_linger", 425);
    assert!(closed.elapsed() >= Duration::from_millis(700));
    wait_for_log(&daemon, "socket.linger ran out");
    assert!(daemon.log().contains("messages=425"));

    peer.launch();
    expect_all(&reader, 0..1, 1000);
    expect_no_more(&neighbour, &reader);
    assert_eq!(report(&daemon).sockets.len(), 1);
}

#[test]
fn cancelled_messages_are_counted_and_stay_cancelled_through_a_crash() {
    let (mut daemon, mut peer) = Daemon::pair();
    let (sender, kept, cancelled) = (daemon.bind(0), peer.bind(0), peer.bind(0));
    peer.stop();
    for round in 0..20 {
        send_all(&sender, name(&kept), round..round + 1, 10);
        send_all(&sender, name(&cancelled), 0..100, 5000);
        sender.cancel(name(&cancelled)).unwrap();
    }
    assert_eq!(counter(&daemon, "send_cancelled"), 2000);
    let queued = report(&daemon).connections[0].queued_bytes;
    assert!(queued < MIB as u64, "tombstones hold {queued} bytes");
    daemon.kill();
    daemon.launch();
    peer.launch();
    expect_all(&kept, 0..20, 10);
    expect_no_more(&sender, &cancelled);
    sender.flush().unwrap();
}

#[track_caller]
fn expect_notices(socket: &RdsSocket, count: usize, notice: Undelivered) {
    for _ in 0..count {
        let error = socket.recv(&mut []).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert_eq!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(&notice));
    }
}

#[test]
fn a_sender_that_asks_is_told_once_of_each_message_that_found_no_socket() {
    let (mut daemon, mut peer) = Daemon::pair();
    let (curious, indifferent) = (daemon.bind(0), daemon.bind(0));
    curious.set_report_undelivered(true);
    // The first messages are queued before anything is known of the peer.
    for target in [&peer, &daemon] {
        let (to, witness) = ((target.address(), 9).into(), target.bind(0));
        send_all(&curious, to, 0..500, 10);
        send_all(&indifferent, to, 0..500, 10);
        wait_for_count(target, "recv_drop_no_sock", 1000);
        expect_notices(&curious, 500, Undelivered { to });
        expect_no_more(&witness, &curious);
        expect_no_more(&witness, &indifferent);
    }
    assert_eq!(counter(&daemon, "send_undelivered"), 1000);

    let to = (peer.address(), 9).into();
    for victim in [&mut daemon, &mut peer] {
        send_all(&curious, to, 0..500, 10);
        victim.kill();
        victim.launch();
    }
    expect_notices(&curious, 1000, Undelivered { to });
    expect_no_more(&peer.bind(0), &curious);
}

#[test]
fn messages_that_a_socket_closes_unread_are_counted() {
    let (daemon, peer) = Daemon::pair();
    let (sender, reader) = (daemon.bind(0), peer.bind(0));
    send_all(&sender, name(&reader), 0..50, 1000);
    sender.flush().unwrap();
    expect_all(&reader, 0..8, 1000);
    drop(reader);
    wait_for_count(&peer, "recv_drop_unread", 42);
}
