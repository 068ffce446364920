//! The pages of a zero-copy send must not change while a peer may still read them.

use std::process::Command;

use rds_client::MAX_MESSAGE;
use rds_client::control::Report;
use rds_proto::wire::Header;
use rds_tests::peer::{Frame, PORT, Peer};
use rds_tests::{Daemon, skip, wait_until};

use super::Scene;
use crate::support::{address_of, bytes, receive, report};

/// Long enough for a zero-copy send, and short enough for a new connection's window.
const LEN: usize = 33_000;

fn next_message(peer: &mut Peer) -> Frame {
    std::iter::from_fn(|| peer.frame()).find(|frame| frame.header.destination == PORT).unwrap()
}

/// Sends a message, with no copy, to a peer that reads it only after `upset`, a cancel and many more messages.
fn read_after(upset: impl Fn(&mut Scene)) {
    let (mut scene, mut peer) = Scene::with_rdsd();
    let send = |scene: &Scene, seed| scene.socket.send_to(&bytes(LEN, seed), (scene.kernel, PORT));
    // The log grows now, so that it has no cause to leave its ring later.
    for seed in 10..13 {
        send(&scene, seed).unwrap();
        let ack = next_message(&mut peer).header.sequence;
        peer.write(Header { ack, ..Header::new(0, 0, 0) }, &[]);
        scene.socket.flush().unwrap();
    }
    let before = scene.counter("link_loans");
    send(&scene, 0).unwrap();
    wait_until("the peer's TCP to have the pages", || {
        let Report { counters, connections, .. } = report(&scene.daemon);
        counters["link_loans"] > before
            && connections[0].link_acknowledged == connections[0].link_written
    });
    upset(&mut scene);
    // Enough to go round the ring, wherever the next segment begins.
    for seed in 1..10 {
        scene.socket.cancel_all().unwrap();
        let taken = scene.counter("send_messages");
        send(&scene, seed).unwrap();
        wait_until("the daemon to take it", || scene.counter("send_messages") > taken);
    }
    assert!(next_message(&mut peer).payload == bytes(LEN, 0), "the message changed on its way");
}

#[test]
fn shared_pages_outlast_a_cancel() {
    read_after(|_| ());
}

#[test]
fn shared_pages_outlast_their_link() {
    read_after(|scene| scene.daemon.reset(scene.kernel));
}

#[test]
fn shared_pages_outlast_their_daemon() {
    read_after(|scene| {
        scene.daemon.kill();
        scene.daemon.launch();
    });
}

#[test]
fn a_daemon_that_may_not_splice_copies() {
    if Command::new("strace").arg("-V").output().is_err() {
        return skip("strace is not installed");
    }
    // Never, as in a container; and only now and then.
    for fault in ["EPERM", "ENOMEM:when=2+2"] {
        let inject = format!("--inject=vmsplice:error={fault}");
        let traced = Daemon::builder().wrapper(&["strace", "-D", "--trace=vmsplice", &inject]);
        let (daemon, peer) = (traced.start(), Daemon::start());
        let (sender, reader) = (daemon.bind(0), peer.bind(0));
        for seed in 0..20 {
            sender.send_to(&bytes(MAX_MESSAGE, seed), address_of(&reader)).unwrap();
            assert!(receive(&reader) == bytes(MAX_MESSAGE, seed));
        }
        wait_until("the fault", || daemon.log().contains("INJECTED"));
        assert_eq!(report(&daemon).counters["send_retransmitted"], 0);
    }
}
