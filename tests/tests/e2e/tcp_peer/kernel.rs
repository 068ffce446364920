//! What rdsd does because its peer is a kernel: proof, clean stops and paths.

use std::io::Write;
use std::time::Duration;

use rds_proto::wire::{Extensions, Header, PING_PORT, PROBE_PORT, flag};
use rds_tests::peer::{Frame, PORT, Peer};
use rds_tests::{Signal, wait_until};

use super::{SOCKET, Scene, patient};

fn offer(frame: &Frame) -> Option<u16> {
    Extensions::parse(&frame.header.extensions).paths
}

fn resend(peer: &mut Peer, text: &str) {
    let header = peer.number(Header::new(PORT, SOCKET, text.len() as u32));
    peer.write(Header { flags: flag::RETRANSMITTED, ..header }, text.as_bytes());
}

#[test]
fn a_clean_stop_reads_to_the_end_and_resends_what_was_not_proven() {
    for mut scene in Scene::both() {
        let mut peer = scene.connect(1);
        scene.exchange(&mut peer);
        scene.send("unproven");
        std::iter::from_fn(|| peer.frame()).find(|frame| frame.payload == b"unproven").unwrap();

        // The daemon wakes to find both the signal and bytes that its TCP has acknowledged.
        scene.daemon.signal(Signal::SIGSTOP);
        let first = peer.sequence;
        (0..100).for_each(|n| peer.send(SOCKET, n.to_string().as_bytes()));
        scene.daemon.signal(Signal::SIGTERM);
        scene.daemon.signal(Signal::SIGCONT);
        // This kernel never closes its end.
        assert!(scene.daemon.wait().success());
        scene.daemon.launch();

        let mut peer = scene.connect(first + 99);
        resend(&mut peer, "99");
        resend(&mut peer, "100");
        (0..=100).for_each(|n| scene.expect(&n.to_string()));
        assert_eq!(peer.message().payload, b"unproven");
    }
}

#[test]
fn without_answers_tcp_frees_messages_and_silence_is_no_fault() {
    for daemon_is_lower in [true, false] {
        let quick = patient().set("heartbeat.interval", "20ms").set("heartbeat.timeout", "60ms");
        let mut scene = Scene::with(quick, daemon_is_lower);
        let mut peer = scene.connect(1);
        scene.send("taken");
        wait_until("TCP's acknowledgement to do", || {
            scene.socket.flush_timeout(Duration::from_millis(50)).is_ok()
        });
        let mut frames = std::iter::from_fn(|| peer.frame());
        frames.find(|frame| frame.payload == b"taken").unwrap();
        assert_eq!(frames.filter(|f| f.header.destination == PING_PORT).take(20).count(), 20);
        assert_eq!(scene.drops("hb_timeout"), 0);
    }
}

#[test]
fn a_kernel_that_answered_and_then_hangs_is_timed_out() {
    let quick = patient().set("heartbeat.interval", "20ms").set("heartbeat.timeout", "60ms");
    let mut scene = Scene::with(quick, true);
    let mut peer = scene.connect(1);
    let own_ping = |frame: &Frame| frame.header.source.get() > PROBE_PORT;
    // An unanswered ping is given up after a while, so one that is answered late does not count.
    wait_until("an answer to be heard", || {
        let Some(ping) = std::iter::from_fn(|| peer.frame()).find(own_ping) else { return true };
        let pong = peer.number(Header::new(PING_PORT, ping.header.source.get(), 0));
        peer.stream.write_all(pong.bytes()).is_err()
    });
    assert_eq!(scene.drops("hb_timeout"), 1);
}

/// Each path has a message waiting. The first is read by the test until the daemon closes it.
fn merge(mut scene: Scene, mut paths: Vec<Peer>) {
    let mut buffer = [0; 10];
    let mut heard: Vec<_> =
        paths.iter().map(|_| scene.socket.recv(&mut buffer).map(|_| buffer[0]).unwrap()).collect();
    heard.sort_unstable();
    assert_eq!(heard, (0..8).collect::<Vec<_>>());

    let hello = paths[0].frame().unwrap();
    assert_eq!(offer(&hello), None, "the other paths would never be sent");
    let frames: Vec<_> = std::iter::from_fn(|| paths[0].receive()).collect();
    assert_eq!(frames.iter().filter(|frame| frame.payload == b"before").count(), 1);
    assert_eq!(frames.iter().find_map(offer), Some(1));
    for mut path in paths {
        while path.frame().is_some() {}
    }

    // Path 0 has counts of its own in both directions, and nothing is repeated on it.
    scene.send("after");
    let mut path = scene.connect(3);
    let hello = path.frame().unwrap();
    assert_eq!((offer(&hello), hello.header.flags), (Some(1), 0));
    resend(&mut path, "low");
    scene.expect("low");
    assert_eq!(path.message().payload, b"after");
    assert_eq!(scene.drops("reconfigured"), 1);
}

fn backlog(mut path: Peer, index: u8) -> Peer {
    path.sequence = 900 - 100 * u64::from(index);
    path.send(SOCKET, &[index]);
    path
}

#[test]
fn eight_paths_from_a_lower_kernel_are_read_and_then_merged() {
    let mut scene = Scene::new(false);
    scene.send("before");
    scene.daemon.signal(Signal::SIGSTOP);
    let paths = (0..8).map(|index| backlog(scene.dial(), index)).collect();
    scene.daemon.signal(Signal::SIGCONT);
    merge(scene, paths);
}

#[test]
fn eight_paths_of_a_higher_kernel_are_dialled_and_then_merged() {
    let mut scene = Scene::new(true);
    scene.listen();
    scene.send("before");
    let paths = (0..8).map(|index| backlog(scene.listen().accept(), index)).collect();
    merge(scene, paths);
}

#[test]
fn a_kernel_with_pings_off_is_told_of_one_path_by_an_answer() {
    for mut scene in Scene::both() {
        let mut peer = scene.connect(1);
        let answer =
            std::iter::from_fn(|| peer.frame()).find(|f| f.header.destination == PROBE_PORT);
        assert_eq!(answer.as_ref().and_then(offer), Some(1));
    }
}
