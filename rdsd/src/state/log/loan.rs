//! Runs whose pages a link has borrowed, in place of a copy.
//!
//! The peer reads what the pages hold when it gets to them, and nothing can call them back: not a
//! cancel, a reset or the death of this process. So they are used again only after the peer has
//! acknowledged them on that same link. After any other end the loan is **lost**, and the log moves
//! to a new file before it writes another message.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_ipc::shm::QueuePage;

use super::{Log, LogPage};

/// After a move, this many times the file's size is copied before anything is lent again. A client
/// that sends and cancels in turn then cannot keep the daemon moving files.
const ABSTINENCE: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Loan {
    /// The last sequence that is lent and not freed.
    through: Option<u64>,
    lost: bool,
    /// Bytes to go before the next loan.
    abstain: usize,
}

impl Loan {
    /// What an earlier daemon lent is lost.
    pub(super) fn inherited(page: &LogPage) -> Self {
        Self { lost: page.lent.load(Relaxed) != 0, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_lost(&self) -> bool {
        self.lost
    }

    /// The oldest run, which ends with the sequence `last`, is being freed.
    #[inline]
    pub(super) fn release(&mut self, last: u64, acknowledged: bool) {
        if let Some(through) = self.through {
            self.lost |= !acknowledged;
            self.through = (last < through).then_some(through);
        }
    }
}

impl Log {
    /// Asks to lend `len` bytes of runs up to the sequence `last`. They must never have gone to
    /// another link, or the peer could acknowledge them before it has read them from this one.
    #[inline]
    pub fn lend(&mut self, last: u64, len: usize) -> bool {
        if self.loan.lost || self.loan.abstain > 0 {
            self.loan.abstain = self.loan.abstain.saturating_sub(len);
            return false;
        }
        if self.file.lent.load(Relaxed) == 0 {
            self.file.lent.store(1, SeqCst);
        }
        self.loan.through = Some(last);
        true
    }

    /// The link that borrowed is gone.
    pub fn write_off_loan(&mut self) {
        self.loan.lost |= self.loan.through.take().is_some();
    }

    /// Leaves the file to whoever has its pages. Positions stay the same. No run may be open.
    #[cold]
    pub(super) fn move_out(&mut self) -> Option<()> {
        let size = self.file.size();
        let empty = self.file.tail.load(Relaxed) as u32 == self.head.position();
        if empty {
            self.return_to_smallest_ring();
        }
        self.file = Rc::new(self.file.replace(if empty { LogPage::IDLE_LEN } else { size }).ok()?);
        self.file.lent.store(0, Relaxed);
        self.loan = Loan { abstain: ABSTINENCE * size, ..Loan::default() };
        Some(())
    }
}
