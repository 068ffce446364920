//! The file that every client reads: the congestion maps of this host and of its peers.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use rds_ipc::shm::{CongestionTable, Routes};
use rds_proto::congestion::{self, WORDS};
use rds_proto::wire::HEADER_LEN;

use crate::state::{FileId, Folder, Kind, StateFile};

const FILE: FileId = Kind::Congestion.of(0);
const MAPS_OFFSET: usize = std::mem::offset_of!(CongestionTable, maps);

/// Keeps a port marked for local senders, whatever its owner says.
#[derive(Clone, Copy, Debug)]
struct Pin {
    holders: u32,
    /// What its owner says.
    congested: bool,
}

#[derive(Debug)]
pub(crate) struct CongestionMaps {
    table: StateFile<CongestionTable>,
    /// Each entry's address and how many of its ports are congested. Zero marks a free one.
    entries: Vec<(IpAddr, u32)>,
    /// By `port % 64`, the count of clearings when such a port last cleared.
    cleared_at: [u64; 64],
    /// Bit `port % 64` for each port that has cleared since waiting senders were last told.
    unannounced: u64,
    pins: BTreeMap<(IpAddr, u16), Pin>,
}

impl CongestionMaps {
    pub(crate) fn create(folder: &Folder) -> io::Result<Self> {
        let header = 0..4096;
        Ok(Self::new(StateFile::create(folder, FILE, MAPS_OFFSET, &[header], |_| ())?))
    }

    /// Forgets every map: peers send theirs again, and ours follow from the sockets.
    pub(crate) fn recover(folder: &Folder) -> io::Result<Self> {
        let table = StateFile::<CongestionTable>::open(folder, FILE, MAPS_OFFSET)?;
        table.rely_on()?;
        table.used.store(0, SeqCst);
        table.clearings.fetch_add(1, SeqCst);
        Ok(Self::new(table))
    }

    fn new(table: StateFile<CongestionTable>) -> Self {
        let cleared_at = [table.clearings.load(Relaxed); 64];
        Self { table, entries: Vec::new(), cleared_at, unannounced: 0, pins: BTreeMap::new() }
    }

    /// The file also tells clients how long to spin, and which destinations are refused.
    pub(crate) fn publish_settings(&self, spin: Duration, routes: Routes<'_>) {
        self.table.spin.store(spin.as_nanos() as u64, Relaxed);
        routes.publish(&self.table);
    }

    /// How many ports of an address are congested.
    pub(crate) fn ports(&self, address: IpAddr) -> u32 {
        self.find(address).map_or(0, |entry| self.entries[entry].1)
    }

    /// Appends the frame that carries an address's map.
    pub(crate) fn encode(&self, address: IpAddr, out: &mut Vec<u8>) {
        let words = self.map(address).into_iter().flatten();
        congestion::encode(words.map(|word| word.load(Relaxed)), out);
    }

    /// Takes a peer's map in wire format, and calls `changed` for each port that differs. An empty
    /// one clears every port.
    pub(crate) fn replace(&mut self, address: IpAddr, map: &[u8], changed: impl FnMut(u16, bool)) {
        let (mut words, mut decoded) = ([0; WORDS], congestion::decode(map));
        words.fill_with(|| decoded.next().unwrap_or(0));
        for (&(_, port), pin) in self.pins.range_mut((address, 0)..=(address, u16::MAX)) {
            let (index, bit) = congestion::locate(port);
            pin.congested = words[index] & bit != 0;
            words[index] |= bit;
        }
        self.store(address, 0, words.iter().copied(), changed);
    }

    /// Clears a peer's map, and returns what the peer had said, for [`Self::replace`].
    pub(crate) fn lift(&mut self, address: IpAddr) -> Vec<u8> {
        let mut words: Vec<_> =
            self.map(address).into_iter().flatten().map(|word| word.load(Relaxed)).collect();
        for (&(_, port), pin) in self.pins.range((address, 0)..=(address, u16::MAX)) {
            let (index, bit) = congestion::locate(port);
            words
                .get_mut(index)
                .filter(|_| !pin.congested)
                .into_iter()
                .for_each(|word| *word &= !bit);
        }
        self.replace(address, &[], |_, _| ());
        let mut frame = Vec::new();
        congestion::encode(words.into_iter(), &mut frame);
        frame.split_off(HEADER_LEN)
    }

    pub(crate) fn is_congested(&self, address: IpAddr, port: u16) -> bool {
        let (index, bit) = congestion::locate(port);
        self.map(address).is_some_and(|map| map[index].load(Relaxed) & bit != 0)
    }

    /// An address's congested ports, of those that have bit `port % 64` in `mask`.
    pub(super) fn congested(&self, address: IpAddr, mask: u64) -> impl Iterator<Item = SocketAddr> {
        let words = self.map(address).into_iter().flatten().map(move |w| w.load(Relaxed) & mask);
        let marked = words.enumerate().filter(|&(_, word)| word != 0);
        let ports = marked.flat_map(|(index, word)| congestion::changes(index, 0, word));
        ports.map(move |(port, _)| (address, port).into())
    }

