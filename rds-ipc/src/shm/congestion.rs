//! The congestion maps of every address, local or remote, that has a congested port.
//!
//! ```text
//! 0: header    64: an address for each entry    256 KiB: an 8 KiB map for each entry
//! ```
//!
//! The last addresses, while no map needs them, hold the daemon's [`Routes`](super::Routes).

#![allow(unsafe_code)]

use rds_proto::wire::MAP_LEN;

use super::address::SharedIp;
use super::atomic::{AtomicU32, AtomicU64, Ordering};
use super::{Page, Preamble};

/// The one file that all clients read. Only the daemon writes it.
#[derive(Debug)]
#[repr(C)]
pub struct CongestionTable {
    preamble: Preamble,
    /// How many times any port has cleared.
    pub clearings: AtomicU64,
    /// Nanoseconds that a blocking call may spin before it sleeps.
    pub spin: AtomicU64,
    /// Entries from this one on are unused. Zero while nothing is congested.
    pub used: AtomicU32,
    /// Nonzero if the daemon may refuse a destination, so that clients should check new ones.
    /// [`Routes::publish`](super::Routes::publish) sets it.
    pub vet_routes: AtomicU32,
    /// How many rules the published routes have.
    pub(super) route_rules: AtomicU64,
    /// A checksum of those rules.
    pub(super) route_checksum: AtomicU64,
    spare: AtomicU64,
    /// Whose map each entry is. An unused entry's map is all zeros.
    pub addresses: [SharedIp; Self::ENTRIES],
    /// Port `p` is bit `p % 64` of word `p / 64`.
    pub maps: [[AtomicU64; MAP_LEN / 8]; Self::ENTRIES],
}

impl CongestionTable {
    /// With this many, the maps start on a page boundary.
    pub const ENTRIES: usize = 16_380;

    /// Whether a port is congested. `address` is from [`to_bits`](super::address::to_bits).
    #[inline(always)]
    pub fn is_congested(&self, address: u128, port: u16) -> bool {
        // Acquires the daemon's release of a new entry.
        let used = self.used.load(Ordering::Acquire) as usize;
        used > 0 && self.is_marked(used, address, port)
    }

    #[inline(never)]
    fn is_marked(&self, used: usize, address: u128, port: u16) -> bool {
        self.addresses.iter().take(used).zip(&self.maps).any(|(owner, map)| {
            owner.bits() == address
                && map[usize::from(port / 64)].load(Ordering::Relaxed) >> (port % 64) & 1 == 1
        })
    }
}

const _: () = assert!(std::mem::offset_of!(CongestionTable, addresses) == 64);

// SAFETY: `repr(C)`, a preamble first, and only atomics.
unsafe impl Page for CongestionTable {
    const MAGIC: [u8; 8] = *b"rdsd-cg\0";
    const MAPPED: usize = size_of::<Self>();
}
