//! Sends that may not wait, to new peers at `limits.connections`.
//!
//! Such a send gives the daemon only a moment to answer, and is accepted otherwise. So on a busy
//! machine any one of them may pass, and these tests go on until one is refused.

use std::io;
use std::net::SocketAddr;

use rds_client::SendError;
use rds_tests::{Daemon, address, wait_for};

use crate::support::{address_of, freeze, receive, report, send_error};

/// A daemon whose only connection is taken by a message to a dead peer.
fn at_the_limit() -> (Daemon, rds_client::RdsSocket) {
    let daemon = Daemon::builder().set("limits.connections", 1).start();
    let socket = daemon.bind(0);
    socket.send_to(b"takes the only connection", (address(), 9)).unwrap();
    wait_for("the message to be taken", || {
        report(&daemon).connections.into_iter().find(|connection| connection.sent_messages == 1)
    });
    (daemon, socket)
}

#[track_caller]
fn expect_refusal(mut send: impl FnMut(SocketAddr) -> io::Result<usize>) {
    let error = wait_for("a send to be refused", || send((address(), 9).into()).err());
    assert_eq!(error.kind(), io::ErrorKind::OutOfMemory);
    assert_eq!(send_error(&error), Some(SendError::NoConnection));
}

#[test]
fn a_non_blocking_send_at_the_connection_limit_is_refused() {
    let ((near, socket), far) = (at_the_limit(), Daemon::start());
    expect_refusal(|to| socket.try_send_to(b"refused", to));

    let reader = far.bind(0);
    rds_tests::run(near.tool("rds-ctl").args(["set", "limits.connections=4000"]));
    socket.try_send_to(b"accepted", address_of(&reader)).unwrap();
    assert_eq!(receive(&reader), b"accepted");
}

#[test]
fn a_tokio_send_at_the_connection_limit_is_refused() {
    let (near, _socket) = at_the_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bind = rds_client::tokio::RdsSocket::bind_at(near.socket(), (near.address(), 0));
    let socket = runtime.block_on(bind).unwrap();
    expect_refusal(|to| runtime.block_on(socket.send_to(b"refused", to)));
}

#[test]
fn a_send_that_the_daemon_did_not_answer_for_gets_its_connection_past_the_limit() {
    let ((mut near, socket), far) = (at_the_limit(), Daemon::start());
    let reader = far.bind(0);
    freeze(&mut near);
    socket.try_send_to(b"accepted", address_of(&reader)).unwrap();
    near.signal(rds_tests::Signal::SIGCONT);
    assert_eq!(receive(&reader), b"accepted");
}

#[test]
fn a_burst_to_too_many_peers_leaves_the_socket_its_live_one() {
    const LIMIT: usize = 50;
    let (near, far) = (Daemon::builder().set("limits.connections", LIMIT).start(), Daemon::start());
    let (socket, reader) = (near.bind(0), far.bind(0));
    socket.send_to(b"before", address_of(&reader)).unwrap();
    assert_eq!(receive(&reader), b"before");

    let send = |to| socket.try_send_to(b"burst", to);
    let accepted = (0..2 * LIMIT).filter(|_| send((address(), 9).into()).is_ok()).count();
    assert!(accepted >= LIMIT - 1, "only {accepted} were accepted");
    expect_refusal(send);
    socket.try_send_to(b"after", address_of(&reader)).unwrap();
    assert_eq!(receive(&reader), b"after");
}
