//! A state folder, or a file in it, that is deleted or replaced under a running daemon.

use std::fs;
use std::path::Path;

use rds_tests::Daemon;

use super::support::*;

const COMPLAINT: &str = "was deleted or replaced";

/// Waits for the error, and asserts that it names the folder and says what to do.
#[track_caller]
fn complaint(daemon: &Daemon) -> String {
    wait_for_log(daemon, COMPLAINT);
    let line = daemon.log().lines().find(|line| line.contains(COMPLAINT)).unwrap().to_owned();
    for part in ["ERROR", state_folder(daemon).to_str().unwrap(), "restart rdsd"] {
        assert!(line.contains(part), "no {part:?} in: {line}");
    }
    line
}

#[test]
fn a_deleted_or_replaced_folder_is_named_and_short_messages_go_on() {
    for replaced in [false, true] {
        let (peer, daemon) = Daemon::pair();
        let (sender, reader) = (peer.bind(0), daemon.bind(0));
        expect_no_more(&sender, &reader);
        let ring = state_files(&daemon, "rx").remove(0);
        fs::remove_dir_all(state_folder(&daemon)).unwrap();
        if replaced {
            fs::create_dir(state_folder(&daemon)).unwrap();
        }
        let line = complaint(&daemon);
        assert!(!line.contains(" in the state folder"), "{line}");
        let info = daemon.info();
        assert!(line.ends_with(info["daemon"]["problem"].as_str().unwrap()), "{info}");
        expect_no_more(&sender, &reader);

        send_all(&sender, name(&reader), 0..1, 20_000);
        wait_for_log(&daemon, &format!("cannot grow {}: No such file", ring.display()));
        assert_eq!(daemon.log().matches(COMPLAINT).count(), 1, "each sweep repeats the error");
    }
}

#[test]
fn a_deleted_or_replaced_file_of_any_kind_is_named() {
    let delete: fn(&Path) = |file| fs::remove_file(file).unwrap();
    let replace: fn(&Path) = |file| {
        fs::write(file.with_extension("new"), "").unwrap();
        fs::rename(file.with_extension("new"), file).unwrap();
    };
    let kinds = ["journal", "congestion", "tx", "rx", "rds", "log"];
    let cases = kinds.into_iter().flat_map(|kind| [(kind, delete), (kind, replace)]);
    // All are spoilt first, so that the daemons' sweeps are waited for together.
    let spoilt = cases.map(|(kind, spoil)| {
        let daemon = Daemon::start();
        let socket = daemon.bind(0);
        expect_no_more(&socket, &socket);
        let file = state_files(&daemon, kind).remove(0);
        spoil(&file);
        (daemon, socket, file)
    });
    for (daemon, _socket, file) in spoilt.collect::<Vec<_>>() {
        let (line, name) = (complaint(&daemon), file.file_name().unwrap().to_str().unwrap());
        assert!(line.contains(&format!("{name} in the state folder")), "{line}");
    }
}

#[test]
fn a_file_in_the_place_of_a_queue_is_left_as_it_is() {
    let (peer, daemon) = Daemon::pair();
    let (sender, reader) = (peer.bind(0), daemon.bind(0));
    let ring = state_files(&daemon, "rx").remove(0);
    fs::remove_file(&ring).unwrap();
    fs::write(&ring, "a stranger").unwrap();
    send_all(&sender, name(&reader), 0..1, 20_000);
    wait_for_log(&daemon, &format!("cannot grow {}: another file has its name", ring.display()));
    assert_eq!(fs::read(&ring).unwrap(), b"a stranger");
}

#[test]
fn files_that_the_daemon_deletes_or_replaces_itself_are_no_loss() {
    let (daemon, mut peer) = Daemon::pair();
    let (sender, reader) = (daemon.bind(0), peer.bind(0));
    expect_no_more(&sender, &reader);
    drop(daemon.bind(0));
    move_the_log(&daemon, &mut daemon.control(), &mut peer, (&sender, &reader));

    // Files are checked in the order of their numbers, so a false alarm would come first.
    let _newest = daemon.bind(0);
    let file = state_files(&daemon, "tx").pop().unwrap();
    fs::remove_file(&file).unwrap();
    assert!(complaint(&daemon).contains(file.file_name().unwrap().to_str().unwrap()));
}
