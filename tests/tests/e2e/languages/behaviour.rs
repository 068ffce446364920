//! What every library does alike. Each function here is a test for each language.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::thread;

use rds_client::{MAX_MESSAGE, RdsSocket, SendError};
use rds_tests::{Daemon, TIMEOUT, address, address_pair, scale, wait_until};

use super::driver::{Driver, Language, words};
use crate::support::{SIZES, address_of, bytes, expect_nothing, fill, receive, report, wipe};

macro_rules! for_each_language {
    ($($case:ident)*) => {$(
        mod $case {
            for_each_language!($case: rust Rust, c C, python Python, asyncio Asyncio, go Go);
        }
    )*};
    ($case:ident: $($name:ident $language:ident),*) => {$(
        #[test]
        fn $name() {
            if super::Language::$language.is_available() {
                super::$case(super::Language::$language);
            }
        }
    )*};
}

for_each_language! {
    every_size_passes_both_ways
    a_stream_loses_nothing_while_its_daemons_are_killed
    a_socket_is_used_while_its_daemon_is_away
    errors_name_their_cause
    a_dead_peer_times_out_holds_up_no_other_and_is_cancelled
    a_slow_reader_holds_back_its_senders
    a_lane_is_a_connection_of_its_own
    notices_tell_of_lost_messages_and_peers
    what_was_sent_outlives_its_socket_and_its_process
}

/// What a driver's `send` sends.
fn numbered(size: usize, number: usize) -> Vec<u8> {
    let digits = number.to_string();
    ("0".repeat(size - digits.len()) + &digits).into()
}

