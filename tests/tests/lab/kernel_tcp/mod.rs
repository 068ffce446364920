//! rdsd against Linux's `rds_tcp`. Every case runs with rdsd as the lower and the higher address.

mod bench;
mod paths;
mod tls;

use std::thread::sleep;
use std::time::Duration;

use bench::{Audit, Bench, Ends, Sender, boot, case, drops, pass};
use bench::{start, tolerate, wait_for_traffic};
use rds_tests::audit::figure;
use rds_tests::lab::{Lab, v4, v6};
use rds_tests::requests::{self, HostWithoutGrants};
use rds_tests::{Daemon, Process, scale, sh, wait_until};

#[test]
fn traffic() {
    boot(Lab::new(), |bench| {
        case("either side first, IPv4 and IPv6", || either_side_first(bench));
        case("congestion", || congestion(bench));
        case("clients that overrun an echo server", || overrun(bench));
        case("several paths wanted", || paths::wanted(bench));
        case("beside hosts that take up TLS", || tls::rollout(bench));
        case("a kernel that cannot dial back", || behind_a_firewall(bench));
        case("idle", || idle(bench));
    });
}

/// What differs on Linux 7. The other two tests run on it with `LAB_KERNEL=7`.
#[test]
fn linux_7() {
    boot(Lab::new().kernel("7"), |bench| {
        case("several paths", || paths::through_faults_and_changes(bench));
        case("replacing a kernel", || replace_a_kernel(bench));
        case("a kernel that cannot dial back", || behind_a_firewall(bench));
        case("pings turned off", || paths::with_pings_off(bench));
    });
}

#[test]
fn faults() {
    boot(Lab::new(), |bench| {
        let ends = bench.ends(v4);
        let mut daemon = start(&ends);
        case("connection kills", || kills(bench, &mut daemon, &ends));
        case("clean stops", || clean_stops(bench, &mut daemon, &ends));
        case("crash", || crash(bench, &mut daemon, &ends));
        case("lost state", || {
            daemon.kill();
            daemon = start(&ends);
            pass(bench.streams(&daemon, &ends, 100, ""));
            bench.accepts_others();
        });
        case("module reload", || module_reload(bench, &daemon, &ends));
        drop(daemon);
        case("replacing a kernel", || replace_a_kernel(bench));
    });
}

fn either_side_first(bench: &Bench) {
    let rdsd_first = [bench.ends(v4), bench.ends(v6)].concat();
    let kernel_first = [bench.ends(v4), bench.ends(v6)].concat();
    let all = [&rdsd_first[..], &kernel_first].concat();
    let daemon = start(&all);
    let audits = |ends: &[Ends], sender| -> Vec<_> {
        ends.iter().map(|&ends| bench.audit(Some(&daemon), ends, sender, 200, ["", ""])).collect()
    };
    for [first, second] in [[Sender::Rdsd, Sender::Kernel], [Sender::Kernel, Sender::Rdsd]] {
        pass(audits(&rdsd_first, first).into_iter().chain(audits(&kernel_first, second)));
    }
    bench.pings(&daemon, &all);
    // Linux refuses a message that is larger than its send buffer.
    bench.kernel.sh("sysctl -w net.core.wmem_max=4194304");
    pass(bench.streams(&daemon, &all[..2], 6, "-m 1048576 -b 2097152"));
    assert_eq!(drops(&daemon).0, [""; 0]);
    assert!(all.iter().all(|ends| bench.sockets(ends.rdsd) == 1), "one path is offered");
}

/// rdsd then dials a reversed link, which a kernel must neither keep nor park.
fn behind_a_firewall(bench: &Bench) {
    let [_, ends] = bench.ends(v4);
    let builder = Daemon::builder().listen(ends.rdsd).set("reconnect.timeout", "1500ms");
    let daemon = builder.start();
    let rule = format!("ip daddr {} tcp dport 16385 reject with tcp reset", ends.rdsd);
    sh(&format!(
        "nft 'table ip wall {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}'"
    ));
    let audit = bench.audit(Some(&daemon), ends, Sender::Rdsd, 100, ["", ""]);
    wait_until("the kernel to refuse a reversed link", || {
        let connections = daemon.control().report().unwrap().connections;
        let mut history = connections.iter().flat_map(|connection| &connection.history);
        history.any(|it| it.reason == "no_dial_back" && it.detail.contains("nor keep a link"))
    });
    bench.accepts_others();
    sh("nft delete table ip wall");
    pass([audit]);
}

