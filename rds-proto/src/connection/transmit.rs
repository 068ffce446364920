//! What goes out: sequence numbers, the headers of messages, and frames of the connection's own.

use std::time::Duration;

use super::timers::Timer;
use super::{Connection, Peer, dial_requests};
use crate::Time;
use crate::wire::{Header, flag};

/// How long after a message to a kernel the ping that acknowledges it follows. Later messages share
/// that ping.
const PING_ACK_DELAY: Duration = Duration::from_millis(1);

/// How to finish the headers of a segment, which is a group of consecutive messages, just before
/// writing them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The segment was made for an earlier link, so every header needs [`Stamp::refresh`].
    pub stale: bool,
    /// The peer may have it already.
    pub retransmitted: bool,
    reports: bool,
    ack: u64,
    ack_required: bool,
}

impl Stamp {
    /// Makes a header fit this link. `report` is whether its sender wants [`flag::REPORT`].
    #[inline]
    pub fn refresh(&self, header: &mut Header, report: bool) {
        header.ack = 0.into();
        header.flags &= !(flag::RETRANSMITTED | flag::ACK_REQUIRED | flag::REPORT);
        header.flags |= if self.retransmitted { flag::RETRANSMITTED } else { 0 };
        header.flags |= if report && self.reports { flag::REPORT } else { 0 };
    }

    /// For the last header of every segment.
    #[inline]
    pub fn finish(&self, header: &mut Header) {
        header.ack = self.ack.into();
        header.flags |= if self.ack_required { flag::ACK_REQUIRED } else { 0 };
    }
}

impl Connection {
    /// Gives out `count` sequences, and returns the first.
    #[inline]
    pub fn take_sequences(&mut self, count: u64) -> u64 {
        self.durable.next_tx += count;
        self.durable.next_tx - count
    }

    /// Whether the log may be written to the primary link.
    #[inline]
    pub fn may_write(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.writes_held)
            && self.durable.synchronised
    }

    /// Whether it is up, with an rdsd that reads [bundles](crate::wire::bundle).
    #[inline]
    pub fn takes_bundles(&self) -> bool {
        self.session.is_some() && self.offer.bundles
    }

    /// Prepares the messages with sequences `first` to `last` for writing. `urgent` asks for a
    /// prompt acknowledgement.
    #[inline]
    pub fn stamp(&mut self, first: u64, last: u64, urgent: bool, now: Time) -> Stamp {
        let (acks, rdsd) = (!self.is_kernel_over_tcp(), self.durable.peer == Peer::Rdsd);
        let retransmitted = first < self.transmitted;
        self.transmitted = self.transmitted.max(last + 1);
        let mut stamp = Stamp {
            stale: true,
            retransmitted,
            reports: rdsd,
            ack: 0,
            // A kernel acknowledges only when asked.
            ack_required: acks && (urgent || !rdsd),
        };
        if let Some(session) = &mut self.session {
            stamp.stale = first < session.stale_below;
            session.last_sent = now;
            if session.idleness.end(now) {
                self.timers.set_by(Timer::Heartbeat, now);
            }
            if !acks {
                self.timers.set_by(Timer::PingAck, if urgent { now } else { now + PING_ACK_DELAY });
                self.schedule_measure(now);
            } else if !(rdsd && retransmitted) {
                // Retransmissions to an rdsd carry no ack. After a zero-copy send, an earlier link
                // may still read the header while it changes. A torn mix of an ack and zero is only
                // a smaller ack, but a mix of two acks could be a larger one.
                stamp.ack = self.take_ack();
            }
        }
        stamp
    }

    /// Everything up to this sequence has been written to the primary link.
    #[inline]
    pub fn handle_written(&mut self, sequence: u64) {
        if let Some(session) = &mut self.session {
            session.written = session.written.max(sequence);
        }
    }

    /// Whether [`Connection::poll_control`] may have a frame.
    #[inline]
    pub fn owes_control(&self) -> bool {
        self.session.as_ref().is_some_and(|s| {
            let queued = !(self.flow.unsent.is_empty() && s.dial_requests.is_empty());
            s.owe_ack || s.owe_ping || s.owe_pong || queued
        })
    }

    /// The next frame of the connection's own, to be written between two messages.
    ///
    /// `idle` says that the whole log has been written. `free_port` gives a port that no socket
    /// has, and a different one each time.
    #[inline]
    pub fn poll_control(
        &mut self,
        idle: bool,
        free_port: impl FnOnce() -> u16,
        now: Time,
    ) -> Option<Header> {
        if !self.owes_control() {
            return None;
        }
        let (session, mut header) = (self.session.as_mut()?, Header::new(0, 0, 0));
        if let Some(frame) =
            self.flow.next_frame(idle || session.written + 1 >= session.stale_below)
        {
            frame.write(&mut header);
        } else if let Some(branch) = session.dial_requests.pop_first() {
            dial_requests::write(branch, &mut header);
        } else if self.durable.peer == Peer::Rdsd {
            if session.owe_ping || session.owe_pong {
                session.idleness.write(&mut header, self.settings.heartbeat_interval);
            } else if !session.owe_ack {
                return None;
            }
            if std::mem::take(&mut session.owe_ping) {
                header.flags |= flag::HEARTBEAT_PING;
                session.ping_sent.get_or_insert(now);
            }
            if std::mem::take(&mut session.owe_pong) {
                header.flags |= flag::HEARTBEAT_PONG;
            }
        } else {
            let owe_ack = session.owe_ack;
            // These frames are numbered, so they must not overtake a message.
            let own = if !(idle && self.durable.synchronised) {
                None
            } else if std::mem::take(&mut session.owe_pong) {
                Some(self.unasked_offer(now))
            } else if std::mem::take(&mut session.owe_ping) {
                self.ping_kernel(free_port, now)
            } else {
                None
            };
            match own {
                Some(own) => header = own,
                None if owe_ack => {}
                None => return None,
            }
        }
        if !self.is_kernel_over_tcp() {
            header.ack = self.take_ack().into();
        }
        self.session.as_mut()?.last_sent = now;
        Some(header)
    }

    #[inline]
    fn take_ack(&mut self) -> u64 {
        self.timers.stop(Timer::Ack);
        let Some(session) = &mut self.session else { return 0 };
        (session.ack_sent, session.owe_ack, session.unacknowledged_bytes) = (session.ack, false, 0);
        session.ack
    }

    /// Numbers a frame of the connection's own, which is about to be written.
    pub(super) fn own_sequence(&mut self) -> u64 {
        let sequence = self.take_sequences(1);
        self.transmitted = sequence + 1;
        self.handle_written(sequence);
        sequence
    }
}
