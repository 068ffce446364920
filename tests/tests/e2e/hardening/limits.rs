//! Each limit gives a refusal that names it, and lets go again.

use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;

use rds_client::control::{Frame, Reply};
use rds_tests::peer::Peer;
use rds_tests::{Daemon, address, wait_for, wait_until};

use super::support::*;

#[track_caller]
fn assert_names<T>(result: Result<T, impl ToString>, text: &str) {
    let error = result.err().expect("it was not refused").to_string();
    assert!(error.contains(text), "{error}");
}

#[test]
fn sockets_and_clients_are_limited_for_each_user() {
    let options = Daemon::builder().set("limits.sockets_per_user", 3);
    let daemon = options.set("limits.clients_per_user", 20).start();
    let mut sockets = vec![daemon.bind(0), daemon.bind(0), daemon.bind(0)];
    assert_names(try_bind(&daemon), "limits.sockets_per_user (3)");
    wait_for_log(&daemon, "limits.sockets_per_user");

    let clients: Vec<_> = (0..40).map(|_| daemon.control()).collect();
    assert_names(daemon.control().report(), "limits.clients_per_user (20)");
    expect_no_more(&sockets[0], &sockets[1]);
    if is_root("acting as another user") {
        as_user(&daemon, 61_001, 61_001, || try_bind(&daemon)).unwrap();
    }
    drop((clients, sockets.pop()));
    wait_for("a socket", || try_bind(&daemon).ok());
}

#[test]
fn memory_is_limited_for_each_user() {
    let daemon = Daemon::builder().set("limits.memory_per_user", "1MiB").start();
    let (hoarder, pair) = (daemon.bind(0), [daemon.bind(0), daemon.bind(0)]);
    for _ in 0..8 {
        send_all(&hoarder, (address(), 9).into(), 0..1, MIB / 2);
    }
    wait_until("the account to be full", || counter(&daemon, "send_stalls") > 0);
    assert_eq!(counter(&daemon, "send_messages"), 2);
    assert_names(try_bind(&daemon), "limits.memory_per_user (1.0 MiB)");
    assert_names(pair[0].set_recv_buffer_size(2 * MIB), "limits.memory_per_user");
    // The user's other sockets slow down, and lose nothing.
    for number in 0..20 {
        send_all(&pair[0], name(&pair[1]), number..number + 1, 100);
        expect_all(&pair[1], number..number + 1, 100);
    }
    // Most of these were never charged, and must not be now.
    hoarder.cancel_all().unwrap();
    assert_eq!(counter(&daemon, "send_cancelled"), 8);
    try_bind(&daemon).unwrap();
}

#[test]
fn connections_are_limited_in_both_directions() {
    let daemon = Daemon::builder().set("limits.connections", 2).start();
    let (peer, socket) = (Daemon::start(), daemon.bind(0));
    let reader = peer.bind(0);
    expect_no_more(&socket, &reader);
    socket.send_to(b"", (address(), 9)).unwrap();
    assert_names(socket.send_to(b"", (address(), 9)), "limits.connections");
    assert!(Peer::dial(address(), daemon.address()).frame().is_none());
    let report = report(&daemon);
    let failure = report.listeners[0].last_failure.as_ref().unwrap();
    assert!(failure.detail.contains("limits.connections (2)"), "{failure:?}");
    assert_eq!(report.connections.len(), 2);
    expect_no_more(&socket, &reader);
}

#[test]
fn silent_strangers_are_limited_and_keep_no_known_peer_out() {
    let options = Daemon::builder().set("limits.pending_handshakes", 4);
    // The higher address is the one that is dialled.
    let (peer, daemon) = pair(options.set("reconnect.timeout", "10m"));
    let (sender, reader) = (peer.bind(0), daemon.bind(0));
    expect_no_more(&sender, &reader);
    let before = Usage::of(&daemon);

    let strangers: Vec<_> = (0..10).map(|_| Peer::dial(address(), daemon.address())).collect();
    wait_for_count(&daemon, "conn_refused", 6);
    wait_for_log(&daemon, "limits.pending_handshakes (4)");
    daemon.reset(peer.address());
    expect_no_more(&sender, &reader);
    drop(strangers);
    before.wait_for_return(&daemon);
}

