//! Running out of descriptors or state space.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use nix::sys::statvfs::statvfs;
use rds_client::RdsSocket;
use rds_client::control::ConnectionState;
use rds_tests::{
    Daemon, DaemonBuilder, Signal, Traffic, address, address_pair, run, skip, wait_for, wait_until,
};

use super::support::*;

#[test]
fn a_daemon_without_descriptors_says_so_keeps_its_streams_and_recovers() {
    let (daemon, peer) = pair(Daemon::builder().wrapper(&["prlimit", "--nofile=64:64"]));
    let (traffic, waiting) = (Traffic::start(&peer, &daemon), daemon.bind(0));
    traffic.flows();

    let mut sockets = Vec::new();
    let refused = loop {
        match try_bind(&daemon) {
            Ok(socket) => sockets.push(socket),
            Err(error) => break error,
        }
    };
    assert!(refused.to_string().contains("Too many open files"), "{refused}");
    let clients: Vec<_> = (0..20).map(|_| daemon.control()).collect();
    let refused = daemon.control().report().unwrap_err();
    assert!(refused.to_string().contains("Too many open files"), "{refused}");
    wait_for_log(&daemon, "Too many open files");

    // Queues grow without descriptors, and a new peer waits its turn.
    let (large, newcomer) = (peer.bind(0), Daemon::start());
    send_all(&large, name(&waiting), 0..1, MIB);
    expect_all(&waiting, 0..1, MIB);
    let sender = newcomer.bind(0);
    send_all(&sender, name(&waiting), 0..10, 100);
    traffic.flows();

    drop((sockets, clients));
    expect_all(&waiting, 0..10, 100);
    wait_for("a socket", || try_bind(&daemon).ok());
    traffic.finish();
}

/// Idle clients that take every descriptor that the daemon has free.
fn take_descriptors(daemon: &Daemon) -> Vec<rds_client::Daemon> {
    let served = || {
        let mut client = daemon.control();
        client.report().is_ok().then_some(client)
    };
    let clients = std::iter::from_fn(served).collect();
    wait_for_log(daemon, "Too many open files");
    clients
}

#[test]
fn a_log_moves_and_its_link_returns_without_descriptors() {
    reset_without_descriptors(Daemon::builder());
}

#[test]
fn a_log_moves_without_descriptors_on_an_old_kernel() {
    old_kernel().into_iter().for_each(reset_without_descriptors);
}

fn reset_without_descriptors(options: DaemonBuilder) {
    let options = options.wrapper(&["prlimit", "--nofile=64:64"]).set("heartbeat.timeout", "1h");
    let (lower, higher) = address_pair();
    // The lower address dials, and the higher accepts.
    for (own, other) in [(lower, higher), (higher, lower)] {
        let daemon = options.clone().listen(own).start();
        let mut peer = Daemon::builder().listen(other).start();
        let (sender, reader, mut control) = (daemon.bind(0), peer.bind(0), daemon.control());
        expect_no_more(&sender, &reader);
        let _idle = take_descriptors(&daemon);

        move_the_log(&daemon, &mut control, &mut peer, (&sender, &reader));

        // Clients get the chance to take the descriptor of a link that has closed.
        peer.kill();
        wait_until("the drop", || {
            control.report().unwrap().connections[0].state == ConnectionState::Down
        });
        let _more = take_descriptors(&daemon);
        peer.launch();
        expect_no_more(&sender, &reader);
    }
}

/// A small file system in place of a daemon's folder.
struct Small(PathBuf);

impl Small {
    fn under(daemon: &Daemon) -> Self {
        run(Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=24m", "tmpfs"])
            .arg(daemon.folder()));
        fs::write(daemon.config_path(), "").unwrap();
        Self(daemon.folder().into())
    }

    /// Takes every page that is free.
    fn fill(&self) {
        let file = File::options().create(true).append(true).open(self.0.join("filler"));
        let (mut file, page) = (file.unwrap(), [1; 4096]);
        while file.write_all(&page).is_ok() {}
    }

