//! The TLS wrapper on real sockets, without a daemon.

use std::io::IoSlice;
use std::net::IpAddr;
use std::sync::Arc;

use rds_proto::transport::Transport;
use rds_proto::wire::TCP_PORT;
use rds_tests::certificates::Authority;
use rds_tests::transport_suite::{self, Rig, frames};
use rds_tests::{Netns, address_pair};
use rds_transport_tcp::TcpTransport;
use rds_transport_tls::{Credentials, Files, Policy, TlsTransport};

use crate::tcp_transport::alone;

/// Makes transports that share one certificate for both addresses.
fn maker(a: IpAddr, b: IpAddr, may_be_plain: bool) -> impl Fn() -> TlsTransport<TcpTransport> {
    let folder = tempfile::tempdir().unwrap();
    Authority::new("suite").issue(&[a, b]).install(folder.path());
    let [certificate, key, ca] =
        &["host.pem", "host.key", "ca.pem"].map(|name| folder.path().join(name));
    let mut policy = Policy::default();
    policy.credentials =
        Some(Arc::new(Credentials::load(Files { certificate, key, ca, crl: None }).unwrap()));
    policy.plaintext_peers = if may_be_plain { vec![a.into(), b.into()] } else { Vec::new() };
    move || {
        let mut transport = TlsTransport::new(TcpTransport::new(TCP_PORT).unwrap());
        transport.set_policy(policy.clone());
        transport
    }
}

#[test]
fn passes_the_suite_on_ipv4() {
    if alone() {
        let (a, b) = address_pair();
        transport_suite::run(maker(a, b, false), a, b);
    }
}

#[test]
fn passes_the_suite_on_ipv6() {
    let Some(netns) = Netns::new() else { return };
    if alone() {
        netns.sh("ip address add fd00::1 dev lo nodad; ip address add fd00::2 dev lo nodad");
        let [a, b] = ["fd00::1", "fd00::2"].map(|address| address.parse().unwrap());
        netns.enter(|| transport_suite::run(maker(a, b, false), a, b));
    }
}

#[test]
fn passes_the_suite_between_peers_that_may_be_plain() {
    if alone() {
        let (a, b) = address_pair();
        let make = maker(a, b, true);
        transport_suite::run(&make, a, b);
        let mut rig = Rig::new(make, a, b);
        let (dialled, accepted) = rig.establish();
        assert!(rig.a.transport.is_plain(dialled) && rig.b.transport.is_plain(accepted));
    }
}

#[test]
fn a_half_close_waits_for_what_is_encrypted_and_not_yet_written() {
    let (a, b) = address_pair();
    let mut rig = Rig::new(maker(a, b, false), a, b);
    let (a, b) = rig.establish();
    assert_eq!(rig.a.transport.session(a).unwrap().cipher, "TLS_AES_128_GCM_SHA256");
    let sent = frames(1, [1 << 20; 32]);
    let taken = rig.a.transport.write(a, &[IoSlice::new(&sent)]).unwrap();
    assert!(0 < taken && taken < sent.len());
    rig.a.transport.half_close(a);
    rig.run_until("the end", |rig| rig.b.link(b).read_error.is_some());
    assert!(rig.b.link(b).received == sent[..taken]);
    assert_eq!(rig.b.link(b).read_error.as_ref().unwrap().detail, "the peer closed the connection");
}
