//! The fields that reports have gained since the first release.
//!
//! The structs of [`Report`] are exhaustive, so a new field would break the programs that build or
//! match them. New fields go into the `…Details` structs here instead. In JSON they lie in the same
//! object as the older ones: an older client ignores them, and an older daemon leaves them at their
//! defaults.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use rds_proto::transport::TcpStats;
use serde::{Deserialize, Serialize};

use super::{
    ConnectionReport, ConnectionState, DaemonReport, FailedPeer, GroupReport, ListenerReport,
    Queues, Report, SocketReport, SocketWait,
};

/// One part of a [`Report`], to which it dereferences, and its details.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detailed<B, D> {
    /// The fields of the first release.
    #[serde(flatten)]
    pub base: B,
    /// Those added since.
    #[serde(flatten)]
    pub details: D,
}

impl<B, D> Deref for Detailed<B, D> {
    type Target = B;

    fn deref(&self) -> &B {
        &self.base
    }
}

impl<B, D> DerefMut for Detailed<B, D> {
    fn deref_mut(&mut self) -> &mut B {
        &mut self.base
    }
}

impl<B, D: Default> From<B> for Detailed<B, D> {
    fn from(base: B) -> Self {
        Self { base, details: D::default() }
    }
}

/// The daemon's process, with its details.
pub type DetailedDaemon = Detailed<DaemonReport, DaemonDetails>;
/// One socket, with its details.
pub type DetailedSocket = Detailed<SocketReport, SocketDetails>;
/// One connection, with its details.
pub type DetailedConnection = Detailed<ConnectionReport, ConnectionDetails>;

/// More about the daemon.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DaemonDetails {
    /// Something that needs an operator, such as a state folder that was deleted.
    pub problem: Option<String>,
    /// This host's side of TLS, if that is on.
    pub tls: Option<DaemonTls>,
}

/// The TLS files that a daemon has loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DaemonTls {
    /// This host's certificate.
    pub certificate: CertificateReport,
    /// When `certificate`, `ca` and `crl` each have to be replaced by, in RFC 3339.
    pub expires_at: BTreeMap<String, String>,
}

/// What protects a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ConnectionTls {
    /// The protocol's version, such as `TLSv1.3`.
    pub version: String,
    /// The cipher suite, such as `TLS_AES_128_GCM_SHA256`.
    pub cipher: String,
    /// The peer's certificate.
    pub peer: CertificateReport,
}

/// An X.509 certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CertificateReport {
    /// Whose it is. It is not escaped.
    pub subject: String,
    /// Who signed it. It is not escaped.
    pub issuer: String,
    /// Its serial number, in hexadecimal.
    pub serial: String,
    /// When it expires, in RFC 3339.
    pub expires_at: String,
}

/// More about a socket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SocketDetails {
    /// Why the daemon cannot take its next message.
    pub stalled: Option<String>,
    /// Its RDMA operations, if a process uses any on it.
    pub rdma: Option<SocketRdma>,
    /// What its sends wait for: at most [`SocketWait::LIMIT`] things.
    pub waits: Vec<SocketWait>,
}

/// A socket's part in RDMA operations. Keys are left out, as anyone may read a report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct SocketRdma {
    /// The regions that are registered.
    pub regions: u64,
    /// Their size in all.
    pub region_bytes: u64,
    /// How many bounce regions stand in for them, for kernels.
    pub bounce_regions: u64,
    /// Operations that it has started, and that have not ended.
    pub in_flight: u64,
    /// Requests and answers that wait for its process.
    pub waiting: u64,
    /// Its process has left those waiting for so long that new requests are refused.
    pub unresponsive: bool,
}

/// More about a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ConnectionDetails {
    /// Whether the peer takes grants, and so is never paused.
    pub grants: bool,
    /// The local port that a paused connection waits for.
    pub paused_port: Option<u16>,
    /// Bytes of the messages that wait on this host for room at the peer.
    pub waiting_bytes: u64,
    /// The peer's ports that they wait for: at most [`ConnectionDetails::MAX_WAITING_PORTS`].
    pub waiting_ports: Vec<u16>,
    /// Whether it is down and does not redial, because nothing needs it.
    pub dormant: bool,
    /// Which of the TCP paths between its two addresses this is. Each path is reported as a
    /// connection of its own.
    pub path: u8,
    /// What protects its link. `None` if that is plain, or it has none.
    pub tls: Option<ConnectionTls>,
    /// What TCP knows of its link, if it has one over TCP.
    pub tcp: Option<TcpStats>,
    /// Whether that link is stuck because its path drops large packets.
    pub mtu_black_hole: bool,
}

impl ConnectionDetails {
    /// Keeps a report small.
    pub const MAX_WAITING_PORTS: usize = 16;
}

