//! The tables. Those that Oracle's `rds-info` has keep its titles, and the order of its
//! columns.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use rds_client::control::{
    ConnectionState, DetailedConnection, DetailedReport, QueuedMessage, Queues,
};
use rds_proto::transport::LinkInfo;

use super::{Selection, bonding, drops, rdma, regions, tls, waits};
use crate::table::{Table, optional, row};
use crate::text;

/// Every table that was asked for. Drops, what waits and any problem come last, where a terminal
/// still shows them.
pub(super) fn render(
    report: &DetailedReport,
    wanted: &Selection,
    fields: &[rdma::Field],
) -> String {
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
        (wanted.regions, &|| regions::render(report, wanted.regions)),
        (wanted.tcp, &|| tcp(report)),
        (wanted.ib, &|| rdma::render(report, fields)),
        (wanted.tls, &|| tls::render(report, wanted.tls)),
        (wanted.connections, &|| connections(report)),
        (wanted.paths, &|| paths(report)),
        (wanted.history, &|| drops::history(report)),
        (wanted.drops, &|| drops::summary(report)),
        (wanted.waits, &|| waits::render(report)),
        (false, &|| problem(report)),
    ];
    let chosen = sections.iter().filter(|(named, _)| *named || wanted.is_empty());
    let texts = chosen.map(|(_, section)| section()).filter(|text| !text.is_empty());
    texts.collect::<Vec<_>>().join("\n")
}

fn problem(report: &DetailedReport) -> String {
    waits::problem(report).map_or(String::new(), |text| format!("{}\n", rds_text::escape(&text)))
}

fn counters(report: &DetailedReport) -> String {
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

fn listeners(report: &DetailedReport) -> String {
    let rows = report.listeners.iter().map(|listener| {
        let state = listener.waiting.as_ref().map(|why| format!("waiting: {why}"));
        row![listener.address, listener.transport, state.as_deref().unwrap_or("listening")]
    });
    let loopback = report.listeners.is_empty().then(|| row!["loopback", "loop", "no network"]);
    Table::new("Listeners", "<LocalAddr <Trans <State", rows.chain(loopback)).to_string()
}

fn sockets(report: &DetailedReport) -> String {
    let rows = report.sockets.iter().map(|socket| {
        let [bound, to] = [socket.bound, socket.connected]
            .map(|address| address.unwrap_or(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), 0)));
        let closed = if socket.lingering { " (closed)" } else { "" };
        let stalled =
            optional(socket.details.stalled.as_ref().map(|why| format!(" (stalled: {why})")));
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
            format!("{}{closed}{stalled}", socket.comm),
        ]
    });
    let headings = "<BoundAddr BPort <ConnAddr CPort SndBuf RcvBuf Inode Cong Pid <Comm";
    Table::new("RDS Sockets", headings, rows).to_string()
}

/// For one path, or for all those of a connection.
fn flags(state: ConnectionState, paths: &[&DetailedConnection]) -> String {
    let flags = [
        ('s', paths.iter().any(|path| path.sending)),
        ('c', state == ConnectionState::Connecting),
        ('C', state == ConnectionState::Up),
        ('E', state == ConnectionState::Down && paths.iter().any(|path| path.last_drop.is_some())),
    ];
    flags.iter().map(|&(letter, set)| if set { letter } else { '-' }).collect()
}

fn connections(report: &DetailedReport) -> String {
    // Oracle's table has no such column, so it is there only when it has something to say.
    let connections = report.by_connection();
    let noted = connections.iter().any(|connection| waits::note(connection).is_some());
    let rows = connections.iter().map(|connection| {
        let (c, flags) = (connection.first(), flags(connection.state(), connection.paths()));
        let mut row = row![c.local, c.remote, c.tos, c.next_tx, c.next_rx, flags];
        row.extend(noted.then(|| optional(waits::note(connection))));
        row
    });
    let note = if noted { " <Note" } else { "" };
    let headings = format!("<LocalAddr <RemoteAddr Tos NextTX NextRX Flgs{note}");
    Table::new("RDS Connections", &headings, rows).to_string()
}

