//! Bundles as `docs/wire.md` describes them, from a peer that writes them byte by byte.

use rds_proto::wire::Header;
use rds_tests::peer::{PORT, Peer};

use super::{SOCKET, Scene};
use crate::support::expect_nothing;

/// Gives the sequence that the peer's next message would have had.
fn next_sequence(peer: &mut Peer) -> u64 {
    peer.number(Header::new(PORT, SOCKET, 0)).sequence.get()
}

fn write_bundle(peer: &mut Peer, first: u64, payload: &[u8]) {
    let mut header = Header::new(PORT, SOCKET, payload.len() as u32);
    (header.sequence, header.extensions[0]) = (first.into(), 0x55);
    peer.write(header, payload);
}

#[test]
fn each_message_of_a_bundle_has_a_sequence_of_its_own() {
    let (scene, mut peer) = Scene::with_rdsd();
    let first = next_sequence(&mut peer);
    write_bundle(&mut peer, first, b"\0\x03one\0\0\0\x05three");
    write_bundle(&mut peer, first + 2, b"\0\x05three\0\x04four");
    ["one", "", "three", "four"].into_iter().for_each(|text| scene.expect(text));
    while peer.frame().unwrap().header.ack != first + 3 {}
    expect_nothing(&scene.socket);
}

#[test]
fn a_bundle_that_is_cut_short_drops_the_link_and_says_why() {
    let (scene, mut peer) = Scene::with_rdsd();
    let first = next_sequence(&mut peer);
    write_bundle(&mut peer, first, b"\0\x03one\0\x04two");
    let drop = scene.daemon.wait_for_drop(scene.kernel, "tcp_bad_frame");
    assert!(drop.to_string().contains("a bundle is malformed"), "{drop}");
    scene.expect("one");
    expect_nothing(&scene.socket);
}
