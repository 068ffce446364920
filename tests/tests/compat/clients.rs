//! The release's clients on this checkout's daemon.

use rds_tests::Build::{Current, Released};
use rds_tests::probe::{self, PYTHON};
use rds_tests::{Daemon, Netns, Process, Signal, run, wait_until};
use serde_json::Value;

use crate::support::*;

/// `rds-bench` uses the Rust API, and checks every byte.
fn bench(from: &Daemon, to: &Daemon, args: &str) -> Process {
    let [source, destination] =
        [from, to].map(|daemon| format!("{}@{}", daemon.address(), daemon.socket().display()));
    let mut command = tool(from, &format!("rds-bench --json --quiet --patience 10min {args}"));
    Process::spawn(command.args(["--from", &source, "--to", &destination]))
}

/// Asserts that the stream was perfect, and gives its length.
#[track_caller]
fn received(bench: Process) -> u64 {
    let result: Value = serde_json::from_str(&bench.wait().success()).unwrap();
    let stream = &result["stream"];
    for finding in ["lost", "duplicated", "reordered", "corrupt"] {
        assert_eq!(stream[finding], 0, "{result}");
    }
    assert_eq!(stream["received"], stream["sent"], "{result}");
    stream["received"].as_u64().unwrap()
}

#[test]
fn the_old_library_can_share_a_socket_whose_locks_were_biased() {
    let (daemon, program) = (Daemon::start(), rds_tests::c_program("shared-socket"));
    run(daemon
        .preloaded(&program)
        .env("SUCCESSOR_PRELOAD", Released.binary("librds_preload.so"))
        .args([&daemon.address().to_string(), "a_new_program_waits_for_the_owner"]));
}

#[test]
fn the_old_rust_api_streams_to_a_peer_and_on_one_host() {
    let [a, b] = pair([Current; 2]);
    for to in [&a, &b] {
        assert_eq!(received(bench(&a, to, "stream -s 8..1MiB -n 2000")), 2000);
        assert_eq!(received(bench(&a, to, "stream -s 64 -n 200000")), 200_000);
        let result = bench(&a, to, "latency -n 200").wait().success();
        assert_eq!(serde_json::from_str::<Value>(&result).unwrap()["latency"]["round_trips"], 200);
    }
}

#[test]
fn the_old_tokio_api_gets_its_answer() {
    let [a, b] = pair([Current; 2]);
    let (near, far) = (a.address(), b.address());
    let server = Process::spawn(&mut tool(&b, &format!("examples/echo {far}:4000")));
    server.wait_for_output("listening");
    let answer = run(&mut tool(&a, &format!("examples/tokio_fan_out {near}:0 {far}:4000")));
    assert_eq!(answer, format!("{far}:4000 says hello\n"));
}

#[test]
fn the_old_preload_library_answers_the_old_probes() {
    for (script, recording) in
        [("abi_probe.py", "expected.txt"), ("edge_probe.py", "edge_linux.txt")]
    {
        let Some(netns) = Netns::new() else { return };
        let daemon = with_old_clients(Current).netns(&netns).set("listen", "[]").start();
        let [script, recording] =
            [script, recording].map(|name| Released.source("tests/abi").join(name));
        assert!(probe::check(&netns, &daemon, &script, &recording) >= 50);
    }
}

#[test]
fn the_old_plain_mode_client_is_answered_and_told_of_a_missing_port() {
    let [a, b] = pair([Current; 2]);
    let (near, far) = (a.address(), b.address());
    let plain = |daemon: &Daemon, args: String| {
        let script = Released.source("examples/plain.py");
        Process::spawn(daemon.client(PYTHON).arg("-I").arg(script).args(args.split(' ')))
    };
    let server = plain(&b, format!("echo {far} 4000"));
    server.wait_for_output("listening");
    let text = "0123456789".repeat(10_000);
    let answer = plain(&a, format!("send {near} {far} 4000 {text}")).wait().success();
    assert!(answer == format!("{far} port 4000 says b'{text}'\n"));
    let failed = plain(&a, format!("send {near} {far} 4001 hello")).wait();
    assert_eq!(failed.stderr, format!("plain.py: no socket is bound to {far}:4001\n"));
}

