//! Request and reply against a blocking echo server, with `tests/c/rds-requests.c` at both ends.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::lab::Remote;
use crate::{Daemon, Finished, Process, Signal, c_program, wait_until};

/// Clients give up by themselves when replies stop, so this only ends a run that is absurdly slow.
const RUN_LIMIT: Duration = Duration::from_secs(1800);

/// The program. Call it before entering a guest, as for [`c_program`].
#[track_caller]
pub fn program() -> PathBuf {
    c_program("rds-requests")
}

/// What the clients do.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many there are, each with a socket and a thread.
    pub clients: u64,
    /// Bytes in a request, and in its reply.
    pub size: u64,
    /// Requests that each keeps outstanding.
    pub window: u64,
    /// Bytes in each socket buffer, where a message or a client's window needs no more.
    pub buffer: u64,
}

impl Shape {
    /// For a table of shapes.
    pub const fn new(clients: u64, size: u64, window: u64, buffer: u64) -> Self {
        Self { clients, size, window, buffer }
    }

    /// The arguments for clients at `local` that make this many requests each.
    fn arguments(self, local: IpAddr, server: SocketAddr, requests: u64) -> String {
        let (Self { clients, size, window, buffer }, ip, port) = (self, server.ip(), server.port());
        format!("ask {local} {ip} {port} {size} {buffer} {clients} {window} {requests}")
    }
}

#[track_caller]
fn start(daemon: &Daemon, arguments: &str) -> Process {
    let mut process = Process::spawn(daemon.preloaded(program()).args(arguments.split(' ')));
    wait_until("the sockets of rds-requests", || {
        let running = process.is_running();
        let bound = process.stdout().contains("bound");
        assert!(bound || running, "it has exited");
        bound
    });
    process
}

/// The count in the last whole line of the clients' output that has one.
fn replies(output: &str) -> u64 {
    let count = |line: &str| line.strip_prefix("replies=")?.strip_suffix('\n')?.parse().ok();
    output.split_inclusive('\n').rev().find_map(count).unwrap_or(0)
}

/// An echo server with one thread.
pub struct Server {
    process: Process,
    address: SocketAddr,
    shape: Shape,
}

impl Server {
    /// Starts one on the daemon's first address, for clients of this shape.
    #[track_caller]
    pub fn start(daemon: &Daemon, port: u16, shape: Shape) -> Self {
        let (ip, Shape { size, buffer, .. }) = (daemon.address(), shape);
        let process = start(daemon, &format!("serve {ip} {port} {size} {buffer}"));
        Self { process, address: (ip, port).into(), shape }
    }

    /// Starts clients on a daemon's first address, which make this many requests each.
    #[track_caller]
    pub fn clients(&self, daemon: &Daemon, requests: u64) -> Clients {
        let arguments = self.shape.arguments(daemon.address(), self.address, requests);
        Clients { process: start(daemon, &arguments), shape: self.shape, requests }
    }

    /// Starts clients that go on until they are [finished](Clients::finish).
    #[track_caller]
    pub fn open_ended_clients(&self, daemon: &Daemon) -> Clients {
        self.clients(daemon, 0)
    }
}

/// The clients of one server.
pub struct Clients {
    process: Process,
    shape: Shape,
    /// For each client, or 0 for no end.
    requests: u64,
}

impl Clients {
    /// Waits for more replies than can be on their way, so that new requests have been answered.
    #[track_caller]
    pub fn flow(&mut self) {
        let goal = replies(&self.process.stdout()) + self.shape.clients * self.shape.window;
        crate::wait_within(RUN_LIMIT, "more replies", || {
            assert!(self.process.is_running(), "the clients have failed: {:?}", self.shape);
            (replies(&self.process.stdout()) > goal).then_some(())
        });
    }

    /// Asserts that every request of every client got its own reply, and returns how many did.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        if self.requests == 0 {
            self.process.signal(Signal::SIGTERM);
        }
        assert_answered(self.process.wait_within(RUN_LIMIT), self.shape, self.requests)
    }
}

#[track_caller]
fn assert_answered(clients: Finished, shape: Shape, requests: u64) -> u64 {
    let replies = replies(&clients.success());
    assert!(replies >= shape.clients * requests.max(shape.window), "{replies} for {shape:?}");
    replies
}

/// Asserts that a daemon has not paused a connection since it started.
#[track_caller]
pub fn assert_never_paused(daemon: &Daemon) {
    let report = daemon.control().report().unwrap();
    assert_eq!(report.counters["recv_pauses"], 0, "{} paused a connection", daemon.address());
}

/// A host that takes no grants, and so can overrun a port.
#[derive(Clone, Copy)]
pub enum HostWithoutGrants<'a> {
    /// A daemon of the first release.
    Release(&'a Daemon),
    /// Linux in guest 2, at this address.
    Kernel(&'a Remote, IpAddr),
}

/// Has clients on `host` overrun an echo server on `daemon`, which must have a
/// small `limits.receive_overrun`. Asserts that `rds-info` names the port of the pause, and that
/// every request is answered.
#[track_caller]
pub fn overrun(daemon: &mut Daemon, host: HostWithoutGrants<'_>, port: u16) {
    /// Linux's default limit on socket buffers allows this size. All the requests together are
    /// several times what the port takes.
    const SHAPE: Shape = Shape::new(16, 128 << 10, 1, 4096);
    const REQUESTS: u64 = 4;
    let mut server = Server::start(daemon, port, SHAPE);
    let remote = match host {
        HostWithoutGrants::Release(peer) => peer.address(),
        HostWithoutGrants::Kernel(_, address) => address,
    };
    // Linux holds its first send back until the connection is up.
    let pinger = daemon.bind(0);
    pinger.send_to(b"", (remote, 0)).unwrap();
    pinger.recv(&mut []).unwrap();

    // A stopped daemon sends no congestion map, which would hold most of the requests back.
    server.process.signal(Signal::SIGSTOP);
    daemon.freeze();
    let finish: Box<dyn FnOnce() -> u64> = match host {
        HostWithoutGrants::Release(peer) => {
            let clients = server.clients(peer, REQUESTS);
            clients.process.wait_for_output("sent");
            Box::new(|| clients.finish())
        }
        HostWithoutGrants::Kernel(kernel, _) => {
            let arguments = SHAPE.arguments(remote, server.address, REQUESTS);
            let output = format!("/run/requests.{port}");
            let job = kernel.spawn(&format!("rds-requests {arguments} | tee {output}"));
            kernel
                .sh(&format!("timeout 60 sh -c 'until grep -qs sent {output}; do sleep .1; done'"));
            Box::new(|| assert_answered(job.wait(), SHAPE, REQUESTS))
        }
    };
    daemon.signal(Signal::SIGCONT);

    let (local, remote) = (daemon.address().to_string(), remote.to_string());
    let paused_port = || {
        let info = daemon.info();
        let mut all = info["connections"].as_array().unwrap().iter();
        let connection =
            all.find(|c| c["local"] == local && c["remote"] == remote && c["tos"] == 0);
        connection.unwrap()["paused_port"].as_u64()
    };
    wait_until("the pause to show with its port", || paused_port() == Some(port.into()));
    server.process.signal(Signal::SIGCONT);
    finish();
    wait_until("the pause to end", || paused_port().is_none());
}