fn congestion(bench: &Bench) {
    let ends = bench.ends(v4);
    let daemon = start(&ends);
    let count = scale("RDS_CONGESTED_MESSAGES", 300);
    let cases = ends.iter().flat_map(|&ends| [(ends, Sender::Rdsd), (ends, Sender::Kernel)]);
    let options = ["-b 16384 -m 1024", "-b 8192 -d 3000"];
    let audits =
        cases.map(|(ends, sender)| bench.audit(Some(&daemon), ends, sender, count, options));
    for report in pass(audits.collect::<Vec<_>>()) {
        println!("{report}");
        assert!(figure(&report, "enobufs") > 0, "the sender was never held back: {report}");
    }
    assert_eq!(drops(&daemon).0, [""; 0]);
}

fn overrun(bench: &Bench) {
    for ends in bench.ends(v4) {
        let builder = Daemon::builder().listen(ends.rdsd).set("limits.receive_overrun", 0);
        let kernel = HostWithoutGrants::Kernel(bench.kernel, ends.kernel);
        requests::overrun(&mut builder.start(), kernel, bench.port());
    }
}

/// Some connections see the kernel answer pings and then stop; the others never see an answer.
fn idle(bench: &Bench) {
    let (answered, unanswered) = (bench.ends(v4), bench.ends(v4));
    let all = [answered, unanswered].concat();
    let daemon = start(&all);
    let twice_the_timeout = Duration::from_secs(scale("RDS_IDLE_SECONDS", 7));
    bench.pings(&daemon, &answered);
    sleep(twice_the_timeout);
    assert_eq!(drops(&daemon).0, [""; 0]);

    bench.kernel.sh("sysctl -w net.rds.ping_enable=0");
    pass(bench.streams(&daemon, &unanswered, 100, ""));
    sleep(twice_the_timeout);
    pass(bench.streams(&daemon, &all, 100, ""));
    assert_eq!(drops(&daemon).0, [""; 0]);
    assert!(all.iter().all(|ends| bench.sockets(ends.rdsd) == 1), "a spare link is left");
}

/// Runs `fault` under two-way traffic on each connection, each time once that traffic has resumed.
/// Gives the audits of the streams from rdsd, and of those from the kernel.
fn under_load(
    bench: &Bench,
    daemon: &mut Daemon,
    ends: &[Ends],
    times: u64,
    mut fault: impl FnMut(&mut Daemon, u64),
) -> [Vec<Audit>; 2] {
    let end = format!("/run/end.{}", bench.port());
    let sending = format!("-r {} -m 2048 -e {end}", scale("RDS_KERNEL_RATE", 40));
    let audits = [Sender::Rdsd, Sender::Kernel].map(|sender| {
        let audit = |&ends| bench.audit(Some(daemon), ends, sender, 10_000_000, [&sending, "-u"]);
        ends.iter().map(audit).collect()
    });
    for round in 0..times {
        wait_for_traffic(daemon, ends);
        fault(daemon, round);
    }
    wait_for_traffic(daemon, ends);
    std::fs::write(&end, "").unwrap();
    bench.kernel.sh(&format!(": >{end}"));
    audits
}

fn all_pass(audits: [Vec<Audit>; 2]) {
    pass(audits.into_iter().flatten()).iter().for_each(|report| print!("{report}"));
}

