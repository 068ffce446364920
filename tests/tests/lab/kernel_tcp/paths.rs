//! `tcp.paths` with a kernel.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rds_client::control::{ConnectionState, DetailedConnection};
use rds_proto::transport::LinkInfo;
use rds_tests::lab::v4;
use rds_tests::{Daemon, scale, sh, wait_until};

use super::bench::{Audit, Bench, Ends, Sender, drops, pass};
use super::bench::{start, start_with_paths, wait_for_traffic};

/// Streams in each direction on each connection. Their ports fall on several paths.
const STREAMS: usize = 3;

fn paths(daemon: &Daemon, ends: Ends) -> Vec<DetailedConnection> {
    let all = daemon.control().detailed_report(false).unwrap().connections;
    all.into_iter().filter(|path| path.local == ends.rdsd).collect()
}

/// Waits until each connection has exactly `count` paths, and all are up.
#[track_caller]
fn wait_for_paths(daemon: &Daemon, ends: &[Ends], count: usize) {
    wait_until(&format!("{count} paths"), || {
        sleep(Duration::from_millis(50));
        ends.iter().map(|&ends| paths(daemon, ends)).all(|paths| {
            paths.len() == count && paths.iter().all(|path| path.state == ConnectionState::Up)
        })
    });
}

/// Waits until each direction of each connection has brought messages on more than one path.
#[track_caller]
fn wait_for_spread(daemon: &Daemon, ends: &[Ends]) {
    // An audit's receiver sends two or three messages of its own.
    const A_STREAM: u64 = 10;
    for &ends in ends {
        let before = paths(daemon, ends);
        wait_until("streams on several paths, both ways", || {
            sleep(Duration::from_millis(50));
            let now = paths(daemon, ends);
            let busy = |count: fn(&DetailedConnection) -> u64| {
                now.iter().zip(&before).filter(|(a, b)| count(a) > count(b) + A_STREAM).count()
            };
            busy(|path| path.sent_messages) > 1 && busy(|path| path.received_messages) > 1
        });
    }
}

/// A kernel that does not number its paths gets one all the same.
pub fn wanted(bench: &Bench) {
    let ends = bench.ends(v4);
    let daemon = start_with_paths(&ends, 8);
    pass((0..2).flat_map(|_| bench.streams(&daemon, &ends, 100, "")).collect::<Vec<_>>());
    let count = if bench.numbers_paths() { 8 } else { 1 };
    wait_for_paths(&daemon, &ends, count);
    assert_eq!(ends.map(|ends| bench.sockets(ends.rdsd)), [count; 2]);
    assert_eq!(drops(&daemon).0, [""; 0]);
}

fn kill_a_path(bench: &Bench, daemon: &Daemon, ends: Ends, round: usize) {
    let path = &paths(daemon, ends)[round * 3 % 8];
    let Some(LinkInfo::Tcp { local, remote }) = path.link else { panic!("{path:?} is down") };
    let killed = match round % 2 {
        0 => sh(&format!("ss -HKtn src {local} dst {remote}")),
        _ => bench.kernel.sh(&format!("ss -HKtn src {remote} dst {local}")),
    };
    assert_eq!(killed.lines().count(), 1, "{killed}");
    wait_until("the drop", || paths(daemon, ends)[round * 3 % 8].drops != path.drops);
}

pub fn through_faults_and_changes(bench: &Bench) {
    let ends = bench.ends(v4);
    let mut daemon = start_with_paths(&ends, 8);
    let end = format!("/run/end.{}", bench.port());
    let sending = format!("-r {} -m 2048 -e {end}", scale("RDS_KERNEL_RATE", 20));
    let mut audits: Vec<Audit> = Vec::new();
    for (ends, sender) in ends.iter().flat_map(|&e| [(e, Sender::Rdsd), (e, Sender::Kernel)]) {
        let audit = |_| bench.audit(Some(&daemon), ends, sender, 10_000_000, [&sending, "-u"]);
        audits.extend((0..STREAMS).map(audit));
    }
    wait_for_paths(&daemon, &ends, 8);
    wait_for_spread(&daemon, &ends);

    for round in 0..scale("RDS_KERNEL_PATH_KILLS", 2) as usize {
        ends.iter().for_each(|&ends| kill_a_path(bench, &daemon, ends, round));
        wait_for_paths(&daemon, &ends, 8);
    }
    daemon.restart();
    wait_for_paths(&daemon, &ends, 8);
    wait_for_spread(&daemon, &ends);

    // Five is not a power of two, so the kernel gets four. As the lower address it goes on dialling
    // the other four that it once had, and leaves them unused.
    for (merges, setting, counts) in [(1, 5, [4, 8]), (2, 1, [1, 1])] {
        daemon.control().set(&[format!("tcp.paths={setting}")]).unwrap();
        for (ends, count) in ends.into_iter().zip(counts) {
            wait_until("the merge", || {
                sleep(Duration::from_millis(50));
                paths(&daemon, ends)[0].drops.get("reconfigured") == Some(&merges)
            });
            wait_for_paths(&daemon, &[ends], count);
        }
        wait_for_traffic(&daemon, &ends);
    }
    assert_eq!(ends.map(|ends| bench.sockets(ends.rdsd)), [1; 2]);

    std::fs::write(&end, "").unwrap();
    bench.kernel.sh(&format!(": >{end}"));
    pass(audits).iter().for_each(|report| print!("{report}"));
}

/// The kernel falls silent on live links, and new ones never get an answer.
pub fn with_pings_off(bench: &Bench) {
    // With the lower address, such a kernel may never show that it numbers its paths.
    let (answered, [lower, _]) = (bench.ends(v4), bench.ends(v4));
    let (one, several) = (start(&answered), start_with_paths(&[lower], 2));
    bench.pings(&one, &answered);
    bench.kernel.sh("sysctl -w net.rds.ping_enable=0");
    let silent_until = Instant::now() + Duration::from_secs(scale("RDS_IDLE_SECONDS", 5));
    pass(bench.streams(&several, &[lower], 100, ""));
    wait_for_paths(&several, &[lower], 2);
    sleep(silent_until.saturating_duration_since(Instant::now()));
    pass(bench.streams(&one, &answered, 100, ""));
    assert_eq!([drops(&one).0, drops(&several).0].concat(), [""; 0]);
    assert_eq!([answered[0], answered[1], lower].map(|ends| bench.sockets(ends.rdsd)), [1, 1, 2]);
}
