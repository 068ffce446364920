//! One row of the table: a connection's state machine, its log, and how far that is written.

use std::collections::BTreeSet;
use std::io::IoSlice;
use std::net::IpAddr;
use std::time::Duration;

use rds_ipc::Completion;
use rds_proto::connection::{Action, Connection, Flight, Settings};
use rds_proto::cursor::{MAX_SEGMENTS, SendCursor, Stamped};
use rds_proto::grants::Event;
use rds_proto::operation::{Descriptor, WORD};
use rds_proto::transport::{LinkId, TcpStats};
use rds_proto::wire::{DESCRIPTOR_LEN, Header, flag};
use rds_proto::{ConnKey, PathKey, Time, TransportKind};
use zerocopy::IntoBytes;

use super::{Backlogs, Branching, Expiry, Pause};
use crate::state::{Advance, Committed, Folder, Log, Origin, Segment, Terms, is_underused};
use crate::throttle::Throttle;

/// Answers that may wait in one log. A peer that pings and never acknowledges gets no more.
const MAX_ANSWERS: u64 = 16_384;

/// A log with this many bytes takes no more data that was read for its peer.
const FULL_FOR_READS: usize = 64 << 20;
/// With this many it takes no answer to an operation at all.
const FULL_FOR_ANSWERS: usize = 96 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Volume {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
}

impl Volume {
    #[inline]
    pub(crate) fn add(&mut self, messages: u64, bytes: u64) {
        self.messages += messages;
        self.bytes += bytes;
    }
}

/// What a connection has carried since the daemon started.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) sent: Volume,
    pub(crate) received: Volume,
    pub(crate) retransmitted: u64,
}

#[derive(Debug)]
pub(crate) struct Conn {
    protocol: Connection,
    log: Log,
    backlogs: Backlogs,
    cursor: SendCursor,
    /// Pongs, notices and answers to operations in the log.
    answers: u64,
    pub(crate) traffic: Traffic,
    /// The peer has not been sent the present congestion map.
    pub(crate) owes_map: bool,
    /// Messages are held back for a larger write. None is partly written.
    pub(crate) corked: bool,
    pub(crate) pause: Option<Box<Pause>>,
    pub(crate) expiry: Expiry,
    /// It may have operations that its peer cannot take.
    pub(crate) unvetted: bool,
    pub(crate) branching: Branching,
    /// The local ports whose ledgers know of it.
    pub(crate) accounts: BTreeSet<u16>,
    /// When to forget it, if it is kept only so that its drops can be seen.
    pub(crate) expires: Option<Time>,
    pub(crate) throttle: Throttle,
    /// Its latest failure was logged, so its recovery should be.
    pub(crate) logged: bool,
    /// The link that it last came up on.
    pub(crate) carrier: Option<LinkId>,
    /// When it closed the link of an attempt, and what TCP knew of that.
    pub(crate) closed_link: Option<Box<(Time, TcpStats)>>,
    /// Its entry in the table's timers.
    pub(super) scheduled: Option<Time>,
    /// The log's position at the last sweep.
    swept: u32,
}

/// A connection that may be changed, because the next commit will store it.
#[derive(Debug)]
pub(crate) struct ConnEdit<'a> {
    pub(crate) protocol: &'a mut Connection,
    pub(crate) log: &'a mut Log,
    pub(crate) backlogs: &'a mut Backlogs,
    pub(crate) traffic: &'a mut Traffic,
    pub(crate) expiry: &'a mut Expiry,
    pub(crate) unvetted: &'a mut bool,
    cursor: &'a mut SendCursor,
    answers: &'a mut u64,
}

/// A segment that has left the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Freed {
    /// `None` if it had been cancelled.
    pub(crate) origin: Option<Origin>,
    pub(crate) count: u64,
    pub(crate) charge: u64,
    pub(crate) advance: Advance,
    pub(crate) completion: Option<Completion>,
    pub(crate) operation: bool,
}

