//! Telling apart the rows that have the same peer.

use std::net::IpAddr;

use rds_client::control::{DetailedConnection, DetailedReport};

/// Whether any connection has a path other than 0. If none has, paths are not mentioned.
pub(super) fn has_paths(report: &DetailedReport) -> bool {
    report.connections.iter().any(|row| row.details.path != 0)
}

/// The peer, with the lane unless that is 0, and with the path if one is given.
pub(super) fn peer(remote: IpAddr, tos: u8, path: Option<u8>) -> String {
    let lane = if tos == 0 { String::new() } else { format!(" tos {tos}") };
    let path = path.map(|path| format!(" path {path}")).unwrap_or_default();
    format!("{remote}{lane}{path}")
}

/// The same, for a row of a report that [`has_paths`] or has not.
pub(super) fn row(row: &DetailedConnection, has_paths: bool) -> String {
    peer(row.remote, row.tos, has_paths.then_some(row.details.path))
}