    /// How many times any port has cleared.
    pub(super) fn clearings(&self) -> u64 {
        self.table.clearings.load(Relaxed)
    }

    /// Keeps a port marked, until as many calls of [`Self::unpin`].
    pub(crate) fn pin(&mut self, address: IpAddr, port: u16) {
        let congested = self.is_congested(address, port);
        if !congested {
            self.set(address, port, true);
        }
        self.pins.entry((address, port)).or_insert(Pin { holders: 0, congested }).holders += 1;
    }

    /// Returns whether that has cleared the port.
    pub(crate) fn unpin(&mut self, address: IpAddr, port: u16) -> bool {
        let Some(pin) = self.pins.get_mut(&(address, port)) else { return false };
        pin.holders -= 1;
        let Pin { holders: 0, congested } = *pin else { return false };
        self.pins.remove(&(address, port));
        self.set(address, port, congested);
        !congested
    }

    pub(super) fn set(&mut self, address: IpAddr, port: u16, congested: bool) {
        if let Some(pin) = self.pins.get_mut(&(address, port)) {
            pin.congested = congested;
            return;
        }
        let (index, bit) = congestion::locate(port);
        let old = self.map(address).map_or(0, |map| map[index].load(Relaxed));
        let new = if congested { old | bit } else { old & !bit };
        self.store(address, index, [new].into_iter(), |_, _| ());
    }

    /// Bit `port % 64` for the ports that have cleared since the last call.
    #[inline]
    pub(super) fn take_cleared(&mut self) -> u64 {
        std::mem::take(&mut self.unannounced)
    }

    /// The same, for those that have cleared since the count of clearings had this value.
    pub(super) fn cleared_since(&self, clearings: u64) -> u64 {
        let bits = (0..64).filter(|&bit| self.cleared_at[bit] > clearings);
        bits.fold(0, |ports, bit| ports | 1 << bit)
    }

    fn find(&self, address: IpAddr) -> Option<usize> {
        self.entries.iter().position(|&(owner, ports)| owner == address && ports > 0)
    }

    fn map(&self, address: IpAddr) -> Option<&[AtomicU64; WORDS]> {
        self.find(address).map(|entry| &self.table.maps[entry])
    }

    fn allocate(&mut self, address: IpAddr) -> Option<usize> {
        let entry =
            self.entries.iter().position(|&(_, ports)| ports == 0).unwrap_or(self.entries.len());
        let table = &self.table;
        if entry == self.entries.len() {
            let name = table.range_of(table.addresses.get(entry)?);
            if !(table.reserve(name) && table.reserve(table.range_of(&table.maps[entry]))) {
                return None;
            }
            // An earlier daemon may have left bits here.
            table.maps[entry].iter().for_each(|word| word.store(0, Relaxed));
            self.entries.push((address, 0));
        }
        self.entries[entry].0 = address;
        table.addresses[entry].set(address);
        table.used.store(table.used.load(Relaxed).max(entry as u32 + 1), Release);
        Some(entry)
    }

    /// Replaces the words of an address's map from `first` on.
    fn store(
        &mut self,
        address: IpAddr,
        first: usize,
        words: impl Iterator<Item = u64> + Clone,
        mut changed: impl FnMut(u16, bool),
    ) {
        let needed = || words.clone().any(|word| word != 0);
        let entry = self.find(address).or_else(|| needed().then(|| self.allocate(address))?);
        let Some(entry) = entry else { return };
        let (ports, mut cleared) = (&mut self.entries[entry].1, 0);
        for ((index, word), new) in self.table.maps[entry].iter().enumerate().skip(first).zip(words)
        {
            let old = word.load(Relaxed);
            if old != new {
                word.store(new, Relaxed);
                *ports = (*ports + new.count_ones()).saturating_sub(old.count_ones());
                cleared |= old & !new;
                congestion::changes(index, old, new).for_each(|(port, set)| changed(port, set));
            }
        }
        if cleared != 0 {
            let last_used = self.entries.iter().rposition(|&(_, ports)| ports > 0);
            self.table.used.store(last_used.map_or(0, |last| last as u32 + 1), Release);
            let count = self.table.clearings.fetch_add(1, SeqCst).wrapping_add(1);
            let bits = (0..64).filter(|bit| cleared >> bit & 1 == 1);
            bits.for_each(|bit| self.cleared_at[bit] = count);
            self.unannounced |= cleared;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifted_map_holds_what_the_peer_said_and_no_pin() {
        let home = tempfile::tempdir().unwrap();
        let folder = Folder::take(&home.path().join("s")).unwrap();
        let (mut maps, peer) = (CongestionMaps::create(&folder).unwrap(), [10, 0, 0, 1].into());
        maps.set(peer, 4000, true);
        maps.pin(peer, 4001);
        let said = maps.lift(peer);
        assert_eq!([4000, 4001].map(|port| maps.is_congested(peer, port)), [false, true]);
        assert!(maps.unpin(peer, 4001));
        maps.replace(peer, &said, |_, _| ());
        assert_eq!([4000, 4001].map(|port| maps.is_congested(peer, port)), [true, false]);
    }
}