#[track_caller]
fn fails(outcome: io::Result<String>, kind: ErrorKind, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[track_caller]
fn expect_numbers(socket: &RdsSocket, size: usize, count: usize) {
    assert_ne!(count, 0, "nothing was sent");
    (0..count).for_each(|number| assert!(receive(socket) == numbered(size, number), "{number}"));
}

/// Sends messages of 1 KiB until `is_stuck` holds and one times out. Gives how many went.
#[track_caller]
fn send_until_stuck(driver: &mut Driver, to: SocketAddr, is_stuck: impl Fn() -> bool) -> usize {
    driver.ok("timeout 100");
    let mut sent = 0;
    wait_until("a send to time out", || {
        let (stuck, before) = (is_stuck(), sent);
        while let Ok(()) = driver.send(to, 1024, sent).map(drop).inspect_err(|error| {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        }) {
            sent += 1;
            assert!(sent < 2000, "nothing holds the sender back");
        }
        stuck && sent == before
    });
    driver.ok(&format!("timeout {}", TIMEOUT.as_millis()));
    sent
}

fn every_size_passes_both_ways(language: Language) {
    let (near, far) = Daemon::pair();
    let (mut driver, at) = Driver::bind(language, &near);
    driver.begin(&format!("echo {}", 2 * SIZES.len()));
    for other in [near.bind(0), far.bind(0)] {
        for size in SIZES {
            other.send_to(&bytes(size, 1), at).unwrap();
            let (message, from) = other.recv_with(|m, from| (m.to_vec(), from)).unwrap();
            assert!(message == bytes(size, 1) && from == at, "{size} bytes from {from}");
        }
    }
    driver.answer().unwrap();
}

fn a_stream_loses_nothing_while_its_daemons_are_killed(language: Language) {
    const BETWEEN_KILLS: u64 = 1000;
    let (near, far) = Daemon::pair();
    let ((mut driver, at), other) = (Driver::bind(language, &near), far.bind(0));
    let (mut daemons, count) = ([near, far], BETWEEN_KILLS * (scale("RDS_LIBRARY_KILLS", 8) + 1));
    let message =
        |number| bytes(if number % 500 == 7 { 300_000 } else { 8 + number as usize % 900 }, number);
    // Small, so that the sender cannot run far ahead of the kills.
    other.set_send_buffer_size(300_000).unwrap();
    driver.ok("buffers 300000");
    driver.begin(&format!("echo {count}"));
    thread::scope(|scope| {
        scope.spawn(|| (0..count).for_each(|n| _ = other.send_to(&message(n), at).unwrap()));
        for number in 0..count {
            assert!(receive(&other) == message(number), "message {number} is wrong");
            if number % BETWEEN_KILLS == 0 && number > 0 {
                // Mostly the library's own daemon, and now and then in good order.
                let round = number / BETWEEN_KILLS;
                let daemon = &mut daemons[usize::from(round % 8 == 3)];
                if round % 8 == 5 {
                    daemon.stop()
                } else {
                    daemon.kill()
                }
                daemon.launch();
            }
        }
    });
    driver.answer().unwrap();
    driver.ok("flush");
    expect_nothing(&other);
    driver.ok("timeout 1");
    assert_eq!(driver.call("receive").unwrap_err().kind(), ErrorKind::TimedOut);
}

fn a_socket_is_used_while_its_daemon_is_away(language: Language) {
    let mut daemon = Daemon::start();
    let ((mut driver, at), other) = (Driver::bind(language, &daemon), daemon.bind(0));
    let to = address_of(&other);
    driver.send(to, 8, 0).unwrap();
    // The library has two of these, unread, when the daemon dies.
    other.send_batch(&[(b"read", at), (b"unread", at), (b"also", at)]).unwrap();
    assert_eq!(driver.ok("receive"), format!("message {} read", words(to)));
    // These are written, and never read by this daemon.
    daemon.freeze();
    (1..10).for_each(|number| _ = driver.send(to, 8, number).unwrap());
    daemon.kill();
    (10..20).for_each(|number| _ = driver.send(to, 8, number).unwrap());
    other.send_to(b"meanwhile", at).unwrap();
    daemon.launch();
    // They go with no further call.
    expect_numbers(&other, 8, 20);
    for text in ["unread", "also", "meanwhile"] {
        assert_eq!(driver.ok("receive"), format!("message {} {text}", words(to)));
    }
    expect_nothing(&other);
}

fn errors_name_their_cause(language: Language) {
    let (own, banned) = address_pair();
    let mut daemon = Daemon::builder().listen(own).set("peers.allow", own).stopped();
    let mut driver = Driver::start(language, &daemon);
    let path = daemon.socket().display().to_string();
    fails(driver.call(&format!("bind {own} 0")), ErrorKind::NetworkDown, &path);
    daemon.launch();
    let _holder = daemon.bind(4000);
    fails(driver.call(&format!("bind {own} 4000")), ErrorKind::AddrInUse, "in use by process");
    fails(driver.call(&format!("bind {banned} 0")), ErrorKind::AddrNotAvailable, "does not serve");

    driver.ok(&format!("bind {own} 4001"));
    fails(driver.send((banned, 9).into(), 1, 0), ErrorKind::HostUnreachable, "peers.allow");
    let error = driver.send((own, 9).into(), MAX_MESSAGE + 1, 0).unwrap_err();
    assert!(error.to_string().contains("1048577 bytes is over the limit of 1048576"), "{error}");
    driver.ok("timeout 20");
    assert_eq!(driver.call("receive").unwrap_err().kind(), ErrorKind::TimedOut);
    driver.ok(&format!("timeout {}", TIMEOUT.as_millis()));
    driver.send((own, 4001).into(), 2, 7).unwrap();
    assert_eq!(driver.ok("receive"), format!("message {own} 4001 07"));
}

fn a_dead_peer_times_out_holds_up_no_other_and_is_cancelled(language: Language) {
    let daemon = Daemon::start();
    let ((mut driver, _), other) = (Driver::bind(language, &daemon), daemon.bind(0));
    let dead = SocketAddr::new(address(), 9);
    driver.ok("buffers 8192");
    let is_full = || report(&daemon).connections.iter().any(|it| it.queued_bytes >= 8192);
    let sent = send_until_stuck(&mut driver, dead, is_full);
    assert!((8..=16).contains(&sent), "8 KiB took {sent} KiB");
    driver.send(address_of(&other), 8, 0).unwrap();
    expect_numbers(&other, 8, 1);

    driver.ok("timeout 20");
    assert_eq!(driver.call("flush").unwrap_err().kind(), ErrorKind::TimedOut);
    driver.ok(&format!("timeout {}", TIMEOUT.as_millis()));
    driver.ok(&format!("cancel {}", words(dead)));
    driver.ok("flush");
    assert_eq!(report(&daemon).counters["send_cancelled"], sent as u64);
    driver.send(dead, 1024, 0).unwrap();
}

fn a_slow_reader_holds_back_its_senders(language: Language) {
    let (near, far) = Daemon::pair();
    let ((mut driver, at), other) = (Driver::bind(language, &near), far.bind(0));
    driver.ok("buffers 8192");
    other.set_recv_buffer_size(8192).unwrap();
    let is_congested = || report(&far).sockets[0].congested;
    let sent = send_until_stuck(&mut driver, address_of(&other), is_congested);
    driver.begin(&format!("send {} 1024 {sent}", words(address_of(&other))));
    expect_numbers(&other, 1024, sent + 1);
    driver.answer().unwrap();

    other.set_recv_buffer_size(4 << 20).unwrap();
    let queued = fill(|message| other.try_send_to(message, at), SendError::Congested);
    driver.begin(&format!("echo {}", queued + 1));
    other.send_to(&bytes(1024, queued), at).unwrap();
    crate::support::drain(&other, queued + 1);
}

fn a_lane_is_a_connection_of_its_own(language: Language) {
    let (mut near, far) = Daemon::pair();
    let ((mut driver, _), other) = (Driver::bind(language, &near), far.bind(0));
    driver.ok("tos 8");
    near.restart();
    driver.send(address_of(&other), 8, 0).unwrap();
    expect_numbers(&other, 8, 1);
    let lanes = report(&far).connections.into_iter().filter(|it| it.received_messages > 0);
    assert_eq!(lanes.map(|it| it.tos).collect::<Vec<_>>(), [8]);
    assert_eq!(driver.call("tos 9").unwrap_err().kind(), ErrorKind::InvalidInput);
}

fn notices_tell_of_lost_messages_and_peers(language: Language) {
    let (near, mut far) = Daemon::pair();
    let ((mut driver, _), to) = (Driver::bind(language, &near), SocketAddr::new(far.address(), 9));
    driver.ok("notices");
    driver.send(to, 8, 0).unwrap();
    assert_eq!(driver.ok("receive"), format!("no_socket {}", words(to)));
    driver.ok("flush");
    far.kill();
    assert_eq!(driver.ok("receive"), format!("down {}", to.ip()));
    driver.ok("expiry 20");
    driver.send(to, 8, 1).unwrap();
    assert_eq!(driver.ok("receive"), format!("expired {}", words(to)));
    wipe(&far);
    far.launch();
    let mut changes = [driver.ok("receive"), driver.ok("receive")];
    changes.sort();
    assert_eq!(changes, ["lost_state", "up"].map(|change| format!("{change} {}", to.ip())));
}

fn what_was_sent_outlives_its_socket_and_its_process(language: Language) {
    let (mut near, mut far) = Daemon::pair();
    let ((mut driver, at), other) = (Driver::bind(language, &near), far.bind(0));
    far.stop();
    (0..10).for_each(|number| _ = driver.send(address_of(&other), 8, number).unwrap());
    driver.ok("close");
    driver.ok(&format!("bind {}", words(at)));
    driver.send(address_of(&other), 8, 10).unwrap();
    near.freeze();
    (11..20).for_each(|number| _ = driver.send(address_of(&other), 8, number).unwrap());
    driver.exit();
    near.signal(rds_tests::Signal::SIGCONT);
    far.launch();
    expect_numbers(&other, 8, 20);
    wait_until("the sockets to go", || report(&near).sockets.is_empty());
}
