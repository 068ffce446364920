//! The table of peers: one connection for each local address, peer address, lane and path.

mod backlog;
mod branching;
mod conn;
mod expiry;
mod kernel_paths;
mod lanes;
mod pause;
mod queues;
mod retired;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::{Index, IndexMut};

pub(crate) use backlog::Backlogs;
pub(crate) use branching::{Branching, Merge};
pub(crate) use conn::{Conn, ConnEdit};
use expiry::Expiry;
pub(crate) use kernel_paths::LONGEST_HOLD;
pub(crate) use pause::Pause;
pub(crate) use queues::{Place, Queue, Stuck};
use rds_proto::connection::{Action, Connection, Settings};
use rds_proto::ports::PingPorts;
use rds_proto::{PathKey, Time};
use retired::Retired;
use slotmap::SlotMap;

use crate::state::{Committed, Folder, Journalled, Log, Transaction, Txn};
use crate::table::{ConnId, RetryList, Worklist};

/// Distant deadlines are rounded up to this many nanoseconds, so that many idle connections share
/// one wake-up.
pub(crate) const TIMER_GRANULARITY: u64 = 50_000_000;

#[derive(Debug)]
pub(crate) struct Peers {
    rows: SlotMap<ConnId, Conn>,
    by_key: BTreeMap<PathKey, ConnId>,
    timers: BTreeSet<(Time, ConnId)>,
    /// Connections that may have an action to carry out, or something to free or write.
    pub(crate) pending: Worklist<ConnId>,
    /// Connections whose next message found no room at its socket, or that hold their input.
    pub(crate) paused: RetryList<ConnId>,
    /// Connections that wait for space in a log, or for the next step in merging their paths.
    pub(crate) stalled: RetryList<ConnId>,
    pub(crate) retired: Retired,
    pub(crate) ping_ports: PingPorts,
    /// An empty list, kept so that [`Self::take_pending`] need not allocate.
    spare: Vec<ConnId>,
}

