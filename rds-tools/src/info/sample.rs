//! Reports for the tests of what is printed.

use rds_client::control::{ConnectionReport, DropRecord};
use serde_json::json;

/// A connection that is up and has never dropped.
pub fn connection(local: &str, remote: &str) -> ConnectionReport {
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
pub fn add_drop(connection: &mut ConnectionReport, reason: &str, detail: &str, second: u8) {
    let record: DropRecord = serde_json::from_value(json!({
        "reason": reason, "code": 0, "detail": detail, "was_up": true, "count": 1, "down_ms": 12,
        "at": format!("2030-01-02T03:04:{second:02}.000Z"),
    }))
    .unwrap();
    *connection.drops.entry(reason.into()).or_default() += 1;
    connection.last_drop = Some(record.clone());
    connection.history.push(record);
}