/// A [`Report`] with the details: all that `rds-info --json` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DetailedReport {
    /// The process.
    pub daemon: DetailedDaemon,
    /// Totals since it started, by name.
    pub counters: BTreeMap<String, u64>,
    /// The addresses given to it. Empty when it serves loopback alone.
    pub listeners: Vec<ListenerReport>,
    /// The latest peers that failed without having a connection.
    pub failed_peers: Vec<FailedPeer>,
    /// Open sockets, and closed ones that still linger.
    pub sockets: Vec<DetailedSocket>,
    /// Connections.
    pub connections: Vec<DetailedConnection>,
    /// The groups of active bonding.
    pub bonding: Vec<GroupReport>,
    /// Queued messages, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queues: Option<Queues>,
}

impl DetailedReport {
    /// The rows of `connections`, gathered into one entry for each pair of addresses and lane, in
    /// that order.
    pub fn by_connection(&self) -> Vec<ConnectionPaths<'_>> {
        let key = |row: &DetailedConnection| (row.local, row.remote, row.tos);
        let mut rows: Vec<_> = self.connections.iter().collect();
        rows.sort_by_key(|row| (key(row), row.details.path));
        let groups = rows.chunk_by(|one, other| key(one) == key(other));
        groups.map(|paths| ConnectionPaths(paths.to_vec())).collect()
    }
}

/// The paths of one connection. There is at least one.
#[derive(Clone, Debug)]
pub struct ConnectionPaths<'a>(Vec<&'a DetailedConnection>);

impl<'a> ConnectionPaths<'a> {
    /// Every path, in the order of their numbers.
    pub fn paths(&self) -> &[&'a DetailedConnection] {
        &self.0
    }

    /// The lowest path. Where Linux gives one row for a connection, it has this path's sequences.
    pub fn first(&self) -> &'a DetailedConnection {
        self.0[0]
    }

    /// Up if any path is, and down only if all are.
    pub fn state(&self) -> ConnectionState {
        let is_of_a_path = |state: &_| self.0.iter().any(|path| path.state == *state);
        let better = [ConnectionState::Up, ConnectionState::Connecting];
        better.into_iter().find(is_of_a_path).unwrap_or(ConnectionState::Down)
    }

    /// Whether bytes are waiting to be written on any path.
    pub fn is_sending(&self) -> bool {
        self.0.iter().any(|path| path.sending)
    }
}

/// Every detail is at its default.
impl From<Report> for DetailedReport {
    fn from(report: Report) -> Self {
        Self {
            daemon: report.daemon.into(),
            counters: report.counters,
            listeners: report.listeners,
            failed_peers: Vec::new(),
            sockets: report.sockets.into_iter().map(Into::into).collect(),
            connections: report.connections.into_iter().map(Into::into).collect(),
            bonding: report.bonding,
            queues: report.queues,
        }
    }
}

/// Leaves the details out.
impl From<DetailedReport> for Report {
    fn from(report: DetailedReport) -> Self {
        Self {
            daemon: report.daemon.base,
            counters: report.counters,
            listeners: report.listeners,
            sockets: report.sockets.into_iter().map(|socket| socket.base).collect(),
            connections: report.connections.into_iter().map(|conn| conn.base).collect(),
            bonding: report.bonding,
            queues: report.queues,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::super::{ExtendedReply, Reply};
    use super::*;

    fn report() -> DetailedReport {
        from_value(json!({
            "daemon": {"pid": 7, "problem": "no folder"},
            "sockets": [{"bound": "10.0.0.1:4000", "stalled": "no room"}],
            "connections": [{
                "local": "10.0.0.1", "remote": "10.0.0.2", "tos": 0, "transport": "tcp",
                "state": "up", "peer": "kernel", "next_tx": 2, "next_rx": 2, "queued_bytes": 0,
                "sending": false, "paused": true, "congested_ports": 0, "sent_messages": 0,
                "sent_bytes": 0, "received_messages": 0, "received_bytes": 0,
                "retransmitted_messages": 0, "attempts": 1, "drops": {}, "history": [],
                "header_remaining": 48, "payload_remaining": 0, "link_written": 0,
                "link_acknowledged": 0, "paused_port": 4000,
            }],
        }))
        .unwrap()
    }

    #[test]
    fn details_lie_beside_the_older_fields_and_an_older_client_skips_them() {
        let sent = to_value(ExtendedReply::Info(Box::new(report()))).unwrap();
        assert_eq!(sent["daemon"]["problem"], "no folder");
        assert_eq!(sent["sockets"][0]["stalled"], "no room");
        assert_eq!(sent["connections"][0]["paused_port"], 4000);
        assert_eq!(sent["connections"][0]["paused"], true);
        assert_eq!(from_value::<Reply>(sent).unwrap(), Reply::Info(Box::new(report().into())));
    }

    #[test]
    fn an_older_daemon_leaves_the_details_at_their_defaults() {
        let older = Report::from(report());
        let sent = to_value(Reply::Info(Box::new(older.clone()))).unwrap();
        let read = from_value::<ExtendedReply>(sent).unwrap();
        assert_eq!(read, ExtendedReply::Info(Box::new(older.into())));
    }
}
