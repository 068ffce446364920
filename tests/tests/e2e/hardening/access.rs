//! Who gets in, and what they can touch.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::Relaxed;

use rds_client::control::{Channel, RefusalCode, Request};
use rds_client::ipc::shm::{Access, DaemonPage, LAYOUT, Mapping, signal};
use rds_client::{ControlError, RdsSocket};
use rds_tests::peer::Peer;
use rds_tests::{Daemon, address, address_pair};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::support::*;

const STRANGER: u32 = 61_001;
const SERVICE: u32 = 61_002;

#[track_caller]
fn refusal<T>(result: Result<T, ControlError>) -> Option<RefusalCode> {
    match result {
        Ok(_) => None,
        Err(ControlError::Refused(refusal)) => Some(refusal.code),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_peer_outside_peers_allow_leaves_no_state_and_gets_no_messages() {
    let ((own, friend), outsider) = (address_pair(), address());
    let daemon = Daemon::builder().listen(own).set("peers.allow", friend).start();
    let socket = daemon.bind(4000);

    assert!(Peer::dial(outsider, own).frame().is_none());
    let refused = socket.send_to(b"secret", (outsider, 4000)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::HostUnreachable);
    let report = report(&daemon);
    assert_eq!((report.counters["conn_refused"], report.connections.len()), (1, 0));
    assert!(report.listeners[0].last_failure.as_ref().unwrap().detail.contains("peers.allow"));
    assert!(state_files(&daemon, "log").is_empty());

    let friend = Daemon::builder().listen(friend).start();
    expect_no_more(&friend.bind(0), &socket);
}

#[test]
fn the_sockets_group_and_mode_decide_who_may_use_the_daemon() {
    if !is_root("acting as other users") {
        return;
    }
    let open = Daemon::start();
    as_user(&open, STRANGER, STRANGER, || try_bind(&open)).unwrap();

    let closed = Daemon::builder().set("socket.mode", "0660").set("socket.group", SERVICE).start();
    let member = as_user(&closed, STRANGER, SERVICE, || try_bind(&closed)).unwrap();
    assert_eq!(report(&closed).sockets[0].uid, STRANGER);
    expect_no_more(&member, &member);
    let refused = as_user(&closed, STRANGER, STRANGER, || try_bind(&closed)).unwrap_err();
    assert!(refused.to_string().contains("Permission denied"), "{refused}");
}

#[test]
fn resets_and_changes_need_root_or_the_daemons_user() {
    if !is_root("acting as other users") {
        return;
    }
    let (user, group) = (format!("--reuid={SERVICE}"), format!("--regid={SERVICE}"));
    // The capability only lets it find its own program in a private build folder.
    let search = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"];
    let options = Daemon::builder().wrapper(&["setpriv", &user, &group, "--clear-groups"]);
    let mut daemon = options.wrapper(&search).stopped();
    std::os::unix::fs::chown(daemon.folder(), Some(SERVICE), None).unwrap();
    daemon.launch();

    for (uid, answer) in [(0, None), (SERVICE, None), (STRANGER, Some(RefusalCode::NotPermitted))] {
        // The daemon's group is no privilege.
        let mut control = as_user(&daemon, uid, SERVICE, || daemon.control());
        assert_eq!(refusal(control.reset(daemon.address(), None, None)), answer, "user {uid}");
        assert_eq!(refusal(control.set(&["socket.linger=5s".into()])), answer, "user {uid}");
        assert_eq!(refusal(control.reload()), answer, "user {uid}");
        assert_eq!(refusal(control.report()), None, "user {uid}");
    }
}

#[test]
fn a_client_can_neither_read_anothers_messages_nor_use_its_port() {
    if !is_root("acting as other users") {
        return;
    }
    let daemon = Daemon::start();
    let (victim, witness) = (Raw::bind(&daemon), daemon.bind(0));
    witness.send_to(b"the secret", victim.name()).unwrap();
    witness.flush().unwrap();
    let files = ["rx", "tx", "log"].map(|extension| state_files(&daemon, extension).remove(0));
    let descriptor = state_files(&daemon, "rds").remove(0);

    let own = as_user(&daemon, STRANGER, STRANGER, || {
        for file in &files {
            assert_eq!(File::open(file).unwrap_err().kind(), ErrorKind::PermissionDenied);
        }
        let taken = RdsSocket::bind_at(daemon.socket(), victim.name()).unwrap_err();
        assert_eq!(taken.kind(), ErrorKind::AddrInUse);
        let report = daemon.control().report_with_queues().unwrap();
        assert!(!serde_json::to_string(&report).unwrap().contains("secret"));

        let (forged, mut channel) =
            (UnixDatagram::unbound().unwrap(), Channel::connect(&daemon.socket()).unwrap());
        for request in [Request::Attach { layout: LAYOUT }, Request::Cancel { to: None }] {
            let shown = channel.call(&request, Some(forged.as_fd()));
            assert_eq!(refusal(shown), Some(RefusalCode::UnknownSocket));
            assert_eq!(refusal(channel.call(&request, None)), Some(RefusalCode::Invalid));
        }
        let bell = signal::doorbell_address(victim.endpoint.daemon_page().doorbell().load(Relaxed));
        let rung = rustix::net::sendto(&forged, &[], SendFlags::empty(), &bell.unwrap());
        assert_eq!(rung, Err(Errno::PERM));
        assert_eq!(
            forged.send_to(&[], descriptor).unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );

        // Its own address is in a file that it cannot change, as are the congestion maps.
        let own = Raw::bind(&daemon);
        for mut file in &own.files[1..] {
            assert!(file.write_all(b"x").is_err() && file.set_len(0).is_err());
            assert!(Mapping::<DaemonPage>::new(file.as_fd(), Access::Write).is_err());
            let again = format!("/proc/self/fd/{}", file.as_raw_fd());
            assert!(File::options().write(true).open(again).is_err());
        }
        own
    });
    own.try_send(name(&witness), b"hello").unwrap();
    let source: SocketAddr = witness.recv_from(&mut []).unwrap().1;
    assert_eq!(source, own.name());
}
