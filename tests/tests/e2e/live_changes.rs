//! `set`, `reload` and SIGHUP on a running daemon.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::Command;

use rds_client::RdsSocket;
use rds_client::control::EventKind;
use rds_tests::{Daemon, Process, Signal, TIMEOUT, Traffic, address, binary, run, wait_until};

const RDS_PORT: u16 = 16385;

fn set(control: &mut rds_client::Daemon, assignments: &[&str]) -> Result<Vec<String>, String> {
    let assignments: Vec<_> = assignments.iter().map(|&text| text.to_owned()).collect();
    control
        .set(&assignments)
        .map(|changed| changed.into_keys().collect())
        .map_err(|e| e.to_string())
}

fn listens(address: IpAddr, port: u16) -> bool {
    !run(Command::new("ss").args(["-Hltn", "src", &format!("{address}:{port}")])).is_empty()
}

fn descriptors(daemon: &Daemon) -> BTreeMap<u32, std::path::PathBuf> {
    let entries = fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().flatten();
    entries
        .filter_map(|e| {
            Some((e.file_name().to_str()?.parse().ok()?, fs::read_link(e.path()).ok()?))
        })
        .collect()
}

#[test]
fn accepted_changes_take_effect_and_lose_nothing() {
    let (a, b) = Daemon::pair();
    let streams = [Traffic::start(&a, &b), Traffic::start(&b, &a)];
    let (mut ctl, mut events) = (a.control(), a.control().subscribe().unwrap());
    let (own, extra, scrape) = (a.address(), address(), address());
    let flows = || streams.iter().for_each(Traffic::flows);
    flows();

    let timers = ["heartbeat.timeout=20s", "heartbeat.interval=50ms", "reconnect.max_delay=50ms"];
    let keys = set(&mut ctl, &timers).unwrap();
    assert_eq!(keys, ["heartbeat.interval", "heartbeat.timeout", "reconnect.max_delay"]);
    assert_eq!(ctl.get(Some("Heartbeat.Interval")).unwrap()["heartbeat.interval"], "50ms");
    let section = run(a.tool("rds-ctl").args(["get", "heartbeat"]));
    assert_eq!(section, "heartbeat.interval = 50ms\nheartbeat.timeout = 20s\n");
    while events.recv(Some(TIMEOUT)).unwrap().unwrap().kind
        != (EventKind::Config { keys: keys.clone() })
    {}
    assert_eq!(set(&mut ctl, &timers), Ok(vec![]), "nothing changes the second time");

    set(&mut ctl, &[&format!("listen={own},{extra}"), &format!("metrics.listen={scrape}:9385")])
        .unwrap();
    assert!(listens(scrape, 9385));
    Traffic::between((&b.socket(), b.address()), (&a.socket(), extra)).finish();
    set(&mut ctl, &[&format!("listen={own}"), "metrics.listen=off"]).unwrap();
    wait_until("both ports to close", || !listens(extra, RDS_PORT) && !listens(scrape, 9385));
    assert!(RdsSocket::bind_at(a.socket(), (extra, 0)).is_err());
    flows();

    set(&mut ctl, &["socket.receive_buffer=64KiB", "limits.sockets_per_user=3"]).unwrap();
    let third = a.bind(0);
    assert_eq!(third.recv_buffer_size(), 64 << 10);
    assert!(RdsSocket::bind_at(a.socket(), (own, 0)).is_err(), "a fourth is over the limit");

    set(&mut ctl, &["log.format=json"]).unwrap();
    set(&mut ctl, &["log.level=error"]).unwrap();
    set(&mut ctl, &["spin.max=7us"]).unwrap();
    set(&mut ctl, &["log.level=info", "spin.max=9us"]).unwrap();
    wait_until("the last change's record", || a.log().contains("9us"));
    let log = a.log();
    assert!(!log.contains("spin.max = 7us"), "{log}");
    assert!(log.lines().any(|line| line.starts_with('{') && line.contains("9us")), "{log}");

    for stream in streams {
        stream.finish();
    }
}

#[test]
fn a_shorter_heartbeat_reaches_connections_that_exist() {
    let patient =
        || Daemon::builder().set("heartbeat.timeout", "2h").set("heartbeat.interval", "1h");
    let (a, mut b) = (patient().start(), patient().start());
    Traffic::start(&a, &b).finish();
    set(&mut a.control(), &["heartbeat.interval=20ms", "heartbeat.timeout=500ms"]).unwrap();
    b.signal(Signal::SIGSTOP);
    wait_until("hb_timeout", || {
        a.control().report().unwrap().connections.iter().any(|c| c.drops.contains_key("hb_timeout"))
    });
}

#[test]
fn a_peer_that_is_barred_and_allowed_again_loses_nothing() {
    let (a, b) = Daemon::pair();
    let stream = Traffic::start(&b, &a);
    stream.flows();
    let mut ctl = a.control();
    set(&mut ctl, &[&format!("peers.allow={}", address())]).unwrap();
    wait_until("the peer to be turned away", || {
        ctl.report().unwrap().listeners[0].failures.contains_key("peer_refused")
    });
    set(&mut ctl, &[&format!("peers.allow={}", b.address())]).unwrap();
    stream.finish();
}

