//! A process's regions on one socket.

use std::collections::BTreeMap;

use rds_proto::operation::{Cookie, Descriptor};

use super::memory::Memory;
use crate::shm::patch::{self, Patch};
use crate::shm::service::{Listing, MAX_REGIONS, RegionTable};

#[derive(Debug)]
pub(super) struct Region {
    pub(super) memory: Memory,
    addresses: std::ops::Range<usize>,
    pub(super) use_once: bool,
    /// If a bounce region stands in for it: the bytes as they last passed between the two.
    pub(super) shadow: Option<Vec<u8>>,
}

impl Region {
    pub(super) fn new(memory: Memory, use_once: bool, is_bounced: bool) -> Self {
        let addresses = memory.addresses();
        let shadow = is_bounced.then(|| vec![0; addresses.len()]);
        Self { memory, addresses, use_once, shadow }
    }
}

#[derive(Debug, Default)]
pub(super) struct Regions {
    by_key: BTreeMap<u32, Region>,
    /// A key has been freed whose bounce region the daemon may still have.
    pub(super) needs_flush: bool,
    /// For comparing a region with its shadow. It is kept only for its memory.
    snapshot: Vec<u8>,
}

impl Regions {
    pub(super) fn is_full(&self) -> bool {
        self.by_key.len() >= MAX_REGIONS
    }

    pub(super) fn has_bounced(&self) -> bool {
        self.by_key.values().any(|region| region.shadow.is_some())
    }

    pub(super) fn get_mut(&mut self, key: u32) -> Option<&mut Region> {
        self.by_key.get_mut(&key)
    }

    /// `None` if that key cannot be used.
    pub(super) fn add(
        &mut self,
        table: RegionTable<'_>,
        key: u32,
        region: Region,
    ) -> Option<Cookie> {
        let (addresses, use_once) = (region.addresses.clone(), region.use_once);
        table.add(Listing { key, len: addresses.len() as u32, use_once }).then(|| {
            self.by_key.insert(key, region);
            Cookie::new(key, addresses.start as u32)
        })
    }

    /// Returns whether there was such a region.
    pub(super) fn remove(&mut self, table: RegionTable<'_>, key: u32) -> bool {
        let Some(region) = self.by_key.remove(&key) else { return false };
        table.remove(key);
        self.needs_flush |= region.shadow.is_some();
        true
    }

    pub(super) fn clear(&mut self, table: RegionTable<'_>) {
        std::mem::take(&mut self.by_key).into_keys().for_each(|key| table.remove(key));
    }

    /// The region that a request names and its position there, if every byte is inside.
    pub(super) fn locate(&self, request: &Descriptor) -> Option<(&Region, usize)> {
        let region = self.by_key.get(&request.key.get())?;
        let at =
            usize::try_from(request.address.get()).ok()?.checked_sub(region.addresses.start)?;
        (at.checked_add(request.len.get() as usize)? <= region.addresses.len())
            .then_some((region, at))
    }

    /// Gives `send` the key and a patch for each bounce region that is out of date, until it
    /// returns `false`. Memory that has been unmapped is left out.
    pub(super) fn refresh(&mut self, mut send: impl FnMut(u32, &[u8]) -> bool) -> bool {
        let Self { by_key, snapshot, .. } = self;
        by_key.iter_mut().all(|(&key, Region { memory, shadow, .. })| {
            let Some(shadow) = shadow else { return true };
            let changes =
                memory.snapshot(snapshot).ok().and_then(|()| patch::between(shadow, snapshot));
            changes.is_none_or(|changes| {
                let sent = send(key, &changes);
                if let Some(patch) = Patch::parse(&changes, shadow.len()).filter(|_| sent) {
                    patch.apply(shadow);
                }
                sent
            })
        })
    }
}
