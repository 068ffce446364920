//! Reports that one TCP host cannot produce at will. The offsets are those of the C structures.

use serde_json::{Value, json};

use super::*;

/// One path to 10.0.0.2 that is up, but for these fields.
fn path(fields: Value) -> Value {
    let mut path = json!({
        "local": "10.0.0.1", "remote": "10.0.0.2", "tos": 0, "transport": "tcp", "state": "up",
        "peer": "rdsd", "next_tx": 7, "next_rx": 5, "queued_bytes": 0, "sending": false,
        "paused": false, "congested_ports": 0, "sent_messages": 0, "sent_bytes": 0,
        "received_messages": 0, "received_bytes": 0, "retransmitted_messages": 0, "attempts": 1,
        "drops": {}, "history": [], "header_remaining": 48, "payload_remaining": 0,
        "link_written": 0, "link_acknowledged": 0,
    });
    path.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    path
}

fn list(paths: &[Value], subject: Subject, width: Width, dialect: Dialect) -> Vec<Vec<u8>> {
    let report = serde_json::from_value(json!({"connections": paths})).unwrap();
    let bytes = encode(&report, subject, width, dialect);
    bytes.chunks(row_len(subject, width, dialect)).map(Into::into).collect()
}

fn u32_at(row: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(row[at..at + 4].try_into().unwrap())
}

fn u64_at(row: &[u8], at: usize) -> u64 {
    u64::from_ne_bytes(row[at..at + 8].try_into().unwrap())
}

/// Out of order: paths 0, 1 and 5 of lane 0, and lane 4, and a connection over IPv6.
fn multipath() -> Vec<Value> {
    let link = |port: u16| {
        let [local, remote] = [([10, 0, 0, 1], port), ([10, 0, 0, 2], 16385)].map(Into::into);
        LinkInfo::Tcp { local, remote }
    };
    let drop = |code: u8, was_up: bool| {
        json!({
            "reason": "", "code": code, "detail": "", "was_up": was_up, "count": 1,
            "at": "1970-01-01T00:01:00.900Z",
        })
    };
    vec![
        path(json!({"path": 5, "next_tx": 55, "link": link(5), "last_drop": drop(61, false)})),
        path(json!({"tos": 4, "next_tx": 44, "state": "connecting"})),
        path(json!({"local": "::1", "remote": "::2"})),
        path(json!({"state": "down", "attempts": 3, "last_drop": drop(7, true)})),
        path(json!({
            "path": 1, "sending": true, "link": link(1),
            "attempt_at": "1970-01-01T00:00:08.000Z", "connected_at": "1970-01-01T00:00:09.000Z",
        })),
    ]
}

#[test]
fn a_connection_has_one_row_and_each_of_its_tcp_links_another() {
    let rows = list(&multipath(), Subject::Connections, Width::V4, Dialect::Linux);
    let seen: Vec<_> = rows.iter().map(|row| (u64_at(row, 0), row[40], row[41])).collect();
    assert_eq!(seen, [(7, CONNECTED | SENDING, 0), (44, CONNECTING, 4)]);
    let rows = list(&multipath(), Subject::Connections, Width::V6, Dialect::Oracle);
    assert_eq!(rows.iter().map(|row| row[65]).collect::<Vec<_>>(), [0, 4, 0]);
    let rows = list(&multipath(), Subject::TcpLinks, Width::V4, Dialect::Linux);
    assert_eq!(rows.iter().map(|row| &row[4..6]).collect::<Vec<_>>(), [[0, 1], [0, 5]]);
}

#[test]
fn paths_are_listed_under_their_connection() {
    let rows = list(&multipath(), Subject::Paths, Width::V4, Dialect::Linux);
    assert_eq!(rows.iter().map(|row| &row[48..50]).collect::<Vec<_>>(), [[0, 3], [4, 1]]);
    assert_eq!(rows[0][16..36], *b"\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\0\0\x02tcp\0");
    // The three times; the reason, the attempts and the path's number; the flags.
    let fields = |path: &[u8]| {
        ([0, 8, 16].map(|at| u64_at(path, at)), [24, 28, 32].map(|at| u32_at(path, at)), path[36])
    };
    let paths: Vec<_> = rows[0][50..].chunks(37).map(fields).collect();
    let wanted = [
        ([0, 0, 60], [6, 3, 0], 0),
        ([8, 9, 0], [0, 1, 1], CONNECTED | SENDING),
        ([0, 0, 0], [1061, 1, 5], CONNECTED),
    ];
    assert_eq!(paths[..3], wanted);
    assert_eq!(paths[3..], [([0; 3], [0; 3], 0); 5]);
    assert_eq!(list(&multipath(), Subject::Paths, Width::V6, Dialect::Linux).len(), 3);
}

#[test]
fn oracles_row_for_a_queue_pair_continues_that_of_linux() {
    let fields =
        json!({"service_level": 3, "fragment_size": 4096, "local_qp": 17, "remote_qp": 18});
    let link = LinkInfo::Rdma(serde_json::from_value(fields).unwrap());
    let rdma =
        json!({"transport": "ib", "tos": 2, "link": link, "sent_bytes": 10, "received_bytes": 20});
    let paths = [path(json!({})), path(rdma)];
    for (width, shift) in [(Width::V4, 0), (Width::V6, 24)] {
        let [linux, oracle] = [Dialect::Linux, Dialect::Oracle]
            .map(|dialect| list(&paths, Subject::QueuePairs, width, dialect).concat());
        assert_eq!([linux.len(), oracle.len()], [68 + shift, 176 + shift]);
        assert!(oracle.starts_with(&linux));
        let row = &oracle[shift..];
        assert_eq!(row[60..62], [2, 3]);
        assert_eq!([68, 76, 88].map(|at| u32_at(row, at)), [4096, 17, 18]);
        assert_eq!([104, 112].map(|at| u64_at(row, at)), [10, 20]);
    }
}
