//! The record of a connection's drops.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Connection;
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
        *self.exact_counts.entry(failure.cause().0).or_default() += 1;
        let entry = Entry { failure, at: now, was_up, count: 1, down: None };
        if self.down_since().is_none() {
            self.cause = Some(entry.clone());
        }
        self.add(entry);
    }

    fn add(&mut self, entry: Entry) {
        let (reason, was_up) = (entry.failure.cause().0, entry.was_up);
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

    /// Replaces the latest record of `old`, now that more is known of it.
    pub(super) fn amend(&mut self, old: &Failure, new: Failure) {
        let Some(index) = self.entries.iter().rposition(|entry| entry.failure == *old) else {
            return;
        };
        recount(&mut self.counts, old.reason, new.reason);
        recount(&mut self.exact_counts, old.cause().0, new.cause().0);
        let entry = &mut self.entries[index];
        let is_first = |cause: &&mut Entry| entry.count == 1 && **cause == *entry;
        if let Some(cause) = self.cause.as_mut().filter(is_first) {
            cause.failure = new.clone();
        }
        if old.cause().0 == new.cause().0 || entry.was_up || entry.down.is_some() {
            entry.failure = new;
            return;
        }
        // The attempt leaves those that it had been counted with.
        let amended = Entry { failure: new, count: 1, ..entry.clone() };
        entry.count -= 1;
        self.entries.retain(|entry| entry.count > 0);
        self.add(amended);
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

/// Moves one from a count to another.
fn recount<K: Ord>(counts: &mut BTreeMap<K, u64>, from: K, to: K) {
    *counts.entry(to).or_default() += 1;
    counts.entry(from).and_modify(|count| *count -= 1);
    counts.retain(|_, count| *count > 0);
}

impl Connection {
    /// Corrects the history when the driver knows more of a failure than an
    /// [`Action::Report`](super::Action::Report) has said.
    pub fn amend_failure(&mut self, reported: &Failure, amended: Failure) {
        self.history.amend(reported, amended);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amended_history_is_as_if_the_amendments_had_been_recorded() {
        let (mut amended, mut wanted) = (History::default(), History::default());
        let (silent, hole) = (Reason::ReconnectTimeout, Reason::TcpMtuBlackHole);
        let steps = [(true, hole), (false, hole), (false, silent), (false, hole), (false, silent)];
        for (n, (was_up, reason)) in (0..).zip(steps) {
            let (first, better) = (silent.with("late"), reason.with(n));
            amended.record(first.clone(), was_up, Time::from_nanos(n));
            amended.amend(&first, better.clone());
            wanted.record(better, was_up, Time::from_nanos(n));
        }
        assert_eq!(amended.entries().map(|entry| entry.count).collect::<Vec<_>>(), [1, 2, 2]);
        assert_eq!(format!("{amended:?}"), format!("{wanted:?}"));
    }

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
