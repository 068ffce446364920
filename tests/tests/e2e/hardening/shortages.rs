//! Running out of descriptors or state space.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;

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
    let clients: Vec<_> = (0..20).map(|_| control(&daemon)).collect();
    let refused = control(&daemon).report().unwrap_err();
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

/// Before Linux 5.14, `madvise` does not know the advice that reserves pages.
#[test]
fn a_full_state_folder_does_the_same_on_an_old_kernel() {
    if Command::new("strace").arg("-V").output().is_err() {
        return skip("strace is not installed");
    }
    let strace = ["strace", "-D", "--trace=madvise", "--inject=madvise:error=EINVAL"];
    fill_the_state_folder(Daemon::builder().wrapper(&strace));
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
    let large = message(1, MIB);
    let sent =
        senders.iter().filter(|from| from.try_send_to(&large, name(&reader)).is_ok()).count();
    assert!((2..senders.len()).contains(&sent), "{sent} were accepted");
    small.fill();
    daemon.signal(Signal::SIGCONT);
    (0..sent).for_each(|_| expect_all(&reader, 1..2, MIB));
}