    fn free(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for Small {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn a_full_state_folder_refuses_by_name_loses_nothing_and_recovers() {
    fill_the_state_folder(Daemon::builder());
}

#[test]
fn a_full_state_folder_does_the_same_on_an_old_kernel() {
    old_kernel().into_iter().for_each(fill_the_state_folder);
}

/// Before Linux 5.14, `madvise` does not know the advice that reserves pages.
fn old_kernel() -> Option<DaemonBuilder> {
    if Command::new("strace").arg("-V").output().is_err() {
        skip("strace is not installed");
        return None;
    }
    let strace = ["strace", "-D", "--trace=madvise", "--inject=madvise:error=EINVAL"];
    Some(Daemon::builder().wrapper(&strace))
}

fn fill_the_state_folder(options: DaemonBuilder) {
    if !is_root("mounting a file system") {
        return;
    }
    let (lower, higher) = address_pair();
    let (mut daemon, peer) =
        (options.listen(lower).stopped(), Daemon::builder().listen(higher).start());
    let small = Small::under(&daemon);
    daemon.launch();
    let (socket, wanderer, remote) = (daemon.bind(0), daemon.bind(0), peer.bind(0));
    socket.set_recv_buffer_size(16 * MIB).unwrap();
    remote.set_send_buffer_size(16 * MIB).unwrap();
    for _ in 0..8 {
        wanderer.send_to(b"", (address(), 9)).unwrap();
    }
    expect_no_more(&socket, &remote);
    wait_for_count(&daemon, "send_messages", 9);

    small.fill();
    let refused = try_bind(&daemon).unwrap_err();
    assert!(refused.to_string().contains("No space left on device"), "{refused}");
    let (large, ninth) = (message(0, MIB), (address(), 9).into());
    assert_eq!(
        socket.try_send_to(&large, name(&remote)).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    assert_eq!(wanderer.try_send_to(b"", ninth).unwrap_err().kind(), ErrorKind::WouldBlock);
    expect_no_more(&socket, &remote);
    expect_no_more(&remote, &socket);

    send_all(&remote, name(&socket), 0..6, MIB);
    wait_until("the pause", || counter(&daemon, "recv_pauses") > 0);
    wait_for_log(&daemon, "is full");
    daemon.kill();
    small.fill();
    daemon.launch();
    wait_for_log(&daemon, "is full");

    small.free();
    expect_all(&socket, 0..6, MIB);
    send_all(&socket, name(&remote), 0..1, MIB);
    expect_all(&remote, 0..1, MIB);
    wanderer.send_to(b"", ninth).unwrap();
    wait_for_log(&daemon, "has room again");
    expect_no_more(&remote, &daemon.bind(0));
    assert_eq!(counter(&daemon, "sockets_cut_off"), 0);
}

#[test]
fn a_state_folder_that_send_rings_have_filled_still_drains() {
    if !is_root("mounting a file system") {
        return;
    }
    let mut daemon = Daemon::builder().stopped();
    let small = Small::under(&daemon);
    daemon.launch();
    let (reader, senders) = (daemon.bind(0), [(); 12].map(|()| daemon.bind(0)));
    freeze(&mut daemon);
    let sent = send_while_room_lasts(&senders, &reader, MIB);
    small.fill();
    daemon.signal(Signal::SIGCONT);
    (0..sent).for_each(|_| expect_all(&reader, 1..2, MIB));
}

/// Bytes that a daemon holds back.
const SPARE_ROOM: u64 = 9 << 19;

fn wait_for_spare_room(daemon: &Daemon) {
    wait_until("the spare room", || {
        let usage = statvfs(daemon.folder()).unwrap();
        (usage.blocks() - usage.blocks_free()) * usage.fragment_size() >= SPARE_ROOM
    });
}

/// Sends one message of `len` bytes from each socket that finds room for it, and gives their count.
fn send_while_room_lasts(senders: &[RdsSocket], to: &RdsSocket, len: usize) -> usize {
    let message = message(1, len);
    let sent = senders.iter().filter(|from| from.try_send_to(&message, name(to)).is_ok()).count();
    assert!((2..senders.len()).contains(&sent), "{sent} were accepted");
    sent
}

#[test]
fn a_state_folder_that_is_filled_while_no_daemon_runs_still_drains() {
    if !is_root("mounting a file system") {
        return;
    }
    for (end, same_host) in [(Daemon::stop as fn(&mut Daemon), false), (Daemon::kill, true)] {
        let (mut daemon, peer) = (Daemon::builder().stopped(), Daemon::start());
        let small = Small::under(&daemon);
        daemon.launch();
        let reader = if same_host { daemon.bind(0) } else { peer.bind(0) };
        let senders = [(); 14].map(|()| daemon.bind(0));
        expect_no_more(&senders[0], &reader);
        wait_for_spare_room(&daemon);
        end(&mut daemon);
        let sent = send_while_room_lasts(&senders, &reader, MIB);
        small.fill();
        daemon.launch();
        (0..sent).for_each(|_| expect_all(&reader, 1..2, MIB));
        assert_eq!(counter(&daemon, "state_set_aside"), 0);
    }
}

#[test]
fn a_state_folder_that_senders_keep_full_drains_message_after_message() {
    const EACH: u32 = 4;
    if !is_root("mounting a file system") {
        return;
    }
    let (mut daemon, peer) = (Daemon::builder().stopped(), Daemon::start());
    let small = Small::under(&daemon);
    daemon.launch();
    let readers = [daemon.bind(0), peer.bind(0)];
    // Their send rings would take twice the file system.
    let senders = [(); 24].map(|()| daemon.bind(0));
    readers.iter().for_each(|reader| expect_no_more(&senders[0], reader));
    wait_for_spare_room(&daemon);
    daemon.kill();
    send_while_room_lasts(&senders, &readers[0], MIB);
    small.fill();
    thread::scope(|scope| {
        for (sender, reader) in senders.iter().zip(readers.iter().cycle()) {
            scope.spawn(move || send_all(sender, name(reader), 2..2 + EACH, MIB));
        }
        for reader in &readers {
            scope.spawn(|| {
                let (mut next, mut left) = (HashMap::new(), senders.len() as u32 / 2 * EACH);
                while left > 0 {
                    let (got, from) = reader.recv_with(|got, from| (got.to_vec(), from)).unwrap();
                    if got != message(1, MIB) {
                        let number = next.entry(from).or_insert(2);
                        assert!(got == message(*number, MIB), "message {number} from {from}");
                        (*number, left) = (*number + 1, left - 1);
                    }
                }
            });
        }
        daemon.launch();
    });
}

/// The first release's spare room ended with its daemon.
#[test]
fn a_full_state_folder_without_spare_room_names_the_cause_and_moves_on_what_it_is_given() {
    if !is_root("mounting a file system") {
        return;
    }
    let (mut daemon, peer) = (Daemon::builder().stopped(), Daemon::start());
    let small = Small::under(&daemon);
    daemon.launch();
    let (reader, senders) = (peer.bind(0), [(); 14].map(|()| daemon.bind(0)));
    expect_no_more(&senders[0], &reader);
    daemon.kill();
    state_files(&daemon, "spare").into_iter().for_each(|file| fs::remove_file(file).unwrap());
    // Enough for one log to take a message, but not if receive rings get their share first.
    let room = daemon.folder().join("room");
    fs::write(&room, vec![1; 5 * MIB / 2]).unwrap();
    let sent = send_while_room_lasts(&senders, &reader, MIB);
    small.fill();
    daemon.launch();
    let folder = state_folder(&daemon).display().to_string();
    wait_until("the file and the cause in the log", || {
        let names_both =
            |line: &str| line.contains(&folder) && line.contains(".log: No space left");
        daemon.log().lines().any(names_both)
    });

    daemon.kill();
    fs::remove_file(room).unwrap();
    daemon.launch();
    (0..sent).for_each(|_| expect_all(&reader, 1..2, MIB));
}
