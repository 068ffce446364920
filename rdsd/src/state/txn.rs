//! The rule "commit first", in types.
//!
//! A table gives out the stored parts of a row only to a caller that has the [`Txn`], which notes
//! the row. Nothing reaches the files until [`Txn::commit`]. That returns a [`Committed`], which
//! everything that a peer or an application could observe asks for: writing to a link, waking a
//! reader, returning credit. A `Committed` borrows the `Txn`, so no change can be staged while one
//! exists.

use std::marker::PhantomData;

use slotmap::Key;

use super::{Journal, Transaction};
use crate::table::{ConnId, SocketId, Worklist};

/// Words that a socket or a connection changes in any commit, at most.
const WORDS_PER_ROW: usize = 6;
/// Room in the journal for whatever is staged between two looks at [`Txn::is_full`].
const MARGIN: usize = 64;

/// A table whose rows have stored parts.
pub(crate) trait Journalled<K> {
    /// Called first, to finish what is half made.
    fn prepare(&mut self, _id: K) {}

    /// Lists the row's stored words with their new values.
    fn record<'a>(&'a self, id: K, transaction: &mut Transaction<'a>);

    /// Called once the words are in the files.
    fn applied(&mut self, id: K);
}

/// The changes that have been staged since the last commit.
#[derive(Debug)]
pub(crate) struct Txn {
    journal: Journal,
    sockets: Worklist<SocketId>,
    conns: Worklist<ConnId>,
    /// Words beyond those that every row has: slots credited, segments changed, backlogs moved.
    extra_words: usize,
}

/// Proof that nothing is staged: all that the daemon knows would survive its death.
#[derive(Debug)]
pub(crate) struct Committed<'a>(PhantomData<&'a mut Txn>);

/// Whether a stage got through its work, or stopped for a commit and must be called again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Staging {
    Done,
    JournalFull,
}

impl Txn {
    pub(crate) fn new(journal: Journal) -> Self {
        Self { journal, sockets: Worklist::default(), conns: Worklist::default(), extra_words: 0 }
    }

    /// For the folder's own words, which change outside commits.
    pub(crate) fn journal(&self) -> &Journal {
        &self.journal
    }

    #[inline]
    pub(crate) fn add_socket(&mut self, id: SocketId) {
        self.sockets.add(id);
    }

    #[inline]
    pub(crate) fn add_conn(&mut self, id: ConnId) {
        self.conns.add(id);
    }

    #[inline]
    pub(crate) fn add_word(&mut self) {
        self.extra_words += 1;
    }

    pub(crate) fn add_words(&mut self, count: usize) {
        self.extra_words += count;
    }

    /// For the head and the tail of a backlog's file.
    pub(crate) fn add_backlog_words(&mut self) {
        self.extra_words += 2;
    }

    /// The connections that have staged changes.
    #[inline]
    pub(crate) fn conns(&self) -> &Worklist<ConnId> {
        &self.conns
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.sockets.is_empty() && self.conns.is_empty()
    }

    /// Whether to commit before staging one more message, lest the journal overflow.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        let rows = self.sockets.len() + self.conns.len();
        WORDS_PER_ROW * rows + self.extra_words > Journal::CAPACITY - MARGIN
    }

    /// Makes every staged change, or after a crash none of them. Free if there is none.
    #[inline(always)]
    pub(crate) fn commit(
        &mut self,
        sockets: &mut impl Journalled<SocketId>,
        conns: &mut impl Journalled<ConnId>,
    ) -> Committed<'_> {
        if !self.is_empty() {
            self.write(sockets, conns);
        }
        Committed(PhantomData)
    }

    #[inline(never)]
    fn write(
        &mut self,
        sockets: &mut impl Journalled<SocketId>,
        conns: &mut impl Journalled<ConnId>,
    ) {
        for id in self.conns.iter() {
            conns.prepare(id);
        }
        for id in self.sockets.iter() {
            sockets.prepare(id);
        }
        let mut transaction = self.journal.begin();
        for id in self.conns.iter() {
            conns.record(id, &mut transaction);
        }
        for id in self.sockets.iter() {
            sockets.record(id, &mut transaction);
        }
        transaction.commit();
        self.extra_words = 0;
        finish(&mut self.conns, conns);
        finish(&mut self.sockets, sockets);
    }
}

#[inline]
fn finish<K: Key>(staged: &mut Worklist<K>, table: &mut impl Journalled<K>) {
    while let Some(id) = staged.pop() {
        table.applied(id);
    }
}
