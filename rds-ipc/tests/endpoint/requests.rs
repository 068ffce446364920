//! A request that the daemon takes from the mailbox and never answers.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rds_ipc::control::{Frame, Reply, Request};
use rds_ipc::shm::{DaemonPage, signal};

use crate::Rig;

/// That is what the first release does with a socket that it has taken over from a later one.
#[test]
fn an_ignored_request_is_withdrawn_and_goes_to_the_daemons_socket() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("old.sock");
    let listener = UnixListener::bind(&path).unwrap();
    listener.set_nonblocking(true).unwrap();
    let (rig, name) = (Rig::bound(Some(path)), fastrand::u64(..));
    let [descriptor, doorbell] = [(); 2].map(|()| UnixDatagram::unbound().unwrap());
    rustix::net::bind(&doorbell, &signal::doorbell_address(name).unwrap()).unwrap();
    rig.daemon.doorbell.store(name, SeqCst);
    rig.daemon.features.store(DaemonPage::MAILBOX, SeqCst);

    thread::scope(|scope| {
        let call =
            scope.spawn(|| rig.endpoint.call(descriptor.as_fd(), &Request::Cancel { to: None }));
        let mut client = loop {
            assert!(!call.is_finished(), "it gave up");
            rig.client.attention.store(0, SeqCst);
            match listener.accept() {
                Ok((client, _)) => break client,
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        };
        assert_eq!(rig.client.request.read(), None);
        assert!(client.read(&mut [0; 100]).unwrap() > 0);
        let mut reply = Vec::new();
        Frame::encode_json(&Reply::Done, &mut reply);
        client.write_all(&reply).unwrap();
        assert_eq!(call.join().unwrap().unwrap(), Reply::Done);
    });
}
