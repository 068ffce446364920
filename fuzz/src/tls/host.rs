//! One of the two hosts: an engine, its TLS settings, and an application that numbers its messages.

use std::cell::RefCell;
use std::fs;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use rds_ipc::control::ConnectionState;
use rds_proto::TransportKind::Tcp;
use rds_tests::certificates::{Authority, Identity};
use rdsd::config::{Config, Listen};
use rdsd::engine::Engine;
use rdsd::events::Hub;
use rdsd::state::Folder;
use tempfile::TempDir;

use super::cable::{Cable, Port};
use super::traffic::{ADDRESSES, PORT, payload};
use crate::Counters;
use crate::client::Application;

#[derive(Clone, Copy, Debug)]
pub enum Certificate {
    Good,
    Renewed,
    Revoked,
    Foreign,
}

/// Each host's certificates, in the order of [`Certificate`], and the revocation list.
static FILES: LazyLock<([[Identity; 4]; 2], String)> = LazyLock::new(|| {
    let [ours, other] = ["ours", "other"].map(Authority::new);
    let identities = ADDRESSES
        .map(|ip| [&ours, &ours, &ours, &other].map(|ca| ca.issue(&[ip]).trusting(&[&ours])));
    let list = ours.revoke(&identities.each_ref().map(|own| &own[Certificate::Revoked as usize]));
    (identities, list)
});

pub struct Host {
    index: usize,
    application: Application,
    pub engine: Engine,
    /// The length of each message that `send` accepted.
    pub sent: Vec<usize>,
    /// How many of the other host's have been received.
    pub received: usize,
    folder: TempDir,
}

impl Host {
    /// It starts with TLS off.
    pub fn new(index: usize, cable: &Rc<RefCell<Cable>>) -> Self {
        let (folder, address) = (crate::rig::scratch_folder(), ADDRESSES[index]);
        let listen = vec![Listen { address, transport: Some(Tcp) }];
        let mut config = Config { listen, ..Config::default() };
        (config.socket.send_buffer, config.socket.receive_buffer) = (2 << 20, 64 << 10);
        config.limits.pending_handshakes = 4;
        // Only the script's time may run out, however slow the machine is.
        config.heartbeat.timeout = Duration::from_secs(100);
        let state = Folder::take(&folder.path().join("s")).expect("the folder is free");
        let port = Port(index, cable.clone());
        let mut engine = Engine::start_over(config.into(), state, Hub::default(), port)
            .expect("an empty folder keeps no daemon from starting");
        let application = Application::open(&mut engine, 1000, Some((address, PORT).into()))
            .expect("there is room for one socket");
        cable.borrow_mut().set_allows_plain(index, true);
        Self { index, application, engine, sent: Vec::new(), received: 0, folder }
    }

    /// With no certificate, TLS is off. A `lenient` host lists the other in `tls.plaintext_peers`.
    pub fn configure(&mut self, certificate: Option<Certificate>, lenient: bool) {
        let mut config = self.engine.extended_config().clone();
        let folder = certificate.map(|certificate| {
            let folder = self.folder.path().join(format!("{certificate:?}"));
            fs::create_dir_all(&folder).expect("there is room for a folder");
            FILES.0[self.index][certificate as usize].install(&folder);
            fs::write(folder.join("crl.pem"), &FILES.1).expect("there is room for a file");
            folder
        });
        let tls = &mut config.added.tls;
        [tls.certificate, tls.key, tls.ca, tls.crl] = ["host.pem", "host.key", "ca.pem", "crl.pem"]
            .map(|name| folder.as_ref().map(|folder| folder.join(name)));
        tls.plaintext_peers = Vec::from_iter(lenient.then(|| self.other().ip().into()));
        self.engine.reconfigure_extended(config).expect("the files are sound");
    }

    fn other(&self) -> SocketAddr {
        (ADDRESSES[1 - self.index], PORT).into()
    }

    pub fn send(&mut self, len: usize) {
        if self.application.send(Some(self.other()), &payload(self.sent.len(), len)) {
            self.sent.push(len);
        }
    }

    /// Takes what has come. Given what the other host has sent, it checks that it is just that.
    pub fn receive(&mut self, expected: Option<&[usize]>) {
        while let Some((source, bytes)) = self.application.receive() {
            // A host without TLS takes messages from any address.
            if source.ip() != self.other().ip() {
                continue;
            }
            let number = self.received;
            let is_next =
                |sent: &[usize]| sent.get(number).is_some_and(|&len| bytes == payload(number, len));
            assert!(expected.is_none_or(is_next), "message {number} is forged, changed or lost");
            self.received += 1;
        }
    }

    /// While its connection to the other host is up with TLS, how often that has dropped.
    pub fn drops_if_protected(&mut self) -> Option<u64> {
        let (other, report) = (self.other().ip(), self.engine.detailed_report(false));
        let connection = report.connections.iter().find(|c| {
            (c.remote, c.state) == (other, ConnectionState::Up) && c.details.tls.is_some()
        })?;
        Some(connection.drops.values().sum())
    }

    /// Adds its counters, and the reasons that links have failed for.
    pub fn count(&mut self, counters: &mut Counters) {
        let report = self.engine.report(false);
        let dropped = report.connections.into_iter().flat_map(|connection| connection.history);
        let refused = report.listeners.into_iter().flat_map(|listener| listener.last_failure);
        let reasons = dropped.chain(refused).map(|record| (record.reason, 1));
        for (name, count) in reasons.chain(report.counters) {
            *counters.entry(name).or_default() += count;
        }
    }
}
