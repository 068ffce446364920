//! Resumable sockets in plain mode, frame by frame. `languages` has whole streams through crashes.

use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::catch_unwind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rds_client::control::{receive_with_descriptors, send_with_descriptors};
use rds_tests::{Daemon, address, wait_for, wait_until};
use serde_json::{Value, json};

use crate::plain_mode::{Plain, WAIT};
use crate::support::{address_of, bytes, drain, expect_nothing, receive, report};

fn open(daemon: &Daemon, mut request: Value) -> (Plain, SocketAddr, OwnedFd) {
    let plain = Plain::connect(daemon);
    request["bind"] = json!(SocketAddr::new(daemon.address(), 0));
    (request["op"], request["resumable"]) = (json!("plain"), json!(true));
    plain.request(request);
    let (mut frame, mut passed) = ([0; 256], Vec::new());
    let len = receive_with_descriptors(plain.0.as_fd(), &mut frame, &mut passed).unwrap();
    let bound: Value = serde_json::from_slice(&frame[6..len]).unwrap();
    (plain, bound["address"].as_str().unwrap().parse().unwrap(), passed.pop().unwrap())
}

/// Makes a request on a new connection, with a socket's descriptor attached.
fn show(daemon: &Daemon, socket: BorrowedFd<'_>, request: Value) -> (Plain, Value) {
    let (plain, frame) = (Plain::connect(daemon), Plain::frame(1, request.to_string().as_bytes()));
    send_with_descriptors(plain.0.as_fd(), &frame, &[socket]).unwrap();
    let reply = plain.reply();
    (plain, reply)
}

/// It has to wait while the daemon has yet to see the end of the last connection.
#[track_caller]
fn resume(daemon: &Daemon, socket: &OwnedFd, frames: u64, items: u64) -> Plain {
    let request = json!({"op": "resume", "frames": frames, "items": items});
    let (plain, reply) = wait_for("the socket to be free", || {
        Some(show(daemon, socket.as_fd(), request.clone()))
            .filter(|(_, reply)| reply["code"] != "would_block")
    });
    assert_eq!(reply["reply"], "bound", "{reply}");
    plain
}

/// The next frame that is not a confirmation or news of a flush.
#[track_caller]
fn next(plain: &Plain) -> Result<Vec<u8>, Value> {
    loop {
        let (kind, mut body) = plain.read_any();
        if kind == WAIT {
            return Ok(body.split_off(18));
        }
        let reply: Value = serde_json::from_slice(&body).unwrap();
        if reply["reply"] != "done" && reply["reply"] != "flushed" {
            return Err(reply);
        }
    }
}

fn crash(daemon: &mut Daemon) {
    daemon.kill();
    daemon.launch();
}

#[test]
fn frames_that_are_written_again_are_taken_once() {
    let mut daemon = Daemon::start();
    let ((mut plain, _, socket), other) = (open(&daemon, json!({})), daemon.bind(0));
    let to = address_of(&other);
    // Each round writes every frame so far again, as if none had been confirmed, and two new ones.
    for round in 0..4 {
        (0..2 * round + 2).for_each(|number| plain.send(WAIT, &bytes(10, number), to));
        (2 * round..2 * round + 2).for_each(|n| assert_eq!(receive(&other), bytes(10, n)));
        if round % 2 == 0 {
            crash(&mut daemon);
        }
        drop(plain);
        plain = resume(&daemon, &socket, 0, 0);
    }
    assert_eq!(plain.reply(), json!({"reply": "flushed", "frame": 8}));
    expect_nothing(&other);
}

#[test]
fn a_frame_that_the_daemon_never_read_is_taken_after_one_that_it_refused() {
    let mut daemon = Daemon::start();
    let ((plain, _, socket), other) = (open(&daemon, json!({"send_buffer": 4096})), daemon.bind(0));
    let to = address_of(&other);
    plain.send(WAIT, b"first", to);
    plain.send(WAIT, &[0; 4097], to);
    let refusal = next(&plain).unwrap_err();
    assert_eq!(
        json!([refusal["code"], refusal["frame"], refusal["to"]]),
        json!(["too_large", 2, to])
    );
    daemon.freeze();
    plain.send(WAIT, b"third", to);
    crash(&mut daemon);
    resume(&daemon, &socket, 2, 0).send(WAIT, b"third", to);
    assert_eq!([receive(&other), receive(&other)], [b"first", b"third"]);
}