#[test]
fn buffers_messages_and_requests_have_a_largest_size() {
    let daemon = Daemon::builder().set("limits.max_buffer", "2MiB").start();
    let socket = daemon.bind(0);
    socket.set_send_buffer_size(usize::MAX).unwrap();
    socket.set_recv_buffer_size(usize::MAX).unwrap();
    assert_eq!((socket.send_buffer_size(), socket.recv_buffer_size()), (2 * MIB, 2 * MIB));
    assert_names(socket.send_to(&vec![0; MIB + 1], name(&socket)), "over the limit of 1048576");
    send_all(&socket, name(&socket), 0..1, MIB);
    expect_all(&socket, 0..1, MIB);

    let mut stream = UnixStream::connect(daemon.socket()).unwrap();
    stream.write_all(&u32::MAX.to_le_bytes()).unwrap();
    let mut answer = Vec::new();
    std::io::copy(&mut stream, &mut answer).unwrap();
    let Ok(Some((Frame::Json(body), _))) = Frame::parse(&answer, MIB) else { panic!("{answer:?}") };
    let Ok(Reply::Refused(refusal)) = serde_json::from_slice(body) else { panic!("{answer:?}") };
    assert!(refusal.message.contains("over the limit of 262144"), "{refusal}");
}

/// Has `from` queue 4 MiB for a reader with a tiny buffer, before it can hear of congestion.
fn overrun(from: &Daemon, to: &mut Daemon) -> (rds_client::RdsSocket, rds_client::RdsSocket) {
    let (sender, reader) = (from.bind(0), to.bind(4000));
    sender.set_send_buffer_size(8 * MIB).unwrap();
    reader.set_recv_buffer_size(4096).unwrap();
    to.stop();
    send_all(&sender, name(&reader), 0..1024, 4096);
    to.launch();
    wait_until("the port to be full", || counter(to, "recv_grant_waits") > 0);
    (sender, reader)
}

#[test]
fn a_port_that_is_overrun_stays_within_its_bound_and_loses_nothing() {
    let (peer, mut daemon) = pair(Daemon::builder().set("limits.receive_overrun", "256KiB"));
    let (sender, reader) = overrun(&peer, &mut daemon);
    let held = report(&daemon).sockets[0].receive_queued;
    assert!(held <= 2 * 4096 + (512 << 10) + MIB as u64 + (128 << 10), "it holds {held} bytes");
    expect_no_more(&peer.bind(0), &daemon.bind(0));
    assert_eq!(counter(&daemon, "recv_pauses"), 0);
    expect_all(&reader, 0..1024, 4096);
    expect_no_more(&sender, &reader);
}

#[test]
fn closing_an_overrun_socket_frees_its_connection_and_its_port() {
    let options = Daemon::builder().set("limits.receive_overrun", 0);
    let (peer, mut daemon) = pair(options);
    let (sender, reader) = overrun(&peer, &mut daemon);
    // The socket lingers with this message, and its port must be free all the same.
    let nowhere: SocketAddr = (address(), 9).into();
    reader.send_to(b"", nowhere).unwrap();
    drop(reader);
    sender.flush().unwrap();
    wait_until("every message to be counted", || {
        counter(&daemon, "recv_drop_unread") + counter(&daemon, "recv_drop_no_sock") == 1024
    });
    let successor = daemon.bind(4000);
    expect_no_more(&sender, &successor);
    let congested: Vec<_> = report(&daemon).sockets.iter().map(|s| s.congested).collect();
    assert_eq!(congested, [false; 2]);
}
