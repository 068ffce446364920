//! Sends with a token, through the Rust API. The preload library's cases are in
//! `tests/abi/oracle.py`.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use rds_client::Outcome::{self, Acknowledged, Cancelled, Expired, ExpiredInDoubt, Unreachable};
use rds_client::{Arrival, Completion, Notice, RdsSocket};
use rds_tests::{Daemon, address, wait_until};

use crate::expiry::{wait_until_written, with_frozen_peer};
use crate::support::{SIZES, address_of, bytes, expect_nothing, notice, receive};

#[track_caller]
fn send(socket: &RdsSocket, to: SocketAddr, token: u64) {
    socket.send_with_completion(&token.to_be_bytes(), to, Completion::always(token)).unwrap();
}

#[track_caller]
fn expect(socket: &RdsSocket, to: SocketAddr, token: u64, outcome: Outcome) {
    assert_eq!(notice(socket), Notice::Completed { token, to, outcome });
}

#[test]
fn every_size_arrives_whole_and_only_a_message_that_asked_is_reported() {
    let (a, b) = Daemon::pair();
    let socket = a.bind(0);
    for (reader, expiry) in [(a.bind(0), None), (b.bind(0), Some(Duration::from_secs(3600)))] {
        let to = address_of(&reader);
        socket.set_expiry(expiry).unwrap();
        for size in SIZES {
            let (message, token) = (bytes(size, 1), u64::MAX - size as u64);
            socket.send_with_completion(&message, to, Completion::always(token)).unwrap();
            assert!(receive(&reader) == message, "{size} bytes");
            expect(&socket, to, token, Acknowledged);
        }
        socket.send_with_completion(b"quiet", to, Completion::on_failure(1)).unwrap();
        assert_eq!(receive(&reader), b"quiet");
    }
    socket.flush().unwrap();
    expect_nothing(&socket);
}

#[test]
fn a_batch_with_equal_tokens_and_plain_messages_has_one_completion_for_each_token() {
    let mut daemon = Daemon::start();
    let (socket, reader) = (daemon.bind(0), daemon.bind(0));
    let to = address_of(&reader);
    daemon.stop();
    let tokens = [None, None, Some(0), Some(0), None, None, Some(7), Some(8), None];
    for (number, token) in (0..).zip(tokens) {
        match token.map(Completion::always) {
            Some(completion) => socket.try_send_with_completion(&[number], to, completion),
            None => socket.try_send_to(&[number], to),
        }
        .unwrap();
    }
    daemon.launch();
    socket.flush().unwrap();
    assert_eq!([socket.unread_bytes(), reader.unread_bytes()], [0, 9]);
    (0..9).for_each(|number| assert_eq!(receive(&reader), [number]));
    tokens.into_iter().flatten().for_each(|token| expect(&socket, to, token, Acknowledged));
    expect_nothing(&socket);
}

#[test]
fn success_waits_for_the_acknowledgement_and_outlives_the_daemon() {
    let (mut near, mut far, reader) = with_frozen_peer();
    let (socket, to) = (near.bind(0), address_of(&reader));
    (1..=3).for_each(|token| send(&socket, to, token));
    wait_until_written(&near);
    expect_nothing(&socket);
    near.kill();
    far.kill();
    near.launch();
    expect_nothing(&socket);
    far.launch();
    for token in 1..=3 {
        expect(&socket, to, token, Acknowledged);
        assert_eq!(receive(&reader), token.to_be_bytes());
    }
    socket.flush().unwrap();
    expect_nothing(&socket);
}

#[test]
fn a_token_follows_its_message_through_a_backlog() {
    let (near, mut far) = Daemon::pair();
    let (socket, reader) = (near.bind(0), far.bind(0));
    let to = address_of(&reader);
    far.stop();
    for token in 0..8 {
        socket.send_with_completion(&[0; 50_000], to, Completion::always(token)).unwrap();
    }
    wait_until("a backlog", || {
        near.connection(to.ip()).is_some_and(|connection| connection["waiting_bytes"] != 0)
    });
    far.launch();
    (0..8).for_each(|token| expect(&socket, to, token, Acknowledged));
}

