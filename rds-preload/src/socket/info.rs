//! The `RDS_INFO_*` and `RDS6_INFO_*` queries: the daemon's report in the rows of `<linux/rds.h>`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{c_int, socklen_t};
use rds_client::TransportKind;
use rds_client::control::{
    ConnectionReport, ConnectionState, LinkInfo, QueuedMessage, Report, SocketReport,
};
use rds_client::ipc::shm::address;
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

use crate::Result;
use crate::abi::*;
use crate::registry::Socket;
use crate::user::{self, User};

const SENDING: u8 = 1;
const CONNECTING: u8 = 2;
const CONNECTED: u8 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Counters,
    Connections,
    Unsent,
    Unacknowledged,
    Unread,
    Sockets,
    TcpLinks,
    QueuePairs,
}

/// Answers a query and returns the size of a row. With too little room, `len` says what is needed.
pub fn query(
    socket: Socket<'_>,
    option: c_int,
    value: User<u8>,
    len: User<socklen_t>,
) -> Result<c_int> {
    let room = user::length(len.read()?)?;
    // Each with the size of its structure.
    let (subject, row_len) = match option {
        RDS_INFO_COUNTERS => (Subject::Counters, 40),
        RDS_INFO_CONNECTIONS => (Subject::Connections, 42),
        RDS6_INFO_CONNECTIONS => (Subject::Connections, 65),
        RDS_INFO_SEND_MESSAGES => (Subject::Unsent, 26),
        RDS6_INFO_SEND_MESSAGES => (Subject::Unsent, 50),
        RDS_INFO_RETRANS_MESSAGES => (Subject::Unacknowledged, 26),
        RDS6_INFO_RETRANS_MESSAGES => (Subject::Unacknowledged, 50),
        RDS_INFO_RECV_MESSAGES => (Subject::Unread, 26),
        RDS6_INFO_RECV_MESSAGES => (Subject::Unread, 50),
        RDS_INFO_SOCKETS => (Subject::Sockets, 28),
        RDS6_INFO_SOCKETS => (Subject::Sockets, 52),
        RDS_INFO_TCP_SOCKETS => (Subject::TcpLinks, 41),
        RDS6_INFO_TCP_SOCKETS => (Subject::TcpLinks, 64),
        RDS_INFO_IB_CONNECTIONS => (Subject::QueuePairs, 68),
        RDS6_INFO_IB_CONNECTIONS => (Subject::QueuePairs, 92),
        _ => return Err(Errno::NOPROTOOPT),
    };
    if room > 0 && value.is_null() {
        return Err(Errno::FAULT);
    }
    let queues = matches!(subject, Subject::Unsent | Subject::Unacknowledged | Subject::Unread);
    let report = super::report(socket, queues)?;
    // As on a kernel without `rds_rdma`.
    if subject == Subject::QueuePairs && !report.listeners.iter().any(|one| is_rdma(one.transport))
    {
        return Err(Errno::NOPROTOOPT);
    }
    let mut table = Table { bytes: Vec::new(), wide: option >= RDS6_INFO_CONNECTIONS };
    table.fill(subject, *report);
    debug_assert_eq!(table.bytes.len() % row_len, 0);
    len.write(table.bytes.len() as socklen_t)?;
    if table.bytes.len() > room {
        return Err(Errno::NOSPC);
    }
    value.write_bytes(&table.bytes).map(|()| row_len as c_int)
}

fn is_rdma(transport: TransportKind) -> bool {
    matches!(transport, TransportKind::Ib | TransportKind::Iwarp)
}

/// Rows being written.
struct Table {
    bytes: Vec<u8>,
    /// Whether addresses take 16 bytes. If not, only IPv4 is listed.
    wide: bool,
}

impl Table {
    fn fill(&mut self, subject: Subject, report: Report) {
        let wide = self.wide;
        let listed = |local: IpAddr| wide || local.is_ipv4();
        let connections = report.connections.iter().filter(|one| listed(one.local));
        let queues = report.queues.unwrap_or_default();
        let mut messages = |queue: &[QueuedMessage]| {
            queue.iter().filter(|one| listed(one.local.ip())).for_each(|one| self.message(one));
        };
        match subject {
            Subject::Unsent => messages(&queues.send),
            Subject::Unacknowledged => messages(&queues.retransmit),
            Subject::Unread => messages(&queues.receive),
            Subject::Counters => {
                for (name, value) in &report.counters {
                    self.text::<32>(name).put(*value);
                }
            }
            Subject::Sockets => {
                let open = report.sockets.iter().filter(|one| !one.lingering);
                let shown = open.filter(|one| wide || one.bound.is_some_and(|at| at.is_ipv4()));
                shown.for_each(|one| self.socket(one));
            }
            Subject::Connections => connections.for_each(|one| self.connection(one)),
            Subject::TcpLinks => connections.for_each(|one| self.tcp_link(one)),
            Subject::QueuePairs => {
                connections
                    .filter(|one| is_rdma(one.transport))
                    .for_each(|one| self.queue_pair(one));
            }
        }
    }

    fn connection(&mut self, connection: &ConnectionReport) {
        let transport = match connection.transport {
            TransportKind::Tcp => "tcp",
            TransportKind::Ib => "infiniband",
            TransportKind::Iwarp => "iwarp",
            TransportKind::Loop => "loopback",
        };
        let state = match connection.state {
            ConnectionState::Up => CONNECTED,
            ConnectionState::Connecting => CONNECTING,
            ConnectionState::Down => 0,
        };
        self.put(connection.next_tx)
            .put(connection.next_rx)
            .ip(connection.local)
            .ip(connection.remote);
        self.text::<16>(transport).put(state | if connection.sending { SENDING } else { 0 });
        self.narrow_only(connection.tos);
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
    }

    fn tcp_link(&mut self, connection: &ConnectionReport) {
        let Some(LinkInfo::Tcp { local, remote }) = connection.link else { return };
        self.ip(local.ip()).put(local.port().to_be()).ip(remote.ip()).put(remote.port().to_be());
        self.put([connection.header_remaining, connection.payload_remaining].map(u64::from));
        let (written, acknowledged) = (connection.link_written, connection.link_acknowledged);
        self.put([written, written, acknowledged].map(|count| count as u32));
        self.narrow_only(connection.tos);
    }

    fn queue_pair(&mut self, connection: &ConnectionReport) {
        let gid = |text: &str| text.parse().unwrap_or(Ipv6Addr::UNSPECIFIED).octets();
        let (gids, depths, level) = match &connection.link {
            Some(LinkInfo::Rdma(link)) => (
                [gid(&link.local_gid), gid(&link.remote_gid)],
                [link.send_depth, link.recv_depth, 1],
                link.service_level,
            ),
            _ => Default::default(),
        };
        // The zeros are the pool of memory regions, two bytes of padding and the fragment cache.
        self.ip(connection.local).ip(connection.remote).put(gids).put(depths).put([0u32; 2]);
        self.put([connection.tos, level, 0, 0]).put(0u32);
    }

    fn put(&mut self, value: impl IntoBytes + Immutable) -> &mut Self {
        self.bytes.extend_from_slice(value.as_bytes());
        self
    }

    /// For a field that the IPv6 structure lacks.
    fn narrow_only(&mut self, value: u8) {
        if !self.wide {
            self.put(value);
        }
    }

    fn ip(&mut self, ip: IpAddr) -> &mut Self {
        let bytes = address::to_bytes(ip);
        let len = if self.wide { bytes.len() } else { size_of::<Ipv4Addr>() };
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
