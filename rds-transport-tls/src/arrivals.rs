//! Incoming links whose peers are not authenticated yet, and when each may be worked on.
//!
//! Anyone can cause this work, and it shares a thread with the links that are up. So it is done in
//! short slices. They follow each other at once while they lead to links, and are spaced out while
//! they do not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rds_proto::transport::LinkId;
use rds_proto::{ConnKey, Failure, Time};
use rustc_hash::FxHashMap;

use crate::session::Session;

/// No work is begun after a slice has lasted this long.
pub(crate) const SLICE: Duration = Duration::from_millis(2);
/// Under a flood there is one slice in this time.
const PERIOD: Duration = Duration::from_millis(20);
/// Slices that may be saved up.
const BURST: u32 = 8;

pub(crate) struct Arrival {
    pub(crate) key: ConnKey,
    /// Its peer has had a link before, or may be plain. Such links are served first.
    pub(crate) familiar: bool,
    /// When it stops being waited for.
    pub(crate) deadline: Time,
    /// There is one once its first byte has shown it to be TLS.
    pub(crate) session: Option<Box<Session>>,
    /// The inner transport's report of its end, which is not given twice.
    pub(crate) failure: Option<Failure>,
}

/// Whether it is familiar, and when it became ready. The greatest is served first: the newest
/// peer is the likeliest to be waiting still.
type Rank = (bool, u64);

#[derive(Default)]
pub(crate) struct Arrivals {
    all: FxHashMap<LinkId, (Arrival, Option<Rank>)>,
    by_deadline: BTreeSet<(Time, LinkId)>,
    ready: BTreeMap<Rank, LinkId>,
    wakings: u64,
    /// The slices so far are paid for by this time, at one for each [`PERIOD`].
    paid_at: Time,
}

impl Arrivals {
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn insert(&mut self, link: LinkId, arrival: Arrival) {
        self.by_deadline.insert((arrival.deadline, link));
        self.all.insert(link, (arrival, None));
    }

    /// Something has happened on a link. Returns it, if it is one of these.
    pub(crate) fn wake(&mut self, link: LinkId) -> Option<&mut Arrival> {
        let (arrival, rank) = self.all.get_mut(&link)?;
        self.wakings += 1;
        self.ready.insert(*rank.get_or_insert((arrival.familiar, self.wakings)), link);
        Some(arrival)
    }

    fn remove(&mut self, link: LinkId) -> Option<(LinkId, Arrival)> {
        let (arrival, rank) = self.all.remove(&link)?;
        self.by_deadline.remove(&(arrival.deadline, link));
        rank.and_then(|rank| self.ready.remove(&rank));
        Some((link, arrival))
    }

    /// Takes out those that `chosen` picks, the oldest first.
    pub(crate) fn remove_all(
        &mut self,
        chosen: impl Fn(&Arrival) -> bool,
    ) -> Vec<(LinkId, Arrival)> {
        let links = self.by_deadline.iter().map(|&(_, link)| link);
        let links: Vec<_> = links.filter(|link| chosen(&self.all[link].0)).collect();
        links.into_iter().filter_map(|link| self.remove(link)).collect()
    }

    pub(crate) fn remove_oldest(&mut self) -> Option<(LinkId, Arrival)> {
        self.remove(self.by_deadline.first()?.1)
    }

    /// Takes out the next one to work on: it has news, or is overdue.
    pub(crate) fn remove_next(&mut self, now: Time) -> Option<(LinkId, Arrival)> {
        let overdue = self.by_deadline.first().filter(|&&(deadline, _)| deadline <= now);
        let link = match (self.ready.last_key_value(), overdue) {
            (Some((&(true, _), &link)), _) | (_, Some(&(_, link))) | (Some((_, &link)), None) => {
                link
            }
            (None, None) => return None,
        };
        self.remove(link)
    }

    /// When the next slice is due, if there is anything to wait for.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let &(first, _) = self.by_deadline.first()?;
        let allowed = earlier(self.paid_at, BURST);
        Some(if self.ready.is_empty() { first.max(allowed) } else { allowed })
    }

    /// Whether a slice is due. If so, it is counted.
    pub(crate) fn start_slice(&mut self, now: Time) -> bool {
        let due = self.deadline().is_some_and(|deadline| deadline <= now);
        if due {
            self.paid_at = self.paid_at.max(now) + PERIOD;
        }
        due
    }

    /// A peer has been let in, so the slices that it took were not a flood's.
    pub(crate) fn refund(&mut self) {
        self.paid_at = earlier(self.paid_at, 3);
    }
}

fn earlier(time: Time, periods: u32) -> Time {
    Time::default() + (time - Time::default()).saturating_sub(PERIOD * periods)
}
