//! Pages of the log that a zero-copy send has shared with a link.
//!
//! The peer reads what the pages hold when it gets to them, and nothing can call them back: not a
//! cancel, a reset or the death of this process. So they are used again only after the peer has
//! acknowledged them on that same link. After any other end they are **abandoned**, and the log
//! moves to a new file before it takes another message.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_ipc::shm::QueuePage;

use super::{Log, LogPage};

/// After a move, this many times the file's size is sent by copying. A client that sends and
/// cancels in turn then cannot keep the daemon moving files.
const COPY_AFTER_MOVE: usize = 4;

#[derive(Debug, Default)]
pub(super) struct SharedPages {
    /// The last sequence that is shared and not freed.
    through: Option<u64>,
    abandoned: bool,
    /// Bytes to send by copying before pages are shared again.
    copy_first: usize,
}

impl SharedPages {
    /// What an earlier daemon shared is abandoned.
    pub(super) fn inherited(page: &LogPage) -> Self {
        Self { abandoned: page.shared.load(Relaxed) != 0, ..Self::default() }
    }

    #[inline]
    pub(super) fn are_abandoned(&self) -> bool {
        self.abandoned
    }

    /// The oldest segment, which ends with the sequence `last`, is being freed.
    #[inline]
    pub(super) fn release(&mut self, last: u64, acknowledged: bool) {
        if let Some(through) = self.through {
            self.abandoned |= !acknowledged;
            self.through = (last < through).then_some(through);
        }
    }
}

impl Log {
    /// Asks to share `len` bytes of segments up to the sequence `last`. They must never have gone
    /// to another link, or the peer could acknowledge them before it has read them from this one.
    #[inline]
    pub(crate) fn share_pages(&mut self, last: u64, len: usize) -> bool {
        if self.shared.abandoned || self.shared.copy_first > 0 {
            self.shared.copy_first = self.shared.copy_first.saturating_sub(len);
            return false;
        }
        if self.file.shared.load(Relaxed) == 0 {
            self.file.shared.store(1, SeqCst);
        }
        self.shared.through = Some(last);
        true
    }

    /// The link that has the pages is gone.
    pub(crate) fn abandon_shared_pages(&mut self) {
        self.shared.abandoned |= self.shared.through.take().is_some();
    }

    /// Leaves the file to whoever has its pages. Positions stay the same. No segment may be open.
    #[cold]
    pub(super) fn move_to_new_file(&mut self) -> Option<()> {
        let size = self.file.size();
        let empty = self.file.tail.load(Relaxed) as u32 == self.head.position();
        if empty {
            self.return_to_smallest_ring();
        }
        self.file = Rc::new(self.file.replace(if empty { LogPage::IDLE_LEN } else { size }).ok()?);
        self.file.shared.store(0, Relaxed);
        self.shared = SharedPages { copy_first: COPY_AFTER_MOVE * size, ..SharedPages::default() };
        Some(())
    }
}
