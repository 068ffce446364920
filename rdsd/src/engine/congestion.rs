//! Congested ports, ours and the peers', and the senders that wait for them.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use rds_ipc::control::EventKind;
use rds_ipc::shm::CongestionTable;
use rds_proto::wire::MAP_LEN;

use super::gather::CROWD;
use super::{Conn, Engine};
use crate::state::{FileId, Folder, Kind, StateFile};

/// About what it takes to send one peer two maps.
const GRACE: Duration = Duration::from_micros(50);
const FILE: FileId = Kind::Congestion.of(0);
const MAPS_OFFSET: usize = std::mem::offset_of!(CongestionTable, maps);
/// One map from a peer can change every port. Subscribers hear of this many.
const EVENTS_PER_MAP: usize = 64;

/// The table that clients read, and what the daemon knows about it.
#[derive(Debug)]
pub(super) struct Congestion {
    table: StateFile<CongestionTable>,
    /// Each entry's address and how many of its ports are congested. Zero marks a free one.
    entries: Vec<(IpAddr, u32)>,
    /// By `port % 64`, the count of clearings when such a port last cleared.
    cleared_at: [u64; 64],
}

impl Congestion {
    pub(super) fn create(folder: &Folder) -> io::Result<Self> {
        let header = 0..4096;
        Ok(Self::new(StateFile::create(folder, FILE, MAPS_OFFSET, &[header], |_| ())?))
    }

    /// Forgets every map: peers send theirs again, and ours follow from the sockets.
    pub(super) fn recover(folder: &Folder) -> io::Result<Self> {
        let table = StateFile::<CongestionTable>::open(folder, FILE, MAPS_OFFSET)?;
        table.used.store(0, SeqCst);
        table.clearings.fetch_add(1, SeqCst);
        Ok(Self::new(table))
    }

    fn new(table: StateFile<CongestionTable>) -> Self {
        Self { cleared_at: [table.clearings.load(Relaxed); 64], table, entries: Vec::new() }
    }

    pub(super) fn publish_settings(&self, spin: Duration, vet_routes: bool) {
        self.table.spin.store(spin.as_nanos() as u64, Relaxed);
        self.table.vet_routes.store(vet_routes.into(), Relaxed);
    }

    fn find(&self, address: IpAddr) -> Option<usize> {
        self.entries.iter().position(|&(owner, ports)| owner == address && ports > 0)
    }

    pub(super) fn ports(&self, address: IpAddr) -> u32 {
        self.find(address).map_or(0, |entry| self.entries[entry].1)
    }

