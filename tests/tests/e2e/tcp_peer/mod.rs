//! A real daemon against a scripted peer, which mostly plays a kernel.

mod bundles;
mod direct_placement;
mod faults;
mod greeting;
mod kernel;
mod numbered_paths;
mod oracle;
mod zero_copy;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_client::RdsSocket;
use rds_proto::wire::{Header, MAP_LEN};
use rds_tests::peer::{Listener, PORT, Peer};
use rds_tests::{Daemon, DaemonBuilder, address_pair, wait_until};

use crate::support::report;

const SOCKET: u16 = 4000;
/// The extensions in the greeting of an rdsd of generation 7 that offers nothing, in both forms.
const HIDDEN_GREETING: [u8; 16] = [0, 0, 0, 0, 0, 0, 0x52, 4, 0, 0, 0, 7, 0, 0, 0, 0];
const FIRST_RELEASE_GREETING: [u8; 16] = [5, 0, 1, 0x52, 1, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0];

/// A daemon with one socket, and the address of the kernel that the test plays.
struct Scene {
    socket: RdsSocket,
    daemon: Daemon,
    kernel: IpAddr,
    listener: Option<Listener>,
}

/// The scripted kernel answers pings only while the test is reading.
fn patient() -> DaemonBuilder {
    Daemon::builder().set("heartbeat.timeout", "10min").set("reconnect.timeout", "10min")
}

impl Scene {
    fn new(daemon_is_lower: bool) -> Self {
        Self::with(patient(), daemon_is_lower)
    }

    fn with(builder: DaemonBuilder, daemon_is_lower: bool) -> Self {
        let (lower, higher) = address_pair();
        let (local, kernel) = if daemon_is_lower { (lower, higher) } else { (higher, lower) };
        let daemon = builder.listen(local).start();
        Self { socket: daemon.bind(SOCKET), daemon, kernel, listener: None }
    }

    /// A daemon, and an rdsd that has sent it one message.
    fn with_rdsd() -> (Self, Peer) {
        let scene = Self::new(false);
        let mut peer = scene.connect_as_rdsd();
        peer.send(SOCKET, b"hello");
        scene.expect("hello");
        (scene, peer)
    }

    fn both() -> impl Iterator<Item = Self> {
        [true, false].into_iter().map(Self::new)
    }

    fn dial(&self) -> Peer {
        Peer::dial(self.kernel, self.daemon.address())
    }

    fn listen(&mut self) -> &Listener {
        self.listener.get_or_insert_with(|| Listener::bind(self.kernel))
    }

    /// Connects as Linux does: the lower address dials, and each link starts with a map.
    fn connect(&mut self, sequence: u64) -> Peer {
        let mut peer = if self.kernel < self.daemon.address() {
            self.dial()
        } else {
            // Once it has been up, the daemon needs no asking.
            if self.listener.is_none() {
                self.listen();
                self.dial().close();
            }
            self.listen().accept()
        };
        peer.sequence = sequence;
        peer.write(Header::map(), &[0; MAP_LEN]);
        peer
    }

    fn connect_as_rdsd(&self) -> Peer {
        let mut peer = self.dial();
        peer.probe(HIDDEN_GREETING);
        peer.frame().expect("the daemon closed instead of greeting");
        peer
    }

    fn counter(&self, name: &str) -> u64 {
        report(&self.daemon).counters[name]
    }

    fn send(&self, text: &str) {
        self.socket.send_to(text.as_bytes(), (self.kernel, PORT)).unwrap();
    }

    #[track_caller]
    fn expect(&self, text: &str) {
        let mut buffer = [0; 100];
        let (len, from) = self.socket.recv_from(&mut buffer).unwrap();
        assert_eq!(String::from_utf8_lossy(&buffer[..len]), text);
        assert_eq!(from, SocketAddr::new(self.kernel, PORT));
    }

    /// A message each way, and the proof that frees the daemon's.
    #[track_caller]
    fn exchange(&self, peer: &mut Peer) {
        peer.send(SOCKET, b"from the kernel");
        self.expect("from the kernel");
        self.send("to the kernel");
        assert_eq!(peer.message().payload, b"to the kernel");
        self.flush(peer);
    }

    #[track_caller]
    fn flush(&self, peer: &mut Peer) {
        wait_until("the daemon to free what it sent", || {
            peer.ping();
            self.socket.flush_timeout(Duration::from_millis(2)).is_ok()
        });
    }

    fn drops(&self, reason: &str) -> u64 {
        self.daemon.connection(self.kernel).unwrap()["drops"][reason].as_u64().unwrap_or(0)
    }
}
