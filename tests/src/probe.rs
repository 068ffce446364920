//! The probes of socket behaviour in `tests/abi`.

use std::fs;
use std::path::Path;

use crate::{Daemon, Netns, Process, TIMEOUT};

/// Debian's Python, which has the test suite.
pub const PYTHON: &str = "/usr/bin/python3";

/// Compares a probe with its recording, and gives the number of cases. Some cases allow only
/// moments for an effect, so on a busy machine one that differs gets a few more tries.
#[track_caller]
pub fn check(netns: &Netns, daemon: &Daemon, probe: &Path, recording: &Path) -> usize {
    let check = |only: &[String]| {
        let mut command = daemon.preloaded(PYTHON);
        command.arg("-B").arg(probe).arg("--check").arg(recording);
        command.args(["--timeout", "30"]).args(only);
        netns.enter(|| Process::spawn(&mut command)).wait_within(5 * TIMEOUT)
    };
    let cases = fs::read_to_string(recording).unwrap().lines().count();
    let (mut end, mut tried) = (check(&[]), cases);
    for _ in 0..4 {
        if !end.status.success() && !end.stdout.contains("!crash") {
            let names = end.stdout.lines().filter(|line| !line.contains(' '));
            let differing: Vec<_> = names.map(str::to_owned).collect();
            assert!(!differing.is_empty(), "{end}");
            (end, tried) = (check(&differing), differing.len());
        }
    }
    let summary = format!("{tried} passed, 0 failed");
    assert_eq!(end.success().lines().last(), Some(&*summary));
    cases
}
