//! rdsd in guest 1 and kernel RDS in guest 2.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use rds_client::control::ConnectionReport;
use rds_tests::audit::figure;
use rds_tests::lab::{Job, Lab, Remote, out_dir, v4, v6};
use rds_tests::{Daemon, Finished, Process, Signal, c_program, sh, shell, wait_until};

/// The kernel's host number. rdsd takes numbers on either side of it.
const KERNEL: u8 = 100;
const AUDIT_LIMIT: Duration = Duration::from_secs(150);

/// One connection. A case that wants a kernel with no memory of rdsd takes new addresses.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub rdsd: IpAddr,
    pub kernel: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sender {
    Rdsd,
    Kernel,
}

pub struct Bench<'a> {
    pub kernel: &'a Remote,
    addresses: Cell<u8>,
    ports: Cell<u16>,
}

/// Boots the guests. With `RDS_CAPTURE` set, the cable's traffic is kept as `1/cable.pcap`.
pub fn boot(lab: Lab, body: impl FnOnce(&Bench)) {
    c_program("rds-echo");
    rds_tests::requests::program();
    lab.drive(|_, kernel| {
        let (four, six) = (v4(KERNEL), v6(KERNEL));
        kernel.sh(&format!(
            "ip addr add {four}/24 dev eth0; ip addr add {six}/64 dev eth0 nodad; modprobe rds_tcp"
        ));
        let _capture = std::env::var_os("RDS_CAPTURE").map(|_| Capture::start());
        body(&Bench { kernel, addresses: Cell::new(0), ports: Cell::new(4000) });
    });
}

struct Capture(Option<Process>);

impl Capture {
    fn start() -> Self {
        let mut tcpdump = Command::new("tcpdump");
        tcpdump.args(["-Z", "root", "-i", "eth0", "-B", "65536", "-w"]);
        let process = Process::spawn(tcpdump.arg(out_dir().join("cable.pcap")).arg("port 16385"));
        process.wait_for_output("listening");
        Self(Some(process))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let mut tcpdump = self.0.take().unwrap();
        tcpdump.signal(Signal::SIGINT);
        print!("{}", tcpdump.wait().stderr);
    }
}

impl Bench<'_> {
    /// Two new connections, with rdsd as the lower and as the higher address.
    pub fn ends(&self, family: fn(u8) -> IpAddr) -> [Ends; 2] {
        let step = self.addresses.replace(self.addresses.get() + 1) + 1;
        [KERNEL - step, KERNEL + step].map(|number| {
            let rdsd = family(number);
            let prefix = if rdsd.is_ipv4() { "24 dev eth0" } else { "64 dev eth0 nodad" };
            sh(&format!("ip addr add {rdsd}/{prefix}"));
            Ends { rdsd, kernel: family(KERNEL) }
        })
    }

    pub fn port(&self) -> u16 {
        self.ports.replace(self.ports.get() + 1)
    }

    /// Starts an audit. With no daemon, guest 1's own kernel stands in rdsd's place.
    pub fn audit(
        &self,
        daemon: Option<&Daemon>,
        ends: Ends,
        sender: Sender,
        count: u64,
        [sending, receiving]: [&str; 2],
    ) -> Audit {
        let port = self.port();
        let send =
            |from, to| format!("rds-audit send {from} {to} {port} {count} -t tcp -T 900 {sending}");
        let receive =
            |at| format!("rds-audit recv {at} {port} {count} -t tcp -T 900 -i 60 {receiving}");
        let (here, there) = match sender {
            Sender::Rdsd => (send(ends.rdsd, ends.kernel), receive(ends.kernel)),
            Sender::Kernel => (receive(ends.rdsd), send(ends.kernel, ends.rdsd)),
        };
        let mut words = here.split_whitespace();
        let program = words.next().unwrap();
        let mut here = daemon.map_or_else(|| Command::new(program), |d| d.preloaded(program));
        let name = format!("{sender:?} sends on {ends:?}, port {port}");
        Audit { name, there: self.kernel.spawn(&there), here: Process::spawn(here.args(words)) }
    }

    /// Starts an audit in each direction on each connection.
    pub fn streams(&self, daemon: &Daemon, ends: &[Ends], count: u64, sending: &str) -> Vec<Audit> {
        let cases = ends.iter().flat_map(|&ends| [(ends, Sender::Rdsd), (ends, Sender::Kernel)]);
        cases.map(|(e, sender)| self.audit(Some(daemon), e, sender, count, [sending, ""])).collect()
    }

    /// Pings each way on each connection.
    pub fn pings(&self, daemon: &Daemon, ends: &[Ends]) {
        for Ends { rdsd, kernel } in ends {
            let port = self.port();
            let arguments = format!("-c 2 -i 0.01 -I {rdsd} {kernel}");
            self.kernel.sh(&format!("rds-echo {kernel} {rdsd} {port} 2"));
            rds_tests::run(daemon.tool("rds-ping").args(arguments.split(' ')));
        }
    }

    /// Whether the kernel tells its paths apart by their ports.
    pub fn numbers_paths(&self) -> bool {
        !sh("uname -r").starts_with("6.")
    }

    /// Asserts that the kernel takes a link from a new address. Linux 7 takes none while it has
    /// parked one for which it had no path.
    #[track_caller]
    pub fn accepts_others(&self) {
        let [lower, _] = self.ends(v4);
        self.pings(&start(&[lower]), &[lower]);
    }

    /// How many RDS connections guest 1 has established at this address.
    pub fn sockets(&self, local: IpAddr) -> usize {
        let filter = format!("src [{local}] and ( sport = 16385 or dport = 16385 )");
        rds_tests::run(&mut shell(&format!("ss -Htn state established '{filter}'"))).lines().count()
    }
}

