//! Services that give up their root folder, user and descriptors once they have their sockets.

use rds_tests::{Daemon, address};

use super::support::*;

fn confine(jail: &tempfile::TempDir) -> String {
    format!("chroot={} user={} nofile", jail.path().display(), stranger())
}

#[test]
fn a_confined_service_keeps_the_use_of_its_socket_through_a_restart() {
    if !is_root() {
        return;
    }
    let (mut daemon, jail) = (Daemon::start(), tempfile::tempdir().unwrap());
    let list = format!("open {} bind {USE} wait=used {USE} close", confine(&jail));
    let mut service = run_until(&mut steps(&daemon, &list), "used");
    daemon.kill();
    // Its next calls find no daemon, and wait for one.
    service.signal(rds_tests::Signal::SIGUSR1);
    daemon.launch();
    service.wait().success();
}

#[test]
fn a_confined_service_is_refused_with_the_usual_errors() {
    if !is_root() {
        return;
    }
    let daemon = Daemon::builder().set("peers.allow", address()).start();
    let (_holder, jail) = (daemon.bind(4000), tempfile::tempdir().unwrap());
    let confined = |rest: &str| steps(&daemon, &format!("open {} {rest}", confine(&jail)));
    failure(&mut confined("bind=4000"), "bind: EADDRINUSE");
    failure(&mut confined(&format!("bind send={}", address())), "send: EHOSTUNREACH");
}

#[test]
fn what_needs_the_daemons_socket_fails_with_the_cause() {
    if !is_root() {
        return;
    }
    let daemon = Daemon::builder().set("socket.mode", "0600").start();
    let jail = tempfile::tempdir().unwrap();
    let changes = [
        (format!("chroot={}", jail.path().display()), "No such file"),
        (format!("user={}", stranger()), "Permission denied"),
    ];
    for (change, cause) in changes {
        let said = failure(&mut steps(&daemon, &format!("open {change} query")), "query: ENETDOWN");
        assert_contains(&said, &format!("{}: {cause}", daemon.socket().display()));
        let said = failure(&mut steps(&daemon, &format!("{change} open")), "open: EAFNOSUPPORT");
        assert_contains(&said, cause);
    }
}

/// Linux 6.4 added a `prctl` for the page size. Before that, some libraries read it from `/proc`.
#[test]
fn the_page_size_needs_neither_proc_nor_prctl() {
    if !is_root() {
        return;
    }
    let old_kernel = format!("refuse={}", system_calls(["prctl"]));
    let jail = tempfile::tempdir().unwrap();
    let without_proc =
        ["unshare", "-m", "sh", "-ec", "mount -t tmpfs none /proc; exec \"$@\"", "-"];
    let daemon = after_steps(Daemon::builder().wrapper(&without_proc), &old_kernel).start();
    succeed(&daemon, &format!("{old_kernel} open bind {} {USE}", confine(&jail)));
    exchange(&daemon, &Daemon::start());
}

#[test]
fn without_proc_an_inherited_socket_is_found_and_a_long_path_is_named() {
    if !is_root() {
        return;
    }
    let daemon = Daemon::start();
    let hide = "mount -t tmpfs none /proc; exec \"$@\"";
    let mut heir = steps(&daemon, "open bind=4000 -- /usr/bin/unshare -m sh -ec");
    let script = "
import socket
held = socket.socket(fileno=4)
print(held.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_RDS, held.getsockname()[1])";
    // Descriptor 3 held the program that was executed.
    heir.args([hide, "-", rds_tests::probe::PYTHON, "-c", script]);
    assert_eq!(rds_tests::run(&mut heir), "True 4000\n");

    let long = daemon.folder().join("x".repeat(100 - daemon.folder().as_os_str().len()));
    let mut second = std::process::Command::new("unshare");
    second.args(["-m", "sh", "-ec", hide, "-"]).arg(rds_tests::binary("rdsd"));
    assert_contains(&failure(second.arg("--socket").arg(long), ""), "without /proc");
}
