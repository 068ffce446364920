//! The log's methods under the names that they were released with. A "run" is a segment, and a
//! "loan" is a zero-copy send.

#![allow(missing_docs)]

use std::rc::Rc;

use super::{Log, LogPage, Segment, committed_segment};
use crate::state::StateFile;

/// See [`Log::reader`].
#[derive(Debug)]
pub struct Reader(Rc<StateFile<LogPage>>);

impl Reader {
    /// The committed segment at a position.
    pub fn run(&self, at: u32) -> Option<Segment<'_>> {
        committed_segment(&self.0, at)
    }
}

impl Log {
    /// Reads the log without borrowing it. Nothing may be added or stamped while this lives.
    #[deprecated = "the log is the daemon's own business"]
    pub fn reader(&self) -> Reader {
        Reader(Rc::clone(&self.file))
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn run(&self, at: u32) -> Option<Segment<'_>> {
        self.segment(at)
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn runs(&self) -> impl Iterator<Item = (u32, Segment<'_>)> {
        self.segments()
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn has_staged_runs(&self) -> bool {
        self.has_staged_segments()
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn close_run(&mut self) {
        self.close_segment();
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn staged(&mut self) {
        self.applied();
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn lend(&mut self, last: u64, len: usize) -> bool {
        self.share_pages(last, len)
    }

    #[deprecated = "the log is the daemon's own business"]
    pub fn write_off_loan(&mut self) {
        self.abandon_shared_pages();
    }
}
