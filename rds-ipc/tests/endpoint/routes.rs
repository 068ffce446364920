//! When a send that may not wait asks the daemon about a new destination.

use std::os::unix::net::{UnixDatagram, UnixListener};
use std::time::Duration;

use rds_ipc::shm::Routes;
use rds_ipc::{Blocking, MonotonicClock};

use crate::Rig;

#[test]
fn it_asks_only_near_the_limit_and_leaves_a_silent_daemon_alone_for_a_second() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("silent.sock");
    let silent = UnixListener::bind(&path).unwrap();
    silent.set_nonblocking(true).unwrap();
    let (mut rig, descriptor) = (Rig::bound(Some(path)), UnixDatagram::unbound().unwrap());
    let (served, allowed) = ([[127, 0, 0, 1].into()], ["127.0.0.0/8".parse().unwrap()]);
    let mut asks = |host: u8, near_limit, clock: MonotonicClock| {
        Routes::new(&served, &allowed, near_limit).publish(&rig.table);
        rig.endpoint.set_clock(clock);
        let to = ([127, 0, 0, host], 9).into();
        assert_eq!(rig.endpoint.send(&descriptor, Some(to), &[], Blocking::No), Ok(0));
        silent.accept().is_ok()
    };
    assert!(!asks(2, false, || Duration::from_millis(1000)), "far from the limit");
    assert!(!asks(2, true, || Duration::from_millis(1000)), "a known destination");
    assert!(asks(3, true, || Duration::from_millis(1000)));
    assert!(!asks(4, true, || Duration::from_millis(1999)), "too soon");
    assert!(asks(5, true, || Duration::from_millis(2000)));
}
