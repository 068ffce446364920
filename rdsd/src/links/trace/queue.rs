//! One trace: which connections it is for, and the headers that its reader has yet to take.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::task::{Poll, Waker};
use std::time::SystemTime;

use rds_ipc::control::{Direction, TraceRecord, TracedFrame};
use rds_proto::PathKey;
use rds_proto::wire::Header;

/// Headers that may wait for the reader: under 1 MiB.
const CAPACITY: usize = 8192;

#[derive(Debug)]
enum Entry {
    Frame(Direction, PathKey, Header),
    /// It stands exactly where what it counts would have.
    Skipped {
        frames: u64,
        bytes: u64,
    },
}

/// The links add to it for as long as its reader holds it.
#[derive(Debug)]
pub(crate) struct Trace {
    peers: Vec<IpAddr>,
    tos: Option<u8>,
    entries: RefCell<VecDeque<(SystemTime, Entry)>>,
    reader: RefCell<Option<Waker>>,
    /// After an overflow nothing is kept until half has been read, so that a reader that is too slow
    /// gets runs of frames and not every hundredth.
    overflowed: Cell<bool>,
}

impl Trace {
    pub(super) fn new(peers: Vec<IpAddr>, tos: Option<u8>) -> Self {
        let (entries, reader) = Default::default();
        Self { peers, tos, entries, reader, overflowed: Cell::new(false) }
    }

    pub(super) fn covers(&self, key: PathKey) -> bool {
        self.peers.contains(&key.conn.remote) && self.tos.is_none_or(|tos| tos == key.conn.tos)
    }

    pub(super) fn add(&self, at: SystemTime, direction: Direction, key: PathKey, header: &Header) {
        let room = if self.overflowed.get() { CAPACITY / 2 } else { CAPACITY };
        self.overflowed.set(self.entries.borrow().len() >= room);
        match self.overflowed.get() {
            true => self.skip(at, 1, 0),
            false => self.push(at, Entry::Frame(direction, key, *header)),
        }
    }

    pub(super) fn skip(&self, at: SystemTime, more_frames: u64, more_bytes: u64) {
        if let Some((_, Entry::Skipped { frames, bytes })) = self.entries.borrow_mut().back_mut() {
            (*frames, *bytes) = (*frames + more_frames, *bytes + more_bytes);
            return;
        }
        self.push(at, Entry::Skipped { frames: more_frames, bytes: more_bytes });
    }

    fn push(&self, at: SystemTime, entry: Entry) {
        self.entries.borrow_mut().push_back((at, entry));
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    /// Takes up to `most` records, or has `waker` woken when there is one.
    pub(crate) fn poll_records(&self, most: usize, waker: &Waker) -> Poll<Vec<TraceRecord>> {
        let mut entries = self.entries.borrow_mut();
        if entries.is_empty() {
            self.reader.replace(Some(waker.clone()));
            return Poll::Pending;
        }
        let count = most.min(entries.len());
        Poll::Ready(entries.drain(..count).map(describe).collect())
    }
}

fn describe((at, entry): (SystemTime, Entry)) -> TraceRecord {
    let at = humantime::format_rfc3339_micros(at.max(SystemTime::UNIX_EPOCH)).to_string();
    match entry {
        Entry::Frame(direction, key, header) => {
            TraceRecord::Frame(TracedFrame::new(at, direction, key, &header))
        }
        Entry::Skipped { frames, bytes } => TraceRecord::Skipped { at, frames, bytes },
    }
}
