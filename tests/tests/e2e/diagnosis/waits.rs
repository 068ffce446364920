//! What a blocked sender waits for, as its own host shows it.

use std::net::{IpAddr, SocketAddr};
use std::thread;

use rds_client::{RdsSocket, SendError};
use rds_tests::{Daemon, Signal, address, run, wait_for, wait_until};
use serde_json::{Value, json};

use super::{overview, wait_for_line};
use crate::plain_mode::{Plain, WAIT};
use crate::support::{address_of, bytes, drain, fill, receive};

/// The `waits` of a socket, in JSON.
#[track_caller]
fn waits(daemon: &Daemon, socket: SocketAddr) -> Vec<Value> {
    let info = daemon.info();
    let mut sockets = info["sockets"].as_array().unwrap().iter();
    sockets.find(|s| s["bound"] == socket.to_string()).unwrap()["waits"].as_array().unwrap().clone()
}

/// Waits until `rds-info` gives `text` for a socket, and JSON this as its only wait.
#[track_caller]
fn expect_wait(
    daemon: &Daemon,
    socket: SocketAddr,
    text: &str,
    (cause, address, port): (&str, Option<IpAddr>, Option<u16>),
) -> Value {
    wait_for_line(daemon, &[&format!("{socket} ("), ", since ", text]);
    let wanted = json!([cause, address, port, false]);
    wait_for(&format!("{socket} to wait for {wanted} alone"), || {
        let [wait] = &waits(daemon, socket)[..] else { return None };
        let found = json!([wait["cause"], wait["address"], wait["port"], wait["guessed"]]);
        (found == wanted).then(|| wait.clone())
    })
}

#[track_caller]
fn expect_congestion(daemon: &Daemon, socket: SocketAddr, at: SocketAddr) -> Value {
    let wanted = ("congested_port", Some(at.ip()), Some(at.port()));
    expect_wait(daemon, socket, &format!(": {at} is congested, as its reader"), wanted)
}

/// Sends until the port refuses, and gives how many messages went.
fn congest(sender: &RdsSocket, to: SocketAddr) -> u64 {
    fill(|message| sender.try_send_to(message, to), SendError::Congested)
}

#[test]
fn each_kind_of_sender_is_shown_with_the_slow_reader_that_holds_it_up() {
    let (near, far) = Daemon::pair();
    // The ports are the same modulo 64, which is all that older libraries tell.
    let readers = [4000, 4064, 4128].map(|port| far.bind(port));
    let [first, second, third] = readers.each_ref().map(address_of);
    let (poller, blocker, bystander) = (near.bind(0), near.bind(0), near.bind(0));
    let (plain, plain_address) = Plain::bind(&near, json!({}));
    let counts = [first, second, third].map(|to| congest(&poller, to));
    bystander.send_to(b"passes", (far.address(), 5000)).unwrap();
    wait_until("the poller's three ports", || waits(&near, address_of(&poller)).len() == 3);

    thread::scope(|scope| {
        scope.spawn(|| blocker.send_to(b"blocked", second).unwrap());
        plain.send(WAIT, b"plain", third);
        let early = expect_congestion(&near, address_of(&blocker), second);
        expect_congestion(&near, plain_address, third);
        assert_eq!(waits(&near, address_of(&bystander)), [] as [Value; 0]);

        drain(&readers[2], counts[2]);
        assert_eq!(receive(&readers[2]), b"plain");
        let late = wait_for("the wait to grow", || {
            let wait = expect_congestion(&near, address_of(&blocker), second);
            (wait["waited_ms"].as_u64() > early["waited_ms"].as_u64()).then_some(wait)
        });
        assert_eq!(late["since"], early["since"]);
        let alone = run(near.tool("rds-info").arg("-w"));
        assert!(alone.starts_with("Waiting:\n") && alone.contains(&second.to_string()), "{alone}");
        drain(&readers[1], counts[1]);
    });
    drain(&readers[0], counts[0]);
    wait_until("nothing to wait", || !overview(&near).contains("Waiting:"));
}

#[test]
fn a_reader_on_the_same_host_is_named_and_a_sender_that_gave_up_is_forgotten() {
    let daemon = Daemon::start();
    let (reader, early, late) = (daemon.bind(4000), daemon.bind(0), daemon.bind(0));
    let count = congest(&early, address_of(&reader));
    let pid = format!("pid {}) is behind", std::process::id());
    wait_for_line(&daemon, &[&format!("{} (", address_of(&early)), "as its reader (", &pid]);
    drain(&reader, count);
    wait_until("the port to clear", || !overview(&daemon).contains("Waiting:"));
    congest(&late, address_of(&reader));
    expect_congestion(&daemon, address_of(&late), address_of(&reader));
    assert_eq!(waits(&daemon, address_of(&early)), [] as [Value; 0]);
}

#[test]
fn a_full_send_buffer_is_put_down_to_its_cause() {
    let [mut near, mut far] =
        [(); 2].map(|()| Daemon::builder().set("heartbeat.timeout", "1h").start());
    let (reader, absent) = (far.bind(4000), address());
    let [lost, small, large] = [(); 3].map(|()| near.bind(0));
    // Less than the room that a port grants without being asked.
    small.set_send_buffer_size(8 << 10).unwrap();
    small.send_to(b"hello", address_of(&reader)).unwrap();
    assert_eq!(receive(&reader), b"hello");
    far.freeze();
    let peer = far.address();
    for (socket, to, text, wanted) in [
        (&lost, (absent, 4000), format!("to {absent} is down"), ("peer_down", Some(absent), None)),
        (&small, (peer, 4000), format!("{peer} has yet to ack"), ("peer_slow", Some(peer), None)),
        (&large, (peer, 4001), "4001 grants no".into(), ("room_at_port", Some(peer), Some(4001))),
    ] {
        fill(|message| socket.try_send_to(message, to.into()), SendError::Full);
        expect_wait(&near, address_of(socket), &text, wanted);
    }
    near.kill();
    near.launch();
    expect_wait(&near, address_of(&lost), "is down", ("peer_down", Some(absent), None));
    far.signal(Signal::SIGCONT);
    lost.cancel_all().unwrap();
    wait_until("nothing to wait", || !overview(&near).contains("Waiting:"));
}

#[test]
fn a_socket_at_its_total_is_shown_with_no_peer() {
    let daemon = Daemon::start();
    let (sender, message) = (daemon.bind(0), bytes(256 << 10, 0));
    sender.set_send_buffer_size(512 << 10).unwrap();
    // Half a buffer for each of 64 peers that are not there.
    for _ in 0..64 {
        sender.send_to(&message, (address(), 4000)).unwrap();
    }
    expect_wait(&daemon, address_of(&sender), "over all dest", ("socket_total", None, None));
}
