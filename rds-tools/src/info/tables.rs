//! The tables. Those that Oracle's `rds-info` has keep its titles and columns.

use std::net::{Ipv4Addr, SocketAddr};

use rds_client::control::{ConnectionReport, ConnectionState, QueuedMessage, Queues, Report};
use rds_proto::transport::LinkInfo;

use super::{Selection, bonding, drops};
use crate::table::{Table, optional, row};

/// Every table that was asked for. Drops come last, where a terminal still shows them.
pub(super) fn render(report: &Report, wanted: &Selection) -> String {
    let none = Queues::default();
    let queues = report.queues.as_ref().unwrap_or(&none);
    let sections: &[(bool, &dyn Fn() -> String)] = &[
        (wanted.counters, &|| counters(report)),
        (wanted.receive_queue, &|| queue("Receive Message Queue", &queues.receive)),
        (wanted.send_queue, &|| queue("Send Message Queue", &queues.send)),
        (wanted.retransmit_queue, &|| queue("Retransmit Message Queue", &queues.retransmit)),
        (wanted.listeners, &|| listeners(report)),
        (wanted.bonding, &|| bonding::render(&report.bonding, wanted.bonding)),
        (wanted.sockets, &|| sockets(report)),
        (wanted.tcp, &|| tcp(report)),
        (wanted.ib, &|| rdma(report)),
        (wanted.connections, &|| connections(report)),
        (wanted.paths, &|| paths(report)),
        (wanted.history, &|| drops::history(report)),
        (wanted.drops, &|| drops::summary(report)),
    ];
    let chosen = sections.iter().filter(|(named, _)| *named || wanted.is_empty());
    let texts = chosen.map(|(_, section)| section()).filter(|text| !text.is_empty());
    texts.collect::<Vec<_>>().join("\n")
}

fn counters(report: &Report) -> String {
    let rows = report.counters.iter().map(|(name, value)| row![name, value]);
    Table::new("Counters", "<CounterName Value", rows).to_string()
}

fn queue(title: &'static str, messages: &[QueuedMessage]) -> String {
    let rows =
        messages.iter().map(|QueuedMessage { local, remote, tos, sequence, bytes, .. }| {
            row![local.ip(), local.port(), remote.ip(), remote.port(), tos, sequence, bytes]
        });
    Table::new(title, "<LocalAddr LPort <RemoteAddr RPort Tos Seq Bytes", rows).to_string()
}

fn listeners(report: &Report) -> String {
    let rows = report.listeners.iter().map(|listener| {
        let state = listener.waiting.as_ref().map(|why| format!("waiting: {why}"));
        row![listener.address, listener.transport, state.as_deref().unwrap_or("listening")]
    });
    let loopback = report.listeners.is_empty().then(|| row!["loopback", "loop", "no network"]);
    Table::new("Listeners", "<LocalAddr <Trans <State", rows.chain(loopback)).to_string()
}

fn sockets(report: &Report) -> String {
    let rows = report.sockets.iter().map(|socket| {
        let [bound, to] = [socket.bound, socket.connected]
            .map(|address| address.unwrap_or(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), 0)));
        row![
            bound.ip(),
            bound.port(),
            to.ip(),
            to.port(),
            socket.send_buffer,
            socket.receive_buffer,
            socket.inode,
            u8::from(socket.congested),
            socket.pid,
            format!("{}{}", socket.comm, if socket.lingering { " (closed)" } else { "" }),
        ]
    });
    let headings = "<BoundAddr BPort <ConnAddr CPort SndBuf RcvBuf Inode Cong Pid <Comm";
    Table::new("RDS Sockets", headings, rows).to_string()
}

fn flags(connection: &ConnectionReport) -> String {
    let failed = connection.state == ConnectionState::Down && connection.last_drop.is_some();
    let flags = [
        ('s', connection.sending),
        ('c', connection.state == ConnectionState::Connecting),
        ('C', connection.state == ConnectionState::Up),
        ('E', failed),
    ];
    flags.iter().map(|&(letter, set)| if set { letter } else { '-' }).collect()
}

fn connections(report: &Report) -> String {
    let rows = report.connections.iter();
    let rows = rows.map(|c| row![c.local, c.remote, c.tos, c.next_tx, c.next_rx, flags(c)]);
    Table::new("RDS Connections", "<LocalAddr <RemoteAddr Tos NextTX NextRX Flgs", rows).to_string()
}

fn paths(report: &Report) -> String {
    let second = |at: Option<&String>| optional(at.map(|at| at.get(..19).unwrap_or(at)));
    let rows = report.connections.iter().map(|c| {
        row![
            c.local,
            c.remote,
            c.tos,
            c.transport,
            0,
            second(c.connected_at.as_ref()),
            second(c.attempt_at.as_ref()),
            second(c.last_drop.as_ref().map(|drop| &drop.at)),
            c.attempts,
            flags(c),
            optional(c.down_ms.map(|ms| format!("{:.3}", ms as f64 / 1e3))),
            optional(c.last_drop.as_ref().map(|drop| &drop.reason)),
        ]
    });
    let headings = "<LocalAddr <RemoteAddr Tos <Trans P <Connected@ <Attempt@ <Reset@ Attempts \
                    <RDS Down(Secs) <Reason";
    Table::new("RDS Paths", headings, rows).to_string()
}

fn tcp(report: &Report) -> String {
    let rows = report.connections.iter().filter_map(|c| {
        let Some(LinkInfo::Tcp { local, remote, .. }) = &c.link else { return None };
        Some(row![
            local.ip(),
            local.port(),
            remote.ip(),
            remote.port(),
            c.header_remaining,
            c.payload_remaining,
            c.link_written,
            c.link_written,
            c.link_acknowledged,
        ])
    });
    let headings = "<LocalAddr LPort <RemoteAddr RPort HdrRemain DataRemain SentNxt ExpectUna \
                    SeenUna";
    Table::new("TCP Connections", headings, rows).to_string()
}

fn rdma(report: &Report) -> String {
    let rows = report.connections.iter().filter_map(|c| {
        let Some(LinkInfo::Rdma(link)) = &c.link else { return None };
        Some(row![
            c.local,
            c.remote,
            c.tos,
            link.service_level,
            link.local_gid,
            link.remote_gid,
            link.local_qp,
            link.remote_qp,
        ])
    });
    let headings = "<LocalAddr <RemoteAddr Tos SL <LocalDev <RemoteDev SrcQPNo DstQPNo";
    Table::new("RDS IB Connections", headings, rows).to_string()
}
