//! Reports for the tests of what is printed.

use rds_client::control::{
    ConnectionState, DetailedConnection, DetailedReport, DropRecord, LinkInfo,
};
use serde_json::json;

/// A report of these connections and nothing else.
pub fn report(connections: impl IntoIterator<Item = DetailedConnection>) -> DetailedReport {
    let mut report = DetailedReport::default();
    report.connections.extend(connections);
    report
}

/// A connection that is up and has never dropped.
pub fn connection(local: &str, remote: &str) -> DetailedConnection {
    serde_json::from_value(json!({
        "local": local, "remote": remote, "tos": 0, "transport": "tcp", "state": "up",
        "peer": "rdsd", "next_tx": 7, "next_rx": 5, "queued_bytes": 0, "sending": false,
        "paused": false, "congested_ports": 0, "sent_messages": 0, "sent_bytes": 0,
        "received_messages": 0, "received_bytes": 0, "retransmitted_messages": 0, "attempts": 1,
        "drops": {}, "history": [], "header_remaining": 48, "payload_remaining": 0,
        "link_written": 0, "link_acknowledged": 0,
    }))
    .unwrap()
}

/// Records a drop at this second of a fixed minute.
pub fn add_drop(connection: &mut DetailedConnection, reason: &str, detail: &str, second: u8) {
    let record: DropRecord = serde_json::from_value(json!({
        "reason": reason, "code": 0, "detail": detail, "was_up": true, "count": 1, "down_ms": 12,
        "at": format!("2030-01-02T03:04:{second:02}.000Z"),
    }))
    .unwrap();
    *connection.drops.entry(reason.into()).or_default() += 1;
    connection.last_drop = Some(record.clone());
    connection.history.push(record);
}

/// A report with a connection that works, and one of everything that can wait.
pub fn troubled() -> DetailedReport {
    let mut report = report((2..6).map(|host| connection("10.0.0.1", &format!("10.0.0.{host}"))));
    let [_, paused, waiting, dormant] = &mut report.connections[..] else { unreachable!() };
    (paused.paused, paused.details.paused_port) = (true, Some(4000));
    (waiting.details.waiting_bytes, waiting.details.waiting_ports) = (2048, vec![7, 9]);
    (dormant.state, dormant.details.dormant) = (ConnectionState::Down, true);
    let socket = json!({"bound": "10.0.0.1:4000", "comm": "echo", "stalled": "no state space"});
    report.sockets.push(serde_json::from_value(socket).unwrap());
    report.daemon.details.problem = Some("the folder is gone\n".into());
    report
}

/// Three paths of lane 0, of which 1 is paused and 2 is down, and one path of lane 4, which waits.
pub fn multipath() -> DetailedReport {
    let mut report = report((0..4).map(|_| connection("10.0.0.1", "10.0.0.2")));
    let [first, paused, down, lane] = &mut report.connections[..] else { unreachable!() };
    (paused.details.path, paused.next_tx, paused.sending) = (1, 11, true);
    (paused.paused, paused.details.paused_port) = (true, Some(4000));
    add_drop(paused, "user_reset", "", 1);
    (down.details.path, down.state) = (2, ConnectionState::Down);
    add_drop(down, "user_reset", "", 2);
    (lane.tos, lane.details.waiting_bytes) = (4, 64);
    for (up, port) in [first, paused, lane].into_iter().zip(1..) {
        let (local, remote) = ((up.local, port).into(), (up.remote, 16385).into());
        up.link = Some(LinkInfo::Tcp { local, remote });
    }
    report
}

/// The lines of a table, with single spaces between cells.
pub fn words(table: &str) -> Vec<String> {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}