pub fn start(ends: &[Ends]) -> Daemon {
    start_with_paths(ends, 1)
}

pub fn start_with_paths(ends: &[Ends], paths: u8) -> Daemon {
    let builder = Daemon::builder().set("tcp.paths", paths);
    ends.iter().fold(builder, |builder, ends| builder.listen(ends.rdsd)).start()
}

/// Leaves out links that the kernel closed before the connection first came up. It does that while
/// an attempt of its own is open, as happens when both ends start to send at once.
pub fn real_drops(connection: &ConnectionReport) -> BTreeMap<String, u64> {
    let mut drops = connection.drops.clone();
    let first_attempts = connection.history.iter().take_while(|record| !record.was_up);
    for record in first_attempts.filter(|record| record.reason == "tcp_state_close") {
        *drops.get_mut(&record.reason).unwrap() -= u64::from(record.count);
    }
    drops.retain(|_, count| *count > 0);
    drops
}

/// The drops of every connection, as `local reason count`, and their sum.
pub fn drops(daemon: &Daemon) -> (Vec<String>, u64) {
    let (mut lines, mut sum) = (Vec::new(), 0);
    let connections = daemon.control().report().unwrap().connections;
    assert!(!connections.is_empty(), "there is no connection to have dropped");
    for connection in connections {
        for (reason, count) in real_drops(&connection) {
            lines.push(format!("{} {reason} {count}", connection.local));
            sum += count;
        }
    }
    (lines, sum)
}

/// Waits until some more messages have gone each way on every connection.
#[track_caller]
pub fn wait_for_traffic(daemon: &Daemon, ends: &[Ends]) {
    let mut control = daemon.control();
    let mut counts = || -> Vec<u64> {
        let connections = control.report().unwrap().connections;
        let both = |ends: &Ends| {
            let paths = connections.iter().filter(|c| c.local == ends.rdsd);
            paths.fold([0; 2], |[sent, got], c| [sent + c.sent_messages, got + c.received_messages])
        };
        ends.iter().flat_map(both).collect()
    };
    let before = counts();
    wait_until("traffic both ways", || {
        std::thread::sleep(Duration::from_millis(50));
        counts().iter().zip(&before).all(|(now, before)| *now >= before + 30)
    });
}

/// Names a case in the output, with its time.
pub fn case(name: &str, body: impl FnOnce()) {
    println!("{name} ...");
    let start = Instant::now();
    body();
    println!("{name}: ok in {:.1?}", start.elapsed());
}

pub struct Audit {
    name: String,
    here: Process,
    there: Job,
}

impl Audit {
    fn wait(self) -> (String, [Finished; 2]) {
        let both = [self.here.wait_within(AUDIT_LIMIT), self.there.wait()];
        let text = both.each_ref().map(|end| format!("{}{}", end.stdout, end.stderr));
        (format!("{}:\n{}", self.name, text.concat()), both)
    }
}

#[track_caller]
fn wait_for_all(audits: impl IntoIterator<Item = Audit>) -> Vec<(String, [Finished; 2])> {
    let results: Vec<_> = audits.into_iter().map(Audit::wait).collect();
    assert!(!results.is_empty(), "no audit ran");
    results
}

/// Asserts that each stream ran to its end and was perfect. Gives the reports.
#[track_caller]
pub fn pass(audits: impl IntoIterator<Item = Audit>) -> Vec<String> {
    let results = wait_for_all(audits);
    let failed = results.iter().filter(|(_, both)| !both.iter().all(|end| end.status.success()));
    let failed: String = failed.map(|(report, _)| report.as_str()).collect();
    assert!(failed.is_empty(), "{failed}");
    results.into_iter().map(|(report, _)| report).collect()
}

/// Like [`pass`], but allows one finding, such as `lost`.
#[track_caller]
pub fn tolerate(allowed: &str, audits: impl IntoIterator<Item = Audit>) {
    for (report, _) in wait_for_all(audits) {
        println!("{report}");
        assert_eq!(figure(&report, "confirmed"), 1, "{report}");
        for finding in ["lost", "duplicated", "reordered", "corrupt"] {
            assert!(finding == allowed || figure(&report, finding) == 0, "{report}");
        }
    }
}
