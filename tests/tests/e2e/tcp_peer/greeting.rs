//! The two forms of a greeting, and what follows one.

use rds_client::control::EventKind;
use rds_proto::wire::{Header, MAP_LEN, PING_PORT, PROBE_PORT, flag};
use rds_tests::peer::{PORT, Peer};
use rds_tests::{Signal, TIMEOUT};

use super::{FIRST_RELEASE_GREETING, HIDDEN_GREETING, SOCKET, Scene};

/// Reads a greeting, and says whether the first release would see an rdsd in it.
#[track_caller]
fn is_in_the_first_form(peer: &mut Peer) -> bool {
    let hello = peer.frame().expect("the daemon closed instead of greeting").header;
    assert!(hello.is_probe(), "{hello:?}");
    matches!(hello.extensions, [0x52, 1, ..] | [5, _, _, 0x52, 1, ..])
}

#[test]
fn a_peer_that_dials_is_answered_in_its_own_form() {
    for (greeting, first_form) in [(FIRST_RELEASE_GREETING, true), (HIDDEN_GREETING, false)] {
        let mut scene = Scene::new(false);
        scene.daemon.freeze();
        let mut peer = scene.dial();
        peer.probe(greeting);
        scene.daemon.signal(Signal::SIGCONT);
        assert_eq!(is_in_the_first_form(&mut peer), first_form);
        peer.send(SOCKET, b"hello");
        scene.expect("hello");
        assert_eq!(scene.daemon.connection(scene.kernel).unwrap()["peer"], "rdsd");
    }
}

/// The first release then takes the daemon for a kernel, and may free what TCP has acknowledged.
#[test]
fn what_the_first_release_sent_after_a_hidden_greeting_is_delivered_once() {
    let mut scene = Scene::new(true);
    scene.listen();
    scene.send("waited");
    let mut first = scene.listen().accept();
    assert!(!is_in_the_first_form(&mut first));
    scene.daemon.freeze();
    first.probe(FIRST_RELEASE_GREETING);
    first.send(SOCKET, b"one");
    first.send(SOCKET, b"two");
    scene.daemon.signal(Signal::SIGCONT);
    scene.expect("one");
    scene.expect("two");
    assert!(first.frame().is_none(), "nothing may be sent to a peer that would not acknowledge it");

    // The form is remembered, also by the next daemon.
    scene.daemon.kill();
    scene.listener = None;
    scene.listen();
    scene.daemon.launch();
    let mut second = scene.listen().accept();
    second.probe(FIRST_RELEASE_GREETING);
    assert!(is_in_the_first_form(&mut second));
    second.sequence = first.sequence - 1;
    let again = second.number(Header::new(PORT, SOCKET, 3));
    second.write(Header { flags: flag::RETRANSMITTED, ..again }, b"two");
    second.send(SOCKET, b"three");
    scene.expect("three");
    let mut frames = std::iter::from_fn(|| second.frame());
    assert_eq!(frames.find(|frame| frame.header.destination == PORT).unwrap().payload, b"waited");
}

#[test]
fn no_congestion_event_precedes_up() {
    let greeting = |extensions| Header {
        sequence: 1.into(),
        extensions,
        ..Header::new(PROBE_PORT, PING_PORT, 0)
    };
    let mut map = [0; MAP_LEN];
    map[usize::from(PORT) / 8] = 1 << (PORT % 8);
    for greeting in [None, Some(greeting(HIDDEN_GREETING))] {
        let mut scene = Scene::new(false);
        let mut events = scene.daemon.control().subscribe().unwrap();
        let mut next = || events.recv(Some(TIMEOUT)).unwrap().expect("no event came").kind;
        // On the second link the daemon knows the peer's generation, which shortens the handshake.
        for congested in [true, false] {
            scene.daemon.freeze();
            let mut peer = scene.dial();
            greeting.inspect(|&greeting| peer.write(greeting, &[]));
            peer.write(Header::map(), if congested { &map } else { &[0; MAP_LEN] });
            scene.daemon.signal(Signal::SIGCONT);
            let is_failure = |event: &EventKind| {
                matches!(event, EventKind::Drop { .. } | EventKind::ConnectFailed { .. })
            };
            let mut news = std::iter::repeat_with(&mut next).filter(|event| !is_failure(event));
            assert!(matches!(news.next(), Some(EventKind::Up { .. })), "{greeting:?}");
            let expected = EventKind::Congestion { address: scene.kernel, port: PORT, congested };
            assert_eq!(news.next(), Some(expected));
            peer.reset();
            scene.daemon.wait_for_drop(scene.kernel, "tcp_state_close");
        }
    }
}