#[test]
fn a_refused_change_leaves_everything_as_it_was() {
    let slow = || Daemon::builder().set("heartbeat.timeout", "1h");
    let (a, b) = (slow().start(), slow().start());
    let stream = Traffic::start(&a, &b);
    stream.flows();
    let mut ctl = a.control();
    let (own, free, spare, taken) = (a.address(), address(), address(), address());
    let _holder = TcpListener::bind((taken, RDS_PORT)).unwrap();
    let (before, drops) =
        (ctl.get(None).unwrap(), ctl.report().unwrap().connections[0].drops.clone());
    let held = descriptors(&a);

    let mut refuse = |last: &str, wanted: &[&str]| {
        let (listen, metrics) =
            (format!("listen={own},{free}"), format!("metrics.listen={free}:9385"));
        let error = set(&mut ctl, &["heartbeat.interval=2s", &listen, &metrics, last]).unwrap_err();
        assert!(wanted.iter().all(|words| error.contains(words)), "{last}: {error}");
        assert_eq!(ctl.get(None).unwrap(), before);
        assert_eq!(ctl.report().unwrap().listeners.len(), 1);
        assert!(!listens(free, RDS_PORT) && !listens(free, 9385), "{last}");
        let open = descriptors(&a);
        assert!(open.len() > 3, "only {open:?} could be read");
        assert!(open.keys().all(|fd| held.contains_key(fd)), "{last} leaked");
    };
    refuse("heartbeat.timeout=1s", &["heartbeat.timeout = 1s", "heartbeat.interval (2s)"]);
    refuse("rdma.send_depth=99999", &["rdma.send_depth = 99999", "16384"]);
    refuse("log.levle=debug", &["log.level"]);
    refuse("tcp.port=1234", &["tcp.port = 1234", "restart"]);
    refuse(&format!("listen={free}"), &["listen = ", &own.to_string(), "socket"]);
    refuse(&format!("listen={own},{free},{taken}"), &["listen = ", "in use"]);
    refuse(&format!("metrics.listen={taken}:{RDS_PORT}"), &["metrics.listen = ", "in use"]);

    // Two of the three new listeners get a descriptor.
    let limit = (0..).filter(|fd| !held.contains_key(fd)).nth(2).unwrap();
    let prlimit = |soft: u32| {
        run(Command::new("prlimit")
            .arg(format!("--pid={}", a.id()))
            .arg(format!("--nofile={soft}:")))
    };
    prlimit(limit);
    refuse(&format!("listen={own},{free},{spare}"), &["Too many open files"]);
    prlimit(1024);

    stream.finish();
    assert_eq!(ctl.report().unwrap().connections[0].drops, drops);
    TcpStream::connect((own, RDS_PORT)).unwrap();
}

#[test]
fn reload_and_sighup_read_the_file_again() {
    let mut daemon =
        Daemon::builder().config("socket.linger = '5s'").set("events.queue", 7).start();
    let mut ctl = daemon.control();
    let path = daemon.config_path();
    let get = |daemon: &Daemon, key: &str| daemon.control().get(Some(key)).unwrap()[key].clone();

    fs::write(&path, "socket.linger = '6s'\nevents.queue = 8").unwrap();
    assert_eq!(ctl.reload().unwrap(), [("socket.linger".into(), "6s".into())].into());
    assert_eq!(get(&daemon, "events.queue"), "7", "--set still wins");

    fs::write(&path, "socket.linger = '7s'\nsocket.lingre = '8s'").unwrap();
    let error = ctl.reload().unwrap_err().to_string();
    assert!(error.contains("rdsd.toml, line 2"), "{error}");
    fs::write(&path, "socket.linger = '7s'\ntcp.port = 4").unwrap();
    daemon.signal(Signal::SIGHUP);
    wait_until("the refusal's record", || daemon.log().contains("tcp.port = 4"));
    assert_eq!(get(&daemon, "socket.linger"), "6s");

    fs::write(&path, "").unwrap();
    daemon.signal(Signal::SIGHUP);
    wait_until("the default to return", || get(&daemon, "socket.linger") == "60s");
}

#[test]
fn a_mistake_at_start_up_exits_with_2_and_touches_nothing() {
    let daemon = Daemon::builder().config("[log]\nlevle = 'warn'").stopped();
    let end = Process::spawn(&mut daemon.command_line()).wait();
    assert!(end.status.code() == Some(2) && end.stderr.contains("line 2"), "{end}");
    assert!(UnixStream::connect(daemon.socket()).is_err());

    let example = rds_tests::source("packaging/rdsd.toml");
    let printed =
        run(Command::new(binary("rdsd")).arg("--check-config").arg("--config").arg(example));
    assert!(printed.contains("[heartbeat]\ninterval = \"1s\""), "{printed}");
}
