//! Messages that are not written in time, through the Rust API and plain mode. The preload
//! library's cases are in `tests/abi/two_hosts.py`.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rds_client::UndeliveredCause::{self, Expired, ExpiredInDoubt, NoSocket};
use rds_client::{Arrival, Notice, RdsSocket, Undelivered};
use rds_tests::{Daemon, Signal, TIMEOUT, address, wait_until};
use serde_json::json;

use crate::plain_mode::{Plain, WAIT};
use crate::support::{SIZES, address_of, bytes, expect_nothing, freeze, notice, receive, report};

/// For a message that is meant to expire.
const SHORT: Duration = Duration::from_millis(50);
/// For one that must be written first, on a busy machine too.
const AMPLE: Duration = Duration::from_secs(4);
/// For one that must not expire.
const LONG: Duration = Duration::from_secs(3600);

fn sender(daemon: &Daemon, expiry: Duration) -> RdsSocket {
    let socket = daemon.bind(0);
    socket.set_report_undelivered(true);
    socket.set_expiry(Some(expiry)).unwrap();
    socket
}

#[track_caller]
fn expect_report(socket: &RdsSocket, to: SocketAddr, cause: UndeliveredCause) {
    assert_eq!(notice(socket), Notice::Undelivered { to, cause });
}

/// Two daemons whose link is up, and stays up while the second is frozen, and a socket there.
pub fn with_frozen_peer() -> (Daemon, Daemon, RdsSocket) {
    let [near, mut far] =
        [(); 2].map(|()| Daemon::builder().set("heartbeat.timeout", "1h").start());
    let (socket, reader) = (near.bind(0), far.bind(0));
    socket.send_to(b"connect", address_of(&reader)).unwrap();
    assert_eq!(receive(&reader), b"connect");
    socket.flush().unwrap();
    freeze(&mut far);
    (near, far, reader)
}

#[track_caller]
pub fn wait_until_written(daemon: &Daemon) {
    let mut control = daemon.control();
    wait_until("the message to be written", || {
        !control.report_with_queues().unwrap().queues.unwrap().retransmit.is_empty()
    });
}

#[test]
fn every_size_arrives_whole_with_a_deadline() {
    let (a, b) = Daemon::pair();
    let socket = sender(&a, LONG);
    for reader in [a.bind(0), b.bind(0)] {
        for size in SIZES {
            socket.send_to(&bytes(size, 1), address_of(&reader)).unwrap();
            assert!(receive(&reader) == bytes(size, 1), "{size} bytes");
        }
    }
    socket.flush().unwrap();
    expect_nothing(&socket);
    let nobody = (b.address(), 9).into();
    socket.send_to(b"in time", nobody).unwrap();
    expect_report(&socket, nobody, NoSocket);
}

#[test]
fn messages_for_a_dead_peer_expire_and_those_around_them_arrive_in_order() {
    let (near, mut far) = Daemon::pair();
    let (socket, reader) = (sender(&near, LONG), far.bind(0));
    let to = address_of(&reader);
    far.stop();
    for (message, expiry) in
        [("1", Some(LONG)), ("x", Some(SHORT)), ("2", None), ("y", Some(SHORT)), ("3", Some(LONG))]
    {
        socket.set_expiry(expiry).unwrap();
        socket.send_to(message.as_bytes(), to).unwrap();
    }
    expect_report(&socket, to, Expired);
    let error = socket.recv(&mut []).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(error.get_ref().unwrap().downcast_ref(), Some(&Undelivered { to }));

    far.launch();
    assert_eq!([(); 3].map(|()| receive(&reader)), [b"1", b"2", b"3"]);
    socket.flush().unwrap();
    [&socket, &reader].into_iter().for_each(expect_nothing);
}

#[test]
fn expiry_frees_a_blocked_sender_and_is_reported_only_on_request() {
    let daemon = Daemon::start();
    let (socket, dead) = (sender(&daemon, SHORT), SocketAddr::new(address(), 9));
    socket.set_report_undelivered(false);
    socket.set_send_buffer_size(4096).unwrap();
    for _ in 0..20 {
        socket.send_to(&[0; 1024], dead).unwrap();
    }
    socket.flush().unwrap();
    expect_nothing(&socket);
}

#[test]
fn what_a_stopped_reader_has_no_room_for_expires_and_the_rest_arrives() {
    const COUNT: u64 = 100;
    const SIZE: usize = 32 << 10;
    let start = || Daemon::builder().set("limits.receive_overrun", "1MiB").start();
    let (mut near, far) = (start(), start());
    for reader in [far.bind(0), near.bind(0)] {
        let (socket, to) = (sender(&near, Duration::from_secs(1)), address_of(&reader));
        reader.set_recv_buffer_size(4096).unwrap();
        socket.set_send_buffer_size(COUNT as usize * SIZE).unwrap();
        // All are accepted before the daemon can say that the port is congested.
        freeze(&mut near);
        for number in 0..COUNT {
            socket.try_send_to(&bytes(SIZE, number), to).unwrap();
        }
        near.signal(Signal::SIGCONT);
        socket.flush().unwrap();

        let mut buffer = vec![0; SIZE];
        let mut arrived = 0;
        while reader.try_recv_from(&mut buffer).is_ok() {
            assert!(buffer == bytes(SIZE, arrived), "message {arrived} is wrong");
            arrived += 1;
        }
        assert!(arrived < COUNT, "the reader had room for everything");
        (arrived..COUNT).for_each(|_| expect_report(&socket, to, Expired));
        [&socket, &reader].into_iter().for_each(expect_nothing);
    }
}