impl Peers {
    pub(crate) fn new(ping_ports: PingPorts) -> Self {
        Self {
            rows: SlotMap::default(),
            by_key: BTreeMap::new(),
            timers: BTreeSet::new(),
            pending: Worklist::default(),
            paused: RetryList::default(),
            stalled: RetryList::default(),
            retired: Retired::default(),
            ping_ports,
            spare: Vec::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    #[inline]
    pub(crate) fn contains(&self, id: ConnId) -> bool {
        self.rows.contains_key(id)
    }

    pub(crate) fn find(&self, key: PathKey) -> Option<ConnId> {
        self.by_key.get(&key).copied()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ConnId, &Conn)> {
        self.rows.iter()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (ConnId, &mut Conn)> {
        self.rows.iter_mut()
    }

    /// The connections that are `chosen`, as a list that stays as it is while they change.
    pub(crate) fn select(&self, chosen: impl Fn(&Conn) -> bool) -> Vec<ConnId> {
        self.iter().filter(|(_, conn)| chosen(conn)).map(|(id, _)| id).collect()
    }

    /// Empties the pending list. Give the result back through [`Self::recycle`].
    #[inline]
    pub(crate) fn take_pending(&mut self) -> Vec<ConnId> {
        let mut batch = std::mem::take(&mut self.spare);
        while let Some(id) = self.pending.pop() {
            batch.push(id);
        }
        batch
    }

    #[inline]
    pub(crate) fn recycle(&mut self, mut batch: Vec<ConnId>) {
        batch.clear();
        self.spare = batch;
    }

    /// The stored parts of a connection, whose changes the next commit makes.
    #[inline(always)]
    pub(crate) fn edit(&mut self, id: ConnId, txn: &mut Txn) -> ConnEdit<'_> {
        txn.add_conn(id);
        self.rows[id].edit()
    }

    /// The same, for two different connections.
    pub(crate) fn edit_both(
        &mut self,
        ids: [ConnId; 2],
        txn: &mut Txn,
    ) -> Option<[ConnEdit<'_>; 2]> {
        let rows = self.rows.get_disjoint_mut(ids)?;
        ids.into_iter().for_each(|id| txn.add_conn(id));
        Some(rows.map(Conn::edit))
    }

    pub(crate) fn insert(&mut self, protocol: Connection, log: Log) -> ConnId {
        let key = protocol.path_key();
        let id = self.rows.insert(Conn::new(protocol, log));
        self.by_key.insert(key, id);
        self.pending.add(id);
        id
    }

    /// Takes out a connection that has no links and no messages. Its log is the caller's business.
    pub(crate) fn remove(
        &mut self,
        _: &Committed<'_>,
        id: ConnId,
        folder: &Folder,
    ) -> Option<Conn> {
        let mut conn = self.rows.remove(id)?;
        self.by_key.remove(&conn.path_key());
        conn.scheduled.inspect(|&at| _ = self.timers.remove(&(at, id)));
        [&mut self.pending, &mut self.paused.ids, &mut self.stalled.ids]
            .into_iter()
            .for_each(|list| list.remove(id));
        conn.edit().backlogs.trim(folder);
        Some(conn)
    }

    /// What a connection's state machine wants done next. Whatever that rests on is staged, so
    /// that it is stored before the peer can see any effect.
    #[inline]
    pub(crate) fn poll_action(&mut self, id: ConnId, txn: &mut Txn) -> Option<Action> {
        self.rows.get_mut(id)?.poll_action().inspect(|_| txn.add_conn(id))
    }

    /// Gives every connection new timer settings.
    pub(crate) fn reconfigure(&mut self, settings: Settings, now: Time) {
        for (id, conn) in &mut self.rows {
            conn.reconfigure(settings, now);
            self.pending.add(id);
        }
    }

    /// How many peers are sent the congestion map of a local address.
    pub(crate) fn map_audience(&self, local: IpAddr) -> usize {
        self.rows.values().filter(|conn| conn.carries_map_of(local)).count()
    }

    /// The congestion map of a local address has changed.
    pub(crate) fn resend_map(&mut self, local: IpAddr) {
        for (id, conn) in &mut self.rows {
            if conn.carries_map_of(local) {
                conn.owes_map = true;
                self.pending.add(id);
            } else if conn.is_same_host() && conn.key().remote == local && conn.review_backlogs() {
                self.pending.add(id);
            }
        }
    }

    #[inline]
    pub(crate) fn retry_stalled(&mut self, now: Time) {
        if self.stalled.timer.take_due(now) {
            while let Some(id) = self.stalled.ids.pop() {
                self.rows[id].review_backlogs();
                self.pending.add(id);
            }
        }
    }

    /// Lets a connection write again, if it still exists.
    #[inline]
    pub(crate) fn uncork(&mut self, id: ConnId) {
        if let Some(conn) = self.rows.get_mut(id) {
            conn.corked = false;
            self.pending.add(id);
        }
    }

    /// Makes sure that the engine wakes for a connection's next deadline. An earlier wake-up is
    /// left in place: it does no harm, and busy connections move their deadlines all the time.
    #[inline]
    pub(crate) fn schedule(&mut self, id: ConnId, now: Time) {
        let conn = &mut self.rows[id];
        let Some(mut at) = conn.deadline() else { return };
        if (at - now).as_nanos() as u64 > 10 * TIMER_GRANULARITY {
            at = Time::from_nanos(at.as_nanos().next_multiple_of(TIMER_GRANULARITY));
        }
        if conn.scheduled.is_none_or(|old| at < old) {
            conn.scheduled.replace(at).inspect(|&old| _ = self.timers.remove(&(old, id)));
            self.timers.insert((at, id));
        }
    }

    /// A connection whose wake-up is due.
    #[inline]
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<ConnId> {
        self.timers.first().filter(|(at, _)| *at <= now)?;
        let (_, id) = self.timers.pop_first()?;
        self.rows[id].scheduled = None;
        Some(id)
    }

    /// Puts off the first wake-ups, if their timers have been stopped since. A sleep would otherwise
    /// end for every acknowledgement that has gone with an answer.
    pub(crate) fn postpone_needless(&mut self, now: Time) {
        while let Some(&(at, id)) = self.timers.first()
            && self.rows[id].deadline().is_none_or(|due| due > at)
        {
            self.timers.pop_first();
            self.rows[id].scheduled = None;
            self.schedule(id, now);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        [
            self.timers.first().map(|&(at, _)| at),
            self.paused.timer.deadline(),
            self.stalled.timer.deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

impl Index<ConnId> for Peers {
    type Output = Conn;

    #[inline(always)]
    fn index(&self, id: ConnId) -> &Conn {
        &self.rows[id]
    }
}

/// Reaches nothing that goes through the journal. That takes [`Peers::edit`].
impl IndexMut<ConnId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, id: ConnId) -> &mut Conn {
        &mut self.rows[id]
    }
}

impl Journalled<ConnId> for Peers {
    #[inline]
    fn prepare(&mut self, id: ConnId) {
        let conn = &mut self.rows[id];
        conn.edit().log.close_segment();
        if conn.backlogs().has_staged() {
            conn.edit().backlogs.for_staged(Log::close_segment);
        }
        if conn.log().has_staged_segments() && !conn.corked || conn.backlogs().has_due() {
            self.pending.add(id);
        }
    }

    #[inline]
    fn record<'a>(&'a self, id: ConnId, transaction: &mut Transaction<'a>) {
        let conn = &self.rows[id];
        conn.log().stage(conn.protocol().durable(), transaction);
        if conn.backlogs().has_staged() {
            conn.backlogs().record(transaction);
        }
    }

    #[inline]
    fn applied(&mut self, id: ConnId) {
        let conn = self.rows[id].edit();
        conn.log.applied();
        if conn.backlogs.has_staged() {
            conn.backlogs.applied();
        }
    }
}
