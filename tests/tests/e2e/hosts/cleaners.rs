//! Files that are cleaned away under a running daemon. `hardening/deletions.rs` has the state folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::process::Command;

use rds_tests::{Daemon, run};

use super::support::*;
use crate::support::{address_of, receive};

#[test]
fn a_deleted_socket_is_made_again_with_its_mode() {
    let mut daemon = Daemon::builder().set("socket.mode", "0640").start();
    let socket = daemon.bind(0);
    fs::remove_file(daemon.socket()).unwrap();
    socket.set_recv_buffer_size(50_000).unwrap();
    wait_for_log(&daemon, "was deleted, and has been made again");
    assert_eq!(daemon.socket().metadata().unwrap().mode() & 0o777, 0o640);
    daemon.bind(0).send_to(b"new", address_of(&socket)).unwrap();
    assert_eq!(receive(&socket), b"new");
    daemon.stop();
    assert!(!daemon.socket().exists());
}

#[test]
fn a_socket_in_its_place_is_named_and_left_alone() {
    let mut daemon = Daemon::start();
    let _other = UnixListener::bind(daemon.folder().join("other")).unwrap();
    fs::rename(daemon.folder().join("other"), daemon.socket()).unwrap();
    wait_for_log(&daemon, "rdsd.sock is gone: another file has its name");
    daemon.stop();
    assert!(daemon.socket().exists());
}

#[test]
fn a_logout_is_named_and_open_sockets_go_on() {
    let daemon = Daemon::start();
    let socket = daemon.bind(0);
    socket.send_to(b"before", address_of(&socket)).unwrap();
    assert_eq!(receive(&socket), b"before");
    // Moved in one step, as the daemon would make its socket again in a folder that is half removed.
    let bin = tempfile::tempdir_in(daemon.folder().parent().unwrap()).unwrap();
    fs::rename(daemon.folder(), bin.path().join("folder")).unwrap();
    drop(bin);
    wait_for_log(&daemon, "new clients cannot reach rdsd");
    wait_for_log(&daemon, "loginctl enable-linger");
    socket.send_to(b"after", address_of(&socket)).unwrap();
    assert_eq!(receive(&socket), b"after");

    // At the next login, rds-info can say what has happened.
    fs::create_dir(daemon.folder()).unwrap();
    wait_for_log(&daemon, "has been made again");
    assert_contains(daemon.info()["daemon"]["problem"].as_str().unwrap(), "was deleted");
}

#[test]
fn systemd_tmpfiles_passes_over_the_state_folder() {
    if !is_installed("systemd-tmpfiles") {
        return;
    }
    let (daemon, rules) = (Daemon::start(), tempfile::NamedTempFile::new().unwrap());
    let _socket = daemon.bind(0);
    let files = || fs::read_dir(state_folder(&daemon)).unwrap().count();
    let before = files();
    fs::write(&rules, format!("e {} - - - 0\n", daemon.folder().display())).unwrap();
    run(Command::new("systemd-tmpfiles").arg("--clean").arg(rules.path()));
    assert!(!daemon.config_path().exists(), "nothing was cleaned");
    assert_eq!(files(), before);
}