#[test]
fn a_message_that_is_cancelled_expires_or_is_barred_fails() {
    let mut daemon = Daemon::start();
    let (socket, dead) = (daemon.bind(0), SocketAddr::new(address(), 9));
    send(&socket, dead, 1);
    socket.send_with_completion(b"", dead, Completion::on_failure(2)).unwrap();
    socket.cancel(dead).unwrap();
    expect(&socket, dead, 1, Cancelled);
    expect(&socket, dead, 2, Cancelled);

    socket.set_expiry(Some(Duration::from_millis(20))).unwrap();
    send(&socket, dead, 3);
    expect(&socket, dead, 3, Expired);

    socket.set_expiry(None).unwrap();
    daemon.stop();
    send(&socket, dead, 4);
    fs::write(daemon.config_path(), format!("peers.allow = ['{}']", daemon.address())).unwrap();
    daemon.launch();
    expect(&socket, dead, 4, Unreachable);
    expect_nothing(&socket);
}

#[test]
fn a_message_that_may_have_arrived_says_so() {
    let (near, mut far, reader) = with_frozen_peer();
    let (socket, to) = (near.bind(0), address_of(&reader));
    socket.set_expiry(Some(Duration::from_secs(4))).unwrap();
    send(&socket, to, 1);
    wait_until_written(&near);
    far.kill();
    expect(&socket, to, 1, ExpiredInDoubt);
}

#[test]
fn a_sender_that_reads_no_completions_is_stalled_and_loses_none() {
    let daemon = Daemon::builder().set("limits.receive_overrun", "2MiB").start();
    let (socket, nobody) = (daemon.bind(0), SocketAddr::new(daemon.address(), 9));
    socket.set_recv_buffer_size(0).unwrap();
    let mut sent = 0;
    let mut send_next = || {
        let result = socket.try_send_with_completion(&[], nobody, Completion::always(sent));
        sent += u64::from(result.is_ok());
        assert!(sent < 1_000_000, "nothing holds the sender back");
        result
    };
    wait_until("the socket to stall", || {
        while send_next().is_ok() {}
        daemon.info()["sockets"][0]["stalled"].as_str().is_some_and(|why| why.contains("tokens"))
    });
    // What is cancelled in the send ring fails too, and reading lets a later message go.
    socket.cancel_all().unwrap();
    socket.send_with_completion(&[], nobody, Completion::always(sent)).unwrap();
    let mut outcomes = Vec::new();
    for wanted in 0..=sent {
        let Notice::Completed { token, outcome, .. } = notice(&socket) else { panic!() };
        assert_eq!(token, wanted);
        outcomes.push(outcome);
    }
    outcomes.dedup();
    assert_eq!(outcomes, [Acknowledged, Cancelled, Acknowledged]);
    assert_eq!(daemon.info()["counters"]["recv_drop_no_room"], 0);
}

#[tokio::test]
async fn a_tokio_socket_has_completions_which_other_receives_discard() {
    let daemon = Daemon::start();
    let bound = rds_client::tokio::RdsSocket::bind_at(daemon.socket(), (daemon.address(), 0));
    let (socket, to) = (bound.await.unwrap(), SocketAddr::new(daemon.address(), 9));
    socket.send_with_completion(b"", to, Completion::always(1)).await.unwrap();
    let completed = Notice::Completed { token: 1, to, outcome: Acknowledged };
    assert_eq!(socket.recv_any(&mut []).await.unwrap(), Arrival::Notice(completed));

    socket.send_with_completion(b"", to, Completion::always(2)).await.unwrap();
    socket.flush().await.unwrap();
    socket.send_to(b"next", socket.local_addr().unwrap()).await.unwrap();
    assert_eq!(socket.recv(&mut [0; 8]).await.unwrap(), 4);
}
