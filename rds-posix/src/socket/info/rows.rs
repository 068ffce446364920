//! The daemon's report, as the rows of `rds.h`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::SystemTime;

use rds_client::TransportKind;
use rds_client::control::{
    ConnectionPaths, ConnectionReport, ConnectionState, DetailedConnection, DetailedReport,
    LinkInfo, QueuedMessage, Queues, SocketReport,
};
use rds_client::ipc::shm::address;
use zerocopy::{Immutable, IntoBytes};

use super::layout::{Subject, Width, row_len};
use super::reasons;
use crate::socket::dialect::Dialect;

const SENDING: u8 = 1;
const CONNECTING: u8 = 2;
const CONNECTED: u8 = 4;
/// How many paths a row has room for.
const MAX_PATHS: usize = 8;

/// The whole of a list.
pub fn encode(
    report: &DetailedReport,
    subject: Subject,
    width: Width,
    dialect: Dialect,
) -> Vec<u8> {
    let row_len = row_len(subject, width, dialect);
    let mut table = Table { bytes: Vec::new(), row_len, width };
    let listed = |local: IpAddr| width == Width::V6 || local.is_ipv4();
    let mut connections = report.by_connection();
    connections.retain(|one| listed(one.first().local));
    let paths = connections.iter().flat_map(|one| one.paths()).map(|path| &path.base);
    let messages = |queue: fn(&Queues) -> &Vec<QueuedMessage>| {
        report.queues.iter().flat_map(queue).filter(|one| listed(one.local.ip()))
    };
    match subject {
        Subject::Counters => table.rows(&report.counters, |table, (name, value)| {
            table.text::<32>(name).put(*value);
        }),
        Subject::Unsent => table.rows(messages(|all| &all.send), Table::message),
        Subject::Unacknowledged => table.rows(messages(|all| &all.retransmit), Table::message),
        Subject::Unread => table.rows(messages(|all| &all.receive), Table::message),
        Subject::Sockets => {
            let lists_unbound = width == Width::V6 || dialect == Dialect::Oracle;
            let open = report.sockets.iter().map(|one| &one.base).filter(|one| !one.lingering);
            let shown = open.filter(|one| one.bound.map_or(lists_unbound, |at| listed(at.ip())));
            table.rows(shown, Table::socket);
        }
        Subject::Connections => table.rows(&connections, Table::connection),
        Subject::Paths => table.rows(&connections, Table::paths),
        Subject::TcpLinks => {
            let links = paths.filter_map(|path| match path.link {
                Some(LinkInfo::Tcp { local, remote }) => Some((path, [local, remote])),
                _ => None,
            });
            table.rows(links, Table::tcp_link);
        }
        Subject::QueuePairs => {
            let rdma = [TransportKind::Ib, TransportKind::Iwarp];
            table.rows(paths.filter(|path| rdma.contains(&path.transport)), Table::queue_pair);
        }
    }
    table.bytes
}

fn flags(state: ConnectionState, sending: bool) -> u8 {
    let state = match state {
        ConnectionState::Up => CONNECTED,
        ConnectionState::Connecting => CONNECTING,
        ConnectionState::Down => 0,
    };
    state | if sending { SENDING } else { 0 }
}

fn transport_name(transport: TransportKind) -> &'static str {
    match transport {
        TransportKind::Tcp => "tcp",
        TransportKind::Ib => "infiniband",
        TransportKind::Iwarp => "iwarp",
        TransportKind::Loop => "loopback",
    }
}

/// Seconds since 1970, or zero for never.
fn seconds(at: Option<&String>) -> u64 {
    let at = at.and_then(|at| humantime::parse_rfc3339(at).ok());
    at.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok()).map_or(0, |t| t.as_secs())
}

/// Rows being written.
struct Table {
    bytes: Vec<u8>,
    row_len: usize,
    width: Width,
}

impl Table {
    /// Writes a row for each item. The layouts of a list differ only in where its rows end, so
    /// `write` gives the fields of the longest. Those that it leaves out at the end are zero.
    fn rows<T>(&mut self, items: impl IntoIterator<Item = T>, write: impl Fn(&mut Self, T)) {
        for item in items {
            let end = self.bytes.len() + self.row_len;
            write(self, item);
            self.bytes.resize(end, 0);
        }
    }

