//! A kernel that numbers its paths, in orders of events that a real one meets only by chance.

use std::io::ErrorKind;

use rds_proto::wire::{Extensions, Header, MAP_LEN, PING_PORT, PROBE_PORT, flag};
use rds_tests::peer::{PORT, Peer};
use rds_tests::{wait_for, wait_until};

use super::{SOCKET, Scene, patient};
use crate::support::expect_nothing;

/// The extensions of Linux 7's probes: eight paths, its generation, and that it numbers them.
fn extensions(generation: u8) -> [u8; 16] {
    [5, 0, 8, 6, 0, 0, 0, generation, 8, 0, 0, 0, 0, 0, 0, 0]
}

/// The next ping on a link. Messages and maps are skipped.
#[track_caller]
fn next_ping(link: &mut Peer) -> Header {
    let is_ping = |header: &Header| header.destination == PING_PORT && header.source != PING_PORT;
    let mut headers = std::iter::from_fn(|| link.frame()).map(|frame| frame.header);
    headers.find(is_ping).expect("the daemon closed the link")
}

fn answer(link: &mut Peer, ping: Header) {
    let extensions = if ping.is_probe() { extensions(1) } else { [0; 16] };
    let pong = link.number(Header { extensions, ..Header::new(PING_PORT, ping.source.get(), 0) });
    link.write(pong, &[]);
}

/// Answers pings up to the first probe that offers `count` paths, and returns that unanswered.
#[track_caller]
fn until_offer(link: &mut Peer, count: Option<u16>) -> Header {
    loop {
        let ping = next_ping(link);
        let is_greeting = ping.sequence == 1;
        if ping.is_probe() && !is_greeting && Extensions::parse(&ping.extensions).paths == count {
            assert!(ping.numbers_paths(), "{ping:?} would end the numbering");
            return ping;
        }
        answer(link, ping);
    }
}

/// Answers the first probe of a barrier, and then the second.
#[track_caller]
fn pass_barrier(link: &mut Peer, first_probe: Header) {
    answer(link, first_probe);
    let second_probe = until_offer(link, Some(2));
    answer(link, second_probe);
}

/// Paths 0 and 1 of a new kernel with the lower address, and the probe that offered them. Each has
/// answered a ping, so the daemon is patient with the next.
fn two_paths() -> (Scene, [Peer; 2], Header) {
    let scene = Scene::with(patient().set("tcp.paths", 2), false);
    let dial = |port| Peer::dial_from((scene.kernel, port).into(), scene.daemon.address());
    let mut first = dial(20_000);
    first.probe(extensions(1));
    let offer = until_offer(&mut first, Some(2));
    let mut second = dial(20_001);
    second.write(Header::map(), &[0; MAP_LEN]);
    // The greeting, and the first ping.
    for _ in 0..2 {
        let ping = next_ping(&mut second);
        answer(&mut second, ping);
    }
    (scene, [first, second], offer)
}

fn paths(scene: &Scene) -> Vec<rds_client::control::ConnectionReport> {
    crate::support::report(&scene.daemon).connections
}

/// Gives the daemon some whole turns, in which it would read whatever has arrived.
fn let_it_run(scene: &Scene) {
    (0..10).for_each(|_| drop(paths(scene)));
}

#[test]
fn no_path_is_dialled_before_the_kernel_has_taken_the_count() {
    let mut scene = Scene::with(patient().set("tcp.paths", 4), true);
    scene.listen();
    scene.send("hello");
    let mut first = scene.listen().accept();
    first.probe(extensions(1));
    for _ in 0..2 {
        let probe = until_offer(&mut first, Some(4));
        let_it_run(&scene);
        assert!(scene.listen().try_accept().is_none(), "the kernel would park this link");
        answer(&mut first, probe);
    }
    let links: Vec<_> = (0..3).map(|_| scene.listen().accept()).collect();
    let mut named: Vec<_> =
        links.iter().map(|l| l.stream.peer_addr().unwrap().port() % 8).collect();
    named.sort_unstable();
    assert_eq!(named, [1, 2, 3]);
}

#[test]
fn what_path_0_had_queued_comes_before_the_new_paths() {
    let (scene, [mut first, mut second], offer) = two_paths();
    second.send(SOCKET, b"newer");
    let_it_run(&scene);
    expect_nothing(&scene.socket);
    first.send(SOCKET, b"older");
    pass_barrier(&mut first, offer);
    scene.expect("older");
    scene.expect("newer");
}

#[test]
fn what_the_other_paths_had_queued_comes_before_path_0_in_a_merge() {
    let (scene, [mut first, mut second], offer) = two_paths();
    pass_barrier(&mut first, offer);
    let mut control = scene.daemon.control();
    control.set(&["tcp.paths=1".to_owned()]).unwrap();

    let offer = until_offer(&mut first, Some(1));
    answer(&mut first, offer);
    first.send(SOCKET, b"newer");
    let probe = until_offer(&mut second, None);
    let_it_run(&scene);
    expect_nothing(&scene.socket);
    second.send(SOCKET, b"older");
    answer(&mut second, probe);
    while let Some(frame) = second.frame() {
        if frame.header.is_probe() {
            answer(&mut second, frame.header);
        }
    }
    scene.expect("older");
    scene.expect("newer");
    wait_until("one path", || paths(&scene).len() == 1);
}

#[test]
fn a_map_that_may_be_stale_is_replaced() {
    let (scene, [mut first, mut second], offer) = two_paths();
    pass_barrier(&mut first, offer);
    // The map that cleared the port arrives before the one that marked it.
    first.write(Header::map(), &[0; MAP_LEN]);
    first.send(SOCKET, b"cleared");
    scene.expect("cleared");
    second.write(Header::map(), &[0xff; MAP_LEN]);
    second.send(SOCKET, b"marked");
    scene.expect("marked");
    let refused = scene.socket.try_send_to(b"waits", (scene.kernel, PORT).into()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::WouldBlock);

    while second.frame().is_some() {}
    second.close();
    let mut again = Peer::dial_from((scene.kernel, 20_009).into(), scene.daemon.address());
    again.write(Header::map(), &[0; MAP_LEN]);
    wait_for("the port to clear", || {
        scene.socket.try_send_to(b"goes", (scene.kernel, PORT).into()).ok()
    });
    assert_eq!(paths(&scene).iter().map(|path| path.drops.len()).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_new_generation_number_makes_its_sequences_new() {
    let mut scene = Scene::new(false);
    let mut before = scene.connect(1);
    before.probe(extensions(1));
    (0..5).for_each(|_| before.send(SOCKET, b"before"));
    (0..5).for_each(|_| scene.expect("before"));
    before.reset();

    // The kernel has started again, and its first link has failed unread.
    let mut after = scene.connect(1);
    let probe = Header { extensions: extensions(2), ..Header::new(PROBE_PORT, PING_PORT, 0) };
    for (header, payload) in [(probe, &b""[..]), (Header::new(PORT, SOCKET, 5), b"after")] {
        let header = after.number(Header { flags: flag::RETRANSMITTED, ..header });
        after.write(header, payload);
    }
    scene.expect("after");
    assert_eq!(scene.drops("peer_restart"), 1);
}
