//! Unmodified programs under `librds_preload.so`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::thread;

use rds_tests::probe::{self, PYTHON};
use rds_tests::{Daemon, Netns, Process, c_program, run, skip, source, wait_for};

use crate::socket_api::{StoppedDaemon, narrowed_pair};
use crate::support::{address_of, freeze, receive, wipe};

/// A host of its own, whose daemon serves all of loopback as it does by default.
fn loopback_host() -> Option<(Netns, Daemon)> {
    let netns = Netns::new()?;
    let daemon = Daemon::builder().netns(&netns).set("listen", "[]").start();
    Some((netns, daemon))
}

#[track_caller]
fn check_probe(netns: &Netns, daemon: &Daemon, probe: &str, recording: &str, cases: usize) {
    assert_eq!(probe::check(netns, daemon, &source(probe), &source(recording)), cases);
}

#[test]
fn answers_the_probe() {
    let Some((netns, daemon)) = loopback_host() else { return };
    check_probe(&netns, &daemon, "tests/abi/abi_probe.py", "tests/abi/expected.txt", 72);
}

#[test]
fn answers_the_probe_on_listed_addresses() {
    let Some(netns) = Netns::new() else { return };
    let daemon = Daemon::builder().netns(&netns).set("listen", "127.0.0.1,127.0.0.2,::1").start();
    check_probe(&netns, &daemon, "tests/abi/abi_probe.py", "tests/abi/expected.txt", 72);
}

#[test]
fn answers_odd_calls_as_linux_does() {
    let Some((netns, daemon)) = loopback_host() else { return };
    let [linux, own] = ["edge_linux.txt", "edge_rdsd.txt"]
        .map(|name| fs::read_to_string(source("tests/abi").join(name)).unwrap());
    let by_case: BTreeMap<_, _> =
        linux.lines().chain(own.lines()).map(|line| (line.split(':').next(), line)).collect();
    let expected = daemon.folder().join("expected.txt");
    fs::write(&expected, Vec::from_iter(by_case.into_values()).join("\n")).unwrap();
    assert_eq!(probe::check(&netns, &daemon, &source("tests/abi/edge_probe.py"), &expected), 50);
}

/// Runs each case that a C program lists, and returns how many there were.
fn run_cases(name: &str) -> usize {
    let (daemon, program) = (Daemon::start(), c_program(name));
    let cases = run(&mut Command::new(&program));
    for case in cases.lines() {
        run(daemon.preloaded(&program).args([&daemon.address().to_string(), case]));
    }
    cases.lines().count()
}

#[test]
fn is_safe_wherever_libc_is() {
    assert!(run_cases("preload-hazards") > 10);
}

#[test]
fn biased_locks_and_batches_lose_and_repeat_nothing() {
    assert_eq!(run_cases("shared-socket"), 9);
}

/// Runs a case of `two_hosts.py`, and does to the far daemon what it asks.
fn between_two_hosts(case: &str) {
    let (near, mut far) = Daemon::pair();
    let mut command = near.preloaded("timeout");
    command.args(["120", PYTHON, "-B"]).arg(source("tests/abi/two_hosts.py")).arg(case);
    for daemon in [&near, &far] {
        command.arg(daemon.socket()).arg(daemon.address().to_string());
    }
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut script = piped.spawn().unwrap();
    for action in BufReader::new(script.stdout.take().unwrap()).lines() {
        match action.unwrap().as_str() {
            "kill" => far.kill(),
            "launch" => far.launch(),
            "freeze" => freeze(&mut far),
            "wipe" => wipe(&far),
            other => panic!("the script asked for {other:?}"),
        }
        writeln!(script.stdin.as_ref().unwrap()).unwrap();
    }
    let end = script.wait_with_output().unwrap();
    assert!(end.status.success(), "{}: {}", end.status, String::from_utf8_lossy(&end.stderr));
}

macro_rules! two_host_cases {
    ($($case:ident),* $(,)?) => {$(
        #[test]
        fn $case() {
            between_two_hosts(stringify!($case));
        }
    )*};
}

two_host_cases!(
    full_send_buffer,
    cancel_queued_messages,
    dead_peer_holds_up_no_other,
    send_then_exit,
    congestion_crosses_hosts,
    undelivered_is_reported,
    expiry_is_reported_with_its_cause,
    expiry_after_a_drop_is_in_doubt,
    peer_changes_are_reported,
    queries_and_oracles_reset,
    sockets_outlive_their_daemon,
);

#[test]
fn a_non_blocking_send_checks_a_new_address_without_the_daemon() {
    let script = r#"
import errno, socket, sys
near, far, port, barred = sys.argv[1:]
senders = [(socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET | kind), flags)
           for kind, flags in [(socket.SOCK_NONBLOCK, 0), (0, socket.MSG_DONTWAIT)]]
