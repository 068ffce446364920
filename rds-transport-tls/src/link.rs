//! A link that the transport's user knows of, and the events that have been reported for it.

use std::io::IoSlice;

use rds_proto::transport::{Event, Greeting, LinkId, Transport};
use rds_proto::{ConnKey, Failure};

use crate::session::{Session, Wire};

/// What a link carries.
pub(crate) enum Stream {
    Tls(Box<Session>),
    /// The inner link's own bytes. The first may have been read already, to tell it from TLS.
    Plain {
        first: Option<u8>,
    },
    /// Nothing: it is still being dialled, or its peer is not authenticated.
    Mute,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Dialled, and not through its handshake.
    Dialling,
    /// It came in, and has not been accepted.
    Offered,
    Open,
}

pub(crate) struct Link {
    id: LinkId,
    pub(crate) key: ConnKey,
    pub(crate) stream: Stream,
    pub(crate) phase: Phase,
    failure: Option<Failure>,
    /// `Readable` was given, and no read has come up short since.
    readable: bool,
    /// A write came up short, and `Writable` is owed.
    blocked: bool,
}

impl Link {
    pub(crate) fn new(id: LinkId, key: ConnKey, stream: Stream, phase: Phase) -> Self {
        Self { id, key, stream, phase, failure: None, readable: false, blocked: false }
    }

    /// Its session, if the handshake is over.
    pub(crate) fn session(&self) -> Option<&Session> {
        match &self.stream {
            Stream::Tls(session) if self.phase != Phase::Dialling => Some(session),
            _ => None,
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Reports it as established, and then what has happened to it so far.
    pub(crate) fn open(&mut self, events: &mut Vec<Event>) {
        self.phase = Phase::Open;
        events.push(Event::Established { link: self.id, greeting: Greeting::Unknown });
        self.announce_readable(events);
        events.extend(self.failure.clone().map(|failure| Event::Failed { link: self.id, failure }));
    }

    pub(crate) fn announce_readable(&mut self, events: &mut Vec<Event>) {
        if self.phase == Phase::Open && !std::mem::replace(&mut self.readable, true) {
            events.push(Event::Readable(self.id));
        }
    }

    /// Records and announces the first cause, and returns it.
    pub(crate) fn fail(&mut self, failure: Failure, events: &mut Vec<Event>) -> Failure {
        if self.failure.is_none() {
            self.announce_readable(events);
            if self.phase != Phase::Offered {
                events.push(Event::Failed { link: self.id, failure: failure.clone() });
            }
        }
        self.failure.get_or_insert(failure).clone()
    }

    /// Fails it, and gives up whatever has not been read.
    pub(crate) fn cut(&mut self, failure: Failure, events: &mut Vec<Event>) {
        self.stream = Stream::Mute;
        self.fail(failure, events);
    }

    pub(crate) fn read<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
        into: &mut [u8],
        events: &mut Vec<Event>,
    ) -> Result<usize, Failure> {
        let (count, failure) = match &mut self.stream {
            _ if into.is_empty() => return Ok(0),
            Stream::Tls(session) if self.phase != Phase::Dialling => session.read(wire, into),
            Stream::Plain { first } => {
                let held = first.take().map_or(0, |byte| {
                    into[0] = byte;
                    1
                });
                match wire.transport.read(self.id, &mut into[held..]) {
                    Ok(count) => (held + count, None),
                    Err(failure) => (held, Some(failure)),
                }
            }
            _ => (0, self.failure.clone()),
        };
        match failure.map(|failure| self.fail(failure, events)) {
            Some(failure) if count == 0 => return Err(failure),
            // The next read returns it.
            Some(_) => {
                self.readable = false;
                self.announce_readable(events);
            }
            None => self.readable &= count == into.len(),
        }
        Ok(count)
    }

    pub(crate) fn write<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
        slices: &[IoSlice<'_>],
        events: &mut Vec<Event>,
    ) -> Result<usize, Failure> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let written = match &mut self.stream {
            Stream::Tls(session) if self.phase == Phase::Open => session.write(wire, slices),
            Stream::Plain { .. } => wire.transport.write(self.id, slices),
            _ => Ok(0),
        };
        let written = written.map_err(|failure| self.fail(failure, events))?;
        self.blocked |= written < slices.iter().map(|slice| slice.len()).sum();
        Ok(written)
    }

    /// The inner link has room again, or this one has just been opened.
    pub(crate) fn resume_writing<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
        events: &mut Vec<Event>,
    ) {
        let has_room = match &mut self.stream {
            Stream::Tls(session) => {
                session.flush(wire) == Ok(true) && std::mem::take(&mut self.blocked)
            }
            Stream::Plain { .. } => true,
            Stream::Mute => false,
        };
        if has_room {
            events.push(Event::Writable(self.id));
        }
    }
}
