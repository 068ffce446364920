//! A connection's log and backlogs together: finding a segment in them, and moving it on.

use rds_proto::connection::Connection;

use super::{Conn, ConnEdit};
use crate::state::{Log, Segment, Txn};

/// One of a connection's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Log,
    /// The index holds until the backlog's empty files are dropped.
    Backlog {
        port: u16,
        index: usize,
    },
}

/// Where a segment is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) queue: Queue,
    pub(crate) at: u32,
}

impl Conn {
    /// Whether it has any message, committed or not.
    pub(crate) fn has_messages(&self) -> bool {
        !(self.log().is_empty() && self.backlogs().is_empty())
    }

    /// Whether any of those is from a socket, and not one of the daemon's own answers.
    pub(crate) fn has_messages_of_sockets(&self) -> bool {
        self.segments().any(|(_, segment)| segment.origin().is_some_and(|from| !from.is_answer()))
    }

    /// Bytes of frames for a port that may go into the log now.
    #[inline]
    pub(crate) fn room(&self, port: u16) -> usize {
        if self.backlogs().has(port) { 0 } else { self.protocol().room(port) }
    }

    /// The committed segments of one port's backlog, oldest first.
    pub(crate) fn backlog(&self, port: u16) -> impl Iterator<Item = (Place, Segment<'_>)> {
        let files = self.backlogs().files(port).enumerate();
        files.flat_map(move |(index, file)| places(Queue::Backlog { port, index }, file))
    }

    /// Every committed segment: the log's, and then each backlog's.
    pub(crate) fn segments(&self) -> impl Iterator<Item = (Place, Segment<'_>)> {
        let waiting = self.backlogs().ports().flat_map(|port| self.backlog(port));
        places(Queue::Log, self.log()).chain(waiting)
    }

    pub(crate) fn segment(&self, Place { queue, at }: Place) -> Option<Segment<'_>> {
        match queue {
            Queue::Log => self.log().segment(at),
            Queue::Backlog { port, index } => self.backlogs().files(port).nth(index)?.segment(at),
        }
    }

    /// Whether it is too late to hold a segment back: the peer has it, or some of it is on the
    /// present link.
    pub(crate) fn has_left(&self, place: Place, segment: &Segment<'_>) -> bool {
        let (protocol, cursor) = (self.protocol(), self.cursor());
        let depth = |at: u32| at.wrapping_sub(self.log().start());
        let begun = if self.is_same_host() {
            segment.first() < protocol.durable().next_rx
        } else {
            protocol.primary().is_some()
                && (depth(place.at), 0) < (depth(cursor.position()), cursor.offset())
        };
        place.queue == Queue::Log && (begun || segment.last() <= protocol.acknowledged())
    }
}

fn places(queue: Queue, file: &Log) -> impl Iterator<Item = (Place, Segment<'_>)> {
    file.segments().map(move |(at, segment)| (Place { queue, at }, segment))
}

/// Why a backlog's oldest segment has stayed where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stuck {
    Empty,
    NoGrant,
    LogFull,
}

impl ConnEdit<'_> {
    pub(crate) fn queue(&mut self, queue: Queue, txn: &mut Txn) -> Option<&mut Log> {
        match queue {
            Queue::Log => Some(self.log),
            Queue::Backlog { port, index } => self.backlogs.edit(port, index, txn),
        }
    }

    /// Rewrites a file without its cancelled segments, if they take most of it and no link is part
    /// of the way through it.
    pub(crate) fn compact_if_mostly_cancelled(&mut self, queue: Queue, txn: &mut Txn) {
        let in_use = queue == Queue::Log && self.protocol.primary().is_some();
        if let Some(file) = self.queue(queue, txn).filter(|file| !in_use && file.is_mostly_dead()) {
            file.compact();
            if queue == Queue::Log {
                self.rewind();
            }
        }
    }

    /// Moves the oldest segment of a port's backlog into the log, and returns its size. One that
    /// was cancelled is just freed.
    pub(crate) fn promote(&mut self, port: u16, txn: &mut Txn) -> Result<usize, Stuck> {
        let index = self.backlogs.files(port).position(|file| !file.is_empty());
        let file = index.and_then(|index| self.backlogs.edit(port, index, txn));
        let file = file.ok_or(Stuck::Empty)?;
        let segment = file.segment(file.start()).ok_or(Stuck::Empty)?;
        let size = segment.frames.len();
        if segment.origin().is_some() && size > self.protocol.room(port) {
            return Err(Stuck::NoGrant);
        }
        adopt(self.protocol, self.log, &segment).ok_or(Stuck::LogFull)?;
        file.release_first(0);
        Ok(size)
    }

    /// Moves the oldest segment of a connection that has no link into this one's log, whatever room
    /// the peer has.
    pub(crate) fn take_from(
        &mut self,
        other: &mut ConnEdit<'_>,
        txn: &mut Txn,
    ) -> Result<(), Stuck> {
        let waiting = other.backlogs.ports().find_map(|port| {
            let index = other.backlogs.files(port).position(|file| !file.is_empty())?;
            Some(Queue::Backlog { port, index })
        });
        let queue = if other.log.is_empty() { waiting.ok_or(Stuck::Empty)? } else { Queue::Log };
        let file = other.queue(queue, txn).ok_or(Stuck::Empty)?;
        let segment = file.segment(file.start()).ok_or(Stuck::Empty)?;
        adopt(self.protocol, self.log, &segment).ok_or(Stuck::LogFull)?;
        self.expiry.note(segment.terms());
        *self.unvetted |= segment.terms().operation;
        file.release_first(0);
        other.rewind();
        Ok(())
    }
}

/// Gives a segment's messages their sequences. Cancelled ones, and the daemon's pongs and notices,
/// which meant something only where they were, are left out. `None` if the log is full.
fn adopt(protocol: &mut Connection, log: &mut Log, segment: &Segment<'_>) -> Option<()> {
    if let Some(origin) =
        segment.origin().filter(|origin| !origin.is_answer() || segment.terms().operation)
    {
        log.append_copy(segment, protocol.next_header(0, origin.report))?;
        // Its sender has waited already.
        log.mark_urgent();
        protocol.take_sequences(segment.count());
        protocol.spend_room(origin.port, segment.frames.len());
    }
    Some(())
}