for sender, _ in senders: sender.bind((near, 0))
input("bound\n")
for sender, flags in senders:
    try: sender.sendto(b"", flags, (barred, 9))
    except OSError as error: print(errno.errorcode[error.errno])
    sender.sendto(b"allowed", flags, (far, int(port)))"#;
    let (mut near, far) = narrowed_pair();
    let reader = far.bind(0);
    let mut python = near.preloaded(PYTHON);
    python.args(["-c", script, &near.address().to_string(), &far.address().to_string()]);
    python.args([address_of(&reader).port().to_string(), rds_tests::address().to_string()]);
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(python.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "bound");

    let stopped = StoppedDaemon::new(&mut near);
    writeln!(python.stdin.as_ref().unwrap()).unwrap();
    let errors: Vec<_> = lines.collect();
    stopped.expect_no_call();
    assert!(python.wait().unwrap().success());
    assert_eq!(errors, ["EHOSTUNREACH"; 2]);
    assert_eq!([receive(&reader), receive(&reader)], [b"allowed"; 2]);
}

fn is_installed(program: &str, args: &[&str], package: &str) -> bool {
    let found = Command::new(program).args(args).output().is_ok_and(|end| end.status.success());
    if !found {
        skip(format_args!("needs {package}"));
    }
    found
}

#[test]
fn passes_cpythons_tests() {
    if !is_installed(PYTHON, &["-c", "import test.test_socket"], "Python's test suite") {
        return;
    }
    let Some((netns, daemon)) = loopback_host() else { return };
    let mut python = daemon.preloaded(PYTHON);
    python.args(["-m", "test", "test_socket", "-v", "-m", "*RDS*"]);
    let output = netns.enter(|| run(&mut python));
    assert_eq!(output.lines().filter(|line| line.ends_with("... ok")).count(), 8, "{output}");
}

#[test]
fn runs_qperf() {
    if !is_installed("qperf", &["--version"], "qperf") {
        return;
    }
    let Some((here, there)) = Netns::pair() else { return };
    let [near, far] =
        [&here, &there].map(|host| Daemon::builder().netns(host).listen(host.address()).start());
    let _server = there.enter(|| Process::spawn(&mut far.preloaded("qperf")));
    for (test, figure) in [("rds_lat", "latency  ="), ("rds_bw", "bw  =")] {
        let mut client = near.preloaded("qperf");
        client.args([&there.address().to_string(), "-t", "1", test]);
        // qperf tells its client a TCP port before it listens there.
        let end = wait_for("qperf to get past its own race", || {
            let end = here.enter(|| Process::spawn(&mut client)).wait();
            (end.status.success() || !end.to_string().contains("refused")).then_some(end)
        });
        let output = end.success();
        assert!(output.contains(figure), "{output}");
    }
}

#[test]
fn says_once_why_there_is_no_socket() {
    let daemon = Daemon::builder().stopped();
    let script = "
import socket
for _ in range(3):
    try: socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    except OSError as error: print(error.errno)";
    let end = Process::spawn(daemon.preloaded(PYTHON).args(["-c", script])).wait();
    assert_eq!(end.stdout, format!("{}\n", nix::libc::EAFNOSUPPORT).repeat(3), "{end}");
    assert_eq!(end.stderr.lines().count(), 1, "{end}");
    assert!(end.stderr.contains(daemon.socket().to_str().unwrap()), "{end}");
}

#[test]
fn leaves_other_programs_alone() {
    if !is_installed("curl", &["--version"], "curl") {
        return;
    }
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", server.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]);
            let _ = client.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 7\r\n\r\nserved\n");
        }
    });
    let script = r#"
        exec 7>&1; { echo piped; echo copied >&7; } | sort; exec 7>&-
        cat <(echo substituted) <<<ignored; echo closed >&7 || true
        ls /proc/self/fd | wc -l
        curl --silent --noproxy '*' "$1"
        "$2" -c '
import asyncio, os, socket, subprocess
here, there = socket.socketpair()
socket.send_fds(here, [b"x"], [1])
os.write(socket.recv_fds(there, 1, 1)[1][0], subprocess.check_output(["echo", "passed"]))
print(asyncio.run(asyncio.to_thread(os.dup, 0)))
here.bind(("no", "such", "address"))' || true"#;
    let daemon = Daemon::builder().stopped();
    let [with, without] = [daemon.preloaded("bash"), Command::new("bash")].map(|mut bash| {
        let end = Process::spawn(bash.args(["-ec", script, "bash", &url, PYTHON])).wait();
        (end.stderr.clone(), end.success())
    });
    assert_eq!(with, without);
    assert!(with.1.contains("served\npassed\n"), "{with:?}");
}

#[test]
fn the_type_of_service_reaches_the_daemon_over_tcp() {
    let script = r#"
import fcntl, signal, socket, sys
sock = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP, SIOCRDSSETTOS = 276, 8, 2, 0x89E0
sock.setsockopt(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_TCP)
sock.bind((sys.argv[1], 0))
fcntl.ioctl(sock, SIOCRDSSETTOS, bytes([8]))
print("set", flush=True)
signal.pause()
"#;
    let daemon = Daemon::start();
    let own = daemon.address().to_string();
    let program = Process::spawn(daemon.preloaded(PYTHON).args(["-c", script, &own]));
    wait_for("the ioctl", || (program.stdout() == "set\n").then_some(()));
    assert_eq!(daemon.info()["sockets"][0]["tos"], 8);
}
