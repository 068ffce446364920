//! The operations that a process has started and that have not ended. They are stored, so that each
//! gets one status whatever becomes of its frames or of the daemon.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::record::Report;
use rds_ipc::shm::service::{MAX_OPERATIONS, OperationId};
use rds_ipc::shm::{DaemonPage, address};

use crate::state::{StateFile, Transaction, Txn};

/// Stored for each: its id or else zero, its token, two for its address, and one for the rest.
const WORDS: usize = 5;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Started {
    pub(crate) id: OperationId,
    pub(crate) to: SocketAddr,
    pub(crate) token: u64,
    pub(crate) report: Report,
    /// The peer has its request, so only the answer can end it.
    pub(crate) acknowledged: bool,
    /// How long it has waited for that, in the units of whoever counts. It is not stored.
    pub(crate) waited: u32,
}

impl Started {
    fn encode(self) -> [u64; WORDS] {
        let bits = address::to_bits(self.to.ip());
        let rest = u64::from(self.to.port())
            | (self.report as u64) << 16
            | u64::from(self.acknowledged) << 24;
        [self.id.0, self.token, bits as u64, (bits >> 64) as u64, rest]
    }

    fn decode([id, token, low, high, rest]: [u64; WORDS]) -> Option<Self> {
        let ip = address::from_bytes((u128::from(low) | u128::from(high) << 64).to_ne_bytes());
        (id != 0).then(|| Self {
            id: OperationId(id),
            to: (ip, rest as u16).into(),
            token,
            report: Report::from_repr((rest >> 16) as u8).unwrap_or_default(),
            acknowledged: rest >> 24 & 1 == 1,
            waited: 0,
        })
    }
}

#[derive(Debug)]
pub(crate) struct InFlight {
    places: Vec<Option<Started>>,
    /// The places to store at the next commit.
    changed: Vec<usize>,
}

impl InFlight {
    /// The bytes of the daemon's file that it takes.
    pub(super) const RANGE: Range<usize> = {
        let start = std::mem::offset_of!(DaemonPage, released_by_slot);
        start..start + MAX_OPERATIONS * WORDS * size_of::<u64>()
    };

    pub(super) fn new(page: &DaemonPage) -> Self {
        let stored = page.released_by_slot.as_chunks::<WORDS>().0.iter().take(MAX_OPERATIONS);
        let places =
            stored.map(|words| Started::decode(words.each_ref().map(|word| word.load(Relaxed))));
        let in_place =
            |(place, found): (usize, Option<Started>)| found.filter(|it| it.id.place() == place);
        Self { places: places.enumerate().map(in_place).collect(), changed: Vec::new() }
    }

    pub(crate) fn get(&self, id: OperationId) -> Option<Started> {
        self.places[id.place()].filter(|started| started.id == id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Started> {
        self.places.iter().flatten()
    }

    /// For counting how long each has waited.
    pub(crate) fn timers(&mut self) -> impl Iterator<Item = (Started, &mut u32)> {
        self.places.iter_mut().flatten().map(|started| (*started, &mut started.waited))
    }

    /// Stages what is at an id's place.
    pub(crate) fn set(&mut self, txn: &mut Txn, id: OperationId, started: Option<Started>) {
        self.places[id.place()] = started;
        self.changed.push(id.place());
        txn.add_words(WORDS);
    }

    pub(super) fn record<'a>(
        &self,
        page: &'a StateFile<DaemonPage>,
        transaction: &mut Transaction<'a>,
    ) {
        for &place in &self.changed {
            let words = &page.released_by_slot[place * WORDS..][..WORDS];
            match self.places[place] {
                Some(started) => words
                    .iter()
                    .zip(started.encode())
                    .for_each(|(word, value)| transaction.set(page, word, value)),
                None => transaction.set(page, &words[0], 0),
            }
        }
    }

    pub(super) fn applied(&mut self) {
        self.changed.clear();
    }
}
