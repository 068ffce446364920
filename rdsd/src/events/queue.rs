//! One subscriber's bounded queue.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::SystemTime;

use rds_ipc::control::EventKind;

/// Enough to make a write worthwhile, and little to hold for a subscriber that has stopped.
const BATCH_BYTES: usize = 16 << 10;

enum Entry {
    Frame(Rc<[u8]>),
    Gap { missed: u64, since: SystemTime },
}

/// Holds `capacity` entries, and one more that is reserved for an overflow notice. A notice stands
/// exactly where the events that it counts would have.
pub(super) struct Queue {
    entries: VecDeque<Entry>,
    capacity: usize,
    notices: usize,
}

impl Queue {
    pub(super) fn new(capacity: usize) -> Self {
        Self { entries: VecDeque::new(), capacity, notices: 0 }
    }

    /// `false` if the event was counted as missed instead.
    pub(super) fn push(&mut self, frame: &Rc<[u8]>) -> bool {
        let fits = self.entries.len() < self.capacity;
        match self.entries.back_mut() {
            _ if fits => self.entries.push_back(Entry::Frame(frame.clone())),
            Some(Entry::Gap { missed, .. }) => *missed += 1,
            _ => {
                self.entries.push_back(Entry::Gap { missed: 1, since: SystemTime::now() });
                self.notices += 1;
            }
        }
        fits
    }

    pub(super) fn holds_notice(&self) -> bool {
        self.notices > 0
    }

    /// Moves the oldest frames to `out`.
    pub(super) fn take_batch(&mut self, out: &mut Vec<u8>) {
        while out.len() < BATCH_BYTES {
            match self.entries.pop_front() {
                Some(Entry::Frame(frame)) => out.extend_from_slice(&frame),
                Some(Entry::Gap { missed, since }) => {
                    self.notices -= 1;
                    out.extend(super::encode(EventKind::Overflow { missed }, since));
                }
                None => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rds_ipc::control::{Event, Frame};

    use super::*;

    #[test]
    fn every_event_is_delivered_in_order_or_counted_in_its_place() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let capacity = random.usize(1..12);
            let (mut queue, mut stream, mut refused) = (Queue::new(capacity), Vec::new(), 0);
            let mut read = |queue: &mut Queue| {
                let mut batch = Vec::new();
                queue.take_batch(&mut batch);
                stream.extend(batch);
            };
            for number in 0..200 {
                // Large events make a batch stop in the middle of the queue.
                let change = " ".repeat(random.usize(..BATCH_BYTES));
                let kind = EventKind::Device { name: number.to_string(), change };
                refused +=
                    u64::from(!queue.push(&super::super::encode(kind, SystemTime::now()).into()));
                assert!(queue.entries.len() <= capacity + 1);
                if random.u8(..5) == 0 {
                    read(&mut queue);
                }
            }
            while !queue.entries.is_empty() {
                read(&mut queue);
            }
            let (mut rest, mut next, mut reported) = (&stream[..], 0, 0);
            while let Some((Frame::Json(body), size)) = Frame::parse(rest, usize::MAX).unwrap() {
                match serde_json::from_slice::<Event>(body).unwrap().kind {
                    EventKind::Overflow { missed } => {
                        (next, reported) = (next + missed, reported + missed)
                    }
                    EventKind::Device { name, .. } if name == next.to_string() => next += 1,
                    _ => panic!("seed {seed}: event {next} is out of place"),
                }
                rest = &rest[size..];
            }
            assert_eq!(
                (next, reported, queue.holds_notice()),
                (200, refused, false),
                "seed {seed}"
            );
            assert!(refused > 0);
        }
    }
}
