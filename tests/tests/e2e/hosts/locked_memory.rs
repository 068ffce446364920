//! Programs that call `mlockall`.

use rds_tests::{Daemon, run, wait_until};

use super::support::*;

const SOCKETS: usize = 4;

#[test]
fn sockets_that_are_opened_afterwards_cost_what_they_use() {
    if !is_root() {
        return;
    }
    let mut daemon = Daemon::start();
    let list = format!("mlockall {} wait=open", "open bind trips=64 ".repeat(SOCKETS));
    let program = run_until(&mut steps(&daemon, &list), "open");
    daemon.freeze();
    assert!(send_ring_memory(&daemon) < MIB, "{}", send_ring_memory(&daemon));
    // The sweep could have given pages back by now, but cannot unlock a mapping.
    let status = std::fs::read_to_string(format!("/proc/{}/status", program.id())).unwrap();
    let locked = status.lines().find_map(|line| line.strip_prefix("VmLck:")).unwrap();
    let locked: u64 = locked.trim_end_matches("kB").trim().parse().unwrap();
    assert!((1..16 << 10).contains(&locked), "{locked} KiB are locked");
    finish(program);
}

#[test]
fn the_usual_limit_is_enough_for_a_user_with_sockets() {
    if !is_root() {
        return;
    }
    let daemon = Daemon::start();
    std::fs::set_permissions(daemon.folder(), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let list = format!("user={} mlockall open bind {USE} open bind {USE}", stranger());
    run(&mut wrapped_steps(&daemon, "prlimit --memlock=8388608", &list));
}

#[test]
fn pages_that_locking_gave_to_open_sockets_are_freed_again() {
    if !is_root() {
        return;
    }
    let mut daemon = Daemon::start();
    let list = format!("{} wait=open mlockall wait=locked {USE}", "open bind ".repeat(SOCKETS));
    let mut program = run_until(&mut steps(&daemon, &list), "open");
    daemon.freeze();
    program.signal(rds_tests::Signal::SIGUSR1);
    reach(&mut program, "wait: locked");
    assert!(send_ring_memory(&daemon) > SOCKETS as u64 * 15 * MIB);
    daemon.signal(rds_tests::Signal::SIGCONT);
    wait_until("the pages to be freed", || send_ring_memory(&daemon) < MIB);
    finish(program);
}
