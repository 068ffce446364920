//! What a [service socket](rds_ipc::shm::service) has that other sockets do not.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::Job;
use rds_ipc::shm::{DaemonPage, Head, QueueFile, address};
use rustc_hash::FxHashMap;
use zerocopy::{FromZeros, IntoBytes};

use super::in_flight::InFlight;
use super::receive::PREFIX;
use crate::state::{StateFile, Transaction};

/// After this many sweeps without a verdict, which is 5 s, the thread counts as stopped.
const SWEEPS_TO_ANSWER: u32 = 10;

/// A job that has had no verdict.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Queued {
    pub(crate) serial: u64,
    /// [`Incoming::REQUEST`], [`Incoming::ANSWER`] or [`Incoming::PATCH`].
    pub(crate) kind: u16,
    pub(crate) from: SocketAddr,
    pub(crate) job: Job,
    /// Its payload's size.
    pub(crate) len: usize,
    /// The position after it in the ring.
    pub(crate) next: u32,
}

/// The daemon's half of a bounce region. The transport has the memory.
#[derive(Debug)]
pub(crate) struct Bounce {
    /// Its bytes as they last passed to or from the application.
    pub(crate) shadow: Vec<u8>,
    /// Its key was found freed at the last look.
    pub(crate) stale: bool,
}

#[derive(Debug)]
pub(crate) struct Service {
    /// The number of the socket that it serves.
    pub(crate) serves: u64,
    pub(crate) jobs: VecDeque<Queued>,
    /// The ring's tail.
    retired: u32,
    /// Requests up to this serial number were answered without a verdict.
    pub(crate) expired: u64,
    pub(crate) in_flight: InFlight,
    /// Sweeps since the last verdict, or since there was no job.
    quiet_sweeps: u32,
    /// They end with the daemon, as their keys do.
    pub(crate) bounces: FxHashMap<u32, Bounce>,
    /// Their memory, shadows included.
    pub(crate) bounce_bytes: u64,
    /// With this many of them, look for stale ones without waiting for the sweep.
    pub(crate) crowded_at: usize,
}

impl Service {
    /// From its file, unless that is an ordinary socket's. Jobs that are damaged are left out, and
    /// their verdicts then make no sense.
    pub(super) fn of(page: &StateFile<DaemonPage>) -> Option<Box<Self>> {
        let serves = Some(page.serves.load(Relaxed)).filter(|&serves| serves != 0)?;
        let (head, retired) =
            (Head(page.receive_head.load(Relaxed)), page.retired.load(Relaxed) as u32);
        let read = |at: u32| {
            let record = page.ring().peek(head, at).ok()??;
            let len = record.size().checked_sub(PREFIX).filter(|&len| len >= size_of::<Job>())?;
            let (mut prefix, mut job) = (Incoming::new_zeroed(), Job::new_zeroed());
            record.copy_to(0, prefix.as_mut_bytes());
            record.copy_to(PREFIX, job.as_mut_bytes());
            let from = (address::from_bytes(prefix.address), prefix.port.get()).into();
            Some(Queued {
                serial: prefix.time.get(),
                kind: prefix.kind.get(),
                from,
                job,
                len,
                next: record.next,
            })
        };
        Some(Box::new(Self {
            serves,
            jobs: std::iter::successors(read(retired), |before| read(before.next)).collect(),
            retired,
            expired: page.expired.load(Relaxed),
            in_flight: InFlight::new(page),
            quiet_sweeps: 0,
            bounces: FxHashMap::default(),
            bounce_bytes: 0,
            crowded_at: 0,
        }))
    }

    /// Whether a peer still waits for the answer to this job.
    pub(crate) fn owes_answer(&self, job: &Queued) -> bool {
        job.kind == Incoming::REQUEST && job.serial > self.expired
    }

    /// Whether a job's gate, if it has one, is still closed.
    pub(crate) fn holds_gate(&self, job: &Queued) -> bool {
        job.kind != Incoming::REQUEST || self.owes_answer(job)
    }

    /// Stages the freeing of the oldest job.
    pub(crate) fn retire(&mut self) {
        if let Some(job) = self.jobs.pop_front() {
            (self.retired, self.quiet_sweeps) = (job.next, 0);
        }
    }

    pub(crate) fn note_sweep(&mut self) {
        self.quiet_sweeps =
            if self.jobs.is_empty() { 0 } else { self.quiet_sweeps.saturating_add(1) };
    }

    pub(crate) fn is_unresponsive(&self) -> bool {
        self.quiet_sweeps > SWEEPS_TO_ANSWER
    }

    /// A service socket takes and releases no charges, so these two words have room in any commit.
    pub(super) fn record<'a>(
        &self,
        page: &'a StateFile<DaemonPage>,
        transaction: &mut Transaction<'a>,
    ) {
        transaction.set(page, &page.retired, self.retired.into());
        transaction.set(page, &page.expired, self.expired);
        self.in_flight.record(page, transaction);
    }
}
