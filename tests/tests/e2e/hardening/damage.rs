//! State that is damaged, or from a newer release.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use rds_client::RdsSocket;
use rds_client::ipc::shm::DaemonPage;
use rds_tests::{Daemon, Signal};

use super::support::*;

/// Every file has its layout version here, after its magic number.
const LAYOUT_AT: u64 = 8;

fn open(file: &Path) -> File {
    File::options().write(true).open(file).unwrap()
}

fn overwrite(file: &Path, at: u64, word: u64) {
    open(file).write_all_at(&word.to_ne_bytes(), at).unwrap();
}

fn aside_folder(daemon: &Daemon) -> PathBuf {
    let mut all = fs::read_dir(daemon.folder()).unwrap().map(|entry| entry.unwrap().path());
    all.find(|path| path.to_string_lossy().contains(".aside-")).expect("nothing was set aside")
}

/// A dead daemon with messages for a stopped peer, and two more sockets with one unread message.
struct Scene {
    daemon: Daemon,
    peer: Daemon,
    /// It has the first files of a socket, and the first log.
    sender: RdsSocket,
    neighbours: [RdsSocket; 2],
}

impl Scene {
    fn new() -> Self {
        let (mut daemon, mut peer) = Daemon::pair();
        peer.stop();
        let (sender, neighbours) = (daemon.bind(0), [daemon.bind(0), daemon.bind(0)]);
        send_all(&sender, (peer.address(), 4000).into(), 0..3, 100);
        wait_for_count(&daemon, "send_messages", 3);
        send_all(&neighbours[0], name(&neighbours[1]), 0..1, 100);
        neighbours[0].flush().unwrap();
        daemon.kill();
        Self { daemon, peer, sender, neighbours }
    }

    fn file(&self, extension: &str) -> PathBuf {
        state_files(&self.daemon, extension).remove(0)
    }

    /// Starts the daemon, and asserts that it says why it has set `file` aside.
    #[track_caller]
    fn sets_aside(&mut self, file: &Path, why: &str) {
        self.daemon.launch();
        wait_for_log(&self.daemon, why);
        let (aside, name) = (aside_folder(&self.daemon), file.file_name().unwrap());
        let log = self.daemon.log();
        let line = log.lines().find(|line| line.contains(why)).unwrap();
        assert!(
            line.contains(name.to_str().unwrap()) && line.contains(aside.to_str().unwrap()),
            "{line}"
        );
        assert!(aside.join(name).exists() || why.contains("missing"));
        assert!(counter(&self.daemon, "state_set_aside") > 0);

        self.peer.launch();
        expect_no_more(&self.daemon.bind(0), &self.peer.bind(0));
    }

    #[track_caller]
    fn neighbours_are_unharmed(&self) {
        expect_all(&self.neighbours[1], 0..1, 100);
        expect_no_more(&self.neighbours[0], &self.neighbours[1]);
    }

    #[track_caller]
    fn sender_is_told(&self) {
        assert_eq!(self.sender.recv(&mut []).unwrap_err().kind(), ErrorKind::ConnectionAborted);
        let refused = self.sender.send_to(b"", (self.peer.address(), 4000)).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionAborted);
    }
}

type Spoil = fn(&Path);

#[test]
fn a_folder_from_a_newer_release_is_set_aside_untouched() {
    let mut scene = Scene::new();
    let files = ["journal", "congestion", "tx", "rx", "log"].map(|e| state_files(&scene.daemon, e));
    assert!(files.iter().all(|kind| !kind.is_empty()), "{files:?}");
    let files = files.concat();
    files.iter().for_each(|file| overwrite(file, LAYOUT_AT, 2));
    let before: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
    scene.sets_aside(&files[0], "it has layout version 2, and this release knows 1");
    assert_eq!(counter(&scene.daemon, "sockets_recovered"), 0);
    for (file, before) in files.iter().zip(before) {
        let kept = aside_folder(&scene.daemon).join(file.file_name().unwrap());
        assert!(fs::read(kept).unwrap() == before, "{} was changed", file.display());
    }
}

