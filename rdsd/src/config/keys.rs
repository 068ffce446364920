//! The table of keys. After a change here, run `UPDATE_DOCS=1 cargo test -p rdsd --test config`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use rds_proto::TransportKind;

use super::groups::{Group, group};
use super::interfaces::{Interface, interface};
use super::kinds::{Kind, choice, count, mode, power_of_two, size, text, time};
use super::log::{Format, Level};
use super::network::{Listen, endpoint, listener, network, transport};
use super::port_rules::{PortRules, port_rules};
use super::table::keys;
use super::{Applies, Key};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

fn every_network() -> Vec<IpNet> {
    vec![Ipv4Net::default().into(), Ipv6Net::default().into()]
}

keys! {
    {
        /// The local addresses to serve. `0.0.0.0` stands for every IPv4 address of the host, and
        /// `::` for every address. With none and no interface, rdsd serves loopback alone.
        /// Example: `["10.0.0.1", { address = "10.1.0.1", transport = "ib" }]`.
        listen: Vec<Listen> = Vec::new(), Live, listener().list();
        /// The transport of every address that names none. `ib` also covers RoCE.
        transport: TransportKind = TransportKind::Tcp, Restart, transport();
    }
    socket: Socket {
        /// The Unix socket that applications reach rdsd by. Run-time state is kept beside it.
        /// If empty: `$RDSD_SOCKET`, else `/run/rdsd/rdsd.sock` if that folder can be written,
        /// else `$XDG_RUNTIME_DIR/rdsd/rdsd.sock`, else `/tmp/rdsd-UID/rdsd.sock`.
        path: Option<PathBuf> = None, Restart, text("a path").optional("");
        /// The Unix socket's permissions. By default any user may use RDS, as with the kernel's.
        mode: u32 = 0o666, Restart, mode();
        /// The Unix socket's group. If empty, the daemon's own.
        group: Option<String> = None, Restart, text("a group's name or number").optional("");
        /// The usable size of a new socket's send buffer.
        send_buffer: u32 = 1 << 20, Live, size(4 * KIB..=16 * MIB);
        /// The usable size of a new socket's receive buffer.
        receive_buffer: u32 = 1 << 20, Live, size(4 * KIB..=16 * MIB);
        /// How long rdsd goes on trying to deliver the messages of a socket that was closed.
        linger: Duration = 60 * SECOND, Live, time(Duration::ZERO..=168 * HOUR);
    }
    tcp: Tcp {
        /// The TCP port to listen on and to dial. The kernel's RDS uses only 16385.
        port: u16 = 16385, Restart, count(1..=65535);
    } + AddedTcp {
        /// How many TCP connections a peer's sockets are spread over. The smaller of the two
        /// hosts' numbers counts. A kernel that does not number its paths always gets one.
        paths: u8 = 1, Live, count(1..=8);
    }
    heartbeat: Heartbeat {
        /// How long a connection may be silent before rdsd asks the peer for a sign of life.
        interval: Duration = SECOND, Live, time(MILLISECOND..=24 * HOUR);
        /// How long a peer may be silent before its connection is dropped.
        /// Must be longer than `heartbeat.interval`.
        timeout: Duration = 3 * SECOND, Live, time(MILLISECOND..=168 * HOUR);
    }
    reconnect: Reconnect {
        /// The shortest wait between attempts to connect.
        min_delay: Duration = MILLISECOND, Live, time(MILLISECOND..=HOUR);
        /// The longest wait between attempts to connect, while messages are queued.
        max_delay: Duration = SECOND, Live, time(MILLISECOND..=HOUR);
        /// How long one attempt may go unanswered. TCP's own handshake gets half of it.
        timeout: Duration = 3 * SECOND, Live, time(MILLISECOND..=HOUR);
    }
    peers: Peers {
        /// The peers that rdsd will talk to. An empty list allows none.
        allow: Vec<IpNet> = every_network(), Live, network().list();
    }
    limits: Limits {
        /// RDS sockets that one user may have open.
        sockets_per_user: u32 = 16384, Live, count(1..=1 << 20);
        /// Queue memory that one user's sockets may hold.
        memory_per_user: u64 = 4 * GIB, Live, size(MIB..=65536 * GIB);
        /// Connections to the Unix socket that one user may have open.
        clients_per_user: u32 = 4096, Live, count(1..=1 << 20);
        /// Connections to peers.
        connections: u32 = 8192, Live, count(1..=1 << 20);
        /// Incoming links that have not yet finished their handshake.
        pending_handshakes: u32 = 1024, Live, count(1..=1 << 20);
        /// The largest send or receive buffer that a socket may ask for.
        max_buffer: u32 = 16 << 20, Live, size(4 * KIB..=16 * MIB);
        /// How far a congested port is filled beyond its buffer. Further messages wait at their
        /// sender, or if that is a kernel, its connection is paused.
        receive_overrun: u64 = 32 * MIB, Live, size(0..=48 * MIB);
    }
    rdma: Rdma {
        /// Send work requests on each queue pair.
        send_depth: u32 = 64, Live, count(8..=16384);
        /// Receive work requests on each queue pair. A link to a kernel gets eight times as many, up
        /// to 1024.
        recv_depth: u32 = 128, Live, count(8..=16384);
        /// The largest fragment offered to another rdsd. A Linux kernel always gets 4KiB.
        fragment_size: u32 = 16 << 10, Live, power_of_two(size(4 * KIB..=64 * KIB));
    }
    bonding: Bonding {
        /// Ports that stand in for each other. With none, rdsd moves no address. Example:
        /// `[{ name = "a", ports = [{ interface = "ib0", addresses = ["10.0.0.1/24"] }, "ib1"] }]`.
        groups: Vec<Group> = Vec::new(), Live, group().list();
        /// How long a port must stay up before its addresses return to it.
        hold_down: Duration = 10 * SECOND, Live, time(Duration::ZERO..=168 * HOUR);
    }
    spin: Spin {
        /// The longest that rdsd polls for more work before it sleeps. `0` or `off` saves CPU
        /// time and adds latency.
        max: Duration = Duration::from_micros(200), Live, time(Duration::ZERO..=SECOND);
    }
    events: Events {
        /// Events held for each new subscriber. One that falls further behind is told how many
        /// it missed.
        queue: u32 = 1024, Live, count(1..=1 << 16);
        /// How long a new subscriber may leave its overflow notice unread before it is closed.
        timeout: Duration = 300 * SECOND, Live, time(MILLISECOND..=168 * HOUR);
    }
    metrics: Metrics {
        /// Where to serve Prometheus metrics over HTTP, such as `127.0.0.1:9385`.
        listen: Option<SocketAddr> = None, Live, endpoint().optional("off");
    }
    log: Log {
        /// The least severe messages to log. Audit records are written at every level.
        level: Level = Level::Info, Live, choice();
        /// `auto` is `journal` when standard error goes to the journal, and `terminal` otherwise.
        format: Format = Format::Auto, Live, choice();
    }
    [
        interfaces: Interfaces {
            /// Interfaces whose addresses are served besides, as they come and go.
            /// Example: `["eth0", { name = "ib0", transport = "ib" }]`.
            listen: Vec<Interface> = Vec::new(), Live, interface().list();
        }
        tls: Tls {
            /// This host's certificate, then any intermediate CAs, as PEM. Setting it turns TLS on.
            /// It must name each address that rdsd serves over TCP. In a file, these four paths may
            /// be relative to its folder.
            certificate: Option<PathBuf> = None, Live, text("a path").optional("");
            /// The certificate's private key, as PEM without a passphrase.
            key: Option<PathBuf> = None, Live, text("a path").optional("");
            /// The CAs whose certificates peers may show, as PEM.
            ca: Option<PathBuf> = None, Live, text("a path").optional("");
            /// Lists of revoked certificates, as PEM.
            crl: Option<PathBuf> = None, Live, text("a path").optional("");
            /// The peers that may do without TLS while it is on: kernels, RDMA peers, and hosts
            /// that have no certificate yet. Those that can use TLS still do.
            plaintext_peers: Vec<IpNet> = Vec::new(), Live, network().list();
        }
        ports: Ports {
            /// Ports that only the listed users and members of the listed groups may bind.
            /// Example: `[{ ports = "7000-7009", users = ["oracle"], groups = ["dba"] }]`.
            rules: PortRules = PortRules::default(), Live, port_rules();
        }
    ]
}
