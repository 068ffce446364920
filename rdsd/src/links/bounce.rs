//! What the verbs transport does for operations with a kernel.

use rds_proto::TransportKind::Ib;
use rds_proto::operation::Performed;
use rds_proto::transport::{BounceRegion, LinkId};

use super::Links;

impl Links {
    pub(crate) fn take_performed(&mut self, link: LinkId) -> Option<Performed> {
        self.transports.find(Ib)?.take_performed(link)
    }

    /// Makes a bounce region on the device of a link.
    pub(crate) fn expose(&mut self, link: LinkId, offset: u32, len: usize) -> Result<u32, String> {
        self.transports.get(Ib).expose(link, offset, len)
    }

    pub(crate) fn bounce_region(&mut self, key: u32) -> Option<&dyn BounceRegion> {
        self.transports.find(Ib)?.bounce_region(key)
    }

    pub(crate) fn withdraw(&mut self, key: u32) {
        self.transports.get(Ib).withdraw(key);
    }
}
