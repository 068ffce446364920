//! Plain mode, in the bytes that `docs/plain-mode.md` gives and with none of the project's code.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::thread;

use rds_client::SendError;
use rds_tests::{Daemon, Signal, TIMEOUT, address, wait_until};
use serde_json::{Value, json};

use crate::support::{SIZES, address_of, bytes, drain, fill, receive, report};

pub const WAIT: u8 = 2;
const TRY: u8 = 3;

pub struct Plain(pub UnixStream);

pub fn encode(address: SocketAddr) -> Vec<u8> {
    let IpAddr::V4(ip) = address.ip() else { panic!("these tests use IPv4") };
    [&ip.to_ipv6_mapped().octets()[..], &address.port().to_be_bytes()].concat()
}

impl Plain {
    pub fn connect(daemon: &Daemon) -> Self {
        let stream = UnixStream::connect(daemon.socket()).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    /// Binds to a free port, with these further fields.
    pub fn bind(daemon: &Daemon, mut request: Value) -> (Self, SocketAddr) {
        let plain = Self::connect(daemon);
        (request["op"], request["bind"]) =
            (json!("plain"), json!(format!("{}:0", daemon.address())));
        let reply = plain.call(request);
        assert_eq!(reply["reply"], "bound", "{reply}");
        (plain, reply["address"].as_str().unwrap().parse().unwrap())
    }

    pub fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32 + 2).to_le_bytes()[..], &[1, kind], body].concat()
    }

    fn write(&self, kind: u8, body: &[u8]) {
        (&self.0).write_all(&Self::frame(kind, body)).unwrap();
    }

    /// Writes a request, and leaves its reply unread.
    pub fn request(&self, request: Value) {
        self.write(1, request.to_string().as_bytes());
    }

    pub fn send(&self, kind: u8, message: &[u8], to: SocketAddr) {
        self.write(kind, &[&encode(to), message].concat());
    }

    #[track_caller]
    pub fn read_any(&self) -> (u8, Vec<u8>) {
        let mut len = [0; 4];
        (&self.0).read_exact(&mut len).unwrap();
        let mut frame = vec![0; u32::from_le_bytes(len) as usize];
        (&self.0).read_exact(&mut frame).unwrap();
        assert_eq!(frame[0], 1);
        (frame[1], frame.split_off(2))
    }

    #[track_caller]
    fn read(&self, kind: u8) -> Vec<u8> {
        let (found, body) = self.read_any();
        assert_eq!(found, kind, "{}", body[..body.len().min(200)].escape_ascii());
        body
    }

    #[track_caller]
    pub fn receive(&self, from: SocketAddr) -> Vec<u8> {
        self.read(WAIT).strip_prefix(&encode(from)[..]).expect("the source is wrong").to_vec()
    }

    #[track_caller]
    pub fn reply(&self) -> Value {
        serde_json::from_slice(&self.read(1)).unwrap()
    }

    #[track_caller]
    pub fn call(&self, request: Value) -> Value {
        self.request(request);
        self.reply()
    }

    #[track_caller]
    pub fn expect_refusal(&self, code: &str) {
        let reply = self.reply();
        assert_eq!((&reply["reply"], &reply["code"]), (&json!("refused"), &json!(code)), "{reply}");
    }
}

#[test]
fn every_size_passes_between_a_plain_socket_and_a_mapped_one() {
    let (a, b) = Daemon::pair();
    let (plain, at) = Plain::bind(&a, json!({}));
    for other in [a.bind(0), b.bind(0)] {
        for size in SIZES {
            plain.send(WAIT, &bytes(size, 1), address_of(&other));
            let (message, from) = other.recv_with(|m, from| (m.to_vec(), from)).unwrap();
            assert!(message == bytes(size, 1) && from == at, "{size} bytes from {from}");
            other.send_to(&message, at).unwrap();
            assert!(plain.receive(address_of(&other)) == message, "{size} bytes");
        }
    }
    assert_eq!(plain.call(json!({"op": "flush"})), json!({"reply": "done"}));
}

#[test]
fn kind_3_is_refused_when_the_buffer_is_full_and_cancel_makes_room() {
    let daemon = Daemon::start();
    let (plain, _) = Plain::bind(&daemon, json!({"send_buffer": 4096}));
    let absent = SocketAddr::new(address(), 1);
    for cancel in [json!({"op": "cancel", "to": absent}), json!({"op": "cancel"})] {
        (0..5).for_each(|_| plain.send(TRY, &[0; 1024], absent));
        plain.expect_refusal("would_block");
        assert_eq!(plain.call(cancel), json!({"reply": "done"}));
        assert_eq!(plain.call(json!({"op": "flush"})), json!({"reply": "done"}));
    }
}

