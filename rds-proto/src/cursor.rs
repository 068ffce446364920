//! How far a connection's log of unacknowledged messages has been written to its link.
//!
//! The log belongs to the driver, which shows it through [`SendLog`]. It is a queue of
//! **segments**: consecutive messages in wire format that are written, acknowledged and cancelled
//! together. One write takes three calls: [`SendCursor::stamp`], [`SendCursor::gather`] and
//! [`SendCursor::advance`].
//!
//! ```text
//! start           position        stamped                  end
//!   | written ...    | offset |      | headers not finished |
//! ```

use std::io::IoSlice;

use crate::Time;
use crate::connection::{Connection, Flight, Peer, Stamp};

/// The most segments in one write.
pub const MAX_SEGMENTS: usize = 64;
/// A write takes no more segments once it has this many bytes.
const WRITE_SIZE: usize = 512 << 10;

/// What a segment holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// Frames that any peer understands.
    Messages,
    /// Notices, which a kernel would take for messages.
    Notices,
    /// Messages that were cancelled.
    Cancelled,
    /// An [operation](crate::operation), which only some peers can take.
    Request,
    /// The answers to such operations.
    Answers,
}

/// What the cursor needs to know of a segment.
#[derive(Clone, Copy, Debug)]
pub struct SegmentView<'a> {
    /// Its frames, in wire format.
    pub frames: &'a [u8],
    /// The first frame's sequence.
    pub first: u64,
    /// The last frame's sequence.
    pub last: u64,
    /// The position of the segment after it.
    pub next: u32,
    /// What the frames are.
    pub content: Content,
    /// Whether its sender wants a prompt acknowledgement.
    pub urgent: bool,
}

impl SegmentView<'_> {
    #[inline]
    fn goes_to(&self, connection: &Connection) -> bool {
        match self.content {
            Content::Messages => true,
            Content::Notices => connection.durable().peer == Peer::Rdsd,
            Content::Cancelled => false,
            Content::Request => connection.has_operations() || connection.reaches_kernel_memory(),
            Content::Answers => connection.has_operations(),
        }
    }
}

/// A log of segments. Positions are the log's own, and mean nothing to the cursor.
pub trait SendLog {
    /// The position of the oldest segment.
    fn oldest(&self) -> u32;

    /// The segment at a position. `None` at the end of what has been stored.
    fn view(&self, at: u32) -> Option<SegmentView<'_>>;

    /// Applies `stamp` to the headers of the segment at a position.
    fn apply_stamp(&mut self, at: u32, stamp: Stamp);
}

/// The segments that are ready for one write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stamped {
    /// The position after the last of them.
    pub end: u32,
    /// How many of the messages that were just stamped had gone to an earlier link too.
    pub retransmitted: u64,
}

/// The next byte of a log to write to the primary link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCursor {
    position: u32,
    offset: usize,
    /// Segments before this position have their headers finished for this link.
    stamped: u32,
}

impl SendCursor {
    /// A cursor at the oldest segment. Each new link starts with one.
    pub fn new(log: &impl SendLog) -> Self {
        Self { position: log.oldest(), offset: 0, stamped: log.oldest() }
    }

    /// The segment being written.
    #[inline]
    pub fn position(&self) -> u32 {
        self.position
    }

    /// How many bytes of that segment are written.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// A write that begins no segment.
    #[inline]
    pub fn stamp_nothing(&self) -> Stamped {
        Stamped { end: self.position, retransmitted: 0 }
    }

    /// Chooses the segments for the next write, and finishes the headers of those that are new to
    /// this link.
    #[inline]
    pub fn stamp(
        &mut self,
        connection: &mut Connection,
        log: &mut impl SendLog,
        now: Time,
    ) -> Stamped {
        let (mut ready, mut bytes) = (self.stamp_nothing(), 0);
        for _ in 0..if connection.may_write() { MAX_SEGMENTS } else { 0 } {
            let at = ready.end;
            let Some(segment) = log.view(at).filter(|_| bytes < WRITE_SIZE) else { break };
            let SegmentView { first, last, next, urgent, .. } = segment;
            if segment.goes_to(connection) {
                bytes += segment.frames.len();
                if at == self.stamped {
                    let stamp = connection.stamp(first, last, urgent, now);
                    log.apply_stamp(at, stamp);
                    ready.retransmitted += if stamp.retransmitted { last - first + 1 } else { 0 };
                }
            }
            if at == self.stamped {
                self.stamped = next;
            }
            ready.end = next;
        }
        ready
    }

