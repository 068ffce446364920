//! The mapping behind the deprecated [`Endpoint::status`](super::Endpoint::status).

#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;

use crate::shm::{Access, DaemonPage, Mapping, Page};

/// The daemon's page without the ring that follows it, which would take 256 MiB of address space.
#[derive(Debug)]
#[repr(transparent)]
struct PageOnly(DaemonPage);

// SAFETY: it is a `DaemonPage`, all of which is mapped.
unsafe impl Page for PageOnly {
    const MAGIC: [u8; 8] = DaemonPage::MAGIC;
    const MAPPED: usize = size_of::<Self>();
}

/// A copy-on-write mapping of the daemon's page, in which a store does no harm.
///
/// It is made with the endpoint, because the file's descriptor is not kept. It takes no memory
/// until it is used.
#[derive(Debug)]
pub(super) struct StatusView(Mapping<PageOnly>);

impl StatusView {
    pub(super) fn new(daemon_file: BorrowedFd<'_>) -> io::Result<Self> {
        Mapping::new(daemon_file, Access::Read).map(Self)
    }

    /// The page as the daemon has it, whatever was stored through an earlier reference.
    pub(super) fn page(&self) -> &DaemonPage {
        self.0.forget_stores();
        &self.0.0
    }
}
