//! A peer that greets and parses by the rules of Oracle's kernel.

use rds_proto::wire::{Header, MAP_LEN, PING_PORT, PROBE_PORT, flag};
use rds_tests::peer::{Frame, PORT, Peer};
use rds_tests::{Daemon, Signal};

use super::{FIRST_RELEASE_GREETING, SOCKET, Scene, patient};
use crate::support::{bytes, receive};

/// The size of each extension's body, by type. It warns of any higher type.
const SIZES: [usize; 10] = [0, 4, 4, 8, 8, 2, 4, 4, 1, 8];
/// Eight paths, which it numbers.
const PROBE: [u8; 16] = [5, 0, 8, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const LONGEST: usize = (1 << 20) + 4096;

/// The types in a header's list of extensions.
#[track_caller]
fn types(header: &Header) -> Vec<u8> {
    let (mut found, mut rest) = (Vec::new(), &header.extensions[..]);
    while let [kind @ 1..=u8::MAX, tail @ ..] = rest {
        let size = SIZES.get(usize::from(*kind));
        let size = size.unwrap_or_else(|| panic!("the kernel warns of {:?}", header.extensions));
        found.push(*kind);
        rest = &tail[*size..];
    }
    found
}

struct Oracle(Peer);

impl Oracle {
    fn greet(mut peer: Peer) -> Self {
        peer.write(Header::map(), &[0; MAP_LEN]);
        peer.probe(PROBE);
        Self(peer)
    }

    /// Checks each frame and answers pings, until one is `wanted`.
    #[track_caller]
    fn until(&mut self, wanted: impl Fn(&Frame) -> bool) -> Frame {
        loop {
            let frame = self.0.frame().expect("the daemon closed the link");
            let (header, _) = (frame.header, types(&frame.header));
            if header.destination == PING_PORT && header.source != PING_PORT {
                let extensions = if header.is_probe() { PROBE } else { [0; 16] };
                let pong = Header { extensions, ..Header::new(PING_PORT, header.source.get(), 0) };
                let pong = self.0.number(pong);
                self.0.write(pong, &[]);
            }
            if wanted(&frame) {
                return frame;
            }
        }
    }

    /// Brings out every kind of frame that a kernel is sent.
    #[track_caller]
    fn converse(&mut self, scene: &Scene) {
        let answer = self.until(|frame| frame.header.is_probe_answer());
        assert_eq!(answer.header.extensions[..6], [5, 0, 1, 8, 0, 0], "one path, and numbered");

        let on_a_lane = scene.daemon.bind(0);
        on_a_lane.set_tos(8).unwrap();
        for socket in [&scene.socket, &on_a_lane] {
            socket.send_to(b"to Oracle", (scene.kernel, PORT)).unwrap();
            self.until(|frame| frame.payload == b"to Oracle");
        }
        self.until(|frame| frame.header.is_probe() && types(&frame.header) == [5, 8]);

        let mut heartbeat = self.0.number(Header::new(PING_PORT, PING_PORT, 0));
        heartbeat.flags = flag::HEARTBEAT_PING | flag::ACK_REQUIRED;
        heartbeat.extensions[..5].copy_from_slice(&[7, 0, 0, 0, 1]);
        self.0.write(heartbeat, &[]);
        let answer = self.until(|frame| frame.header.has(flag::HEARTBEAT_PONG));
        assert_eq!(types(&answer.header), [7]);
        assert_eq!(scene.daemon.connection(scene.kernel).unwrap()["peer"], "kernel");
    }
}

/// A link on which this end has said nothing yet.
fn link(scene: &mut Scene) -> Peer {
    if scene.kernel < scene.daemon.address() {
        return scene.dial();
    }
    scene.listen();
    scene.dial().close();
    let peer = scene.listen().accept();
    assert_eq!(peer.stream.peer_addr().unwrap().port() % 8, 0, "the port must name path 0");
    peer
}

#[test]
fn it_meets_no_unknown_extension_whoever_dials_or_speaks_first() {
    for speaks_first in [true, false] {
        for mut scene in Scene::both() {
            let mut peer = link(&mut scene);
            if !speaks_first {
                let hello = peer.frame().unwrap().header;
                assert_eq!((hello.source.get(), types(&hello)), (PROBE_PORT, vec![]));
            }
            Oracle::greet(peer).converse(&scene);
        }
    }
}

#[test]
fn it_meets_none_in_the_place_of_an_rdsd() {
    let mut scene = Scene::new(false);
    let mut before = patient().listen(scene.kernel).start();
    before.bind(PORT).send_to(b"from an rdsd", (scene.daemon.address(), SOCKET)).unwrap();
    scene.expect("from an rdsd");
    before.kill();
    scene.daemon.restart();
    let mut peer = scene.dial();
    assert_eq!(types(&peer.frame().unwrap().header), [0; 0]);
    Oracle::greet(peer).converse(&scene);
}

#[test]
fn it_meets_none_in_the_place_of_the_first_release() {
    let mut scene = Scene::new(false);
    // The daemon finds each greeting waiting, however slow this thread is.
    let while_frozen = |daemon: &mut Daemon, kernel, greet: fn(Peer) -> Peer| {
        daemon.freeze();
        let peer = greet(Peer::dial(kernel, daemon.address()));
        daemon.signal(Signal::SIGCONT);
        peer
    };
    let mut before = while_frozen(&mut scene.daemon, scene.kernel, |mut peer| {
        peer.probe(FIRST_RELEASE_GREETING);
        peer
    });
    before.send(SOCKET, b"from the first release");
    scene.expect("from the first release");
    before.reset();
    let peer = while_frozen(&mut scene.daemon, scene.kernel, |peer| Oracle::greet(peer).0);
    Oracle(peer).converse(&scene);
}

#[test]
fn its_longest_message_arrives_whatever_extensions_it_has() {
    let mut scene = Scene::new(false);
    let Oracle(mut peer) = Oracle::greet(link(&mut scene));
    // The size of an RDMA operation after its key, and a checksum.
    let lists: [&[u8]; 3] =
        [&[], &[2, 0, 0, 0, 1, 4, 0, 0, 16, 0, 1, 0, 0, 0], &[9, 0x52, 0x52, 1, 2, 1, 0, 0, 0]];
    for (seed, list) in (0..).zip(lists) {
        let mut header = peer.number(Header::new(PORT, SOCKET, LONGEST as u32));
        header.extensions[..list.len()].copy_from_slice(list);
        peer.write(header, &bytes(LONGEST, seed));
        assert!(receive(&scene.socket) == bytes(LONGEST, seed), "{list:?}");
    }
    assert_eq!(scene.drops("tcp_bad_frame"), 0);
}
