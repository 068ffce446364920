//! What the tests against a release share.

use std::process::Command;

use rds_tests::audit::Stream;
use rds_tests::probe::PYTHON;
use rds_tests::{Build, Daemon, DaemonBuilder, Process, Signal};
use rds_tests::{address_pair, run, source, wait_until};
use serde_json::Value;

/// A daemon whose clients are all the release's. A busy machine cannot time its links out.
pub fn with_old_clients(build: Build) -> DaemonBuilder {
    Daemon::builder().build(build).clients(Build::Released).set("heartbeat.timeout", "1h")
}

/// Two such daemons, the lower address first.
pub fn pair(builds: [Build; 2]) -> [Daemon; 2] {
    let (lower, higher) = address_pair();
    [(builds[0], lower), (builds[1], higher)]
        .map(|(build, address)| with_old_clients(build).listen(address).start())
}

/// A client, from a command line whose words have no spaces.
pub fn tool(daemon: &Daemon, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = daemon.tool(words.next().unwrap());
    command.args(words);
    command
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&run(command)).unwrap()
}

#[track_caller]
pub fn counter(daemon: &Daemon, name: &str) -> u64 {
    daemon.info()["counters"][name].as_u64().unwrap_or_else(|| panic!("no counter {name}"))
}

/// What the daemon says of the socket at this port, or null.
#[track_caller]
pub fn socket(daemon: &Daemon, port: u16) -> Value {
    let (info, bound) = (daemon.info(), format!("{}:{port}", daemon.address()));
    let mut sockets = info["sockets"].as_array().unwrap().iter();
    sockets.find(|socket| socket["bound"] == bound).cloned().unwrap_or_default()
}

/// Asserts that no daemon cut a client off, or set any of its state aside.
#[track_caller]
pub fn assert_nothing_given_up(daemons: [&Daemon; 2]) {
    for name in ["state_set_aside", "sockets_cut_off"] {
        assert_eq!(daemons.map(|daemon| counter(daemon, name)), [0, 0], "{name}");
    }
}

/// `rds-audit` in both directions, one with small messages and one with large.
pub struct Audits([Stream; 2]);

impl Audits {
    const PORTS: [u16; 2] = [5000, 5001];

    #[track_caller]
    pub fn start(a: &Daemon, b: &Daemon) -> Self {
        let [there, back] = Self::PORTS;
        let ways = [(a, b, there, "-r 2000 -m 2000"), (b, a, back, "-r 100 -m 1048576")];
        let streams = ways.map(|(from, to, port, options)| {
            let stream = Stream::open_ended(from, to, port, options);
            // No socket can be made while its daemon is down.
            wait_until("the audit's sockets", || {
                !socket(from, port).is_null() && !socket(to, port).is_null()
            });
            stream
        });
        Self::flow([a, b]);
        Self(streams)
    }

    /// Waits until more messages have arrived at both daemons.
    #[track_caller]
    pub fn flow(daemons: [&Daemon; 2]) {
        for daemon in daemons {
            let goal = counter(daemon, "recv_messages") + 50;
            wait_until("the streams to advance", || counter(daemon, "recv_messages") > goal);
        }
    }

    /// Asserts that every message arrived once, whole and in order.
    #[track_caller]
    pub fn finish(self) {
        self.0.into_iter().for_each(|stream| _ = stream.finish());
    }
}

/// One end of `tests/compat/batches.py`.
pub struct Batches {
    process: Process,
    done: u32,
}

impl Batches {
    /// The messages in one batch.
    pub const MESSAGES: u64 = 13;

    /// Binds a sender and a receiver, which exit after `count` batches.
    #[track_caller]
    pub fn start(from: &Daemon, to: &Daemon, port: u16, count: u32) -> [Self; 2] {
        [("send", from, to), ("receive", to, from)].map(|(role, own, peer)| {
            let args = format!("{role} {} {} {port} {count}", own.address(), peer.address());
            let mut command = own.preloaded(PYTHON);
            command.arg(source("tests/compat/batches.py")).args(args.split(' '));
            let process = Process::spawn(&mut command);
            process.wait_for_output("batches done: 0\n");
            Self { process, done: 0 }
        })
    }

    /// Sends the next batch, or receives and checks it.
    #[track_caller]
    pub fn step(&mut self) {
        self.done += 1;
        self.process.signal(Signal::SIGUSR1);
        self.process.wait_for_output(&format!("batches done: {}\n", self.done));
    }

    /// Does the last batch, and waits for the program to close its socket and exit.
    #[track_caller]
    pub fn finish(mut self) {
        self.step();
        self.process.wait().success();
    }
}
