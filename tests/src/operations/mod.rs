//! RDMA operations: the probe of `tests/abi`, and verified operations through faults.

mod campaign;

use std::net::IpAddr;
use std::path::PathBuf;

pub use campaign::{Campaign, Totals};

use crate::probe::PYTHON;
use crate::{Daemon, Finished, Process, TIMEOUT, source, wait_until};

/// How many cases the probe has.
pub const PROBE_CASES: usize = 30;
/// The port of its server.
pub const PROBE_PORT: u16 = 4700;

/// The probe's script.
pub fn probe_path() -> PathBuf {
    source("tests/abi/rdma_probe.py")
}

/// The words after `python3` that make the probe own the memory.
pub fn serve_arguments(host: IpAddr) -> String {
    format!("-B {} serve {host}", probe_path().display())
}

/// Those that make it run its cases but for some patterns, and then stop the server.
pub fn run_arguments(host: IpAddr, owner: IpAddr, skipped: &[&str]) -> String {
    let (probe, expected) = (probe_path(), source("tests/abi/rdma_expected.txt"));
    let (probe, expected) = (probe.display(), expected.display());
    let skips: String = skipped.iter().map(|pattern| format!(" --skip={pattern}")).collect();
    format!("-B {probe} run {host} {owner} --check {expected} --stop{skips}")
}

/// Starts the probe under the preload library.
#[track_caller]
pub fn start_probe(daemon: &Daemon, arguments: &str) -> Process {
    Process::spawn(daemon.preloaded(PYTHON).args(arguments.split(' ')))
}

/// Starts its server, and waits until that is bound.
#[track_caller]
pub fn start_owner(daemon: &Daemon, host: IpAddr) -> Process {
    let (server, bound) = (start_probe(daemon, &serve_arguments(host)), (host, PROBE_PORT).into());
    wait_until("the probe's server", || {
        daemon.control().report().unwrap().sockets.iter().any(|socket| socket.bound == Some(bound))
    });
    server
}

/// Asserts that a run has passed exactly this many cases.
#[track_caller]
pub fn assert_passed(run: Finished, cases: usize) {
    assert_eq!(run.success(), format!("{cases} passed, 0 failed\n"));
}

/// Asserts that every case of the probe passes from one daemon to the other, which may be the same.
#[track_caller]
pub fn probe(client: &Daemon, owner: &Daemon) {
    let server = start_owner(owner, owner.address());
    let run = start_probe(client, &run_arguments(client.address(), owner.address(), &[]));
    assert_passed(run.wait_within(5 * TIMEOUT), PROBE_CASES);
    server.wait().success();
}
