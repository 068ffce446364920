//! Handshakes that stall, or make no sense.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rds_tests::certificates::Authority;
use rds_tests::{Daemon, Traffic, address, address_pair, wait_until};

use super::{connections, dial, wait_for_reason, wait_until_up};
use crate::hardening::support::{MIB, Usage, report};

/// The start of a hello that claims to be 60,000 bytes long, in `records` of 10,000 bytes.
fn endless_hello(records: usize) -> Vec<u8> {
    let mut bytes = [&[22, 3, 1, 0x27, 0x10][..], &[0; 10_000]].concat().repeat(records);
    bytes[5..9].copy_from_slice(&[1, 0, 0xea, 0x60]);
    bytes
}

fn refusals(daemon: &Daemon) -> u64 {
    report(daemon).listeners[0].failures.values().sum()
}

#[test]
fn a_thousand_take_bounded_memory_and_keep_no_peer_out() {
    const LIMIT: usize = 256;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (authority, (lower, higher)) = (Authority::new("ours"), address_pair());
    let patient =
        || Daemon::builder().set("heartbeat.timeout", "1h").set("reconnect.timeout", "1h");
    let host = authority.start(patient().set("limits.pending_handshakes", LIMIT), higher);
    let friend = authority.start(patient(), lower);
    let stream = Traffic::start(&friend, &host);
    stream.flows();
    let before = Usage::of(&host);

    let mut random = fastrand::Rng::with_seed(1);
    let start = |number: usize| {
        let mut noise = vec![22; 300];
        random.fill(&mut noise[1..]);
        let bytes =
            [Vec::new(), vec![22], endless_hello(3), noise, b"GET / HTTP/1.1\r\n\r\n".into()];
        let mut socket = dial(if number.is_multiple_of(2) { lower } else { address() }, &host);
        // It may have been turned away already.
        let _ = socket.write_all(&bytes[number % 5]);
        socket
    };
    let sockets: Vec<TcpStream> = (0..1000).map(start).collect();
    wait_until("all but the limit to be turned away", || refusals(&host) >= (1000 - LIMIT) as u64);
    stream.flows();
    let during = Usage::of(&host);
    assert!(during.descriptors <= before.descriptors + LIMIT + 2, "{before:?} {during:?}");
    assert!(during.private <= before.private + 24 * MIB as u64, "{before:?} {during:?}");
    assert_eq!(connections(&host).len(), 1);
    assert!(connections(&host)[0].history.is_empty());

    let newcomer = authority.start(patient(), address());
    Traffic::start(&newcomer, &host).finish();
    wait_until_up(&host, &newcomer, true);
    drop(sockets);
    wait_until("the rest to be closed", || Usage::of(&host).descriptors <= before.descriptors + 8);
    stream.finish();
}

#[test]
fn one_that_stalls_or_is_too_long_is_closed_and_named() {
    let host = Authority::new("ours")
        .start(Daemon::builder().set("reconnect.timeout", "500ms"), address());
    for (bytes, wanted) in [
        (Vec::new(), "did not finish a TLS handshake within 500ms"),
        (endless_hello(1), "did not finish a TLS handshake within 500ms"),
        (endless_hello(4), "sent a handshake of over 32 KiB"),
    ] {
        let from = address();
        let mut socket = dial(from, &host);
        socket.write_all(&bytes).unwrap();
        // A close with unread bytes is a reset.
        assert_eq!(socket.read(&mut [0]).unwrap_or(0), 0);
        assert_eq!(wait_for_reason(&host, "tls_handshake").detail, format!("{from} {wanted}"));
    }
}
