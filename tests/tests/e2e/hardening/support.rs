//! What the hardening tests share.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;
use std::{panic, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_client::control::{Channel, Report, Request};
use rds_client::ipc::shm::LAYOUT;
use rds_client::ipc::{Blocking, Endpoint};
use rds_client::{RdsSocket, SendError};
use rds_tests::audit::{Stream, figure};
use rds_tests::{Daemon, DaemonBuilder, Signal, TIMEOUT, address_pair, skip, wait_until};
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

pub use crate::support::{freeze, state_files, state_folder};

pub const MIB: usize = 1 << 20;

/// Two daemons with the same options, the lower address first.
pub fn pair(options: DaemonBuilder) -> (Daemon, Daemon) {
    let (lower, higher) = address_pair();
    (options.clone().listen(lower).start(), options.listen(higher).start())
}

pub fn report(daemon: &Daemon) -> Report {
    daemon.control().report().unwrap()
}

pub fn counter(daemon: &Daemon, name: &str) -> u64 {
    report(daemon).counters[name]
}

#[track_caller]
pub fn wait_for_count(daemon: &Daemon, name: &str, count: u64) {
    wait_until(&format!("{name} to reach {count}"), || counter(daemon, name) >= count);
    assert_eq!(counter(daemon, name), count, "{name}");
}

#[track_caller]
pub fn wait_for_log(daemon: &Daemon, text: &str) {
    wait_until(&format!("{text:?} in the log"), || daemon.log().contains(text));
}

pub fn try_bind(daemon: &Daemon) -> io::Result<RdsSocket> {
    RdsSocket::bind_at(daemon.socket(), (daemon.address(), 0))
}

pub fn name(socket: &RdsSocket) -> SocketAddr {
    socket.local_addr().unwrap()
}

/// `len` bytes that follow from `number`.
pub fn message(number: u32, len: usize) -> Vec<u8> {
    let mut bytes = number.to_le_bytes().repeat(len.div_ceil(4));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn send_all(from: &RdsSocket, to: SocketAddr, numbers: Range<u32>, len: usize) {
    for number in numbers {
        from.send_to(&message(number, len), to).unwrap();
    }
}

/// Asserts that the next messages are these, whole and in order.
#[track_caller]
pub fn expect_all(socket: &RdsSocket, numbers: Range<u32>, len: usize) {
    for number in numbers {
        let got = socket.recv_with(|payload, _| payload.to_vec()).unwrap();
        let start = &got[..got.len().min(4)];
        assert!(got == message(number, len), "{} of {start:?} for message {number}", got.len());
    }
}

/// Sends one more message, and asserts that nothing arrives before it.
#[track_caller]
pub fn expect_no_more(from: &RdsSocket, to: &RdsSocket) {
    send_all(from, name(to), 0xe0f..0xe10, 7);
    expect_all(to, 0xe0f..0xe10, 7);
}

/// Resets the connection of `daemon` after a zero-copy send, so that its log moves to a new file.
#[track_caller]
pub fn move_the_log(
    daemon: &Daemon,
    control: &mut rds_client::Daemon,
    peer: &mut Daemon,
    (sender, reader): (&RdsSocket, &RdsSocket),
) {
    /// Enough for a zero-copy send, and little enough for the room that a port always grants.
    const LEN: usize = 33 << 10;
    let log = state_files(daemon, "log").remove(0);
    let inode = || fs::metadata(&log).unwrap().ino();
    let first = inode();
    // A write that has a control frame in it is a copy, so this may take several rounds.
    wait_until("the log to move", || {
        // A long message makes the peer grant more, so that the next need not ask.
        send_all(sender, name(reader), 0..1, 8 * LEN);
        expect_all(reader, 0..1, 8 * LEN);
        sender.flush().unwrap();
        freeze(peer);
        let mut written = || control.report().unwrap().connections[0].link_written;
        let before = written();
        send_all(sender, name(reader), 1..2, LEN);
        wait_until("the write", || written() > before);
        control.reset(daemon.address(), None, None).unwrap();
        peer.signal(Signal::SIGCONT);
        expect_all(reader, 1..2, LEN);
        expect_no_more(sender, reader);
        inode() != first
    });
}

pub fn is_ready(socket: impl AsFd, flags: PollFlags, limit: Duration) -> bool {
    let limit = PollTimeout::try_from(limit).unwrap();
    poll(&mut [PollFd::new(socket.as_fd(), flags)], limit).unwrap() == 1
}

/// Whether this is root. If not, the test is skipped.
#[track_caller]
pub fn is_root(needed_for: &str) -> bool {
    let root = nix::unistd::geteuid().is_root();
    if !root {
        skip(format_args!("{needed_for} needs root"));
    }
    root
}

/// Runs `body` on a thread that has this user and group, and that can see the daemon's socket.
pub fn as_user<T: Send>(daemon: &Daemon, uid: u32, gid: u32, body: impl FnOnce() -> T + Send) -> T {
    as_member(daemon, uid, &[gid], body)
}

/// The same, with supplementary groups after the first.
pub fn as_member<T: Send>(
    daemon: &Daemon,
    uid: u32,
    groups: &[u32],
    body: impl FnOnce() -> T + Send,
) -> T {
    fs::set_permissions(daemon.folder(), Permissions::from_mode(0o755)).unwrap();
    let groups: Vec<_> = groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
    let (uid, gid) = (Uid::from_raw(uid), groups[0]);
    let changed = move || {
        set_thread_groups(&groups[1..]).unwrap();
        set_thread_res_gid(gid, gid, gid).unwrap();
        set_thread_res_uid(uid, uid, uid).unwrap();
        body()
    };
    thread::scope(|scope| scope.spawn(changed).join()).unwrap_or_else(|e| panic::resume_unwind(e))
}

/// A bound socket that keeps its files, as a client without manners would.
pub struct Raw {
    pub endpoint: Endpoint,
    pub fd: OwnedFd,
    /// The client's, the daemon's and the congestion table.
    pub files: [File; 3],
}

impl Raw {
    pub fn bind(daemon: &Daemon) -> Self {
        let mut channel = Channel::connect(&daemon.socket()).unwrap();
        channel.call(&Request::Open { layout: LAYOUT }, None).unwrap();
        let [fd, files @ ..] = <[OwnedFd; 4]>::try_from(channel.take_descriptors()).unwrap();
        let endpoint = Endpoint::from_new_files(&files, Some(daemon.socket())).unwrap();
        endpoint.bind(fd.as_fd(), (daemon.address(), 0).into(), None).unwrap();
        Self { endpoint, fd, files: files.map(File::from) }
    }

    pub fn name(&self) -> SocketAddr {
        self.endpoint.local_addr().unwrap()
    }

    pub fn try_send(&self, to: SocketAddr, payload: &[u8]) -> Result<usize, SendError> {
        self.endpoint.send(&self.fd, Some(to), &[IoSlice::new(payload)], Blocking::No)
    }

    pub fn is_cut_off(&self) -> bool {
        self.endpoint.daemon_page().cut_off().load(std::sync::atomic::Ordering::Relaxed) != 0
    }
}

/// `rds-audit` in both directions, for as long as a test goes on.
pub struct Audits([Stream; 2]);

impl Audits {
    /// The streams' ports begin with this byte.
    pub const PORT_BYTE: u8 = 0x03;

    /// Takes each sender's options, and waits until both streams flow.
    #[track_caller]
    pub fn start(a: &Daemon, b: &Daemon, options: [&str; 2]) -> Self {
        let streams = [(0, a, b), (1, b, a)].map(|(way, from, to)| {
            let port = u16::from_be_bytes([Self::PORT_BYTE, way]);
            let stream = Stream::open_ended(from, to, port, options[usize::from(way)]);
            // No socket can be made while its daemon is down.
            for daemon in [from, to] {
                let bound = Some((daemon.address(), port).into());
                wait_until("the audit's socket", || {
                    report(daemon).sockets.iter().any(|socket| socket.bound == bound)
                });
            }
            stream
        });
        Self::flow(a, b);
        Self(streams)
    }

    /// Waits until more messages have arrived at both daemons.
    #[track_caller]
    pub fn flow(a: &Daemon, b: &Daemon) {
        let goals = [a, b].map(|daemon| (daemon, counter(daemon, "recv_messages") + 20));
        wait_until("the streams to advance", || {
            goals.iter().all(|&(daemon, goal)| counter(daemon, "recv_messages") > goal)
        });
    }

    /// Asserts that every message arrived once, whole and in order, and returns how many did.
    #[track_caller]
    pub fn finish(self) -> u64 {
        self.0.map(|stream| figure(&stream.finish(), "received")).iter().sum()
    }
}

/// What a daemon holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub descriptors: usize,
    /// Mappings of state files.
    pub mappings: usize,
    /// Pages of the state folder's files, in bytes, whether it has touched them or not.
    pub state: u64,
    /// Its own resident memory and its page tables, in bytes.
    pub private: u64,
}

impl Usage {
    pub fn of(daemon: &Daemon) -> Self {
        let process = format!("/proc/{}", daemon.id());
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let kib = |field: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
            line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
        };
        let files = fs::read_dir(state_folder(daemon)).unwrap();
        // The spare room is taken a moment after the start, and is always the same.
        let files =
            files.flatten().filter(|file| file.path().extension() != Some("spare".as_ref()));
        let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
        Self {
            descriptors: fs::read_dir(format!("{process}/fd")).unwrap().count(),
            mappings: maps.matches(".state/").count(),
            state: files.filter_map(|file| Some(file.metadata().ok()?.blocks() * 512)).sum(),
            private: 1024 * (kib("RssAnon:") + kib("VmPTE:")),
        }
    }

    /// Waits until no more is held than in `self`, apart from private memory.
    #[track_caller]
    pub fn wait_for_return(self, daemon: &Daemon) -> Self {
        let start = std::time::Instant::now();
        loop {
            let now = Self::of(daemon);
            if now.descriptors <= self.descriptors
                && now.mappings <= self.mappings
                && now.state <= self.state
            {
                return now;
            }
            assert!(start.elapsed() < TIMEOUT, "it held {self:?}, and now holds {now:?}");
            thread::sleep(Duration::from_millis(50));
        }
    }
}