impl Conn {
    pub(super) fn new(protocol: Connection, log: Log) -> Self {
        let own =
            log.segments().filter(|(_, segment)| segment.origin().is_some_and(Origin::is_answer));
        let mut expiry = Expiry::default();
        log.segments().for_each(|(_, segment)| expiry.note(segment.terms()));
        Self {
            protocol,
            backlogs: Backlogs::default(),
            cursor: SendCursor::new(&log),
            answers: own.map(|(_, segment)| segment.count()).sum(),
            log,
            traffic: Traffic::default(),
            owes_map: false,
            corked: false,
            pause: None,
            expiry,
            unvetted: false,
            branching: Branching::default(),
            accounts: BTreeSet::new(),
            expires: None,
            throttle: Throttle::default(),
            logged: true,
            carrier: None,
            closed_link: None,
            scheduled: None,
            swept: 0,
        }
    }

    #[inline(always)]
    pub(super) fn edit(&mut self) -> ConnEdit<'_> {
        let Self { protocol, log, backlogs, traffic, expiry, unvetted, cursor, answers, .. } = self;
        ConnEdit { protocol, log, backlogs, traffic, expiry, unvetted, cursor, answers }
    }

    #[inline(always)]
    pub(crate) fn protocol(&self) -> &Connection {
        &self.protocol
    }

    #[inline(always)]
    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    #[inline(always)]
    pub(crate) fn backlogs(&self) -> &Backlogs {
        &self.backlogs
    }

    #[inline]
    pub(crate) fn cursor(&self) -> SendCursor {
        self.cursor
    }

    #[inline]
    pub(crate) fn key(&self) -> ConnKey {
        self.protocol.key()
    }

    #[inline]
    pub(crate) fn path_key(&self) -> PathKey {
        self.protocol.path_key()
    }

    /// Stores what the peer has shown of itself. Branches take that from their base.
    pub(crate) fn store_features(&self) {
        if !self.protocol.is_branch() {
            self.log.set_features(self.protocol.features());
        }
    }

    /// Whether both of its addresses are this daemon's, so that it has no link.
    #[inline]
    pub(crate) fn is_same_host(&self) -> bool {
        self.protocol.transport() == TransportKind::Loop
    }

    /// The address of the sockets that it delivers to.
    pub(crate) fn receiver(&self) -> IpAddr {
        if self.is_same_host() { self.key().remote } else { self.key().local }
    }

    /// Whether it sends the congestion map of a local address. Over TCP only the base does, or an
    /// old map could overtake a newer one.
    pub(super) fn carries_map_of(&self, local: IpAddr) -> bool {
        self.key().local == local && self.protocol.primary().is_some() && !self.protocol.is_branch()
    }

    /// Whether it is down, and will be forgotten unless something comes to need it.
    pub(crate) fn is_unused(&self) -> bool {
        self.protocol.is_dormant() && self.expires.is_some()
    }

    /// Since when it has been down, or has been trying to come up for the first time.
    pub(crate) fn outage_since(&self) -> Option<Time> {
        let first_try =
            self.protocol.dialled_at().filter(|_| self.protocol.connected_at().is_none());
        self.protocol.history().down_since().or(first_try)
    }

    /// Whether it has work beyond freeing and writing its log.
    #[inline]
    pub(crate) fn needs_tending(&self) -> bool {
        let protocol = &self.protocol;
        protocol.has_grant_events()
            || self.backlogs.has_due()
            || self.expiry.earliest.is_some()
            || self.pause.is_some()
            || self.unvetted
            || protocol.is_dormant()
            || protocol.has_path_news()
            || protocol.is_branch() && protocol.primary().is_none()
    }

    pub(crate) fn poll_grant_event(&mut self) -> Option<Event> {
        self.protocol.poll_grant_event()
    }

    pub(crate) fn grant(&mut self, port: u16, bytes: u32) {
        self.protocol.grant(port, bytes);
    }

    /// See [`Connection::review_room`].
    pub(crate) fn review_room(&mut self, is_congested: impl Fn(u16) -> bool) {
        let unwritten = self.log.segment(self.cursor.position()).map(|segment| segment.first());
        let written = unwritten.unwrap_or(self.protocol.durable().next_tx) - 1;
        let backlogs = &self.backlogs;
        self.protocol.review_room(written, |port| backlogs.has(port) || is_congested(port));
    }

    /// See [`Connection::set_idle_interval`].
    pub(crate) fn set_idle_interval(&mut self, interval: Option<Duration>, now: Time) {
        self.protocol.set_idle_interval(interval, now);
    }

    /// A congestion map has changed, which may concern any backlog. Returns whether there is one.
    pub(crate) fn review_backlogs(&mut self) -> bool {
        self.backlogs.set_all_due();
        self.backlogs.has_due()
    }

    /// See [`Backlogs::drop_empty`].
    pub(crate) fn drop_empty_backlog(
        &mut self,
        committed: &Committed<'_>,
        port: u16,
        folder: &Folder,
    ) -> bool {
        self.backlogs.drop_empty(committed, port, folder)
    }

    /// When the engine must next wake for it.
    #[inline]
    pub(super) fn deadline(&self) -> Option<Time> {
        let timers = self.protocol.deadline();
        if self.expiry.earliest.is_none() && self.pause.is_none() {
            return timers;
        }
        [timers, self.expiry.due, self.pause.as_ref().and_then(|pause| pause.due)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Whether the whole log has been written to the primary link.
    #[inline]
    pub(crate) fn is_all_written(&self) -> bool {
        self.cursor.position() == self.log.end()
    }

    /// About how many bytes of the log are still to be written.
    #[inline]
    pub(crate) fn unwritten(&self) -> usize {
        self.log.end().wrapping_sub(self.cursor.position()) as usize
    }

    /// The segments of a write. Part of the first may have been written already.
    #[inline]
    pub(crate) fn segments_of(&self, stamped: Stamped) -> impl Iterator<Item = Segment<'_>> {
        let at = move |at| if at == stamped.end { None } else { self.log.segment(at) };
        std::iter::successors(at(self.cursor.position()), move |segment| at(segment.next))
    }

    /// Whether the log has something that may be written now.
    #[inline]
    pub(crate) fn has_writable(&self) -> bool {
        self.protocol.may_write() && !self.corked && !self.is_all_written()
    }

    #[inline]
    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.protocol.poll_action()
    }

    pub(super) fn reconfigure(&mut self, settings: Settings, now: Time) {
        self.protocol.reconfigure(settings, now);
    }

    pub(crate) fn resume(&mut self, now: Time) {
        self.protocol.set_paused(false, now);
    }

    /// The local port that it has waited for since its last message, if any.
    pub(crate) fn paused_port(&self) -> Option<u16> {
        let pause = self.pause.as_ref()?;
        (pause.received == self.traffic.received.messages).then_some(pause.port)
    }

    /// A new primary link gets a congestion map, and then the whole log.
    pub(crate) fn start_link(&mut self) {
        self.carrier = self.protocol.primary();
        (self.cursor, self.owes_map) = (SendCursor::new(&self.log), !self.protocol.is_branch());
    }

    /// Chooses the segments for the next write, and puts the acknowledgement in their headers.
    #[inline]
    pub(crate) fn stamp(&mut self, now: Time) -> Stamped {
        if self.corked {
            return self.cursor.stamp_nothing();
        }
        let ready = self.cursor.stamp(&mut self.protocol, &mut self.log, now);
        self.traffic.retransmitted += ready.retransmitted;
        ready
    }

    /// See [`SendCursor::gather`].
    #[inline]
    pub(crate) fn gather<'a>(
        &'a self,
        control: &'a [u8],
        ready: Stamped,
        slices: &mut [IoSlice<'a>; MAX_SEGMENTS + 1],
    ) -> usize {
        self.cursor.gather(&self.protocol, &self.log, control, ready, slices)
    }

    /// See [`SendCursor::advance`].
    #[inline]
    pub(crate) fn advance(&mut self, control: &mut Vec<u8>, ready: Stamped, written: usize) {
        self.cursor.advance(&mut self.protocol, &self.log, control, ready, written);
    }

    /// Whether it may have frames of its own to write.
    #[inline]
    pub(crate) fn owes_control(&self) -> bool {
        self.owes_map || self.protocol.owes_control()
    }

    /// See [`SendCursor::flight`].
    pub(crate) fn flight(&self, written: u64, in_flight: usize, control: &[u8]) -> Flight {
        self.cursor.flight(&self.protocol, &self.log, written, in_flight, control)
    }

    /// See [`Log::share_pages`].
    #[inline]
    pub(crate) fn share_pages(&mut self, last: u64, len: usize) -> bool {
        self.log.share_pages(last, len)
    }

    /// Whether [`ConnEdit::release_oldest`] would free a segment.
    #[inline]
    pub(crate) fn can_release(&self) -> bool {
        let mut trial = self.cursor;
        self.log.queued() > 0 && trial.release_oldest(&self.protocol, &self.log)
    }

    /// Gives back the log's pages if it is in its smallest ring, or has hardly been used since the
    /// last call.
    pub(crate) fn trim(&mut self, _: &Committed<'_>, folder: &Folder) {
        self.backlogs.trim(folder);
        let head = self.log.head();
        let before = std::mem::replace(&mut self.swept, head.position());
        // A log that failed to grow or to move is in its smallest ring, in a longer file.
        if head.order() == 0 || is_underused(head, self.log.start(), before) {
            self.log.trim();
        }
    }
}

