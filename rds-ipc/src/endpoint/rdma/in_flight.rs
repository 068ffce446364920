//! The operations that a process has started on one socket, and where their results go.

use std::fmt;
use std::sync::Arc;

use rds_proto::operation::Status;

use super::memory::Span;
use crate::shm::service::{MAX_OPERATIONS, MAX_READING, OperationId};

/// Takes the end of one operation.
pub trait Sink: fmt::Debug + Send + Sync {
    /// Called once, on the service's thread, with the bytes that were read or else the status. An
    /// atomic's are its old value, little-endian. It must be brief, and must not use the socket.
    fn finish(&self, outcome: Result<&[u8], Status>);
}

/// Where an operation's result goes.
#[derive(Clone, Copy, Debug)]
pub enum Results<'a> {
    /// To this memory, which is as long as the result.
    Spans(&'a [Span]),
    /// To this.
    Sink(&'a Arc<dyn Sink>),
}

/// The same, for as long as the operation lasts.
#[derive(Debug)]
pub(super) enum Destination {
    Spans(Vec<Span>),
    Sink(Arc<dyn Sink>),
}

#[derive(Debug)]
struct Entry {
    id: OperationId,
    reading: usize,
    destination: Destination,
}

#[derive(Debug)]
pub(super) struct InFlight {
    tag: u32,
    serial: u32,
    places: Vec<Option<Entry>>,
    free: Vec<usize>,
    reading: usize,
    /// No answer will be taken any more.
    is_over: bool,
}

impl InFlight {
    /// `serial` should be random, so that no answer from before a loss of state finds its id.
    pub(super) fn new(tag: u32, serial: u32) -> Self {
        let (places, free) = Default::default();
        Self { tag, serial, places, free, reading: 0, is_over: false }
    }

    /// Whether so many more can start, which read so many bytes.
    pub(super) fn has_room(&self, count: usize, reading: usize) -> bool {
        let in_use = self.places.len() - self.free.len();
        in_use + count <= MAX_OPERATIONS && self.reading + reading <= MAX_READING && !self.is_over
    }

    /// There must be room.
    pub(super) fn add(&mut self, reading: usize, results: Results<'_>) -> OperationId {
        let place = self.free.pop().unwrap_or_else(|| {
            self.places.push(None);
            self.places.len() - 1
        });
        (self.serial, self.reading) = (self.serial.wrapping_add(1).max(1), self.reading + reading);
        let id = OperationId::new(self.tag, self.serial, place);
        let destination = match results {
            Results::Spans(spans) => Destination::Spans(spans.to_vec()),
            Results::Sink(sink) => Destination::Sink(Arc::clone(sink)),
        };
        self.places[place] = Some(Entry { id, reading, destination });
        id
    }

    /// Where an operation's result goes, and how long that is if it succeeds.
    pub(super) fn remove(&mut self, id: OperationId) -> Option<(Destination, usize)> {
        let entry = self.places.get_mut(id.place())?.take_if(|entry| entry.id == id)?;
        self.free.push(id.place());
        self.reading -= entry.reading;
        Some((entry.destination, entry.reading))
    }

    /// Gives up on all of them, and returns the sinks that must be told.
    pub(super) fn abandon(&mut self) -> Vec<Arc<dyn Sink>> {
        self.is_over = true;
        let sink = |entry: Entry| match entry.destination {
            Destination::Sink(sink) => Some(sink),
            Destination::Spans(_) => None,
        };
        self.places.iter_mut().filter_map(Option::take).filter_map(sink).collect()
    }
}
