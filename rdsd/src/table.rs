//! What the three tables have in common: the ids of their rows, and queues of those ids.
//!
//! An id has a generation, so one that outlives its row never reaches the row that takes its place.
//! The ids are defined here, below the tables, so that a row can name a row of another table
//! without knowing anything about it.

use std::collections::VecDeque;
use std::time::Duration;

use rds_proto::Time;
use slotmap::{Key, SecondaryMap};

use crate::clock::OneShot;

slotmap::new_key_type! {
    /// A row of the table of sockets.
    pub(crate) struct SocketId;
    /// A row of the table of peers: one connection.
    pub(crate) struct ConnId;
    /// A row of the table of links. A transport has its own `LinkId` for the same link.
    pub(crate) struct LinkKey;
}

/// A queue of ids, each in it at most once.
#[derive(Debug, Default)]
pub(crate) struct Worklist<K: Key> {
    queue: VecDeque<K>,
    members: SecondaryMap<K, ()>,
}

impl<K: Key> Worklist<K> {
    /// Returns whether it was new.
    #[inline]
    pub(crate) fn add(&mut self, id: K) -> bool {
        let new = !self.contains(id);
        if new {
            self.members.insert(id, ());
            self.queue.push_back(id);
        }
        new
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<K> {
        self.queue.pop_front().inspect(|&id| _ = self.members.remove(id))
    }

    pub(crate) fn remove(&mut self, id: K) {
        if self.members.remove(id).is_some() {
            self.queue.retain(|&other| other != id);
        }
    }

    #[inline]
    pub(crate) fn contains(&self, id: K) -> bool {
        self.members.contains_key(id)
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = K> + '_ {
        self.queue.iter().copied()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

/// Rows whose work found no room. They are tried again after a short time, even if nothing has
/// announced room by then.
#[derive(Debug, Default)]
pub(crate) struct RetryList<K: Key> {
    pub(crate) ids: Worklist<K>,
    pub(crate) timer: OneShot,
}

impl<K: Key> RetryList<K> {
    const DELAY: Duration = Duration::from_millis(10);

    pub(crate) fn add(&mut self, id: K, now: Time) {
        self.ids.add(id);
        self.timer.start(now + Self::DELAY);
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;

    #[test]
    fn an_id_left_in_a_list_does_not_stand_for_the_row_that_reuses_its_place() {
        let (mut rows, mut list) = (SlotMap::<SocketId, ()>::default(), Worklist::default());
        let old = rows.insert(());
        assert!(list.add(old) && !list.add(old));
        rows.remove(old);
        let new = rows.insert(());
        assert!(!list.contains(new) && list.add(new));
        assert_eq!(list.pop(), Some(old));
        assert!(!rows.contains_key(old) && list.contains(new));
    }
}
