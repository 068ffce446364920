//! Delivery between two daemons while connections, peers and readers fail.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rds_client::control::{ConnectionState, EventKind};
use rds_client::{MAX_MESSAGE, RdsSocket, SendError};
use rds_tests::{Daemon, Process, Signal, TIMEOUT, binary, run, scale, wait_until};

use crate::support::{address_of, bytes, drain, fill, receive, report};

/// Messages of 0 to 1 MiB, which a second copy with the same seed predicts.
struct Mixed<'a> {
    pool: &'a [u8],
    random: fastrand::Rng,
}

impl<'a> Mixed<'a> {
    fn next(&mut self) -> &'a [u8] {
        let bits = if self.random.u8(..) == 0 { 21 } else { self.random.u32(..=14) };
        let len = self.random.usize(..1 << bits).min(MAX_MESSAGE);
        &self.pool[self.random.usize(..MAX_MESSAGE)..][..len]
    }
}

/// One direction of the traffic.
#[derive(Default)]
struct Flow {
    sent: AtomicU64,
    received: AtomicU64,
}

const END: &[u8] = b"the end of the stream";

impl Flow {
    fn send(&self, socket: &RdsSocket, to: SocketAddr, mut messages: Mixed, stop: &AtomicBool) {
        while !stop.load(Relaxed) {
            socket.send_to(messages.next(), to).unwrap();
            self.sent.fetch_add(1, Relaxed);
        }
        socket.send_to(END, to).unwrap();
    }

    fn check(&self, socket: &RdsSocket, mut messages: Mixed) {
        let mut check = |message: &[u8], _| {
            let fine = message == END || message == messages.next();
            assert!(fine, "message {:?} is not the one that was due", self.received);
            message != END
        };
        while socket.recv_with(&mut check).unwrap() {
            self.received.fetch_add(1, Relaxed);
        }
    }
}

/// Also ends the senders when the test fails.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn resets_during_two_way_traffic_lose_duplicate_and_reorder_nothing() {
    let daemons: [Daemon; 2] = Daemon::pair().into();
    let sockets = daemons.each_ref().map(|daemon| daemon.bind(0));
    let (pool, stop) = (bytes(2 * MAX_MESSAGE, 0), AtomicBool::new(false));
    let flows = [Flow::default(), Flow::default()];
    let connections = || daemons.iter().flat_map(|daemon| report(daemon).connections);
    let resets = || connections().filter_map(|c| c.drops.get("user_reset").copied()).sum::<u64>();
    thread::scope(|scope| {
        let stop = &stop;
        let _stop = Raise(stop);
        for (side, flow) in flows.iter().enumerate() {
            let (near, far) = (&sockets[side], &sockets[1 - side]);
            let mixed = || Mixed { pool: &pool, random: fastrand::Rng::with_seed(side as u64) };
            let (sent, due) = (mixed(), mixed());
            scope.spawn(move || flow.send(near, address_of(far), sent, stop));
            scope.spawn(move || flow.check(far, due));
        }
        for side in [0, 1].into_iter().cycle().take_while(|_| resets() < scale("RDS_RESETS", 200)) {
            let up = || connections().filter(|c| c.state == ConnectionState::Up).count() == 2;
            wait_until("both ends to be up", up);
            let before = flows.each_ref().map(|flow| flow.received.load(Relaxed));
            wait_until("traffic both ways", || {
                flows.iter().zip(before).all(|(flow, before)| flow.received.load(Relaxed) > before)
            });
            daemons[side].reset(daemons[1 - side].address());
        }
    });
    for (flow, socket) in flows.iter().zip(&sockets) {
        assert_eq!(flow.received.load(Relaxed), flow.sent.load(Relaxed));
        socket.flush().unwrap();
    }
    assert!(sockets.iter().all(|socket| socket.try_recv_from(&mut []).is_err()));
    let again: u64 = connections().map(|connection| connection.retransmitted_messages).sum();
    assert!(again > 0, "no reset caught a message on its way");
    println!(
        "{} resets, {:?} and {:?} messages, {again} sent again",
        resets(),
        flows[0].sent,
        flows[1].sent
    );
}

#[test]
fn a_stopped_peer_gives_hb_timeout_and_traffic_resumes() {
    let (a, mut b) = Daemon::pair();
    let (near, far) = (a.bind(0), b.bind(0));
    near.send_to(b"before", address_of(&far)).unwrap();
    assert_eq!(receive(&far), b"before");
    near.flush().unwrap();

    let mut events = a.control().subscribe().unwrap();
    b.signal(Signal::SIGSTOP);
    let stopped = Instant::now();
    let queued = fill(|message| near.try_send_to(message, address_of(&far)), SendError::Full);
    let reason = loop {
        if let EventKind::Drop { reason, .. } = events.recv(Some(TIMEOUT)).unwrap().unwrap().kind {
            break reason;
        }
    };
    let noticed = stopped.elapsed();
    println!("{reason} after {noticed:?}");
    assert_eq!(reason, "hb_timeout");
    assert!(noticed < Duration::from_secs(5), "it took {noticed:?}");

    b.signal(Signal::SIGCONT);
    drain(&far, queued);
    near.send_to(b"after", address_of(&far)).unwrap();
    assert_eq!(receive(&far), b"after");
    far.send_to(b"back", address_of(&near)).unwrap();
    assert_eq!(receive(&near), b"back");
}

