//! The query engine: a queue, and a bounded window of questions on the wire.
//!
//! Management packets travel on a lane without flow control, and a switch drops what it has no
//! room for, including the subnet manager's. Hence the window.

use std::collections::VecDeque;
use std::io;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use crate::model::Stats;
use crate::smp::{self, Data, Packet, Query};

/// What a [`Wire`] hands back.
pub enum Arrival {
    /// A packet from the subnet.
    Answer(Packet),
    /// One of our own, which the driver has given up on.
    Returned(Packet),
}

/// A port that carries management packets.
pub trait Wire {
    /// Sends a packet whose answer is wanted for `timeout`.
    fn send(&mut self, packet: &Packet, timeout: Duration) -> io::Result<()>;

    /// Waits for up to `wait`. It may return early with nothing.
    fn receive(&mut self, wait: Duration) -> io::Result<Option<Arrival>>;

    /// The clock that `wait` runs on.
    fn now(&self) -> Instant {
        Instant::now()
    }
}

/// Limits on the load that a walk puts on the subnet.
#[derive(Clone, Copy)]
pub struct Settings {
    /// The most questions that may await an answer.
    pub window: NonZeroUsize,
    /// How long each attempt waits.
    pub timeout: Duration,
    /// Attempts after the first.
    pub retries: u8,
    /// The management key that protected ports ask for.
    pub m_key: u64,
}

/// Why a question has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    /// Every attempt timed out.
    #[error("no answer")]
    Timeout,
    /// The node said that it was busy.
    #[error("the node is busy")]
    Busy,
    /// The node answered with this error status.
    #[error("refused with status {0:#06x} ({meaning})", meaning = status_meaning(*.0))]
    Refused(u16),
}

fn status_meaning(status: u16) -> &'static str {
    match status >> 2 & 7 {
        1 => "unsupported version",
        2 => "unsupported method",
        3 => "unsupported attribute",
        7 => "invalid value",
        _ => "unknown cause",
    }
}

const STATUS_BUSY: u16 = 1;

struct Job<T> {
    query: Query,
    tag: T,
    retries: u8,
}

struct Attempt<T> {
    job: Job<T>,
    transaction: u32,
    deadline: Instant,
    /// What to report if the deadline passes on the last attempt.
    error: QueryError,
}

/// A question, the tag that it was submitted with, and how it ended.
type Outcome<T> = (Query, T, Result<Data, QueryError>);

/// Turns each submitted question into exactly one outcome.
pub struct Engine<W, T> {
    wire: W,
    settings: Settings,
    queue: VecDeque<Job<T>>,
    /// Oldest first, and so in order of deadline.
    in_flight: VecDeque<Attempt<T>>,
    transaction: u32,
    stats: Stats,
}

impl<W: Wire, T> Engine<W, T> {
    /// An engine with nothing to ask yet.
    pub fn new(wire: W, settings: Settings) -> Self {
        let (queue, in_flight) = Default::default();
        Self { wire, settings, queue, in_flight, transaction: 0, stats: Stats::default() }
    }

    /// Queues a question.
    pub fn submit(&mut self, query: Query, tag: T) {
        self.queue.push_back(Job { query, tag, retries: 0 });
    }

    /// Questions without an outcome yet.
    pub fn pending(&self) -> usize {
        self.queue.len() + self.in_flight.len()
    }

    /// Whether another question would be sent without waiting.
    pub fn has_room(&self) -> bool {
        self.pending() < self.settings.window.get()
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        self.stats
    }

    /// Waits for the next outcome. `None` means that nothing is pending.
    pub fn next_outcome(&mut self) -> io::Result<Option<Outcome<T>>> {
        loop {
            self.fill_window()?;
            let Some(deadline) = self.in_flight.front().map(|attempt| attempt.deadline) else {
                return Ok(None);
            };
            // If this process was held up, the answer may be waiting behind others. So a question
            // expires when nothing is left to read or, amid steady arrivals, a timeout later.
            let now = self.wire.now();
            let outcome = match self.wire.receive(deadline.saturating_duration_since(now))? {
                Some(arrival) => self.handle(arrival),
                None if self.wire.now() >= deadline => self.expire(0),
                None => None,
            };
            if outcome.is_some() {
                return Ok(outcome);
            }
            let overdue = |attempt: &Attempt<T>| now >= attempt.deadline + self.settings.timeout;
            if self.in_flight.front().is_some_and(overdue)
                && let Some(outcome) = self.expire(0)
            {
                return Ok(Some(outcome));
            }
        }
    }

    fn fill_window(&mut self) -> io::Result<()> {
        let Settings { window, timeout, m_key, .. } = self.settings;
        while self.in_flight.len() < window.get()
            && let Some(job) = self.queue.pop_front()
        {
            // Each attempt has its own id, so that the timeout of an old one cannot end the next.
            self.transaction = self.transaction.wrapping_add(1);
            let transaction = self.transaction;
            self.wire.send(&job.query.encode(transaction, m_key), timeout)?;
            self.stats.sent += 1;
            self.stats.retries += u64::from(job.retries > 0);
            let deadline = self.wire.now() + timeout;
            self.in_flight.push_back(Attempt {
                job,
                transaction,
                deadline,
                error: QueryError::Timeout,
            });
            self.stats.peak_window = self.stats.peak_window.max(self.in_flight.len());
        }
        Ok(())
    }

    fn handle(&mut self, arrival: Arrival) -> Option<Outcome<T>> {
        let (Arrival::Answer(packet) | Arrival::Returned(packet)) = &arrival;
        let transaction = smp::transaction(packet);
        let index = self.in_flight.iter().position(|attempt| attempt.transaction == transaction);
        if let Arrival::Returned(_) = arrival {
            return self.expire(index?);
        }
        let answer = index.and_then(|i| Some((i, self.in_flight[i].job.query.answer(packet)?)));
        let Some((index, (status, data))) = answer else {
            self.stats.ignored += 1;
            return None;
        };
        if status & STATUS_BUSY != 0 {
            // Asking again at once would find it still busy, so the attempt runs out its time.
            self.in_flight[index].error = QueryError::Busy;
            return None;
        }
        let Job { query, tag, .. } = self.in_flight.remove(index)?.job;
        Some((query, tag, if status == 0 { Ok(data) } else { Err(QueryError::Refused(status)) }))
    }

    fn expire(&mut self, index: usize) -> Option<Outcome<T>> {
        let Attempt { mut job, error, .. } = self.in_flight.remove(index)?;
        if job.retries == self.settings.retries {
            return Some((job.query, job.tag, Err(error)));
        }
        job.retries += 1;
        self.queue.push_front(job);
        None
    }
}

#[cfg(test)]
mod tests;
