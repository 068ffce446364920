//! The client's side of the shared memory, with the test in the daemon's place.

mod bias;
mod expiry;
mod notices;
mod read_only;
mod requests;
mod routes;
mod tokens;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

use rds_ipc::Endpoint;
use rds_ipc::shm::{Access, ClientPage, CongestionTable, DaemonPage, Mapping, Page};

/// A sparse file, and the daemon's mapping of it.
fn create<P: Page>() -> (File, Mapping<P>) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(P::MAPPED as u64).unwrap();
    let mapping = Mapping::<P>::new(file.as_fd(), Access::Write).unwrap();
    mapping.preamble().seal::<P>();
    (file, mapping)
}

/// An endpoint with no daemon, and the page that the daemon would write.
fn endpoint() -> (Endpoint, Mapping<DaemonPage>) {
    let Rig { endpoint, daemon, .. } = Rig::new(None);
    (endpoint, daemon)
}

/// An endpoint, and the daemon's mappings of its files.
struct Rig {
    endpoint: Endpoint,
    client: Mapping<ClientPage>,
    daemon: Mapping<DaemonPage>,
    table: Mapping<CongestionTable>,
}

impl Rig {
    /// `control` stands for the daemon's socket.
    fn new(control: Option<PathBuf>) -> Self {
        Self::with_features(control, 0)
    }

    fn with_features(control: Option<PathBuf>, features: u64) -> Self {
        let (client, daemon, table) = (create(), create::<DaemonPage>(), create());
        daemon.1.features.store(features, SeqCst);
        let files = [client.0, daemon.0, table.0].map(OwnedFd::from);
        let endpoint = Endpoint::from_new_files(&files, control).unwrap();
        Self { endpoint, client: client.1, daemon: daemon.1, table: table.1 }
    }

    /// The same, ready to send from 127.0.0.1.
    fn bound(control: Option<PathBuf>) -> Self {
        let rig = Self::new(control);
        rig.daemon.bound.set(Some(([127, 0, 0, 1], 9).into()));
        rig.daemon.send_buffer.store(1 << 20, SeqCst);
        rig
    }
}
