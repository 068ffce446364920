//! `rds-ctl trace`.

use std::net::IpAddr;
use std::time::Instant;

use rds_client::control::{Direction, TraceRecord, TracedFrame};
use rds_client::{RdsSocket, Trace};
use rds_tests::certificates::Authority;
use rds_tests::{Daemon, Process, TIMEOUT, address, address_pair};

use crate::support::{address_of, bytes, receive};

/// Heartbeats keep a trace going for ever, so the time limit is for the whole wait.
#[track_caller]
fn next(trace: &mut Trace, start: Instant) -> TraceRecord {
    let left = TIMEOUT.checked_sub(start.elapsed());
    left.and_then(|left| trace.recv(Some(left)).unwrap()).expect("the record has not come")
}

/// What the trace has, up to and including the first frame that `is_last` picks.
#[track_caller]
fn records_until(trace: &mut Trace, is_last: impl Fn(&TracedFrame) -> bool) -> Vec<TraceRecord> {
    let (mut records, began) = (Vec::new(), Instant::now());
    while !matches!(records.last(), Some(TraceRecord::Frame(frame)) if is_last(frame)) {
        records.push(next(trace, began));
    }
    records
}

fn frames(records: &[TraceRecord]) -> impl Iterator<Item = &TracedFrame> {
    records
        .iter()
        .filter_map(|r| if let TraceRecord::Frame(frame) = r { Some(frame) } else { None })
}

fn start(daemon: &Daemon, peer: IpAddr, tos: Option<u8>) -> Trace {
    daemon.control().trace(&[peer], tos).unwrap()
}

fn pass(from: &RdsSocket, to: &RdsSocket, len: usize) {
    from.send_to(&bytes(len, 0), address_of(to)).unwrap();
    assert_eq!(receive(to).len(), len);
}

#[test]
fn under_tls_each_end_traces_the_headers_that_the_other_does() {
    let (authority, (lower, higher)) = (Authority::new("test"), address_pair());
    let patient = || Daemon::builder().set("heartbeat.timeout", "1h");
    let [a, b, other] = [lower, higher, address()].map(|at| authority.start(patient(), at));
    let mut traces = [start(&a, higher, None), start(&b, lower, None)];
    let (sender, reader, bystander) = (a.bind(4000), b.bind(4001), other.bind(4002));
    // The long ones are cut across writes, and most often placed straight in the reader's ring.
    let sizes = [0, 100, 1 << 20, 5000, 300_000, 7];
    for len in sizes {
        pass(&sender, &bystander, 1);
        pass(&sender, &reader, len);
    }
    assert!(a.connection(higher).unwrap()["tls"].is_object());

    let [here, there] = traces.each_mut().map(|trace| records_until(trace, |frame| frame.len == 7));
    let headers = |records, direction| -> Vec<_> {
        frames(records).filter(|f| f.direction == direction).map(|f| &f.header).collect()
    };
    assert_eq!(headers(&here, Direction::Out), headers(&there, Direction::In));
    let messages = frames(&here).filter(|frame| frame.kind == "message");
    let seen: Vec<_> = messages.map(|m| (m.sequence, m.len as usize, m.destination)).collect();
    assert_eq!(seen, (2..).zip(sizes).map(|(n, len)| (n, len, 4001)).collect::<Vec<_>>());
    assert_eq!(frames(&here).filter(|frame| frame.remote == higher).count(), here.len());
    for (kind, direction) in [
        ("greeting", Direction::Out),
        ("greeting", Direction::In),
        ("map", Direction::In),
        ("ask", Direction::Out),
        ("grant", Direction::In),
    ] {
        assert!(frames(&here).any(|f| f.kind == kind && f.direction == direction), "no {kind}");
    }
}

#[test]
fn the_command_prints_one_lane_of_a_link_that_was_up_before() {
    let (a, b) = Daemon::pair();
    let (base, lane, reader) = (a.bind(4000), a.bind(4002), b.bind(4001));
    lane.set_tos(4).unwrap();
    pass(&lane, &reader, 1);
    let (here, there) = (b.address(), a.address());
    let mut command = b.tool("rds-ctl");
    let trace = Process::spawn(command.args(["trace", &there.to_string(), "--tos", "4"]));
    trace.wait_for_output(&format!("rds-ctl: tracing {there}\n"));
    pass(&base, &reader, 11);
    pass(&lane, &reader, 22);
    trace.wait_for_output(&format!(" {here}:4001 <- {there}:4002 tos 4 message seq 3 ack "));
    trace.wait_for_output(&format!(" {here}:0 -> {there}:0 tos 4 ack seq 0 ack 3 len 0 "));
    assert!(trace.stdout().lines().all(|line| line.contains(" tos 4 ")), "{}", trace.stdout());
    assert!(b.log().contains("audit action=trace outcome=allowed"), "{}", b.log());

    let json = rds_tests::run(command.args(["--json", "--count", "1"]));
    let record: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&record["trace"], &record["tos"]), (&"frame".into(), &4.into()));
    let own = Process::spawn(b.tool("rds-ctl").args(["trace", &here.to_string()])).wait();
    assert!(!own.status.success() && own.stderr.contains("use no link"), "{own}");
}

#[test]
fn a_reader_that_stalls_holds_nothing_up_and_is_told_what_it_missed() {
    const MESSAGES: u64 = 20_000;
    let (a, b) = Daemon::pair();
    let (sender, reader) = (a.bind(4000), b.bind(4001));
    let [mut stalled, mut ended] = [(); 2].map(|()| start(&a, b.address(), None));
    // Too long to be bundled, so each is a frame.
    std::thread::scope(|scope| {
        scope.spawn(|| (0..MESSAGES).for_each(|_| assert_eq!(receive(&reader).len(), 300)));
        (0..MESSAGES).for_each(|_| _ = sender.send_to(&[0; 300], address_of(&reader)).unwrap());
    });
    assert!(ended.recv(Some(TIMEOUT)).unwrap().is_some());
    drop(ended);

    let (mut kept, mut skipped, began) = (0, 0, Instant::now());
    while skipped == 0 {
        match next(&mut stalled, began) {
            TraceRecord::Skipped { frames, .. } => skipped = frames,
            _ => kept += 1,
        }
    }
    assert!(kept < MESSAGES * 3 / 4, "{kept} records were held");
    pass(&sender, &reader, 7);
    let rest = records_until(&mut stalled, |frame| frame.len == 7);
    let count = |record: &TraceRecord| match record {
        TraceRecord::Skipped { frames, .. } => *frames,
        _ => 1,
    };
    assert!(kept + skipped + rest.iter().map(count).sum::<u64>() > MESSAGES);
}

#[test]
fn traces_are_limited_and_one_that_has_ended_does_not_count() {
    let (daemon, peer) = (Daemon::start(), address());
    let mut traces: Vec<_> = (0..8).map(|_| start(&daemon, peer, None)).collect();
    let refusal = daemon.control().trace(&[peer], None).unwrap_err().to_string();
    assert!(refusal.contains("8 traces are running already"), "{refusal}");
    traces.pop();
    rds_tests::wait_until("room for a trace", || daemon.control().trace(&[peer], None).is_ok());
}
