//! A queue of slab indices, each in it at most once.

use std::collections::VecDeque;

#[derive(Debug, Default)]
pub(super) struct Worklist {
    queue: VecDeque<usize>,
    member: Vec<bool>,
}

impl Worklist {
    /// Returns whether it was new.
    #[inline]
    pub(super) fn add(&mut self, index: usize) -> bool {
        if self.member.len() <= index {
            self.member.resize(index + 1, false);
        }
        let new = !std::mem::replace(&mut self.member[index], true);
        if new {
            self.queue.push_back(index);
        }
        new
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<usize> {
        self.queue.pop_front().inspect(|&index| self.member[index] = false)
    }

    /// For an index that is about to be freed.
    pub(super) fn remove(&mut self, index: usize) {
        if self.contains(index) {
            self.member[index] = false;
            self.queue.retain(|&other| other != index);
        }
    }

    #[inline]
    pub(super) fn contains(&self, index: usize) -> bool {
        self.member.get(index).is_some_and(|&member| member)
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.queue.iter().copied()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}
