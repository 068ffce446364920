//! `rds-info`, `rds-ping`, `rds-ctl` and `rds-bench`, as a user runs them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rds_client::{DropReason, SendError};
use rds_tests::{Daemon, Finished, Netns, Process, Signal, Traffic};
use rds_tests::{address, binary, run, wait_until};
use serde_json::{Value, json};

use crate::support::{address_of, fill, receive, report};

/// A command line without quoting, whose first word is one of the tools.
fn command(daemon: &Daemon, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = daemon.tool(words.next().unwrap());
    command.args(words);
    command
}

fn start(daemon: &Daemon, line: &str) -> Process {
    Process::spawn(&mut command(daemon, line))
}

#[track_caller]
fn output(daemon: &Daemon, line: &str) -> String {
    start(daemon, line).wait().success()
}

#[track_caller]
fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_fails(finished: Finished, code: i32, complaint: &str) {
    let as_wanted = finished.status.code() == Some(code) && finished.stderr.contains(complaint);
    assert!(as_wanted, "wanted {code} and {complaint:?}: {finished}");
}

/// The headings and rows of one table, with single spaces between cells.
#[track_caller]
fn table(daemon: &Daemon, flags: &str) -> Vec<String> {
    let text = output(daemon, &format!("rds-info {flags}"));
    text.lines().skip(1).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Two daemons whose connection is up.
fn connected_pair() -> (Daemon, Daemon) {
    let (a, b) = Daemon::pair();
    output(&a, &format!("rds-ping -c 1 -W 60 {}", b.address()));
    (a, b)
}

#[test]
fn with_no_daemon_each_says_where_it_looked_and_how_to_start_one() {
    let absent = Daemon::builder().stopped();
    let advice = "Start it with `rdsd`";
    for line in ["rds-info", "rds-info --events", "rds-ping 127.0.0.1", "rds-ctl get", "rds-bench"]
    {
        let finished = start(&absent, line).wait();
        assert!(finished.stderr.contains(advice) && finished.stdout.is_empty(), "{finished}");
        assert_fails(finished, 1, absent.socket().to_str().unwrap());
        let other = absent.folder().join("other.sock").display().to_string();
        assert_fails(start(&absent, &format!("{line} --socket {other}")).wait(), 1, &other);
    }
    let reasons: Value =
        serde_json::from_str(&output(&absent, "rds-info --reasons --json")).unwrap();
    let wanted = json!({
        "code": 7, "name": "hb_timeout", "group": "core", "text": "hb timeout",
        "advice": DropReason::HbTimeout.advice(),
    });
    assert_eq!(reasons[7], wanted);
}

#[test]
fn bad_arguments_are_named_before_any_daemon_is_sought() {
    let absent = Daemon::builder().stopped();
    for (line, complaint) in [
        ("rds-info -x", "-x"),
        ("rds-info --peer no/such", "expected an IP address"),
        ("rds-info --count 3", "--events"),
        ("rds-info -n --timeout 3", "--timeout"),
        ("rds-info --events --watch", "--watch"),
        ("rds-info --watch --json", "--json"),
        ("rds-info --watch --interval 0", "above zero"),
        ("rds-ping", "<PEER>"),
        ("rds-ping -c 0 127.0.0.1", "--count"),
        ("rds-ping -i soon 127.0.0.1", "expected seconds"),
        ("rds-ping -Q 256 127.0.0.1", "--tos"),
        ("rds-ping -n 33 127.0.0.1", "from 1 to 32"),
        ("rds-ping -I here? 127.0.0.1", "or a host name"),
        ("rds-ctl", "Usage"),
        ("rds-ctl reset 127.0.0.1", "<REMOTE>"),
        ("rds-ctl reset here? there?", "expected an IP address"),
        ("rds-ctl set log.level", "KEY=VALUE"),
        ("rds-bench sprint", "stream, latency, loaded"),
        ("rds-bench -s 2MiB", "from 8 to 1MiB"),
        ("rds-bench --set spin.max=0", "--spawn"),
        ("rds-bench --spawn --peer 127.0.0.1", "--peer"),
    ] {
        assert_fails(start(&absent, line).wait(), 2, complaint);
    }
}

#[test]
fn output_into_a_closed_pipe_ends_quietly() {
    let daemon = Daemon::start();
    let ping = format!("rds-ping -i 0 {}", daemon.address());
    for line in [
        "rds-info",
        "rds-info --json",
        "rds-info --reasons",
        "rds-ctl get",
        "rds-bench -qn 9",
        &ping,
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        // Another test's child may hold the reading end between its fork and its exec.
        wait_until("the pipe to close", || nix::unistd::write(&writer, b"x").is_err());
        let ended = command(&daemon, line).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(ended.status.success() && ended.stderr.is_empty(), "{line}: {ended:?}");
    }
    assert_fails(start(&daemon, "rds-info --watch").wait(), 1, "needs a terminal");
    let full = std::fs::File::create("/dev/full").unwrap();
    let ended = command(&daemon, "rds-info").stdout(full).output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
}

#[test]
fn info_has_oracles_columns() {
    let daemon = Daemon::start();
    let queue = "LocalAddr LPort RemoteAddr RPort Tos Seq Bytes";
    let everything = table(&daemon, "-a");
    for (flag, headings) in [
        ("-c", "CounterName Value"),
        ("-k", "BoundAddr BPort ConnAddr CPort SndBuf RcvBuf Inode Cong Pid Comm"),
        ("-n", "LocalAddr RemoteAddr Tos NextTX NextRX Flgs"),
        (
            "-p",
            "LocalAddr RemoteAddr Tos Trans P Connected@ Attempt@ Reset@ Attempts RDS Down(Secs) Reason",
        ),
        ("-r", queue),
        ("-s", queue),
        ("-t", queue),
        (
            "-T",
            "LocalAddr LPort RemoteAddr RPort HdrRemain DataRemain SentNxt ExpectUna SeenUna Retrans RTT MSS PMTU",
        ),
        ("-I", "LocalAddr RemoteAddr Tos SL LocalDev RemoteDev SrcQPNo DstQPNo"),
    ] {
        let alone = table(&daemon, flag);
        assert_eq!(alone[0], headings);
        assert!(everything.contains(&alone[0]) && !alone.contains(&String::new()), "{flag}");
    }
}

#[test]
fn info_takes_the_other_flags_of_oracles() {
    let daemon = Daemon::start();
    assert_eq!(table(&daemon, "-n -n -a -vv -o send_bytes"), table(&daemon, "-n"));
    assert!(table(&daemon, "-v").contains(&table(&daemon, "-Iv")[0]));
    assert_eq!(table(&daemon, "-Iv")[0].split(' ').count(), 8 + 15);
    let chosen = start(&daemon, "rds-info -N -I -o recv_bytes,nope").wait();
    let notes = ["-N shows only the rdsd at", "no column is named nope"];
    assert!(notes.iter().all(|note| chosen.stderr.contains(note)), "{chosen}");
    assert!(chosen.success().ends_with("DstQPNo  Recv_bytes(KiB)\n"));
}

#[test]
fn a_host_name_does_for_an_address() {
    let Some(netns) = Netns::new() else { return };
    let [near, _far] = ["127.0.0.1", "127.0.0.2"]
        .map(|address| Daemon::builder().netns(&netns).listen(address.parse().unwrap()).start());
    netns.enter(|| {
        for (peer, address) in [("localhost", "127.0.0.1"), ("127.2", "127.0.0.2")] {
            let text = output(&near, &format!("rds-ping -c 1 -W 60 -I localhost {peer}"));
            assert!(text.contains(&format!("127.0.0.1 -> {address}: 1 sent, 1 ans")), "{text}");
        }
        let rows = table(&near, "-n --peer localhost");
        assert!(rows.len() == 2 && rows[1].starts_with("127.0.0.1 127.0.0.1 "), "{rows:?}");
        assert_eq!(table(&near, "-n --peer localhost --peer 127.0.0.2").len(), 3);
        assert_eq!(output(&near, "rds-ctl reset localhost 127.0.0.2"), "reset 1 connection\n");
        output(&near, "rds-bench -qn 9 --from localhost --to localhost");
    });
}

#[test]
fn ping_takes_turns_among_its_sockets() {
    let (near, mut far) = (Daemon::start(), Daemon::builder().stopped());
    let line = format!("rds-ping -n 3 -c 0x7 -i 100usec -W 60 {}", far.address());
    let ping = start(&near, &line);
    let mut by_port = BTreeMap::new();
    wait_until("seven pings to be queued", || {
        by_port.clear();
        for row in &table(&near, "-s")[1..] {
            *by_port.entry(row.split(' ').nth(1).unwrap().to_owned()).or_insert(0) += 1;
        }
        by_port.values().sum::<u32>() == 7
    });
    let mut counts: Vec<_> = by_port.into_values().collect();
    counts.sort_unstable();
    assert_eq!(counts, [2, 2, 3]);
    far.launch();
    let text = ping.wait().success();
    assert!((1..=7).all(|number| text.contains(&format!("{number:4}: "))), "{text}");
    assert!(text.contains("7 sent, 7 answered"), "{text}");
}

#[test]
fn info_shows_sockets_links_and_queues_and_filters_by_peer() {
    let (a, mut b) = (Daemon::builder().set("heartbeat.timeout", "1h").start(), Daemon::start());
    let (here, there, absent) = (a.address(), b.address(), address());
    let (near, far) = (a.bind(4000), b.bind(5000));
    near.connect(address_of(&far)).unwrap();
    far.send_to(b"unread", address_of(&near)).unwrap();
    far.flush().unwrap();
    b.signal(Signal::SIGSTOP);
    near.send(b"unanswered").unwrap();
    near.send_to(b"stuck", (absent, 6000)).unwrap();

    let row = |flags: &str, first: String, last: &str| {
        wait_until(&format!("rds-info {flags} to show {first} ... {last}"), || {
            let rows = table(&a, flags);
            println!("{rows:?}");
            rows.len() == 2 && rows[1].starts_with(&first) && rows[1].ends_with(last)
        });
    };
    row("-r", format!("{here} 4000 {there} 5000 0"), " 6");
    row("-t", format!("{here} 4000 {there} 5000 0"), " 10");
    row("-s", format!("{here} 4000 {absent} 6000 0"), " 5");
    row("-k", format!("{here} 4000 {there} 5000 1048576 1048576"), "");
    row("-T", format!("{here} "), "");
    row("-l", format!("{here} tcp"), "listening");
    row(&format!("-n --peer {there}"), format!("{here} {there} 0"), "--C-");
    row(
        &format!("-p --peer {absent}/32"),
        format!("{here} {absent} 0 tcp 0 -"),
        "conn_connect_fail",
    );
    assert_eq!(table(&a, "-n").len(), 3);
    assert_eq!(table(&a, &format!("-s --peer {there}")).len(), 1);
    assert!(a.info().get("queues").is_none());
    let json: Value = serde_json::from_str(&output(&a, "rds-info -r --json")).unwrap();
    assert_eq!(json["queues"]["receive"][0]["bytes"], 6);
    assert_eq!(json["sockets"][0]["pid"], std::process::id());
}

#[test]
fn a_clients_name_cannot_drive_the_terminal() {
    const NAME: &str = "a\x1b[2J\n\u{9b}z";
    let daemon = Daemon::start();
    let link = daemon.folder().join(NAME);
    std::os::unix::fs::symlink(binary("rds-ping"), &link).unwrap();
    let client = Process::spawn(daemon.client(link).arg(daemon.address().to_string()));
    client.wait_for_output("usec");
    let (text, json) = (output(&daemon, "rds-info"), output(&daemon, "rds-info --json"));
    assert!(text.contains(r"a\u{1b}[2J\n\u{9b}z"), "{text}");
    assert!((text + &json).chars().all(|c| c == '\n' || !c.is_control()));
    assert_eq!(daemon.info()["sockets"][0]["comm"], NAME);
}

#[test]
fn a_reset_shows_in_events_history_sums_and_json() {
    let (a, b) = connected_pair();
    let (here, there) = (a.address(), b.address());
    let followers = [
        start(&a, "rds-info --events --json"),
        start(&a, "rds-info --events --count 1 --timeout 60"),
        start(&a, &format!("rds-info --events --peer {}", address())),
    ];
    followers.iter().for_each(|follower| follower.wait_for_output("following"));
    for line in
        [format!("rds-ctl reset {here} {there} --tos 0"), format!("rds-ctl reset {here} 0.0.0.0")]
    {
        assert_eq!(output(&a, &line), "reset 1 connection\n");
        a.wait_for_state(there, "up");
    }
    let [all, first, filtered] = followers;
    assert!(first.wait().success().contains(&format!("drop {here} -> {there} tos 0: user_reset")));
    wait_until("both reconnects", || all.stdout().matches(r#""event":"up""#).count() >= 2);
    let drop = &json_lines(&all.stdout())[0];
    assert_eq!((&drop["event"], &drop["reason"]), (&json!("drop"), &json!("user_reset")));

    let connection = a.connection(there).unwrap();
    assert_eq!(
        (&connection["drops"]["user_reset"], &connection["last_drop"]["code"]),
        (&json!(2), &json!(1))
    );
    assert_eq!(table(&a, "-H").iter().filter(|row| row.contains("user_reset")).count(), 2);
    let sums = table(&a, "-d");
    assert!(sums.iter().any(|row| row.starts_with(&format!("user_reset {there} 2 "))), "{sums:?}");
    assert!(sums.last().unwrap().starts_with("Advice: "), "{sums:?}");

    std::mem::drop(a);
    let filtered = filtered.wait();
    assert_eq!(filtered.stdout, "");
    assert_fails(filtered, 1, "rdsd stopped");
}

#[test]
fn a_connection_that_is_never_silent_has_a_round_trip() {
    let (a, b) = Daemon::pair();
    let traffic = Traffic::start(&a, &b);
    wait_until("a round trip at both ends", || {
        [&a, &b].map(report).iter().all(|r| r.connections.iter().any(|c| c.round_trip_us.is_some()))
    });
    traffic.finish();
}

#[test]
fn events_end_at_their_timeout_and_show_congestion() {
    let daemon = Daemon::start();
    assert_eq!(output(&daemon, "rds-info --events --timeout 20ms"), "");
    let short = start(&daemon, "rds-info --events --count 2 --timeout 0.02").wait();
    assert_fails(short, 1, "after 0 of 2 events");

    let follower = start(&daemon, "rds-info --events");
    follower.wait_for_output("following");
    let socket = daemon.bind(0);
    fill(|message| socket.try_send_to(message, address_of(&socket)), SendError::Congested);
    follower.wait_for_output(&format!("congestion {}: congested", address_of(&socket)));
}

#[test]
fn ctl_reads_changes_and_reloads_settings() {
    let daemon = Daemon::builder().config("heartbeat.interval = '700ms'").start();
    let get = || output(&daemon, "rds-ctl get heartbeat.interval");
    assert_eq!(get(), "700ms\n");
    assert!(output(&daemon, "rds-ctl get").contains("\nheartbeat.timeout = 3s\n"));
    let set = "rds-ctl set heartbeat.interval=500ms";
    assert_eq!(output(&daemon, set), "heartbeat.interval = 500ms\n");
    assert_eq!(output(&daemon, set), "nothing changed\n");

    let here = daemon.address();
    for (line, complaint) in [
        ("rds-ctl get heartbeat.intervall", "`heartbeat.interval`"),
        ("rds-ctl set heartbeat.interval=1s heartbeat.timeout=never", "heartbeat.timeout"),
        (&format!("rds-ctl reset {here} {}", address()), "no connection"),
    ] {
        assert_fails(start(&daemon, line).wait(), 1, complaint);
    }
    assert_eq!(get(), "500ms\n");
    std::fs::write(daemon.config_path(), "heartbeat.interval = '900ms'").unwrap();
    assert_eq!(output(&daemon, "rds-ctl reload"), "heartbeat.interval = 900ms\n");
}

#[test]
fn another_user_may_look_and_ping_but_not_change() {
    if !nix::unistd::geteuid().is_root() {
        return rds_tests::skip("becoming another user needs root");
    }
    let (a, b) = connected_pair();
    let copies = tempfile::tempdir().unwrap();
    run(Command::new("chmod").arg("755").args([a.folder(), copies.path()]));
    run(Command::new("install")
        .args(["rds-info", "rds-ping", "rds-ctl"].map(binary))
        .arg(copies.path()));
    let as_nobody = |tool: &str, args: String| {
        let mut command = a.client(copies.path().join(tool));
        Process::spawn(command.args(args.split(' ')).uid(65534).gid(65534)).wait()
    };
    as_nobody("rds-info", "-n".into()).success();
    as_nobody("rds-ping", format!("-c 1 -W 60 {}", b.address())).success();
    let reset = format!("reset {} {}", a.address(), b.address());
    for args in
        [reset, format!("trace {}", b.address()), "set log.level=off".into(), "reload".into()]
    {
        assert_fails(as_nobody("rds-ctl", args), 1, "root");
    }
}

#[test]
fn ping_counts_answers_and_explains_silence() {
    let (a, b) = Daemon::pair();
    let (here, there) = (a.address(), b.address());
    for (args, peer) in
        [("-i 0", there), (&format!("-i 10ms -I {here} -Q 2"), there), ("-i 0", here)]
    {
        let text = output(&a, &format!("rds-ping -c 3 -W 60 {args} {peer}"));
        assert!(text.starts_with("   1: ") && text.matches(" usec\n").count() == 3, "{text}");
        assert!(text.contains(&format!("{here} -> {peer}: 3 sent, 3 answered, min ")), "{text}");
    }
    let foreign = start(&a, &format!("rds-ping -I {there} {here}")).wait();
    assert_fails(foreign, 1, &format!("cannot bind to {there}"));
    assert_fails(start(&a, "rds-ping ::1").wait(), 1, "no address in the family of ::1");

    let mut late = Daemon::builder().stopped();
    let mut endless = start(&a, &format!("rds-ping -i 20ms -W 20ms {}", late.address()));
    endless.wait_for_output(DropReason::ConnConnectFail.advice());
    let brief = start(&a, &format!("rds-ping -c 1 -W 20ms {}", late.address())).wait();
    assert!(brief.stdout.ends_with("1 sent, 0 answered\n"), "{brief}");
    assert_fails(brief, 1, "did not answer");
    wait_until("its ping to be cancelled", || report(&a).sockets.len() == 1);
    late.launch();
    endless.wait_for_output("   2: ");
    endless.signal(Signal::SIGINT);
    assert!(endless.wait().success().contains(" answered, min "));
}

#[test]
fn bench_runs_every_shape_on_daemons_of_its_own() {
    let unused = Daemon::builder().stopped();
    for (args, shape) in [
        ("--spawn", [1, 1, 1]),
        ("--spawn=one --idle 20 -s 8..1MiB", [1, 1, 0]),
        ("--spawn=each --receivers 3 --burst 7", [1, 3, 3]),
        ("--spawn --senders 5 --receivers 4 --threads 3", [5, 4, 20]),
    ] {
        let results = json_lines(&output(&unused, &format!("rds-bench -n 100 --json {args}")));
        let [stream, latency] = &results[..] else { panic!("{results:?}") };
        assert_eq!(["senders", "receivers", "connections"].map(|key| stream[key].clone()), shape);
        assert_eq!([&stream["stream"]["received"], &latency["latency"]["round_trips"]], [100; 2]);
        let figure = |name: &str| latency["latency"][name].as_f64().unwrap();
        assert!(
            [0.1, figure("min_us"), figure("p50_us"), figure("p99_us"), figure("max_us")]
                .is_sorted()
        );
        assert!(stream["cpu_ns_per_message"].as_f64() > Some(0.0));
    }
    let loaded = output(&unused, "rds-bench --spawn loaded -n 20");
    assert!(loaded.contains("in 20 trips of 64 B") && loaded.contains("of 65536 B"), "{loaded}");
    assert_fails(start(&unused, "rds-bench --spawn --set spin.max=long").wait(), 1, "spin.max");
}

#[test]
fn bench_shows_progress_and_takes_its_daemons_with_it() {
    let unused = Daemon::builder().stopped();
    let mut bench = start(&unused, "rds-bench --spawn stream -t 1h --rate 1000");
    bench.wait_for_output(" messages, ");
    let children = run(Command::new("pgrep").args(["-aP", &bench.id().to_string()]));
    bench.signal(Signal::SIGINT);
    assert!(bench.wait().success().contains("0 lost"));
    assert_eq!(children.lines().count(), 2);
    for child in children.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
        assert!(!std::path::Path::new("/proc").join(child[0]).exists());
        assert!(!std::path::Path::new(child[3]).parent().unwrap().exists(), "{child:?}");
    }
}

#[test]
fn bench_reaches_a_server_and_says_when_there_is_none() {
    let (a, b) = Daemon::pair();
    let line = format!("rds-bench -n 50 --peer {}", b.address());
    assert_fails(start(&a, &line).wait(), 1, "rds-bench --serve");
    let silent = start(&a, &format!("rds-bench --patience 0.1 --peer {}", address())).wait();
    assert_fails(silent, 1, "has not responded");

    let mut server = start(&b, &format!("rds-bench --serve {}", b.address()));
    server.wait_for_output("serving");
    assert!(output(&a, &line).contains("50 of 50 messages"));
    assert!(output(&a, "rds-bench -n 50").contains("on one host"));
    server.signal(Signal::SIGTERM);
    server.wait().success();
}

/// A relay between the sender and the server spoils the stream in each way.
#[test]
fn bench_fails_when_messages_are_spoiled() {
    let daemon = Daemon::start();
    let host = daemon.address();
    let server = start(&daemon, &format!("rds-bench --serve {host}"));
    server.wait_for_output("serving");
    let (relay, to) = (daemon.bind(5000), SocketAddr::new(host, 4100));
    let bench = start(&daemon, &format!("rds-bench stream -n 10 --peer {host} --port 5000"));
    let sender = relay.peek_from(&mut []).unwrap().1;
    let forward = |to| relay.send_to(&receive(&relay), to).unwrap();
    forward(to);
    forward(sender);
    let mut messages: Vec<_> = (0..=10).map(|_| receive(&relay)).collect();
    messages[8][40] ^= 1;
    for number in [0, 2, 3, 3, 5, 4, 6, 7, 8, 9, 10] {
        relay.send_to(&messages[number], to).unwrap();
    }
    forward(sender);
    let ended = bench.wait();
    assert!(ended.stdout.contains("2 lost, 1 duplicated, 1 reordered, 1 corrupt"), "{ended}");
    assert_fails(ended, 1, "messages were lost");
}

#[test]
fn a_reset_of_one_lane_leaves_the_others_alone() {
    let (near, far) = Daemon::pair();
    for (tos, reader) in [(0, far.bind(0)), (8, far.bind(0)), (8, near.bind(0))] {
        let socket = near.bind(0);
        socket.set_tos(tos).unwrap();
        socket.send_to(b"hello", reader.local_addr().unwrap()).unwrap();
        socket.flush().unwrap();
    }
    let reset = |remote: &Daemon, tos: &str| {
        let ends = [&near, remote].map(|daemon| daemon.address().to_string());
        run(near.tool("rds-ctl").arg("reset").args(ends).args(["--tos", tos]))
    };
    assert_eq!(reset(&far, "8"), "reset 1 connection\n");
    let connections = crate::support::report(&near).connections;
    let dropped = connections.iter().filter(|lane| lane.drops.contains_key("user_reset"));
    assert_eq!(dropped.map(|lane| lane.tos).collect::<Vec<_>>(), [8]);
    assert_eq!(reset(&near, "8"), "reset 1 connection\n", "one host has only lane 0");
}
