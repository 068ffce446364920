//! Notices of peers that go down, come back or lose their state, through the Rust API and plain
//! mode. The preload library's case is in `tests/abi/two_hosts.py`.

use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_client::PeerChange::{self, Down, LostState, Up};
use rds_client::{Arrival, Notice, RdsSocket};
use rds_tests::{Daemon, TIMEOUT, wait_for};
use serde_json::json;

use crate::plain_mode::{Plain, WAIT};
use crate::support::{address_of, expect_nothing, notice, receive, wipe};

/// A drop that is mended within this time gives no notice.
const GRACE: Duration = Duration::from_millis(500);

fn watcher(daemon: &Daemon) -> RdsSocket {
    let socket = daemon.bind(0);
    socket.set_peer_notices(true).unwrap();
    socket
}

#[track_caller]
fn pass(from: &RdsSocket, to: &RdsSocket) {
    from.send_to(b"hello", address_of(to)).unwrap();
    assert_eq!(receive(to), b"hello");
    from.flush().unwrap();
}

/// Two daemons that are already connected, so that a slow start cannot count as an outage.
fn connected_pair() -> (Daemon, Daemon) {
    let (near, far) = Daemon::pair();
    pass(&near.bind(0), &far.bind(0));
    (near, far)
}

#[track_caller]
fn change(socket: &RdsSocket, peer: &Daemon) -> PeerChange {
    match notice(socket) {
        Notice::Peer { address, change } if address == peer.address() => change,
        other => panic!("{other}"),
    }
}

#[test]
fn each_socket_that_asked_and_uses_a_peer_hears_of_its_outages() {
    let (near, mut far) = connected_pair();
    let ([sender, receiver, stranger], other) = ([(); 3].map(|()| watcher(&near)), far.bind(0));
    let [never_asked, asked_late, withdrew] = [near.bind(0), near.bind(0), watcher(&near)];
    [&sender, &never_asked, &asked_late, &withdrew].into_iter().for_each(|from| pass(from, &other));
    pass(&other, &receiver);
    asked_late.set_peer_notices(true).unwrap();
    withdrew.set_peer_notices(false).unwrap();

    let told = [&sender, &receiver, &asked_late];
    for end in [Daemon::stop, Daemon::kill] {
        end(&mut far);
        assert_eq!(told.map(|socket| change(socket, &far)), [Down; 3]);
        far.launch();
        assert_eq!(told.map(|socket| change(socket, &far)), [Up; 3]);
    }
    told.into_iter().chain([&stranger, &never_asked, &withdrew]).for_each(expect_nothing);
}

#[test]
fn a_peer_that_comes_back_without_its_state_is_reported() {
    let (near, mut far) = connected_pair();
    let socket = watcher(&near);
    pass(&socket, &far.bind(0));
    far.kill();
    assert_eq!(change(&socket, &far), Down);
    wipe(&far);
    far.launch();
    let changes = [(); 2].map(|()| change(&socket, &far));
    assert!(changes.contains(&Up) && changes.contains(&LostState), "{changes:?}");
    pass(&socket, &far.bind(0));
    expect_nothing(&socket);
}

#[test]
fn a_drop_that_is_mended_at_once_gives_no_notice() {
    let (near, far) = connected_pair();
    let other = far.bind(0);
    // On a busy machine the link may take longer, and that attempt shows nothing.
    let socket = wait_for("a reset that is mended in time", || {
        let socket = watcher(&near);
        pass(&socket, &other);
        let start = Instant::now();
        near.reset(far.address());
        pass(&socket, &other);
        (start.elapsed() < GRACE).then_some(socket)
    });
    thread::sleep(2 * GRACE);
    expect_nothing(&socket);
}

#[test]
fn a_notice_wakes_poll_and_the_older_receives_skip_it() {
    let (near, mut far) = connected_pair();
    let socket = watcher(&near);
    let is_readable = |timeout: Duration| {
        let mut entry = [PollFd::new(std::os::fd::AsFd::as_fd(&socket), PollFlags::POLLIN)];
        poll(&mut entry, PollTimeout::try_from(timeout).unwrap()).unwrap() == 1
    };
    pass(&socket, &far.bind(0));
    far.kill();
    assert!(is_readable(TIMEOUT));
    let skipped = socket.try_recv_from(&mut []).unwrap_err();
    assert_eq!(skipped.kind(), std::io::ErrorKind::WouldBlock);
    assert!(!is_readable(Duration::ZERO));

    socket.send_to(b"hello", address_of(&socket)).unwrap();
    let mut buffer = [0; 4];
    let got = socket.recv_any(&mut buffer).unwrap();
    assert_eq!((got, &buffer), (Arrival::Message { len: 4, from: address_of(&socket) }, b"hell"));
}

#[test]
fn a_socket_still_hears_of_its_peer_after_its_own_daemon_was_killed() {
    let (mut near, mut far) = connected_pair();
    let socket = watcher(&near);
    pass(&socket, &far.bind(0));
    near.kill();
    far.kill();
    near.launch();
    assert_eq!(change(&socket, &far), Down);
    far.launch();
    assert_eq!(change(&socket, &far), Up);
}

#[test]
fn plain_mode_hears_of_every_change() {
    let (near, mut far) = connected_pair();
    let ((plain, _), other) = (Plain::bind(&near, json!({})), far.bind(0));
    let address = far.address();
    let told = |change| json!({"reply": "peer", "address": address, "change": change});
    assert_eq!(plain.call(json!({"op": "set_options", "peer_notices": true}))["reply"], "done");
    plain.send(WAIT, b"hello", address_of(&other));
    assert_eq!(plain.call(json!({"op": "flush"}))["reply"], "done");
    far.kill();
    assert_eq!(plain.reply(), told("down"));
    wipe(&far);
    far.launch();
    let replies = [plain.reply(), plain.reply()];
    assert!(replies.contains(&told("up")) && replies.contains(&told("lost_state")), "{replies:?}");
}