#[test]
fn time_runs_while_there_is_no_daemon() {
    let (mut near, far) = Daemon::pair();
    for reader in [near.bind(0), far.bind(0)] {
        let (socket, to) = (sender(&near, SHORT), address_of(&reader));
        near.kill();
        socket.send_to(b"stale", to).unwrap();
        socket.set_expiry(Some(LONG)).unwrap();
        socket.send_to(b"fresh", to).unwrap();
        thread::sleep(2 * SHORT);
        near.launch();
        expect_report(&socket, to, Expired);
        assert_eq!(receive(&reader), b"fresh");
    }
}

#[test]
fn a_deadline_outlives_the_daemon_that_took_the_message() {
    let (mut near, mut far) = Daemon::pair();
    let (socket, reader) = (sender(&near, Duration::from_secs(1)), far.bind(0));
    let to = address_of(&reader);
    far.stop();
    socket.send_to(b"stale", to).unwrap();
    socket.set_expiry(Some(LONG)).unwrap();
    socket.send_to(b"fresh", to).unwrap();
    wait_until("both to be taken", || report(&near).counters["send_messages"] == 2);
    near.kill();
    near.launch();
    expect_report(&socket, to, Expired);

    far.launch();
    assert_eq!(receive(&reader), b"fresh");
    socket.flush().unwrap();
    expect_nothing(&socket);
}

#[test]
fn a_message_whose_link_dropped_is_reported_as_in_doubt() {
    for restart in [false, true] {
        let (mut near, mut far, reader) = with_frozen_peer();
        let (socket, to) = (sender(&near, AMPLE), address_of(&reader));
        socket.send_to(b"written", to).unwrap();
        wait_until_written(&near);
        if restart {
            near.kill();
        }
        far.kill();
        if restart {
            near.launch();
        }
        expect_report(&socket, to, ExpiredInDoubt);
        socket.flush().unwrap();
    }
}

#[test]
fn a_message_that_was_written_in_time_may_be_acknowledged_late() {
    let (near, mut far, reader) = with_frozen_peer();
    let socket = sender(&near, AMPLE);
    socket.send_to(b"written", address_of(&reader)).unwrap();
    wait_until_written(&near);
    let flushed = socket.flush_timeout(AMPLE + 10 * SHORT);
    assert_eq!(flushed.unwrap_err().kind(), ErrorKind::TimedOut);
    far.signal(Signal::SIGCONT);
    assert_eq!(receive(&reader), b"written");
    socket.flush().unwrap();
    expect_nothing(&socket);
}

#[test]
fn a_tokio_socket_is_told_the_cause() {
    let (daemon, to) = (Daemon::start(), SocketAddr::new(address(), 9));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let case = async {
        let own = (daemon.address(), 0);
        let socket = rds_client::tokio::RdsSocket::bind_at(daemon.socket(), own).await?;
        socket.set_report_undelivered(true);
        socket.set_expiry(Some(SHORT))?;
        socket.send_to(b"stale", to).await?;
        socket.flush().await?;
        socket.recv_any(&mut []).await
    };
    let got = runtime.block_on(async { tokio::time::timeout(TIMEOUT, case).await });
    assert_eq!(got.unwrap().unwrap(), Arrival::Notice(Notice::Undelivered { to, cause: Expired }));
}

#[test]
fn plain_mode_is_told_the_cause() {
    let (near, mut far, reader) = with_frozen_peer();
    let ((plain, _), to) = (Plain::bind(&near, json!({})), address_of(&reader));
    let set_expiry = |expiry: Duration| {
        let millis = expiry.as_millis() as u64;
        let request = json!({"op": "set_options", "expiry_ms": millis, "report_undelivered": true});
        assert_eq!(plain.call(request), json!({"reply": "done"}));
    };
    set_expiry(AMPLE);
    plain.send(WAIT, b"written", to);
    wait_until_written(&near);
    far.kill();
    assert_eq!(
        plain.reply(),
        json!({"reply": "undelivered", "to": to, "cause": "expired_in_doubt"})
    );

    near.wait_for_state(far.address(), "down");
    set_expiry(SHORT);
    plain.send(WAIT, b"never written", to);
    assert_eq!(plain.reply(), json!({"reply": "undelivered", "to": to, "cause": "expired"}));
}

#[test]
fn a_bad_expiry_is_refused_with_its_cause() {
    let daemon = Daemon::start();
    let socket = sender(&daemon, SHORT);
    assert_eq!(
        socket.set_expiry(Some(Duration::ZERO)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(socket.expiry(), Some(SHORT));

    let (plain, _) = Plain::bind(&daemon, json!({}));
    for (name, value, cause) in [
        ("expiry_ms", -1, "expiry_ms is negative"),
        ("expiry_ms", 1i64 << 31, "at most 2147483647 ms"),
        ("expiry", 1, "unknown field `expiry`"),
    ] {
        let reply = plain.call(json!({"op": "set_options", name: value}));
        assert_eq!(reply["code"], "invalid", "{reply}");
        assert!(reply["message"].as_str().unwrap().contains(cause), "{reply}");
    }
}