    /// Lists the bytes to write, and returns how many slices that took. `control` holds frames of
    /// the connection's own, which go at the first boundary between segments.
    #[inline]
    pub fn gather<'a>(
        &self,
        connection: &Connection,
        log: &'a impl SendLog,
        control: &'a [u8],
        ready: Stamped,
        slices: &mut [IoSlice<'a>; MAX_SEGMENTS + 1],
    ) -> usize {
        let (mut count, mut at) = (0, self.position);
        let mut push = |bytes: &'a [u8]| {
            slices[count] = IoSlice::new(bytes);
            count += usize::from(!bytes.is_empty());
        };
        let mut end = ready.end;
        if let Some(segment) = log.view(at).filter(|_| self.offset > 0) {
            // It is finished even if it has been cancelled since, or was not chosen.
            push(&segment.frames[self.offset..]);
            end = if end == at { segment.next } else { end };
            at = segment.next;
        }
        push(control);
        while let Some(segment) = log.view(at).filter(|_| at != end) {
            if segment.goes_to(connection) {
                push(segment.frames);
            }
            at = segment.next;
        }
        count
    }

    /// Moves past the first `written` bytes of what [`gather`](Self::gather) listed, and removes
    /// those that were in `control`.
    #[inline]
    pub fn advance(
        &mut self,
        connection: &mut Connection,
        log: &impl SendLog,
        control: &mut Vec<u8>,
        ready: Stamped,
        mut written: usize,
    ) {
        let only_the_rest = ready.end == self.position;
        loop {
            if self.offset == 0 {
                let own = written.min(control.len());
                control.drain(..own);
                written -= own;
                if !control.is_empty() || only_the_rest || self.position == ready.end {
                    return;
                }
            }
            let Some(segment) = log.view(self.position) else { return };
            if self.offset > 0 || segment.goes_to(connection) {
                let left = segment.frames.len() - self.offset;
                if written < left {
                    self.offset += written;
                    return;
                }
                written -= left;
                connection.handle_written(segment.last);
            }
            self.pass(segment.next);
        }
    }

    /// Whether the oldest segment may be freed: it is acknowledged or cancelled, and not partly
    /// written. If so the cursor is moved off it, and the caller must free it.
    #[inline]
    pub fn release_oldest(&mut self, connection: &Connection, log: &impl SendLog) -> bool {
        let Some(segment) = log.view(log.oldest()) else { return false };
        let here = self.position == log.oldest();
        let in_use = here && self.offset > 0 && connection.primary().is_some();
        let done =
            segment.content == Content::Cancelled || segment.last <= connection.acknowledged();
        if done && !in_use && here {
            self.pass(segment.next);
        }
        done && !in_use
    }

    /// Works out what the peer's TCP has acknowledged, from the bytes that the link has `written`
    /// in all and those still `in_flight`. The connection's own frames count as if they were
    /// messages in flight, which errs on the side of keeping messages.
    pub fn flight(
        &self,
        connection: &Connection,
        log: &impl SendLog,
        written: u64,
        in_flight: usize,
        control: &[u8],
    ) -> Flight {
        let whole = self.delivered(connection, log, log.oldest(), in_flight);
        let whole = whole.filter(|segment| segment.goes_to(connection));
        Flight {
            through: whole.last().map_or(0, |segment| segment.last),
            bytes: written.saturating_sub(in_flight as u64),
            all: in_flight == 0 && control.is_empty(),
        }
    }

    /// The segments from a position on that the transport has delivered in full, if the link has this
    /// many bytes `in_flight`. Those that were not written are among them.
    pub fn delivered<'a>(
        self,
        connection: &'a Connection,
        log: &'a impl SendLog,
        from: u32,
        in_flight: usize,
    ) -> impl Iterator<Item = SegmentView<'a>> {
        let before = move |at: u32| log.view(at).filter(|_| at != self.position);
        let passed =
            move || std::iter::successors(before(from), move |segment| before(segment.next));
        let size = |segment: &SegmentView<'_>| {
            if segment.goes_to(connection) { segment.frames.len() } else { 0 }
        };
        let total = passed().map(|segment| size(&segment)).sum::<usize>() + self.offset;
        let mut arrived = total.saturating_sub(in_flight);
        passed().take_while(move |segment| {
            arrived.checked_sub(size(segment)).inspect(|&left| arrived = left).is_some()
        })
    }

    #[inline]
    fn pass(&mut self, next: u32) {
        if self.stamped == self.position {
            self.stamped = next;
        }
        (self.position, self.offset) = (next, 0);
    }
}

#[cfg(test)]
mod tests;
