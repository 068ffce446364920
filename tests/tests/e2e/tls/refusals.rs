//! Peers that must not get in.

use std::fs;
use std::io::Read;
use std::net::IpAddr;

use rds_tests::certificates::{Authority, Identity};
use rds_tests::peer::Peer;
use rds_tests::{Daemon, Traffic, address, address_pair, run, wait_until};

use super::{configure, dial, reload, wait_for_reason, wait_until_up};
use crate::hardening::support::report;
use crate::support::{address_of, expect_nothing, receive};

/// A host with a live connection, which nothing in these tests may disturb.
struct Scene {
    authority: Authority,
    host: Daemon,
    friend: Daemon,
    stream: Traffic,
}

impl Scene {
    fn new(address: IpAddr, more: &str) -> Self {
        let authority = Authority::new("ours");
        let patient =
            || Daemon::builder().set("heartbeat.timeout", "1h").set("reconnect.max_delay", "50ms");
        let [host, friend] =
            [address, rds_tests::address()].map(|ip| authority.start(patient(), ip));
        configure(&host, more);
        reload(&host);
        let stream = Traffic::start(&friend, &host);
        stream.flows();
        Self { authority, host, friend, stream }
    }

    #[track_caller]
    fn finish(self) {
        self.stream.finish();
        for (daemon, peer) in [(&self.host, &self.friend), (&self.friend, &self.host)] {
            let connection = wait_until_up(daemon, peer, true);
            assert!(connection.history.iter().all(|record| !record.was_up), "{connection:?}");
        }
    }
}

/// For a stranger with the lower and the higher address, and for either end sending: nothing
/// arrives, each end has its reason, and what was queued arrives once the stranger is put right.
fn is_refused(reasons: [&str; 2], detail: &str, make: impl Fn(&Scene, IpAddr) -> Option<Identity>) {
    let (lower, higher) = address_pair();
    for (here, there) in [(lower, higher), (higher, lower)] {
        for stranger_sends in [true, false] {
            let scene = Scene::new(here, "");
            let builder = Daemon::builder().listen(there).set("reconnect.max_delay", "50ms");
            let stranger = match make(&scene, there) {
                Some(identity) => identity.start(builder),
                None => builder.start(),
            };
            let (from, to) =
                if stranger_sends { (&stranger, &scene.host) } else { (&scene.host, &stranger) };
            let (sender, reader) = (from.bind(0), to.bind(0));
            sender.send_to(b"held", address_of(&reader)).unwrap();
            let found = wait_for_reason(&scene.host, reasons[0]).detail;
            assert!(found.contains(&there.to_string()) && found.contains(detail), "{found}");
            let found = wait_for_reason(&stranger, reasons[1]).detail;
            assert!(found.contains(&here.to_string()), "{found}");
            expect_nothing(&reader);

            scene.authority.issue(&[there]).install(stranger.folder());
            configure(&stranger, "");
            reload(&stranger);
            assert_eq!(receive(&reader), b"held");
            scene.finish();
        }
    }
}

#[test]
fn a_plain_peer_is_refused() {
    is_refused(["tls_plain_refused", "tls_required"], "TLS", |_, _| None);
}

#[test]
fn another_cas_certificate_is_refused_even_if_that_ca_has_our_name() {
    for name in ["theirs", "ours"] {
        is_refused(["tls_unknown_issuer"; 2], &format!("CN={name}"), |scene, ip| {
            Some(Authority::new(name).issue(&[ip]).trusting(&[&scene.authority]))
        });
    }
}

#[test]
fn a_certificate_for_another_address_is_refused() {
    let other = address();
    is_refused(["tls_wrong_address"; 2], &format!("but for {other}"), |scene, _| {
        Some(scene.authority.issue(&[other]))
    });
}

#[test]
fn an_expired_certificate_is_refused() {
    is_refused(["tls_expired"; 2], "expired at", |scene, ip| {
        Some(scene.authority.issue_for(&[ip], -7200, -3600))
    });
}

#[test]
fn a_certificate_that_is_not_valid_yet_is_refused() {
    is_refused(["tls_not_yet_valid"; 2], "is valid from", |scene, ip| {
        Some(scene.authority.issue_for(&[ip], 3600, 7200))
    });
}

#[test]
fn a_revoked_certificate_is_refused() {
    is_refused(["tls_revoked"; 2], "revoked", |scene, ip| {
        let identity = scene.authority.issue(&[ip]);
        fs::write(scene.host.folder().join("crl.pem"), scene.authority.revoke(&[&identity]))
            .unwrap();
        configure(&scene.host, "crl = 'crl.pem'");
        reload(&scene.host);
        Some(identity)
    });
}

#[test]
fn plain_links_from_a_live_peers_own_address_change_nothing_even_if_it_may_be_plain() {
    for (host, more) in [("127.0.0.9", ""), ("127.255.0.9", "plaintext_peers = '127.0.0.0/8'")] {
        // Other runs share loopback, so only the address's place in the order is fixed.
        let [first, second, ..] = host.parse::<std::net::Ipv4Addr>().unwrap().octets();
        let scene =
            Scene::new([first, second, fastrand::u8(1..), fastrand::u8(1..255)].into(), more);
        let (reader, friend) = (scene.host.bind(5000), scene.friend.address());
        let refused = || {
            report(&scene.host).listeners[0].failures.get("tls_plain_refused").copied().unwrap_or(0)
        };
        let before = refused();

        // A request to be dialled back, and then a forged message.
        drop(dial(friend, &scene.host));
        let mut forger = Peer::dial(friend, scene.host.address());
        forger.send(5000, b"forged");
        let mut answer = [0; 7];
        forger.stream.read_exact(&mut answer).unwrap();
        assert_eq!(answer, [21, 3, 3, 0, 2, 2, 116], "the alert certificate_required");
        wait_until("both to be refused", || refused() == before + 2);
        expect_nothing(&reader);
        let advice = run(scene.host.tool("rds-info").arg("-d"));
        assert!(advice.contains("Advice: Give the peer a certificate"), "{advice}");
        scene.finish();
    }
}

#[test]
fn a_listed_peer_with_a_bad_certificate_does_not_fall_back_to_plain() {
    let (ours, theirs, (lower, higher)) =
        (Authority::new("ours"), Authority::new("theirs"), address_pair());
    let lenient = || {
        Daemon::builder()
            .set("tls.plaintext_peers", "127.0.0.0/8")
            .set("reconnect.max_delay", "5ms")
    };
    let (a, b) = (ours.start(lenient(), lower), theirs.start(lenient(), higher));
    let sockets = [a.bind(0), b.bind(0)];
    sockets[0].send_to(b"held", address_of(&sockets[1])).unwrap();
    sockets[1].send_to(b"held", address_of(&sockets[0])).unwrap();
    for (daemon, peer) in [(&a, higher), (&b, lower)] {
        wait_until("many attempts", || {
            daemon.wait_for_drop(peer, "tls_unknown_issuer")["drops"]["tls_unknown_issuer"].as_u64()
                > Some(10)
        });
    }
    sockets.iter().for_each(expect_nothing);
}