impl ConnEdit<'_> {
    /// Adds a frame of the daemon's own to the log, where it is as reliable as any message.
    /// `false` if there is no room.
    pub(crate) fn append_answer(&mut self, mut header: Header) -> bool {
        header.sequence = self.protocol.durable().next_tx.into();
        // The slot keeps notices and pongs in segments of their own.
        let origin = Origin { slot: header.has(flag::UNDELIVERED).into(), ..Origin::default() };
        if *self.answers >= MAX_ANSWERS || self.log.append(origin, &header).is_none() {
            return false;
        }
        if *self.answers >= MAX_ANSWERS / 4 {
            self.log.mark_urgent();
        }
        self.protocol.take_sequences(1);
        *self.answers += 1;
        true
    }

    /// Adds the answer to an operation, whose data `fill` writes. It needs no grant: its receiver
    /// has limited what it asks for. `false` if there is no room, or `fill` says so.
    pub(crate) fn append_result(
        &mut self,
        answer: &Descriptor,
        (source, destination): (u16, u16),
        fill: impl FnOnce(&mut [u8]) -> bool,
    ) -> bool {
        let mut header = answer.header(source, destination);
        header.sequence = self.protocol.durable().next_tx.into();
        let terms = Terms { operation: true, ..Terms::default() };
        let limit = if answer.data_len() > WORD { FULL_FOR_READS } else { FULL_FOR_ANSWERS };
        if self.log.queued() >= limit {
            return false;
        }
        let Some(payload) = self.log.append_on(Origin::default(), terms, &header) else {
            return false;
        };
        let (front, data) = payload.split_at_mut(DESCRIPTOR_LEN);
        front.copy_from_slice(answer.as_bytes());
        if !fill(data) {
            self.log.retract(header.len.get() as usize);
            return false;
        }
        self.protocol.take_sequences(1);
        *self.answers += 1;
        *self.unvetted |= !self.protocol.has_operations();
        true
    }

    /// Frees the oldest segment, if it is acknowledged or cancelled.
    #[inline]
    pub(crate) fn release_oldest(&mut self) -> Option<Freed> {
        let segment = self.log.segment(self.log.start())?;
        let (origin, count, charge) = (segment.origin(), segment.count(), segment.charge());
        let Terms { advance, completion, operation, .. } = segment.terms();
        let freed = Freed { origin, count, charge, advance, completion, operation };
        if !self.cursor.release_oldest(self.protocol, self.log) {
            return None;
        }
        self.log.release_first(self.protocol.acknowledged());
        if freed.origin.is_some_and(Origin::is_answer) {
            *self.answers = self.answers.saturating_sub(freed.count);
        }
        Some(freed)
    }

    /// Puts the cursor of a connection with no link back at the oldest segment.
    pub(super) fn rewind(&mut self) {
        *self.cursor = SendCursor::new(self.log);
    }
}