#[test]
fn a_damaged_journal_sets_everything_aside_and_applications_are_told() {
    let cases: [(&str, Spoil, &str); 7] = [
        ("journal", |file| overwrite(file, 0, 1), "its magic number is wrong"),
        ("journal", |file| overwrite(file, 16, u64::MAX), "its next number makes no sense"),
        ("journal", |file| overwrite(file, 40, u64::MAX), "its count is too large"),
        ("journal", |file| overwrite(file, 40, 10_000), "an entry makes no sense"),
        ("journal", |file| open(file).set_len(4096).unwrap(), "it has 4096 bytes"),
        ("journal", |file| fs::remove_file(file).unwrap(), "it is missing"),
        ("congestion", |file| overwrite(file, 0, 1), "its magic number is wrong"),
    ];
    for (extension, spoil, why) in cases {
        let mut scene = Scene::new();
        let file = scene.file(extension);
        spoil(&file);
        scene.sets_aside(&file, why);
        scene.sender_is_told();
    }
}

#[test]
fn a_damaged_log_costs_only_the_sockets_that_had_messages_in_it() {
    let cases: [(Spoil, &str); 6] = [
        (|file| open(file).set_len(0).unwrap(), "its magic number is wrong"),
        (|file| overwrite(file, LAYOUT_AT, 2), "layout version 2"),
        (|file| open(file).set_len(4096).unwrap(), "it has 4096 bytes"),
        (|file| overwrite(file, 24, 0), "its addresses make no sense"),
        (|file| overwrite(file, 88, 0), "its sequence numbers make no sense"),
        (|file| overwrite(file, 4096 + 16, 77), "a queued message is malformed"),
    ];
    for (spoil, why) in cases {
        let mut scene = Scene::new();
        let file = scene.file("log");
        spoil(&file);
        scene.sets_aside(&file, why);
        scene.sender_is_told();
        scene.neighbours_are_unharmed();
    }
}

#[test]
fn a_damaged_socket_costs_only_itself() {
    let cases = [
        (offset_of!(DaemonPage, receive_head), 9 << 32, "it is shorter than its queue"),
        (offset_of!(DaemonPage, receive_buffer), 0, "its buffer sizes make no sense"),
    ];
    for (at, word, why) in cases {
        let mut scene = Scene::new();
        let file = scene.file("rx");
        overwrite(&file, at as u64, word);
        scene.sets_aside(&file, why);
        scene.sender_is_told();
        scene.neighbours_are_unharmed();
    }
    for extension in ["tx", "rds"] {
        let mut scene = Scene::new();
        fs::remove_file(scene.file(extension)).unwrap();
        scene.daemon.launch();
        wait_for_log(&scene.daemon, "cut a socket off");
        scene.sender_is_told();
        scene.neighbours_are_unharmed();
    }
}

#[test]
fn litter_in_the_folder_is_not_damage() {
    let mut scene = Scene::new();
    for litter in ["draft", "notes.txt", "99.tx", "01.log", "18446744073709551615.log"] {
        fs::write(state_folder(&scene.daemon).join(litter), "litter").unwrap();
    }
    scene.daemon.launch();
    scene.neighbours_are_unharmed();
    expect_no_more(&scene.daemon.bind(0), &scene.sender);
    assert_eq!(counter(&scene.daemon, "state_set_aside"), 0);
}

/// Blank pages in place of these files would mean wrong bytes on the wire, or commits that are lost.
#[test]
fn a_file_of_the_daemons_own_that_is_truncated_under_it_ends_it_with_the_files_name() {
    for extension in ["log", "journal", "congestion"] {
        let mut scene = Scene::new();
        scene.daemon.launch();
        let file = scene.file(extension);
        freeze(&mut scene.daemon);
        // A new destination, so that the daemon writes to all three.
        for to in [scene.peer.address(), rds_tests::address()] {
            send_all(&scene.sender, (to, 4000).into(), 3..4, 100);
        }
        open(&file).set_len(0).unwrap();
        scene.daemon.signal(Signal::SIGCONT);
        assert_eq!(scene.daemon.wait().signal(), Some(Signal::SIGBUS as i32));
        let expected = format!("cannot go on: {} was truncated", file.display());
        assert!(scene.daemon.log().contains(&expected), "{}", scene.daemon.log());
        scene.sets_aside(&file, "its magic number is wrong");
    }
}