/// Either end may have the lower address, which decides who dials.
#[test]
fn a_peer_that_starts_late_gets_what_was_queued() {
    let (lower, higher) = rds_tests::address_pair();
    for (early, late) in [(lower, higher), (higher, lower)] {
        let mut a = Daemon::builder().listen(early).start();
        let near = a.bind(0);
        let queued =
            fill(|message| near.try_send_to(message, (late, 4000).into()), SendError::Full);
        a.wait_for_drop(late, "conn_connect_fail");

        // A message that arrived before the bind would rightly be discarded.
        a.signal(Signal::SIGSTOP);
        let b = Daemon::builder().listen(late).start();
        let far = b.bind(4000);
        a.signal(Signal::SIGCONT);
        drain(&far, queued);
        near.flush().unwrap();
        assert!(far.try_recv_from(&mut []).is_err());
    }
}

#[test]
fn a_stopped_reader_blocks_only_its_own_port_and_its_senders_resume() {
    let (a, b) = Daemon::pair();
    let host = b.address().to_string();
    let mut reader = Process::spawn(b.tool("rds-bench").args(["--serve", &host, "--port", "4100"]));
    reader.wait_for_output("serving");
    let stream = ["stream", "--peer", &host, "-s", "8..64KiB", "-t", "1h", "--patience", "1h"];
    let mut senders = [(); 2].map(|()| Process::spawn(a.tool("rds-bench").args(stream)));
    let sent = || report(&a).connections.first().map_or(0, |c| c.sent_messages);
    wait_until("both senders", || report(&a).sockets.len() == 2 && sent() > 1000);

    reader.signal(Signal::SIGSTOP);
    let (near, far, stuck) = (a.bind(0), b.bind(0), SocketAddr::new(b.address(), 4100));
    wait_until("congestion", || {
        let full = |s: &rds_client::control::SocketReport| s.receive_queued >= 1 << 20;
        report(&b).sockets.iter().any(full) && report(&a).connections[0].congested_ports == 1
    });
    // The reader ignores a sender that has not greeted it.
    fill(|message| near.try_send_to(message, stuck), SendError::Congested);
    for number in 0..100 {
        near.send_to(&bytes(100_000, number), address_of(&far)).unwrap();
        assert!(receive(&far) == bytes(100_000, number));
    }
    let (before, unread) = (sent(), report(&b).sockets.iter().map(|s| s.receive_queued).max());
    assert!(unread < Some(8 << 20), "{unread:?} bytes are unread");

    reader.signal(Signal::SIGCONT);
    wait_until("the senders to resume", || sent() > before + 1000);
    senders.iter_mut().for_each(|sender| sender.signal(Signal::SIGINT));
    for sender in senders {
        let result = sender.wait().success();
        assert!(result.contains("0 lost, 0 duplicated, 0 reordered, 0 corrupt"), "{result}");
    }
}

/// Counts the calls of the sender, the receiver and both daemons, from their start.
#[test]
fn a_busy_stream_makes_far_fewer_system_calls_than_messages() {
    const MESSAGES: u64 = 2_000_000;
    let counts = tempfile::NamedTempFile::new().unwrap();
    if Command::new("strace").arg("-V").output().is_err() {
        return rds_tests::skip("strace is not installed");
    }
    let mut strace = Command::new("strace");
    strace.args(["-f", "-c", "-U", "calls,name", "-o"]).arg(counts.path()).arg(binary("rds-bench"));
    let result = run(strace.args(["--spawn", "stream", "-n", &MESSAGES.to_string()]));
    assert!(result.contains(&format!("{MESSAGES} of {MESSAGES} messages")), "{result}");

    let table = fs::read_to_string(counts.path()).unwrap();
    let calls = |name: &str| -> u64 {
        let line = table.lines().find_map(|line| line.trim().strip_suffix(&format!(" {name}")));
        line.unwrap_or_else(|| panic!("no {name} in {table}")).trim().parse().unwrap()
    };
    println!("{table}");
    assert_eq!(calls("execve"), 3, "the daemons were not traced");
    assert!(calls("total") < MESSAGES / 20);
}

#[test]
fn a_second_daemon_on_the_same_socket_refuses_to_start_and_harms_nothing() {
    let (a, b) = Daemon::pair();
    let (near, far) = (a.bind(0), b.bind(0));
    far.send_to(b"unread", address_of(&near)).unwrap();
    far.flush().unwrap();
    let drops = || report(&a).connections.remove(0).drops;
    let before = drops();

    let mut elsewhere = Command::new(binary("rdsd"));
    elsewhere.arg("--socket").arg(a.socket()).arg(format!("--listen={}", rds_tests::address()));
    for mut second in [a.command_line(), elsewhere] {
        let refused = Process::spawn(&mut second).wait();
        assert_eq!(refused.status.code(), Some(1), "{refused}");
        assert!(refused.stderr.contains(a.socket().to_str().unwrap()), "{refused}");
    }

    assert_eq!(report(&a).daemon.pid, a.id());
    assert_eq!(receive(&near), b"unread");
    for socket in [near, a.bind(0)] {
        socket.send_to(b"still here", address_of(&far)).unwrap();
        assert_eq!(receive(&far), b"still here");
    }
    assert_eq!(drops(), before);
}

#[test]
fn streams_that_are_spread_over_many_connections_arrive_whole() {
    for (senders, receivers) in [("1", "200"), ("100", "1")] {
        let shape = ["--senders", senders, "--receivers", receivers, "--size", "8..300"];
        let mut bench = Command::new(binary("rds-bench"));
        let result = run(bench.args(["--spawn", "stream", "-n", "1000000"]).args(shape));
        assert!(result.contains("1000000 of 1000000 messages"), "{result}");
    }
}
