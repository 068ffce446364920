//! The record of a connection's drops.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::{DropReason, Failure, Reason, Time};

/// One drop, or a sequence of attempts that failed alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The cause.
    pub failure: Failure,
    /// When, for the first of several.
    pub at: Time,
    /// Whether the connection was up.
    pub was_up: bool,
    /// How many times.
    pub count: u32,
    /// How long until it was up again.
    pub down: Option<Duration>,
}

/// Counts by reason, and the latest entries.
#[derive(Clone, Debug, Default)]
pub struct History {
    counts: BTreeMap<DropReason, u64>,
    exact_counts: BTreeMap<Reason, u64>,
    entries: VecDeque<Entry>,
    cause: Option<Entry>,
}

impl History {
    /// Entries kept.
    pub const LEN: usize = 16;

    /// Adds a failure. The first of an outage becomes its [`cause`](Self::cause).
    pub fn record(&mut self, failure: Failure, was_up: bool, now: Time) {
        *self.counts.entry(failure.reason).or_default() += 1;
        let reason = failure.cause().0;
        *self.exact_counts.entry(reason).or_default() += 1;
        let entry = Entry { failure, at: now, was_up, count: 1, down: None };
        if self.down_since().is_none() {
            self.cause = Some(entry.clone());
        }
        // Redialling for hours must not push out the drop that started it.
        let mut outage = self.entries.iter_mut().rev().take_while(|old| old.down.is_none());
        let alike = outage.find(|old| !old.was_up && old.failure.cause().0 == reason);
        match alike.filter(|_| !was_up) {
            Some(old) => (old.count, old.failure) = (old.count.saturating_add(1), entry.failure),
            None => {
                if self.entries.len() == Self::LEN {
                    self.entries.pop_front();
                }
                self.entries.push_back(entry);
            }
        }
    }

    /// Adds a failure that came to light while the connection was up, and so is no outage's cause.
    pub fn note(&mut self, failure: Failure, now: Time) {
        let cause = self.cause.take();
        self.record(failure, false, now);
        self.recover(now);
        self.cause = cause;
    }

    /// Ends the outage, if there is one, and returns its length.
    pub fn recover(&mut self, now: Time) -> Option<Duration> {
        let outage = now - self.down_since()?;
        for entry in self.entries.iter_mut().chain(&mut self.cause) {
            entry.down.get_or_insert(now - entry.at);
        }
        Some(outage)
    }

    /// When the present outage began.
    pub fn down_since(&self) -> Option<Time> {
        self.cause.as_ref().filter(|cause| cause.down.is_none()).map(|cause| cause.at)
    }

    /// The first failure of the present or latest outage.
    pub fn cause(&self) -> Option<&Entry> {
        self.cause.as_ref()
    }

    /// Drops and failed attempts, by reason.
    pub fn exact_counts(&self) -> &BTreeMap<Reason, u64> {
        &self.exact_counts
    }

    /// The same, by the [nearest](Reason::nearest) reason of the first release.
    pub fn counts(&self) -> &BTreeMap<DropReason, u64> {
        &self.counts
    }

    /// The latest entries, oldest first.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_keeps_its_first_cause_however_many_attempts_fail() {
        let (mut history, second) =
            (History::default(), |n: u64| Time::from_nanos(n * 1_000_000_000));
        history.record(DropReason::HbTimeout.with("silent"), true, second(1));
        for n in 2..100 {
            let reason =
                [DropReason::ConnConnectFail, DropReason::ReconnectTimeout][n as usize % 2];
            history.record(reason.with(n), false, second(n));
        }
        assert_eq!(history.recover(second(101)), Some(Duration::from_secs(100)));
        let cause = history.cause().unwrap();
        assert_eq!(
            (cause.failure.reason, cause.down),
            (DropReason::HbTimeout, Some(Duration::from_secs(100)))
        );
        assert_eq!(history.entries().map(|entry| entry.count).collect::<Vec<_>>(), [1, 49, 49]);

        for n in 200..300 {
            history.record(DropReason::UserReset.with(""), true, second(n));
            history.recover(second(n));
        }
        assert_eq!(history.entries().count(), History::LEN);
        assert_eq!(history.counts()[&DropReason::UserReset], 100);
        assert_eq!(history.cause().unwrap().at, second(299));
    }
}
