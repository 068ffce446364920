//! How each kind of record in the receive ring is shown.

use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{DaemonPage, Head, QueueFile, address};
use rds_ipc::{Blocking, Endpoint, Item, OptionError, Received};
use zerocopy::IntoBytes;

/// An endpoint that has one empty record of each kind to read, from 99 and then 6 down to 0.
fn with_every_kind() -> (Endpoint, UnixDatagram) {
    let (endpoint, daemon) = crate::endpoint();
    for kind in [99, 6, 5, 4, 3, 2, 1, 0] {
        let address = address::to_bytes([10, 0, 0, 2].into());
        let prefix = Incoming { port: 7.into(), kind: kind.into(), address, time: 0.into() };
        let (head, len) = (Head(daemon.receive_head.load(SeqCst)), size_of::<Incoming>());
        let mut space = daemon.ring().reserve(head, 0, len, |_| true).unwrap();
        space.body().copy_from_slice(prefix.as_bytes());
        daemon.receive_head.store(space.finish(len).0, SeqCst);
    }
    (endpoint, UnixDatagram::unbound().unwrap())
}

#[test]
fn each_notice_has_its_cause_and_an_unknown_kind_is_skipped() {
    let (endpoint, descriptor) = with_every_kind();
    let describe = |item: Item<'_>| match item {
        Item::Message(message) => format!("a message from {}", message.source()),
        Item::Notice(notice) => notice.to_string(),
        other => panic!("{other:?}"),
    };
    let next = || endpoint.receive_item(&descriptor, Blocking::No, false, describe).ok();
    let wanted = [
        "10.0.0.2 has lost its state",
        "10.0.0.2 is up again",
        "10.0.0.2 is down",
        "a message to 10.0.0.2:7 expired, and may have arrived",
        "a message to 10.0.0.2:7 expired",
        "no socket is bound to 10.0.0.2:7",
        "a message from 10.0.0.2:7",
    ];
    assert_eq!(std::iter::from_fn(next).collect::<Vec<_>>(), wanted);
}

#[test]
fn the_older_receive_skips_peer_notices_and_shows_expiry_as_undelivered() {
    let (endpoint, descriptor) = with_every_kind();
    let undelivered = |item: Received<'_>| match item {
        Received::Undelivered(to) => Some(to),
        _ => None,
    };
    let next = || endpoint.receive(&descriptor, Blocking::No, false, undelivered).ok();
    let to = Some(SocketAddr::from(([10, 0, 0, 2], 7)));
    assert_eq!(std::iter::from_fn(next).collect::<Vec<_>>(), [to, to, to, None]);
}

#[test]
fn peer_notices_need_a_daemon_that_has_them() {
    let (endpoint, daemon) = crate::endpoint();
    daemon.features.store(DaemonPage::EXPIRY, SeqCst);
    assert_eq!(endpoint.set_peer_notices(true), Err(OptionError::Unsupported("peer notices")));
    assert!(!endpoint.peer_notices());
    daemon.features.store(DaemonPage::PEER_NOTICES, SeqCst);
    endpoint.set_peer_notices(true).unwrap();
    assert_eq!(endpoint.options().watch_peers.load(SeqCst), 1);
}