fn kills(bench: &Bench, daemon: &mut Daemon, ends: &[Ends]) {
    let kill = "ss -K -Htn state established '( sport = 16385 or dport = 16385 )'";
    let times = scale("RDS_KERNEL_KILLS", 30);
    all_pass(under_load(bench, daemon, ends, times + times / 3, |daemon, round| match round % 8 {
        0 | 2 | 5 => drop(sh(kill)),
        1 | 4 | 6 => drop(bench.kernel.sh(kill)),
        _ => {
            for ends in ends {
                daemon.control().reset(ends.rdsd, Some(ends.kernel), None).unwrap();
            }
        }
    }));
    let (lines, sum) = drops(daemon);
    println!("{lines:#?}");
    assert!(sum >= 2 * (times + times / 3), "each fault is a drop with a cause");
}

fn clean_stops(bench: &Bench, daemon: &mut Daemon, ends: &[Ends]) {
    let times = scale("RDS_KERNEL_STOPS", 6);
    all_pass(under_load(bench, daemon, ends, times, |daemon, _| daemon.restart()));
}

/// What TCP had acknowledged for rdsd but rdsd had not read is gone, so only one way is perfect.
fn crash(bench: &Bench, daemon: &mut Daemon, ends: &[Ends]) {
    let [from_rdsd, from_kernel] = under_load(bench, daemon, ends, 3, |daemon, _| {
        daemon.kill();
        daemon.launch();
    });
    pass(from_rdsd);
    tolerate("lost", from_kernel);
}

/// The reloaded kernel knows nobody, so rdsd must come back by itself, even as the higher address.
fn module_reload(bench: &Bench, daemon: &Daemon, ends: &[Ends]) {
    bench.kernel.sh("rmmod rds_tcp rds");
    wait_until("the connections to close", || ends.iter().all(|e| bench.sockets(e.rdsd) == 0));
    let pings = ends.iter().map(|Ends { rdsd, kernel }| {
        let arguments = format!("{rdsd} {kernel} {} 1", bench.port());
        Process::spawn(daemon.preloaded("rds-echo").args(arguments.split(' ')))
    });
    let pings: Vec<_> = pings.collect();
    bench.kernel.sh("modprobe rds_tcp");
    for ping in pings {
        ping.wait().success();
    }
    pass(bench.streams(daemon, ends, 100, ""));
}

fn replace_a_kernel(bench: &Bench) {
    let ends = bench.ends(v4);
    sh("modprobe rds_tcp");
    for Ends { rdsd, kernel } in ends {
        // Sockets are hashed to paths by port, so these advance the sequences of most paths.
        let pings =
            format!("for port in {{3000..3015}}; do rds-echo {rdsd} {kernel} $port 5; done");
        sh(&pings);
        wait_until("eight paths", || bench.sockets(rdsd) == 8);
    }
    sh("rmmod rds_tcp rds");

    // The kernel queues these on their old paths while nobody is there.
    let queued = ends.map(|Ends { rdsd, kernel }| {
        bench.kernel.spawn(&format!(
            "for port in {{1..8}}; do rds-echo {kernel} {rdsd} $(({} + port)) 3 & pids+=($!); done
             for pid in ${{pids[@]}}; do wait $pid; done",
            bench.port() + 1000 * u16::from(rdsd > kernel) + 1000,
        ))
    });
    sleep(Duration::from_secs(1));
    let mut daemon = start(&ends);
    let [from_rdsd, from_kernel] = under_load(bench, &mut daemon, &ends, 1, |daemon, _| {
        wait_until("the paths to be merged", || {
            let connections = daemon.control().report().unwrap().connections;
            connections.iter().filter(|c| c.drops.contains_key("reconfigured")).count()
                == ends.len()
        });
    });
    for pings in queued {
        pings.wait().success();
    }
    pass(from_rdsd);
    // Where a socket moves to path 0, a message can overtake those still on its old path.
    tolerate("reordered", from_kernel);
    assert!(ends.iter().all(|ends| bench.sockets(ends.rdsd) == 1));
    all_pass(under_load(bench, &mut daemon, &ends, 2, |daemon, _| daemon.restart()));
    bench.pings(&daemon, &ends);
    bench.accepts_others();
}
