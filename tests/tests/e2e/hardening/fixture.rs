//! A state folder of layout version 1, which every later release must take over.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rds_client::ipc::{Blocking, Endpoint, Received};
use rds_tests::{Daemon, Netns, run, scale, source, wait_until};

use super::support::*;

const ARCHIVE: &str = "tests/fixtures/state-v1.tar.gz";
const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(127, 0, 0, 1)), IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2))];
const LEN: usize = 3000;

fn stopped_daemons(netns: &Netns) -> [Daemon; 2] {
    ADDRESSES.map(|address| Daemon::builder().netns(netns).listen(address).stopped())
}

/// Kills two daemons with messages 0 to 3 read, 4 to 7 unread, 8 to 11 in the log behind a
/// tombstone, and 12 to 15 in the send ring, and packs their folders.
fn make(netns: &Netns) {
    let [mut a, mut b] = stopped_daemons(netns);
    a.launch();
    b.launch();
    let (sender, reader) = (a.bind(4000), b.bind(4001));
    sender.set_send_buffer_size(2 * MIB).unwrap();
    send_all(&sender, name(&reader), 0..8, LEN);
    sender.flush().unwrap();
    expect_all(&reader, 0..4, LEN);
    b.kill();
    let cancelled = (b.address(), 9).into();
    send_all(&sender, name(&reader), 8..10, LEN);
    send_all(&sender, cancelled, 0..1, LEN);
    send_all(&sender, name(&reader), 10..12, LEN);
    wait_for_count(&a, "send_messages", 13);
    sender.cancel(cancelled).unwrap();
    a.kill();
    send_all(&sender, name(&reader), 12..16, LEN);

    let staging = tempfile::tempdir().unwrap();
    for daemon in [&a, &b] {
        let copy = staging.path().join(daemon.address().to_string());
        run(Command::new("cp").arg("-r").arg(state_folder(daemon)).arg(copy));
    }
    let plain = ["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--exclude=*.rds"];
    let mut tar = Command::new("tar");
    run(tar.args(plain).arg("-Sczf").arg(source(ARCHIVE)).arg("-C").arg(staging.path()).arg("."));
}

/// Unpacks a daemon's folder, and plays the application of its one socket.
fn unpack(daemon: &Daemon) -> Raw {
    let (folder, member) = (state_folder(daemon), format!("./{}", daemon.address()));
    fs::create_dir(&folder).unwrap();
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=2", "--no-same-owner", "-xzf"]).arg(source(ARCHIVE));
    run(tar.arg("-C").arg(&folder).arg(member));

    let paths = ["tx", "rx", "congestion"].map(|kind| state_files(daemon, kind).remove(0));
    let fd = UnixDatagram::bind(paths[0].with_extension("rds")).unwrap().into();
    let files = paths.map(|path| File::options().read(true).write(true).open(path).unwrap());
    let files = files.map(OwnedFd::from);
    let endpoint = Endpoint::from_new_files(&files, None).unwrap();
    Raw { endpoint, fd, files: files.map(File::from) }
}

#[test]
fn version_1_state_is_taken_over() {
    let Some(netns) = Netns::new() else { return };
    if scale("RDS_MAKE_FIXTURE", 0) == 1 {
        make(&netns);
    }
    let [mut a, mut b] = stopped_daemons(&netns);
    let (sender, reader) = (unpack(&a), unpack(&b));
    b.launch();
    a.launch();
    let socket = &report(&a).sockets[0];
    assert_eq!((socket.bound, socket.send_buffer), (Some((a.address(), 4000).into()), 2 << 20));

    sender.try_send(reader.name(), &message(16, LEN)).unwrap();
    wait_until("everything to be acknowledged", || sender.endpoint.is_flushed());
    let take = |item: Received<'_>| match item {
        Received::Message(got) => (got.source(), got.payload.to_vec()),
        other => panic!("{other:?}"),
    };
    let next = || reader.endpoint.receive(&reader.fd, Blocking::No, false, take).ok();
    let expected = (4..17).map(|number| (sender.name(), message(number, LEN)));
    assert!(std::iter::from_fn(next).eq(expected));
    for name in ["state_set_aside", "sockets_cut_off", "recv_drop_no_sock"] {
        assert_eq!([counter(&a, name), counter(&b, name)], [0, 0], "{name}");
    }
}
