//! Making staged changes real, all together.

use super::{Engine, Worklist};
use crate::state::Journal;

/// What has changed since the last commit.
#[derive(Debug, Default)]
pub(super) struct Batch {
    pub(super) sockets: Worklist,
    pub(super) conns: Worklist,
    /// Words beyond those that every socket and connection has: slots credited, runs cancelled.
    pub(super) extra_words: usize,
}

impl Batch {
    /// Whether to commit before staging one more message, lest the journal overflow.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        6 * (self.sockets.len() + self.conns.len()) + self.extra_words > Journal::CAPACITY - 64
    }
}

impl Engine {
    /// Commits what is staged, and then tells the applications.
    #[inline]
    pub(super) fn commit(&mut self) {
        if self.batch.sockets.is_empty() && self.batch.conns.is_empty() {
            return;
        }
        for index in self.batch.conns.iter() {
            self.conns[index].log.close_run();
        }
        let mut transaction = self.journal.begin();
        for index in self.batch.conns.iter() {
            let conn = &self.conns[index];
            conn.log.stage(conn.protocol.durable(), &mut transaction);
        }
        for index in self.batch.sockets.iter() {
            self.sockets[index].stage(&mut transaction);
        }
        transaction.commit();

        self.batch.extra_words = 0;
        while let Some(index) = self.batch.conns.pop() {
            self.conns[index].log.staged();
        }
        while let Some(index) = self.batch.sockets.pop() {
            self.announce(index);
        }
    }

    #[inline]
    pub(super) fn commit_if_full(&mut self) {
        if self.batch.is_full() {
            self.commit();
        }
    }
}