#[test]
fn the_old_tools_command_the_daemon_and_follow_its_events() {
    let [a, b] = pair([Current; 2]);
    let (near, far) = (a.address(), b.address());
    let output = |line: &str| run(&mut tool(&a, line));
    assert_eq!(output(&format!("rds-ping -c 3 -i 0 -W 60 {far}")).matches("usec\n").count(), 3);

    let events = Process::spawn(&mut tool(&a, "rds-info --events --json"));
    events.wait_for_output("following");
    assert_eq!(output(&format!("rds-ctl reset {near} {far} --tos 0")), "reset 1 connection\n");
    assert_eq!(output("rds-ctl set spin.max=7us"), "spin.max = 7us\n");
    assert_eq!(output("rds-ctl get spin.max"), "7us\n");
    std::fs::write(a.config_path(), "spin.max = '9us'").unwrap();
    assert_eq!(output("rds-ctl reload"), "spin.max = 9us\n");
    for event in [r#""event":"drop""#, r#""reason":"user_reset""#, r#""event":"up""#, "spin.max"] {
        events.wait_for_output(event);
    }

    let refused = Process::spawn(&mut tool(&a, "rds-ctl set spin.max=1h")).wait();
    assert!(refused.stderr.contains("spin.max = 1h: must be at most"), "{refused}");
    let tables = output("rds-info");
    assert!(tables.contains(&far.to_string()) && tables.contains("user_reset"), "{tables}");
}

/// No refusal of the release's protocol is `EACCES` to its library, and this is the nearest.
#[test]
fn the_old_preload_library_gives_eperm_for_a_reserved_port() {
    let rules = "[{ ports = 7000, users = [] }]";
    let daemon = with_old_clients(Current).set("ports.rules", rules).start();
    let mut steps = daemon.preloaded(rds_tests::c_program("rds-steps"));
    steps.arg(daemon.address().to_string()).args(["open", "bind=7001", "open", "bind=7000"]);
    assert_eq!(Process::spawn(&mut steps).wait().stdout, "bind: EPERM\n");
    assert_eq!(counter(&daemon, "bind_denied"), 1);
}

#[test]
fn a_socket_from_before_an_upgrade_has_a_user_and_no_groups() {
    let (uid, gid) = (nix::unistd::geteuid(), nix::unistd::getegid());
    let mut daemon = with_old_clients(Released).start();
    let programs = [7000, 7001].map(|port| {
        let mut steps = daemon.preloaded(rds_tests::c_program("rds-steps"));
        steps.arg(daemon.address().to_string()).args(["open", "wait=open"]);
        let program = Process::spawn(steps.arg(format!("bind={port}")));
        program.wait_for_output("wait: open");
        program
    });
    daemon.stop();
    let rules =
        format!("{{ ports = 7000, users = [{uid}] }}, {{ ports = 7001, groups = [{gid}] }}");
    std::fs::write(daemon.config_path(), format!("ports.rules = [{rules}]")).unwrap();
    daemon.launch_upgraded();
    let outputs = programs.map(|mut program| {
        program.signal(Signal::SIGUSR1);
        program.wait().stdout
    });
    assert_eq!(outputs, ["wait: open\n", "wait: open\nbind: EPERM\n"]);
    wait_until("the cause in the log", || daemon.log().contains("did not record its groups"));
}

fn run_through_an_upgrade(end: fn(&mut Daemon)) {
    let [mut a, mut b] = pair([Released; 2]);
    let mut stream = bench(&a, &b, "stream -s 8..64KiB -t 1h --rate 1000");
    wait_until("the stream to start", || counter(&b, "recv_messages") > 20);
    let audits = Audits::start(&a, &b);

    end(&mut a);
    a.launch_upgraded();
    Audits::flow([&a, &b]);
    end(&mut b);
    b.launch_upgraded();
    Audits::flow([&a, &b]);

    assert_nothing_given_up([&a, &b]);
    audits.finish();
    stream.signal(Signal::SIGINT);
    assert!(received(stream) > 20);
}

#[test]
fn old_clients_run_through_an_upgrade() {
    run_through_an_upgrade(Daemon::stop);
}

#[test]
fn old_clients_run_through_an_upgrade_after_a_crash() {
    run_through_an_upgrade(Daemon::kill);
}
