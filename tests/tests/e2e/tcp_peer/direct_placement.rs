//! Long messages that are read straight into a receive ring, and whatever can interrupt them.

use std::io::Write;

use rds_proto::wire::{HEADER_LEN, Header};
use rds_tests::peer::{PORT, Peer};
use rds_tests::wait_until;

use super::{SOCKET, Scene};
use crate::support::{address_of, bytes, receive, report};

const LEN: usize = 300_000;
/// Where a message stops to be interrupted. The daemon has begun to place it by then.
const CUTS: [usize; 2] = [1000, 100_000];

impl Scene {
    /// Writes the start of the message with this seed, and gives the rest of it.
    #[track_caller]
    fn begin(&self, peer: &mut Peer, seed: u64) -> Vec<u8> {
        let mut payload = bytes(LEN, seed);
        let header = peer.number(Header::new(PORT, SOCKET, LEN as u32));
        peer.write(header, &[]);
        for (from, to) in [(0, CUTS[0]), (CUTS[0], CUTS[1])] {
            peer.stream.write_all(&payload[from..to]).unwrap();
            wait_until("the daemon to read what has come", || {
                let remote = |c: &&rds_client::control::ConnectionReport| c.remote == self.kernel;
                let missing = report(&self.daemon).connections.iter().find(remote).cloned();
                missing.is_some_and(|c| c.payload_remaining as usize == LEN - to)
            });
        }
        payload.split_off(CUTS[1])
    }

    #[track_caller]
    fn expect_long(&self, seed: u64) {
        assert!(receive(&self.socket) == bytes(LEN, seed), "message {seed} is not the one sent");
    }
}

#[test]
fn a_placement_keeps_what_it_read_of_the_next_frame() {
    let (scene, mut peer) = Scene::with_rdsd();
    for (seed, early) in (0..).zip([0, 1, HEADER_LEN - 1, HEADER_LEN, HEADER_LEN + 2]) {
        let rest = scene.begin(&mut peer, seed);
        let next = [peer.number(Header::new(PORT, SOCKET, 4)).bytes(), b"next"].concat();
        peer.stream.write_all(&[&rest, &next[..early]].concat()).unwrap();
        scene.expect_long(seed);
        peer.stream.write_all(&next[early..]).unwrap();
        scene.expect("next");
    }
    assert!(scene.counter("recv_landed") > 0);
}

#[test]
fn a_message_that_stalls_holds_up_no_other_and_still_arrives_whole() {
    let (scene, mut peer) = Scene::with_rdsd();
    let neighbour = scene.daemon.bind(0);
    for (seed, len) in (0..).zip([0, 100, LEN]) {
        let rest = scene.begin(&mut peer, seed);
        neighbour.send_to(&bytes(len, 99), address_of(&scene.socket)).unwrap();
        assert!(receive(&scene.socket) == bytes(len, 99));
        peer.stream.write_all(&rest).unwrap();
        scene.expect_long(seed);
    }
}

#[test]
fn a_notice_passes_a_message_that_stalls() {
    let (scene, mut peer) = Scene::with_rdsd();
    scene.socket.set_report_undelivered(true);
    let rest = scene.begin(&mut peer, 1);
    scene.socket.send_to(b"", (scene.daemon.address(), 9)).unwrap();
    let notice = scene.socket.recv(&mut []).unwrap_err();
    assert_eq!(notice.kind(), std::io::ErrorKind::ConnectionRefused);
    peer.stream.write_all(&rest).unwrap();
    scene.expect_long(1);
}

#[test]
fn a_message_goes_to_the_socket_that_has_the_port_when_it_ends() {
    let (mut scene, mut peer) = Scene::with_rdsd();
    let rest = scene.begin(&mut peer, 1);
    scene.socket = scene.daemon.bind(0);
    // A child that another test is starting may hold the descriptor for a moment.
    wait_until("the close", || report(&scene.daemon).sockets.len() == 1);
    scene.socket = scene.daemon.bind(SOCKET);
    peer.stream.write_all(&rest).unwrap();
    scene.expect_long(1);
}

#[test]
fn half_a_message_is_never_delivered_and_comes_again() {
    let (mut scene, mut peer) = Scene::with_rdsd();
    for (seed, crash) in (0..).zip([false, true]) {
        let sequence = peer.sequence;
        scene.begin(&mut peer, 50);
        if crash {
            scene.daemon.kill();
            scene.daemon.launch();
        }
        peer.reset();
        wait_until("the drop", || scene.daemon.connection(scene.kernel).unwrap()["state"] != "up");
        scene.socket.send_to(b"meanwhile", address_of(&scene.socket)).unwrap();
        assert_eq!(receive(&scene.socket), b"meanwhile");
        peer = scene.connect_as_rdsd();
        peer.sequence = sequence;
        let rest = scene.begin(&mut peer, seed);
        peer.stream.write_all(&rest).unwrap();
        scene.expect_long(seed);
    }
}