    fn connection(&mut self, connection: &ConnectionPaths<'_>) {
        let first = connection.first();
        self.put([first.next_tx, first.next_rx]).ip(first.local).ip(first.remote);
        self.text::<16>(transport_name(first.transport));
        self.put([flags(connection.state(), connection.is_sending()), first.tos]);
    }

    /// Its addresses take 16 bytes in the IPv4 list too.
    fn paths(&mut self, connection: &ConnectionPaths<'_>) {
        let (first, count) = (connection.first(), connection.paths().len().min(MAX_PATHS));
        self.put([first.local, first.remote].map(address::to_bytes));
        self.text::<16>(transport_name(first.transport)).put([first.tos, count as u8]);
        connection.paths()[..count].iter().for_each(|path| self.path(path));
    }

    fn path(&mut self, path: &DetailedConnection) {
        let drop = path.last_drop.as_ref();
        let reset_at = drop.filter(|drop| drop.was_up).map(|drop| &drop.at);
        self.put([path.attempt_at.as_ref(), path.connected_at.as_ref(), reset_at].map(seconds));
        let reason = drop.map_or(0, |drop| reasons::oracle_number(drop.code));
        self.put([reason, path.attempts, path.details.path.into()]);
        self.put(flags(path.state, path.sending));
    }

    fn message(&mut self, message: &QueuedMessage) {
        self.put(message.sequence).put(message.bytes).ends(message.local, message.remote);
        self.put([0, message.tos]);
    }

    fn socket(&mut self, socket: &SocketReport) {
        let nowhere = (Ipv6Addr::UNSPECIFIED, 0).into();
        self.put(socket.send_buffer);
        self.ends(socket.bound.unwrap_or(nowhere), socket.connected.unwrap_or(nowhere));
        self.put(socket.receive_buffer).put(socket.inode);
        // To Oracle's `rds-info`, zero means that the kernel does not say.
        self.put(socket.pid).put(if socket.congested { 1i32 } else { -1 });
    }

    fn tcp_link(&mut self, (path, [local, remote]): (&ConnectionReport, [SocketAddr; 2])) {
        self.ip(local.ip()).put(local.port().to_be()).ip(remote.ip()).put(remote.port().to_be());
        self.put([path.header_remaining, path.payload_remaining].map(u64::from));
        let (written, acknowledged) = (path.link_written, path.link_acknowledged);
        self.put([written, written, acknowledged].map(|count| count as u32)).put(path.tos);
    }

    fn queue_pair(&mut self, connection: &ConnectionReport) {
        self.ip(connection.local).ip(connection.remote);
        let gid = |text: &str| text.parse().unwrap_or(Ipv6Addr::UNSPECIFIED).octets();
        let link = match &connection.link {
            Some(LinkInfo::Rdma(link)) => link,
            _ => &Default::default(),
        };
        let pieces = u32::from(connection.link.is_some());
        self.put([gid(&link.local_gid), gid(&link.remote_gid)]);
        self.put([link.send_depth, link.recv_depth, pieces]);
        // The zeros are the pool of memory regions, two bytes of padding and the fragment cache.
        self.put([0u32; 2]).put([connection.tos, link.service_level, 0, 0]).put(0u32);
        // Here they are credits, the counters of the kernel's two rings, and padding.
        self.put([link.fragment_size, 0, link.local_qp, 0, 0, link.remote_qp, 0, 0, 0]);
        self.put([connection.sent_bytes, connection.received_bytes]);
    }

    fn put(&mut self, value: impl IntoBytes + Immutable) -> &mut Self {
        self.bytes.extend_from_slice(value.as_bytes());
        self
    }

    fn ip(&mut self, ip: IpAddr) -> &mut Self {
        let bytes = address::to_bytes(ip);
        let len = if self.width == Width::V6 { bytes.len() } else { size_of::<Ipv4Addr>() };
        self.bytes.extend_from_slice(&bytes[bytes.len() - len..]);
        self
    }

    /// Both addresses, then both ports.
    fn ends(&mut self, local: SocketAddr, remote: SocketAddr) -> &mut Self {
        self.ip(local.ip()).ip(remote.ip()).put([local.port(), remote.port()].map(u16::to_be))
    }

    /// A C string in a field of `N` bytes.
    fn text<const N: usize>(&mut self, text: &str) -> &mut Self {
        let (mut field, len) = ([0u8; N], text.len().min(N - 1));
        field[..len].copy_from_slice(&text.as_bytes()[..len]);
        self.put(field)
    }
}

#[cfg(test)]
mod tests;
