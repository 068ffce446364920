//! Seccomp filters. Those that kill allow what `docs/hosts.md` lists, and nothing else.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use rds_tests::certificates::Authority;
use rds_tests::{Daemon, Signal, Traffic, address, address_pair, run, source};

use super::support::*;

const OPEN_SOCKET: &str = "On an open socket";
const DAEMON: [&str; 4] = ["Files", "Sockets", "Memory and time", "The process"];

/// The system calls in these rows of the manual.
fn documented(rows: &[&str]) -> Vec<String> {
    let manual = fs::read_to_string(source("docs/hosts.md")).unwrap();
    let names = rows.iter().flat_map(|row| {
        let start = format!("| {row} | `");
        let line = manual.lines().find(|line| line.starts_with(&start)).expect(row);
        line.split('`').skip(1).step_by(2).map(String::from)
    });
    names.collect()
}

/// The step that allows those, and what the test's own program calls.
fn allow(rows: &[&str], own: &[&str]) -> String {
    let listed = documented(rows);
    format!("allow={}", system_calls(listed.iter().map(String::as_str).chain(own.iter().copied())))
}

#[test]
fn an_open_socket_needs_only_the_listed_calls() {
    // With `peers.allow`, the first send to an address asks the daemon.
    let daemon = Daemon::builder().set("peers.allow", address()).start();
    let filter = allow(&[OPEN_SOCKET], &["exit_group"]);
    succeed(&daemon, &format!("open thread {filter} bind {USE} close"));
}

#[test]
fn opening_a_socket_needs_only_the_listed_calls() {
    if !is_root() {
        return;
    }
    let daemon = Daemon::start();
    let rows = [OPEN_SOCKET, "To reach the daemon's socket", "After `mlockall`"];
    let life = format!("open bind {USE} query reopen");
    succeed(&daemon, &format!("{} {life}", allow(&rows[..2], &["exit_group"])));
    succeed(&daemon, &format!("mlockall {} {life}", allow(&rows, &["exit_group"])));
}

#[test]
fn loading_the_library_needs_only_the_listed_calls() {
    let daemon = Daemon::builder().stopped();
    // The loader's own calls.
    let own = "execveat brk access openat newfstatat read pread64 mprotect munmap arch_prctl \
               set_tid_address set_robust_list rseq prlimit64 getrandom futex exit_group";
    let filter = allow(&["As it is loaded, into any program"], &own.split(' ').collect::<Vec<_>>());
    succeed(&daemon, &format!("{filter} -- /bin/true"));
}

#[test]
fn the_library_does_without_the_calls_that_may_be_refused() {
    let daemon = Daemon::start();
    for call in ["futex_waitv", "madvise", "membarrier", "fstat"] {
        let refuse = format!("refuse={}", system_calls([call]));
        // Reopening shows that the socket closed although another thread had used it.
        succeed(&daemon, &format!("open thread {refuse} bind {USE} reopen {USE}"));
        succeed(&daemon, &format!("{refuse} open thread bind {USE} reopen {USE}"));
    }
}

#[test]
fn a_receive_still_sleeps_when_its_futex_call_is_refused() {
    let daemon = Daemon::start();
    let list = format!("open bind=4000 refuse={} receive", system_calls(["futex_waitv"]));
    let mut program = rds_tests::Process::spawn(&mut steps(&daemon, &list));
    reach(&mut program, "receive: waiting");
    wait_for_futex(&program);
    daemon.bind(0).send_to(b"x", (daemon.address(), 4000)).unwrap();
    program.wait().success();
}

#[test]
fn a_refused_call_that_a_new_socket_needs_is_named() {
    let daemon = Daemon::start();
    for call in ["socket", "connect", "setsockopt", "sendmsg", "recvmsg"] {
        let list = format!("refuse={} open", system_calls([call]));
        let said = failure(&mut steps(&daemon, &list), "open: EAFNOSUPPORT");
        assert_contains(&said, "Permission denied");
    }
}

/// Streams through a reset, a stop, a crash and a reload. With an `authority`, it is over TLS.
fn live_a_life(steps: &str, authority: Option<&Authority>) {
    let (lower, higher) = address_pair();
    let builder = || after_steps(Daemon::builder(), steps);
    let [mut a, mut b] = [lower, higher].map(|own| match authority {
        Some(authority) => authority.start(builder(), own),
        None => builder().listen(own).start(),
    });
    let traffic = Traffic::start(&a, &b);
    exchange(&a, &b);
    a.reset(b.address());
    b.freeze();
    b.signal(Signal::SIGCONT);
    a.kill();
    a.launch();
    run(a.tool("rds-ctl").arg("reload"));
    exchange(&a, &b);
    succeed(&a, &format!("open bind {USE} query reopen"));
    traffic.finish();
    fs::remove_file(b.socket()).unwrap();
    wait_for_log(&b, "has been made again");
    a.stop();
    b.stop();
}

#[test]
fn the_daemon_needs_only_the_listed_calls() {
    live_a_life(&allow(&DAEMON, &["execveat"]), None);
}

#[test]
fn tls_needs_no_more_calls() {
    live_a_life(&allow(&DAEMON, &["execveat"]), Some(&Authority::new("seccomp")));
}

#[test]
fn the_daemon_does_without_the_calls_that_may_be_refused() {
    let calls = system_calls(["vmsplice", "splice", "madvise", "prlimit64"]);
    live_a_life(&format!("refuse={calls}"), None);
}

#[test]
fn systemds_set_for_services_has_the_daemons_calls() {
    if !is_installed("systemd-analyze") {
        return;
    }
    let (mut sets, mut allowed) = (vec!["@system-service".to_owned()], BTreeSet::new());
    while let Some(set) = sets.pop() {
        let listing = run(Command::new("systemd-analyze").args(["syscall-filter", &set]));
        for member in listing.lines().skip(1).map(str::trim) {
            if allowed.insert(member.to_owned()) && member.starts_with('@') {
                sets.push(member.to_owned());
            }
        }
    }
    let mut needed = documented(&DAEMON);
    assert!(needed.len() > 50);
    needed.retain(|call| !allowed.contains(call));
    assert_eq!(needed, [""; 0]);
}
