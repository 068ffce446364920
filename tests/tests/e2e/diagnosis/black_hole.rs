//! A path that drops large packets, and the silences that must not be taken for one.

use rds_client::{RdsSocket, Reason};
use rds_tests::certificates::Authority;
use rds_tests::{Daemon, DaemonBuilder, Netns, Signal, wait_until};

use super::{overview, wait_for_line};
use crate::support::{bytes, receive};

const NAME: &str = "tcp_mtu_black_hole";
const PORT: u16 = 4000;
const LARGE: usize = 40_000;

/// The timeouts leave TCP time for two retransmissions.
fn builder(netns: &Netns) -> DaemonBuilder {
    let builder = Daemon::builder().netns(netns).set("reconnect.timeout", "2s");
    builder.set("heartbeat.interval", "200ms").set("heartbeat.timeout", "1200ms")
}

fn start(netns: &Netns) -> Daemon {
    builder(netns).listen(netns.address()).start()
}

/// Silently drops what arrives in packets of more than `mtu` bytes.
fn narrow_path_to(netns: &Netns, mtu: u32) {
    let chain = format!("type filter hook input priority 0; meta length > {mtu} drop;");
    netns.sh(&format!("nft 'table inet hole {{ chain in {{ {chain} }}; }}'"));
}

fn send_large(from: &RdsSocket, to: &Daemon) {
    from.send_to(&bytes(LARGE, 0), (to.address(), PORT)).unwrap();
}

/// A socket on each, between which a message has gone both ways.
fn acquaint(a: &Daemon, b: &Daemon) -> (RdsSocket, RdsSocket) {
    let (here, there) = (a.bind(PORT), b.bind(PORT));
    here.send_to(b"ping", (b.address(), PORT)).unwrap();
    assert_eq!(receive(&there), b"ping");
    there.send_to(b"pong", (a.address(), PORT)).unwrap();
    assert_eq!(receive(&here), b"pong");
    (here, there)
}

#[track_caller]
fn expect_drop_named(daemon: &Daemon, sign: &str) {
    let text = wait_for_line(daemon, &["Latest: ", NAME, sign, "retransmissions", "MSS"]);
    assert!(text.contains(Reason::TcpMtuBlackHole.advice()), "{text}");
}

#[test]
fn a_path_that_drops_large_packets_is_named_at_both_ends_and_loses_nothing() {
    let Some((near, far)) = Netns::pair() else { return };
    let (a, b, hosts) = (start(&near), start(&far), [&near, &far]);
    hosts.iter().for_each(|netns| narrow_path_to(netns, 1400));
    let (sender, reader) = (a.bind(PORT), b.bind(PORT));
    send_large(&sender, &b);
    for daemon in [&a, &b] {
        expect_drop_named(daemon, "small packets reach the peer, and large ones do not");
    }
    hosts.iter().for_each(|netns| netns.blackhole(false));
    assert!(receive(&reader) == bytes(LARGE, 0));
}

#[test]
fn it_is_named_before_anything_has_dropped_and_with_jumbo_frames() {
    let Some((near, far)) = Netns::pair() else { return };
    let [a, b] = [&near, &far].map(|netns| {
        netns.sh("ip link set eth0 mtu 9000 gso_max_segs 1");
        let builder = Daemon::builder().netns(netns).listen(netns.address());
        builder.set("heartbeat.timeout", "1h").start()
    });
    // The congestion map fits through this.
    narrow_path_to(&far, 8950);
    let sender = a.bind(PORT);
    send_large(&sender, &b);
    let text = wait_for_line(&a, &[&format!("{}: {NAME}: path drops large packets", b.address())]);
    assert!(text.contains(Reason::TcpMtuBlackHole.advice()), "{text}");

    let connection = a.connection(b.address()).unwrap();
    let tcp = &connection["tcp"];
    assert_eq!(connection["mtu_black_hole"], true);
    assert_eq!((tcp["mss"].as_u64(), tcp["path_mtu"].as_u64()), (Some(8948), Some(9000)));
    assert!(tcp["retransmissions"].as_u64() >= Some(2) && tcp["round_trip_us"].as_u64() > Some(0));
    assert!(text.lines().any(|line| line.ends_with("8948  9000")), "{text}");
}

fn expect_late_one_way_hole_named(start: impl Fn(&Netns) -> Daemon, has_tls: bool) {
    let Some((near, far)) = Netns::pair() else { return };
    let (a, b) = (start(&near), start(&far));
    let (sender, _reader) = acquaint(&a, &b);
    let connection = a.connection(b.address()).unwrap();
    assert_eq!(connection["tls"].is_object(), has_tls);
    assert_eq!(connection["tcp"]["mss"], 1448);
    narrow_path_to(&far, 1400);
    send_large(&sender, &b);
    expect_drop_named(&a, "small packets reach the peer");
    expect_drop_named(&b, "small packets come from the peer");
}

#[test]
fn a_path_that_narrows_later_and_in_one_direction_is_named_at_both_ends() {
    expect_late_one_way_hole_named(start, false);
}

#[test]
fn under_tls_that_is_named_though_no_handshake_fits_through() {
    let authority = Authority::new("test");
    expect_late_one_way_hole_named(|netns| authority.start(builder(netns), netns.address()), true);
}

/// Both ends have large packets on their way as `silence` begins, twice over. It is called with
/// `true` to begin, and with `false` to end.
fn expect_plain_silence(silence: impl Fn([&Netns; 2], &mut Daemon, bool)) {
    let Some((near, far)) = Netns::pair() else { return };
    let (a, mut b) = (start(&near), start(&far));
    let (here, there) = acquaint(&a, &b);
    let timeouts = |peer| a.connection(peer).unwrap()["drops"]["hb_timeout"].as_u64();
    for _ in 0..2 {
        let before = timeouts(b.address());
        silence([&near, &far], &mut b, true);
        send_large(&here, &b);
        send_large(&there, &a);
        wait_until("the silence to be noticed", || {
            let text = overview(&a);
            assert!(!text.contains(NAME), "{text}");
            timeouts(b.address()) > before
        });
        silence([&near, &far], &mut b, false);
        assert!([&here, &there].iter().all(|socket| receive(socket) == bytes(LARGE, 0)));
    }
    wait_for_line(
        &a,
        &["hb_timeout", "nothing received for", "; TCP: retransmissions", "MSS 1448"],
    );
    for text in [overview(&a), overview(&b), a.log(), b.log()] {
        assert!(!text.contains(NAME), "{text}");
    }
}

#[test]
fn a_partition_is_not_taken_for_one() {
    expect_plain_silence(|hosts, _, on| hosts.iter().for_each(|netns| netns.blackhole(on)));
}

#[test]
fn a_one_way_partition_is_not_taken_for_one() {
    expect_plain_silence(|[near, _], _, on| near.blackhole(on));
}

#[test]
fn a_stopped_peer_is_not_taken_for_one() {
    expect_plain_silence(
        |_, peer, on| if on { peer.freeze() } else { peer.signal(Signal::SIGCONT) },
    );
}
