//! The check of one stream: every message once, whole and in order.

use std::collections::BTreeMap;
use std::iter::Sum;

use serde::{Deserialize, Serialize};

use super::message::{HEADER, Header};

/// What became of a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub sent: u64,
    /// Arrived whole, not counting duplicates.
    pub received: u64,
    /// The size of those.
    pub bytes: u64,
    /// Never arrived whole.
    pub lost: u64,
    pub duplicated: u64,
    /// Arrived after a later one.
    pub reordered: u64,
    pub corrupt: u64,
}

impl Tally {
    pub fn is_clean(&self) -> bool {
        self.received == self.sent
            && [self.lost, self.duplicated, self.reordered, self.corrupt] == [0; 4]
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self {
            sent: a.sent.saturating_add(b.sent),
            received: a.received.saturating_add(b.received),
            bytes: a.bytes.saturating_add(b.bytes),
            lost: a.lost.saturating_add(b.lost),
            duplicated: a.duplicated.saturating_add(b.duplicated),
            reordered: a.reordered.saturating_add(b.reordered),
            corrupt: a.corrupt.saturating_add(b.corrupt),
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    next: u64,
    /// The start and end of each run of numbers that was skipped.
    gaps: BTreeMap<u64, u64>,
    tally: Tally,
}

impl Ledger {
    #[inline]
    pub fn record(&mut self, header: Header, body: &[u8]) {
        if header.body() != Some(body) {
            return self.record_corrupt();
        }
        let number = header.number(self.next);
        if number == self.next {
            self.next += 1;
        } else if !self.record_misplaced(number) {
            return;
        }
        self.tally.received += 1;
        self.tally.bytes += (HEADER + body.len()) as u64;
    }

    pub fn record_corrupt(&mut self) {
        self.tally.corrupt += 1;
    }

    /// Whether the message is new.
    #[cold]
    fn record_misplaced(&mut self, number: u64) -> bool {
        if number > self.next {
            self.gaps.insert(self.next, number);
            self.next = number + 1;
            return true;
        }
        let gap = self.gaps.range(..=number).next_back().filter(|&(_, &end)| number < end);
        let Some((&start, &end)) = gap else {
            self.tally.duplicated += 1;
            return false;
        };
        self.gaps.remove(&start);
        self.gaps.extend([(start, number), (number + 1, end)].into_iter().filter(|(a, b)| a < b));
        self.tally.reordered += 1;
        true
    }

    pub fn close(self, end: Header) -> Tally {
        let sent = end.number(self.next);
        Tally { sent, lost: sent.saturating_sub(self.tally.received), ..self.tally }
    }
}

#[cfg(test)]
mod tests {
    use super::super::message::Kind;
    use super::*;

    /// Lost, duplicated, reordered and corrupt, for a stream of five.
    fn faults(numbers: &[u64], spoil: impl Fn(u64, &mut Vec<u8>)) -> [u64; 4] {
        let mut ledger = Ledger::default();
        for &number in numbers {
            let header = Header::new(Kind::Data, number, 64);
            let mut body = header.body().unwrap().to_vec();
            spoil(number, &mut body);
            ledger.record(header, &body);
        }
        let tally = ledger.close(Header::new(Kind::End, 5, HEADER));
        let faults = [tally.lost, tally.duplicated, tally.reordered, tally.corrupt];
        assert_eq!(tally.is_clean(), faults == [0; 4]);
        faults
    }

    #[test]
    fn each_fault_is_told_apart() {
        let (all, whole) = ([0, 1, 2, 3, 4], |_, _: &mut Vec<u8>| ());
        assert_eq!(faults(&all, whole), [0, 0, 0, 0]);
        assert_eq!(faults(&[0, 2, 3], whole), [2, 0, 0, 0]);
        assert_eq!(faults(&[0, 1, 1, 2, 3, 4, 0], whole), [0, 2, 0, 0]);
        assert_eq!(faults(&[0, 4, 2, 1, 2, 3], whole), [0, 1, 3, 0]);
        assert_eq!(faults(&all, |n, body| body[55] ^= u8::from(n == 2)), [1, 0, 0, 1]);
        assert_eq!(faults(&all, |n, body| body.truncate(56 - usize::from(n == 4))), [1, 0, 0, 1]);
    }
}