#[test]
fn kind_2_waits_for_a_congested_port_while_messages_still_come_in() {
    let (a, b) = Daemon::pair();
    let ((plain, at), filler, far) = (Plain::bind(&a, json!({})), a.bind(0), b.bind(0));
    let to = address_of(&far);
    far.set_recv_buffer_size(8192).unwrap();
    let queued = fill(|message| filler.try_send_to(message, to), SendError::Congested);
    plain.send(TRY, b"refused", to);
    plain.expect_refusal("congested");

    plain.send(WAIT, b"waited", to);
    plain.write(1, br#"{"op":"flush"}"#);
    far.send_to(b"meanwhile", at).unwrap();
    assert_eq!(plain.receive(to), b"meanwhile");
    drain(&far, queued);
    assert_eq!(receive(&far), b"waited");
    assert_eq!(plain.reply(), json!({"reply": "done"}));
}

#[test]
fn a_plain_reader_that_pauses_congests_its_port_and_loses_nothing() {
    let (a, b) = Daemon::pair();
    let ((plain, at), far) = (Plain::bind(&a, json!({"receive_buffer": 8192})), b.bind(0));
    let queued = fill(|message| far.try_send_to(message, at), SendError::Congested);
    assert!(queued >= 8, "8 KiB were full after {queued} messages");
    thread::scope(|scope| {
        scope.spawn(|| far.send_to(b"last", at).unwrap());
        (0..queued).for_each(|n| assert!(plain.receive(address_of(&far)) == bytes(1024, n)));
        assert_eq!(plain.receive(address_of(&far)), b"last");
    });
}

/// More than the send buffer takes, so that some frames are still unread at the close.
#[test]
fn closing_frees_the_port_and_what_was_sent_lingers() {
    let (a, mut b) = Daemon::pair();
    let ((plain, at), far) = (Plain::bind(&a, json!({"send_buffer": 4096})), b.bind(0));
    b.signal(Signal::SIGSTOP);
    (0..20).for_each(|number| plain.send(WAIT, &bytes(1024, number), address_of(&far)));
    drop(plain);
    report(&a);
    b.signal(Signal::SIGCONT);
    drain(&far, 20);
    wait_until("the socket to go", || report(&a).sockets.is_empty());
    a.bind(at.port());
}

#[test]
fn a_bad_request_or_send_is_refused_and_the_connection_goes_on() {
    let (own, banned) = rds_tests::address_pair();
    let daemon = Daemon::builder().listen(own).set("peers.allow", own).start();
    let (plain, at) =
        Plain::bind(&daemon, json!({"send_buffer": 4096, "report_undelivered": true}));
    let unbound = Plain::connect(&daemon);
    let bind = |to: SocketAddr| unbound.call(json!({"op": "plain", "bind": to}))["code"].clone();
    assert_eq!([bind(at), bind((banned, 0).into())], ["address_in_use", "address_not_served"]);
    assert_eq!(unbound.call(json!({"op": "flush"}))["code"], "invalid");
    unbound.send(WAIT, b"early", at);
    unbound.expect_refusal("not_bound");

    for (frame, len, to, code) in [
        (1, 4097, at, "too_large"),
        (2, 1, (banned, 1).into(), "unreachable"),
        (3, 1, "0.0.0.0:1".parse().unwrap(), "unreachable"),
    ] {
        plain.send(WAIT, &vec![0; len], to);
        let reply = plain.reply();
        assert_eq!(json!([reply["code"], reply["frame"], reply["to"]]), json!([code, frame, to]));
    }
    assert_eq!(plain.call(json!({"op": "dance"}))["code"], "invalid");
    plain.send(WAIT, b"anyone?", (own, 9).into());
    assert_eq!(plain.reply(), json!({"reply": "undelivered", "to": format!("{own}:9")}));
    plain.send(WAIT, b"fine", at);
    assert_eq!(plain.receive(at), b"fine");
}

#[test]
fn a_bad_frame_is_refused_and_ends_the_connection() {
    let daemon = Daemon::start();
    for (frame, code) in [
        (&b"\x02\0\0\0\x09\x01"[..], "version"),
        (b"\x02\0\0\0\x01\x09", "invalid"),
        (b"\x03\0\0\0\x01\x02x", "invalid"),
        (b"\xff\xff\xff\xff", "too_large"),
    ] {
        let (plain, _) = Plain::bind(&daemon, json!({}));
        (&plain.0).write_all(frame).unwrap();
        plain.expect_refusal(code);
        assert_eq!((&plain.0).read(&mut [0]).unwrap(), 0);
    }
    wait_until("the sockets to go", || report(&daemon).sockets.is_empty());
}
