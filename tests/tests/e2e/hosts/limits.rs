//! `ulimit`, in applications and in the daemon.

use std::io::ErrorKind;

use rds_client::RdsSocket;
use rds_tests::{Daemon, DaemonBuilder, run};

use super::support::*;
use crate::support::{address_of, bytes, receive};

fn limited(limit: &str, value: u64) -> DaemonBuilder {
    Daemon::builder().wrapper(&["prlimit", "--core=0", &format!("--{limit}={value}")])
}

#[track_caller]
fn refusal(daemon: &Daemon) -> String {
    let error = RdsSocket::bind_at(daemon.socket(), (daemon.address(), 0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    error.to_string()
}

#[test]
fn an_application_is_told_which_limit_keeps_it_from_a_socket() {
    let daemon = Daemon::start();
    let under = |limit: &str, list| wrapped_steps(&daemon, &format!("prlimit {limit}"), list);
    let said = failure(&mut under("--as=600000000", "open bind trips=9 open"), "open: ENOMEM");
    assert_contains(&said, "limited to 572 MiB (ulimit -v)");
    assert_contains(&failure(&mut under("--data=3000000", "open"), "open: ENOMEM"), "ulimit -d");
    failure(&mut under("--nofile=7", "open"), "open: EMFILE");
}

#[test]
fn an_application_needs_no_more_than_the_manual_says() {
    let daemon = Daemon::start();
    let limits = "prlimit --nofile=8 --data=8000000 --as=460000000 --fsize=4096 --memlock=0";
    run(&mut wrapped_steps(&daemon, limits, &format!("open bind {USE} query reopen")));
    succeed(&daemon, "small-stack");
}

#[test]
fn a_file_size_limit_that_allows_no_socket_is_named() {
    let daemon = limited("fsize", 8 * MIB).start();
    assert_contains(&refusal(&daemon), "over the limit of 8.0 MiB (ulimit -f)");
    wait_for_log(&daemon, "no socket can be made");
}

#[test]
fn a_queue_stops_at_the_file_size_limit_and_loses_nothing() {
    let (mut daemon, peer) = (limited("fsize", 20 * MIB).start(), Daemon::start());
    let (reader, senders) = (daemon.bind(0), [(); 20].map(|()| peer.bind(0)));
    reader.set_recv_buffer_size(16 * MIB as usize).unwrap();
    let message = bytes(MIB as usize, 0);
    senders.iter().for_each(|from| _ = from.send_to(&message, address_of(&reader)).unwrap());
    wait_for_log(&daemon, "over the limit of 20.0 MiB (ulimit -f); messages wait");
    daemon.kill();
    daemon.launch();
    senders.iter().for_each(|_| assert!(receive(&reader) == message));
}

#[test]
fn a_daemon_at_its_address_space_limit_refuses_by_name_and_serves_the_rest() {
    let daemon = limited("as", 1100 * MIB).start();
    wait_for_log(&daemon, "each socket takes 272.2 MiB");
    let socket = daemon.bind(0);
    socket.send_to(b"before", address_of(&socket)).unwrap();
    let bind = || RdsSocket::bind_at(daemon.socket(), (daemon.address(), 0)).ok();
    let _others: Vec<_> = std::iter::from_fn(bind).take(4).collect();
    assert_contains(&refusal(&daemon), "limited to 1100 MiB (ulimit -v)");
    socket.send_to(b"after", address_of(&socket)).unwrap();
    assert_eq!([receive(&socket), receive(&socket)], [&b"before"[..], b"after"]);
}

#[test]
fn a_daemon_works_with_little_stack_and_data_and_no_locked_memory() {
    let limits = ["prlimit", "--stack=262144", "--data=16777216", "--memlock=0"];
    let daemon = Daemon::builder().wrapper(&limits).start();
    // The blank memory that replaces a truncated file is larger than the limit on data.
    let _program = run_until(&mut steps(&daemon, "open bind wait=bound"), "bound");
    let ring = std::fs::File::options().write(true).open(state_folder(&daemon).join("1.tx"));
    ring.unwrap().set_len(0).unwrap();
    wait_for_log(&daemon, "cut a socket off");
    exchange(&daemon, &Daemon::start());
}

#[test]
fn a_daemon_that_cannot_start_a_thread_says_so() {
    if !is_root() {
        return;
    }
    let said = failure(&mut as_stranger(limited("nproc", 1)).command_line(), "");
    assert_eq!(said.lines().count(), 1, "{said}");
    assert_contains(&said, "cannot start the thread that writes the log; see ulimit -u");

    let mut daemon = as_stranger(limited("nproc", 2));
    daemon.launch();
    wait_for_log(&daemon, "no thread can be started; see ulimit -u");
    exchange(&daemon, &daemon);
    daemon.stop();
}
