//! Failures that are hard to tell apart, each staged, and named by the first command that an
//! operator would run.

mod black_hole;
mod names;
mod trace;
mod waits;

use rds_tests::{Daemon, run, wait_for};

/// What `rds-info` prints with no flag.
#[track_caller]
fn overview(daemon: &Daemon) -> String {
    run(&mut daemon.tool("rds-info"))
}

/// Waits until a line of the [`overview`] has all of `parts`. Returns the whole overview.
#[track_caller]
fn wait_for_line(daemon: &Daemon, parts: &[&str]) -> String {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    wait_for(&format!("rds-info at {} to say {parts:?}", daemon.address()), || {
        Some(overview(daemon)).filter(|text| text.lines().any(has_all))
    })
}