#[test]
fn a_confirmation_comes_amid_reads_and_names_no_frame_that_is_yet_to_be_written_again() {
    let daemon = Daemon::start();
    let ((plain, _, socket), other) = (open(&daemon, json!({})), daemon.bind(0));
    (0..3).for_each(|number| plain.send(WAIT, &bytes(1024, number), address_of(&other)));
    drain(&other, 3);
    drop(plain);
    let plain = resume(&daemon, &socket, 0, 0);
    assert_eq!(plain.reply()["reply"], "flushed");
    plain.send(WAIT, &bytes(1024, 0), address_of(&other));
    let answered = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !answered.load(Relaxed) {
                plain.request(json!({"op": "read", "items": 0}));
                thread::sleep(Duration::from_millis(1));
            }
        });
        let confirmation = catch_unwind(|| plain.reply());
        answered.store(true, Relaxed);
        assert_eq!(confirmation.unwrap()["frame"], 1);
    });
}

#[test]
fn items_come_again_from_the_last_that_was_read() {
    let mut daemon = Daemon::start();
    let ((plain, at, socket), other) = (open(&daemon, json!({})), daemon.bind(0));
    (0..6).for_each(|number| _ = other.send_to(&[number], at).unwrap());
    (0..6).for_each(|number| assert_eq!(next(&plain), Ok(vec![number])));
    plain.request(json!({"op": "read", "items": 2}));
    assert_eq!(plain.call(json!({"op": "flush"}))["frame"], 1);
    for read in [3, 3, 5] {
        crash(&mut daemon);
        let plain = resume(&daemon, &socket, 1, read.into());
        (read..6).for_each(|number| assert_eq!(next(&plain), Ok(vec![number])));
    }
    for miscounted in [4, 7] {
        crash(&mut daemon);
        let request = json!({"op": "resume", "frames": 1, "items": miscounted});
        assert_eq!(show(&daemon, socket.as_fd(), request).1["code"], "invalid");
    }
    let plain = resume(&daemon, &socket, 1, 6);
    plain.request(json!({"op": "read", "items": 7}));
    assert_eq!(next(&plain).unwrap_err()["code"], "invalid");
    assert_eq!((&plain.0).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_full_buffer_is_announced_and_holds_up_no_other_peer() {
    let (near, mut far) = Daemon::pair();
    let (plain, _, _socket) = open(&near, json!({"send_buffer": 4096}));
    let (away, local) = (far.bind(0), near.bind(0));
    far.stop();
    (0..8).for_each(|number| plain.send(WAIT, &bytes(1024, number), address_of(&away)));
    plain.send(WAIT, b"passes", address_of(&local));
    assert_eq!(receive(&local), b"passes");
    assert_eq!(next(&plain), Err(json!({"reply": "blocked", "address": far.address()})));
    far.launch();
    drain(&away, 8);
    assert_eq!(next(&plain), Err(json!({"reply": "unblocked", "address": far.address()})));
}

#[test]
fn a_client_that_ignores_blocked_is_held_back() {
    let daemon = Daemon::start();
    let (plain, _, _socket) = open(&daemon, json!({"send_buffer": 1 << 19}));
    let dead = SocketAddr::new(address(), 9);
    // The socket's total is 16 MiB, and 4 MiB more are taken.
    (0..44).for_each(|_| plain.send(WAIT, &[0; 1 << 19], dead));
    plain.request(json!({"op": "cancel"}));
    let confirmations =
        std::iter::repeat_with(|| plain.reply()).filter_map(|r| r["frame"].as_u64());
    assert_eq!(confirmations.skip(39).take(3).collect::<Vec<_>>(), [40, 41, 45]);
    assert_eq!(report(&daemon).counters["send_cancelled"], 44);
}

#[test]
fn the_socket_lasts_as_long_as_its_descriptor_unless_it_is_closed() {
    let mut daemon = Daemon::start();
    let ((first, at, socket), (second, _, _kept)) =
        (open(&daemon, json!({})), open(&daemon, json!({})));
    assert_eq!(second.call(json!({"op": "close"}))["reply"], "done");
    drop(first);
    wait_until("the closed socket to go", || report(&daemon).sockets.len() == 1);
    crash(&mut daemon);
    daemon.bind(0).send_to(b"kept", at).unwrap();
    assert_eq!(next(&resume(&daemon, &socket, 0, 0)), Ok(b"kept".into()));
    drop(socket);
    wait_until("the other to go", || report(&daemon).sockets.is_empty());
}

#[test]
fn a_proxy_and_a_client_never_share_a_sockets_memory() {
    let daemon = Daemon::start();
    let ((_plain, _, socket), mapped) = (open(&daemon, json!({})), daemon.bind(0));
    let resume = json!({"op": "resume", "frames": 0, "items": 0});
    for (shown, request, message) in [
        (socket.as_fd(), json!({"op": "attach", "layout": 1}), "that socket is in plain mode"),
        (socket.as_fd(), json!({"op": "open_service"}), "that socket is in plain mode"),
        (socket.as_fd(), resume.clone(), "another connection has that socket"),
        (mapped.as_fd(), resume.clone(), "that socket is not in plain mode"),
    ] {
        assert_eq!(show(&daemon, shown, request).1["message"], message);
    }
    assert_eq!(Plain::connect(&daemon).call(resume)["code"], "invalid");
}
