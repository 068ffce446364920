//! Reading `rds-info` as an operator does.

use std::net::IpAddr;

use rds_tests::{Daemon, run, wait_for};

/// Waits for a row of `rds-info FLAG` that has the peer and the reason, and gives it.
#[track_caller]
pub fn wait_for_row(daemon: &Daemon, flag: &str, peer: IpAddr, reason: &str) -> String {
    let wanted = [&*peer.to_string(), reason];
    let matches = |row: &&str| wanted.iter().all(|word| row.split(' ').any(|it| it == *word));
    wait_for(&format!("{reason} for {peer} in rds-info {flag}"), || {
        run(daemon.tool("rds-info").arg(flag)).lines().find(matches).map(str::to_owned)
    })
}

/// Waits until every table of drops names the failure, and gives its row in the history.
#[track_caller]
pub fn wait_until_named(daemon: &Daemon, peer: IpAddr, reason: &str) -> String {
    wait_for_row(daemon, "-d", peer, reason);
    wait_for_row(daemon, "-p", peer, reason);
    wait_for_row(daemon, "-H", peer, reason)
}
