//! What the tests of sockets and tools share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fs, io};

use rds_client::control::Report;
use rds_client::{Arrival, MAX_MESSAGE, Notice, RdsSocket, SendError};
use rds_tests::{Daemon, Netns, wait_for};

/// Both sides of the sizes at which a record, page, write or ring changes.
pub const SIZES: [usize; 16] = [
    0,
    1,
    7,
    8,
    9,
    31,
    32,
    33,
    4095,
    4096,
    4097,
    65_535,
    65_536,
    262_145,
    MAX_MESSAGE - 1,
    MAX_MESSAGE,
];

/// Bytes that differ with the length and the seed.
pub fn bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed << 32 | len as u64).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn address_of(socket: &RdsSocket) -> SocketAddr {
    socket.local_addr().unwrap()
}

#[track_caller]
pub fn receive(socket: &RdsSocket) -> Vec<u8> {
    socket.recv_with(|message, _| message.to_vec()).unwrap()
}

#[track_caller]
pub fn notice(socket: &RdsSocket) -> Notice {
    match socket.recv_any(&mut []).unwrap() {
        Arrival::Notice(notice) => notice,
        other => panic!("{other:?} is not a notice"),
    }
}

/// Asserts that neither a message nor a notice is waiting.
#[track_caller]
pub fn expect_nothing(socket: &RdsSocket) {
    let got = socket.try_recv_any(&mut []).map_err(|error| error.kind());
    assert_eq!(got, Err(io::ErrorKind::WouldBlock));
}

pub fn state_folder(daemon: &Daemon) -> PathBuf {
    rds_client::ipc::path::state_folder(&daemon.socket())
}

/// The state files with this extension, oldest first.
pub fn state_files(daemon: &Daemon, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(state_folder(daemon)).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = all.filter(|f| f.extension().is_some_and(|e| e == extension)).collect();
    files.sort_by_key(|file| (file.as_os_str().len(), file.clone()));
    files
}

/// Removes the state folder of a daemon that is not running.
pub fn wipe(daemon: &Daemon) {
    fs::remove_dir_all(state_folder(daemon)).unwrap();
}

#[track_caller]
pub fn report(daemon: &Daemon) -> Report {
    daemon.control().report().unwrap()
}

pub fn send_error(error: &io::Error) -> Option<SendError> {
    error.get_ref()?.downcast_ref().copied()
}

/// Sends messages of 1 KiB, numbered from 0, until one is refused for this cause. Gives how many went.
#[track_caller]
pub fn fill(mut send: impl FnMut(&[u8]) -> io::Result<usize>, until: SendError) -> u64 {
    let mut sent = 0;
    wait_for(&format!("a send to fail with {until:?}"), || {
        loop {
            assert!(sent < 100_000, "nothing holds the sender back");
            match send(&bytes(1024, sent)) {
                Ok(_) => sent += 1,
                Err(error) => {
                    assert_eq!(error.kind(), io::ErrorKind::WouldBlock, "{error}");
                    return (send_error(&error) == Some(until)).then_some(sent);
                }
            }
        }
    })
}

/// Receives what [`fill`] sent.
#[track_caller]
pub fn drain(socket: &RdsSocket, count: u64) {
    assert_ne!(count, 0, "nothing was queued");
    for number in 0..count {
        assert!(receive(socket) == bytes(1024, number), "message {number} of {count} is wrong");
    }
}

/// Sends SIGSTOP, and waits until it has taken effect.
pub fn freeze(daemon: &mut Daemon) {
    daemon.freeze();
}

/// The faults that [`inflict`] knows, in the order of their numbers.
pub const FAULTS: [&str; 4] = ["ss -K", "reset", "kill -9", "SIGTERM"];

/// Has a fault strike one of a pair. Returns `false` if it found no connection to break.
#[track_caller]
pub fn inflict(netns: &Netns, daemons: &mut [Daemon; 2], victim: usize, fault: usize) -> bool {
    let (other, daemon) = (daemons[1 - victim].address(), &mut daemons[victim]);
    match fault {
        0 => {
            let from = daemon.address();
            let killed = netns.sh(&format!("ss -HKtn state established src {from} dst {other}"));
            return !killed.is_empty();
        }
        1 if report(daemon).connections.iter().all(|it| it.remote != other) => return false,
        1 => daemon.reset(other),
        2 => {
            daemon.kill();
            daemon.launch();
        }
        _ => daemon.restart(),
    }
    true
}
