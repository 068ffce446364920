//! The client's side of the shared memory, with the test in the daemon's place.

mod read_only;
mod tokens;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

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
    let (file, daemon) = create::<DaemonPage>();
    let files = [create::<ClientPage>().0, file, create::<CongestionTable>().0].map(OwnedFd::from);
    (Endpoint::from_new_files(&files, None).unwrap(), daemon)
}