    fn allocate(&mut self, address: IpAddr) -> Option<usize> {
        let entry =
            self.entries.iter().position(|&(_, ports)| ports == 0).unwrap_or(self.entries.len());
        let table = &self.table;
        if entry == self.entries.len() {
            let name = table.offset_of(table.addresses.get(entry)?);
            let map = table.offset_of(&table.maps[entry]);
            if !(table.reserve(name..name + 16) && table.reserve(map..map + MAP_LEN)) {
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

    /// Replaces the words of an address's map from `first` on, and calls `changed` for each port
    /// that differs. Returns the bits `port % 64` of those that cleared.
    fn replace(
        &mut self,
        address: IpAddr,
        first: usize,
        words: impl Iterator<Item = u64> + Clone,
        mut changed: impl FnMut(u16, bool),
    ) -> u64 {
        let needed = || words.clone().any(|word| word != 0);
        let entry = self.find(address).or_else(|| needed().then(|| self.allocate(address))?);
        let Some(entry) = entry else { return 0 };
        let (ports, mut cleared) = (&mut self.entries[entry].1, 0);
        for ((index, word), new) in self.table.maps[entry].iter().enumerate().skip(first).zip(words)
        {
            let old = word.load(Relaxed);
            if old != new {
                word.store(new, Relaxed);
                *ports = (*ports + new.count_ones()).saturating_sub(old.count_ones());
                cleared |= old & !new;
                let differing = (0..64).filter(|bit| (old ^ new) >> bit & 1 == 1);
                differing.for_each(|bit| changed((index * 64 + bit) as u16, new >> bit & 1 == 1));
            }
        }
        if cleared != 0 {
            let used =
                self.entries.iter().rposition(|&(_, ports)| ports > 0).map_or(0, |last| last + 1);
            self.table.used.store(used as u32, Release);
            let count = self.table.clearings.fetch_add(1, SeqCst).wrapping_add(1);
            (0..64)
                .filter(|bit| cleared >> bit & 1 == 1)
                .for_each(|bit| self.cleared_at[bit] = count);
        }
        cleared
    }

    fn map(&self, address: IpAddr) -> Option<&[AtomicU64; MAP_LEN / 8]> {
        self.find(address).map(|entry| &self.table.maps[entry])
    }

    /// Appends an address's map in wire format.
    pub(super) fn encode(&self, address: IpAddr, out: &mut Vec<u8>) {
        match self.map(address) {
            Some(map) => map.iter().for_each(|word| out.extend(word.load(Relaxed).to_le_bytes())),
            None => out.resize(out.len() + MAP_LEN, 0),
        }
    }
}

impl Conn {
    /// Whether its peer is sent the map of this address.
    fn hears_of(&self, address: Option<IpAddr>) -> bool {
        Some(self.protocol.key().local) == address && self.protocol.primary().is_some()
    }
}

impl Engine {
    /// Takes a peer's map, in wire format. An empty one clears every port.
    pub(super) fn take_map(&mut self, address: IpAddr, map: &[u8]) {
        let words = map.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        let (hub, mut left) = (&self.hub, EVENTS_PER_MAP);
        let words = words.chain(std::iter::repeat(0)).take(MAP_LEN / 8);
        let cleared = self.congestion.replace(address, 0, words, |port, congested| {
            if left > 0 {
                left -= 1;
                hub.publish(EventKind::Congestion { address, port, congested });
            }
        });
        self.ports_cleared(cleared);
    }

    /// A user who is over the memory limit gets nothing more until a socket is empty.
    #[inline]
    pub(super) fn is_relieved(&self, index: usize) -> bool {
        let socket = &self.sockets[index];
        let read = socket.read_cursor();
        socket.page.is_relieved(read)
            && (socket.receive_head.queued(read.tail) == 0 || !self.is_over_memory(socket.uid))
    }

    /// Marks or clears a socket's port, according to what it holds.
    #[inline]
    pub(super) fn review_congestion(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        let (uid, overfull) = (socket.uid, socket.page.is_overfull(socket.read_cursor()));
        socket.mark_due.take_if(|_| !overfull);
        let congested = socket.congested;
        let awaited = socket.awaited;
        if !congested && (self.is_over_memory(uid) || overfull && self.is_out_of_grace(index)) {
            self.set_congested(index, true);
            // The reader may have emptied the ring before it could see the mark.
            self.watch(index);
        } else if (congested || awaited) && self.is_relieved(index) {
            let awaited = std::mem::take(&mut self.sockets[index].awaited);
            self.set_congested(index, false);
            if awaited {
                self.resume_paused();
            }
        }
    }

    /// Marking a port and clearing it sends two maps to every peer of its address. Where those are
    /// many, the reader first gets about the time that this would take.
    #[cold]
    fn is_out_of_grace(&mut self, index: usize) -> bool {
        let socket = &mut self.sockets[index];
        let due = *socket.mark_due.get_or_insert_with(|| {
            let local = socket.address.map(|bound| bound.ip());
            let told = self.conns.iter().filter(|(_, conn)| conn.hears_of(local)).count();
            if told < CROWD { self.now } else { self.now + GRACE * told as u32 }
        });
        let (_, space) = socket.page.unread(socket.read_cursor());
        due <= self.now
            || space > socket.page.space_limit() + self.config.limits.receive_overrun / 4
    }

    pub(super) fn set_congested(&mut self, index: usize, congested: bool) {
        let socket = &mut self.sockets[index];
        socket.page.congested.store((congested || socket.awaited).into(), SeqCst);
        let Some(bound) = socket.address.filter(|_| socket.congested != congested) else { return };
        socket.congested = congested;
        self.counters.cong_ports_marked += u64::from(congested);

        let (address, port) = (bound.ip(), bound.port());
        let (at, bit) = (usize::from(port / 64), 1 << (port % 64));
        let old = self.congestion.map(address).map_or(0, |map| map[at].load(Relaxed));
        let new = if congested { old | bit } else { old & !bit };
        let cleared = self.congestion.replace(address, at, [new].into_iter(), |_, _| ());
        self.hub.publish(EventKind::Congestion { address, port, congested });
        for (index, conn) in &mut self.conns {
            if conn.hears_of(Some(address)) {
                conn.writer.owe_map = true;
                self.pending.add(index);
            }
        }
        self.ports_cleared(cleared);
    }

    /// A client was refused by a congested port. That may have cleared before this is read.
    pub(super) fn await_clearing(&mut self, index: usize) {
        let since = !self.sockets[index].client.congested_since.swap(0, SeqCst);
        self.congestion_waiters.add(index);
        let missed = (0..64).filter(|&bit| self.congestion.cleared_at[bit] > since);
        match missed.fold(0, |ports, bit| ports | 1 << bit) {
            0 => {}
            ports => self.tell_cleared(index, ports),
        }
    }

    fn ports_cleared(&mut self, ports: u64) {
        for _ in 0..if ports == 0 { 0 } else { self.congestion_waiters.len() } {
            let Some(index) = self.congestion_waiters.pop() else { break };
            self.tell_cleared(index, ports);
            // A blocked sender registers again if it must. One that polls is only in this mask.
            if self.sockets[index].client.congested_ports.load(SeqCst) != 0 {
                self.congestion_waiters.add(index);
            }
        }
    }

    /// As in Linux, the end of congestion shows as readability.
    pub(super) fn tell_cleared(&mut self, index: usize, ports: u64) {
        let socket = &self.sockets[index];
        let awaited = socket.client.congested_ports.fetch_and(!ports, SeqCst) & ports;
        if awaited != 0 && socket.client.monitor_congestion.load(Relaxed) != 0 {
            socket.client.congestion_cleared.fetch_or(awaited, SeqCst);
            socket.wake_readers(false);
            socket.send_token(false);
        } else if awaited != 0 {
            socket.client.hinted.store(1, SeqCst);
            socket.send_token(true);
        }
        self.wake_senders(index);
    }
}
