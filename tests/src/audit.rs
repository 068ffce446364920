//! `rds-audit` streams between two daemons. `tests/c/rds-audit.c` has the options.

use std::net::IpAddr;
use std::time::Duration;

use crate::{Daemon, Process, Signal, c_program};

/// Beyond the audit's own limit (`-T`), after which it reports by itself.
const LIMIT: Duration = Duration::from_secs(24 * 3600);

/// A sender and a receiver, both under the preload library.
pub struct Stream {
    sender: Process,
    receiver: Process,
    /// `None` if it runs until it is finished.
    count: Option<u64>,
}

impl Stream {
    /// Starts `count` messages between the first addresses of two daemons. The options are for
    /// the sender and the receiver, such as `-m 65536 -r 500` and `-b 32768`.
    #[track_caller]
    pub fn start(from: &Daemon, to: &Daemon, port: u16, count: u64, options: [&str; 2]) -> Self {
        Self::spawn(from, (to, to.address()), port, count, options)
    }

    /// The sender knows the receiver by the address `seen`.
    #[track_caller]
    fn spawn(
        from: &Daemon,
        (to, seen): (&Daemon, IpAddr),
        port: u16,
        count: u64,
        options: [&str; 2],
    ) -> Self {
        let start = |daemon: &Daemon, args: String| {
            Process::spawn(daemon.preloaded(c_program("rds-audit")).args(args.split_whitespace()))
        };
        let (source, destination, [sending, receiving]) = (from.address(), to.address(), options);
        Self {
            receiver: start(to, format!("recv {destination} {port} {count} -i 60 {receiving}")),
            sender: start(from, format!("send {source} {seen} {port} {count} {sending}")),
            count: Some(count),
        }
    }

    /// Starts a stream that goes on until [`Stream::finish`]. Give the sender a rate (`-r`).
    #[track_caller]
    pub fn open_ended(from: &Daemon, to: &Daemon, port: u16, sending: &str) -> Self {
        Self::translated(from, to, to.address(), port, sending)
    }

    /// The same, to a daemon that NAT shows at the address `seen`.
    #[track_caller]
    pub fn translated(from: &Daemon, to: &Daemon, seen: IpAddr, port: u16, sending: &str) -> Self {
        let options = [&*format!("-T 86400 {sending}"), "-T 86400 -u"];
        Self { count: None, ..Self::spawn(from, (to, seen), port, 100_000_000, options) }
    }

    /// Whether the sender is still at work.
    pub fn is_running(&mut self) -> bool {
        self.sender.is_running()
    }

    /// Asserts that every message arrived once, whole and in order. Gives both ends' reports.
    #[track_caller]
    pub fn finish(mut self) -> String {
        if self.count.is_none() {
            self.sender.signal(Signal::SIGUSR1);
        }
        let sent = self.sender.wait_within(LIMIT).success();
        let received = self.receiver.wait_within(LIMIT).success();
        let count = self.count.unwrap_or_else(|| figure(&sent, "sent"));
        assert_ne!(count, 0, "the stream ended before its first message");
        assert_eq!(figure(&received, "received"), count, "{received}");
        sent + &received
    }
}

/// A whole number from a report, such as `lost` or `max_gap_ms`.
#[track_caller]
pub fn figure(report: &str, name: &str) -> u64 {
    let mut words = report.split_whitespace();
    match words.find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok()) {
        Some(figure) => figure,
        None => panic!("no {name} in: {report}"),
    }
}
