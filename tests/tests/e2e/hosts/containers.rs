//! Daemons and applications that cannot ring each other.

use std::thread;
use std::time::{Duration, Instant};

use rds_tests::{Daemon, Netns, Signal, TIMEOUT};

use super::support::*;
use crate::support::{address_of, receive};

const COMPLAINT: &str = "cannot wake rdsd";

fn problem(daemon: &Daemon) -> Option<String> {
    daemon.info()["daemon"]["problem"].as_str().map(Into::into)
}

#[test]
fn sockets_from_another_network_namespace_carry_on_and_are_reported() {
    if !is_root() {
        return;
    }
    let container = ["unshare", "-n", "sh", "-ec", "ip link set lo up; exec \"$@\"", "-"];
    let mut daemon = Daemon::builder().wrapper(&container).start();
    let socket = daemon.bind(0);
    daemon.kill();
    daemon.launch();
    // Before any message has had to wait.
    wait_for_log(&daemon, "another network namespace");
    assert_contains(&problem(&daemon).unwrap(), COMPLAINT);

    // Each send finds the daemon asleep. Left to its sweep, they would outlast the test's timeout.
    let start = Instant::now();
    for _ in 0..150 {
        thread::sleep(Duration::from_millis(3));
        socket.send_to(b"polled", address_of(&socket)).unwrap();
        assert_eq!(receive(&socket), b"polled");
        assert!(start.elapsed() < TIMEOUT, "the socket is not being polled");
    }
    socket.set_recv_buffer_size(50_000).unwrap();

    let _new = daemon.bind(0);
    drop(socket);
    assert_eq!(problem(&daemon), None);
}

#[test]
fn a_restart_in_the_same_namespace_is_no_problem() {
    let Some(netns) = Netns::new() else { return };
    let mut daemon = Daemon::builder().netns(&netns).start();
    let program = run_until(&mut steps(&daemon, &format!("open bind wait=bound {USE}")), "bound");
    daemon.restart();
    assert_eq!(problem(&daemon), None);
    finish(program);
    assert!(!daemon.log().contains(COMPLAINT));
}

#[test]
fn an_application_that_may_not_ring_carries_on_and_is_reported() {
    let daemon = Daemon::start();
    // Each timeout gives the daemon time to stop watching the socket.
    let rounds = "timeout trips=1 ".repeat(20);
    let list = format!("open bind refuse={} {rounds} wait=done", system_calls(["sendto"]));
    let mut program = run_until(&mut steps(&daemon, &list), "done");
    wait_for_log(&daemon, COMPLAINT);
    assert_contains(&problem(&daemon).unwrap(), &format!("process {}", program.id()));
    program.signal(Signal::SIGUSR1);
    program.wait().success();
}

#[test]
fn a_mounted_folder_outlasts_a_restart_and_a_mounted_file_does_not() {
    if !is_root() {
        return;
    }
    let (mut daemon, inside) = (Daemon::start(), tempfile::tempdir().unwrap());
    let socket = inside.path().join("rdsd.sock");
    std::fs::write(&socket, "").unwrap();
    let mounts = [(daemon.folder().into(), inside.path()), (daemon.socket(), &*socket)];
    let [by_folder, mut by_file] = mounts.map(|(from, to)| {
        let mut command = daemon.preloaded("unshare");
        let script = "mount --bind \"$1\" \"$2\"; shift 2; exec \"$@\"";
        command.args(["-mn", "sh", "-ec", script, "-"]).arg(from).arg(to);
        command.arg(rds_tests::c_program("rds-steps")).arg(daemon.address().to_string());
        command.args(["wait=mounted", "open", "bind", "trips=1"]).env("RDSD_SOCKET", &socket);
        run_until(&mut command, "mounted")
    });
    daemon.restart();
    finish(by_folder);
    by_file.signal(Signal::SIGUSR1);
    assert_contains(&by_file.wait().stderr, "Connection refused");
}