fn paths(report: &DetailedReport) -> String {
    let second = |at: Option<&String>| optional(at.map(|at| at.get(..19).unwrap_or(at)));
    let connections = report.by_connection();
    let rows = connections.iter().flat_map(|connection| connection.paths()).map(|&c| {
        row![
            c.local,
            c.remote,
            c.tos,
            c.transport,
            c.details.path,
            second(c.connected_at.as_ref()),
            second(c.attempt_at.as_ref()),
            second(c.last_drop.as_ref().map(|drop| &drop.at)),
            c.attempts,
            flags(c.state, &[c]),
            optional(c.down_ms.map(|ms| format!("{:.3}", ms as f64 / 1e3))),
            optional(c.last_drop.as_ref().map(|drop| &drop.reason)),
        ]
    });
    // A peer that has no connection gets a row for its latest failure, which comes last.
    let mut failed: BTreeMap<_, _> =
        report.failed_peers.iter().map(|row| ((row.local, row.remote), &row.failure)).collect();
    report.connections.iter().for_each(|c| _ = failed.remove(&(c.local, c.remote)));
    let rows = rows.chain(failed.into_iter().map(|((local, remote), failure)| {
        let listener = report.listeners.iter().find(|listener| listener.address == local);
        let (kind, at) = (optional(listener.map(|it| it.transport)), second(Some(&failure.at)));
        row![local, remote, 0, kind, 0, "-", at, at, failure.count, "---E", "-", failure.reason]
    }));
    let headings = "<LocalAddr <RemoteAddr Tos <Trans P <Connected@ <Attempt@ <Reset@ Attempts \
                    <RDS Down(Secs) <Reason";
    Table::new("RDS Paths", headings, rows).to_string()
}

fn tcp(report: &DetailedReport) -> String {
    let rows = report.connections.iter().filter_map(|c| {
        let Some(LinkInfo::Tcp { local, remote, .. }) = &c.link else { return None };
        let tcp = c.details.tcp;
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
            optional(tcp.map(|tcp| tcp.retransmissions)),
            optional(tcp.map(|tcp| text::span(Duration::from_micros(tcp.round_trip_us.into())))),
            optional(tcp.map(|tcp| tcp.mss)),
            optional(tcp.map(|tcp| tcp.path_mtu)),
        ])
    });
    let headings = "<LocalAddr LPort <RemoteAddr RPort HdrRemain DataRemain SentNxt ExpectUna \
                    SeenUna Retrans RTT MSS PMTU";
    Table::new("TCP Connections", headings, rows).to_string()
}

#[cfg(test)]
mod tests {
    use super::super::sample::{connection, multipath, report, troubled, words};
    use super::*;

    #[test]
    fn the_connections_have_a_note_only_if_one_of_them_waits() {
        let calm = connections(&report([connection("10.0.0.1", "10.0.0.2")]));
        assert!(
            calm.ends_with("Flgs\n10.0.0.1   10.0.0.2      0       7       5  --C-\n"),
            "{calm}"
        );
        let wanted = "\
RDS Connections:
LocalAddr  RemoteAddr  Tos  NextTX  NextRX  Flgs  Note
10.0.0.1   10.0.0.2      0       7       5  --C-  -
10.0.0.1   10.0.0.3      0       7       5  --C-  paused for local port 4000
10.0.0.1   10.0.0.4      0       7       5  --C-  2048 bytes wait for remote ports 7, 9
10.0.0.1   10.0.0.5      0       7       5  ----  dormant
";
        assert_eq!(connections(&troubled()), wanted);
    }

    #[test]
    fn a_connection_has_one_row_and_its_paths_one_each() {
        let wanted = [
            "10.0.0.1 10.0.0.2 0 7 5 s-C- path 1: paused for local port 4000; path 2: down",
            "10.0.0.1 10.0.0.2 4 7 5 --C- 64 bytes wait for room",
        ];
        let mut report = multipath();
        assert_eq!(words(&connections(&report))[2..], wanted);
        let wanted = [
            "10.0.0.1 10.0.0.2 0 tcp 0 - - - 1 --C- - -",
            "10.0.0.1 10.0.0.2 0 tcp 1 - - 2030-01-02T03:04:01 1 s-C- - user_reset",
            "10.0.0.1 10.0.0.2 0 tcp 2 - - 2030-01-02T03:04:02 1 ---E - user_reset",
            "10.0.0.1 10.0.0.2 4 tcp 0 - - - 1 --C- - -",
        ];
        assert_eq!(words(&tcp(&report)).len(), 2 + 3);
        report.connections.reverse();
        assert_eq!(words(&paths(&report))[2..], wanted);
    }

    #[test]
    fn the_default_output_names_a_stalled_socket_and_ends_with_the_problem() {
        let text = render(&troubled(), &Selection::default(), &[]);
        assert!(text.contains("  echo (stalled: no state space)\n"), "{text}");
        assert!(text.ends_with("\nProblem: the folder is gone\\n\n"), "{text}");
    }
}
