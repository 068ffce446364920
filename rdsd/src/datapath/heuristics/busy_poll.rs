//! Reading one busy link without asking epoll first, which saves a system call on each hop of a
//! conversation.

use std::time::Duration;

use rds_proto::Time;

use crate::table::LinkKey;

/// A link is busy-polled once this many short reads in a row were from it.
const STREAK: u32 = 16;
/// How often the transports are polled meanwhile. A read from any other link ends the streak.
const POLL_PERIOD: Duration = Duration::from_micros(100);

#[derive(Debug)]
pub(crate) struct BusyPoll {
    enabled: bool,
    /// The link that was read last, and how many times in a row.
    streak: Option<(LinkKey, u32)>,
    poll_due: Time,
}

impl BusyPoll {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled, streak: None, poll_due: Time::default() }
    }

    /// `suitable` says that the read was short, and that the link can be busy-polled.
    #[inline]
    pub(crate) fn note_read(&mut self, link: LinkKey, suitable: bool) {
        let before = self.streak.filter(|&(last, _)| last == link).map_or(0, |(_, reads)| reads);
        self.streak = (suitable && self.enabled).then_some((link, STREAK.min(before + 1)));
    }

    /// The link to read in this turn, in place of polling the transports. `None` means: poll.
    #[inline]
    pub(crate) fn link(&mut self, now: Time, usable: impl Fn(LinkKey) -> bool) -> Option<LinkKey> {
        let busy = self.streak.filter(|&(_, reads)| reads == STREAK && now < self.poll_due);
        let link = busy.map(|(link, _)| link).filter(|&link| usable(link));
        if link.is_none() {
            self.poll_due = now + POLL_PERIOD;
        }
        link
    }

    /// Only a poll can tell what has ended a sleep.
    pub(crate) fn before_sleep(&mut self) {
        *self = Self::new(self.enabled);
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;

    const START: Time = Time::from_nanos(1);

    /// One that has just polled, and then read the first of two links `reads` times.
    fn after(reads: u32) -> (BusyPoll, [LinkKey; 2]) {
        let (mut poll, mut rows) = (BusyPoll::new(true), SlotMap::<LinkKey, ()>::default());
        let links = [(); 2].map(|()| rows.insert(()));
        assert_eq!(poll.link(START, |_| true), None);
        (0..reads).for_each(|_| poll.note_read(links[0], true));
        (poll, links)
    }

    #[test]
    fn a_streak_of_short_reads_picks_a_link_and_the_others_are_still_polled_in_time() {
        assert_eq!(after(STREAK - 1).0.link(START, |_| true), None);
        let (mut poll, [link, _]) = after(STREAK);
        assert_eq!(poll.link(START, |_| true), Some(link));
        assert_eq!(poll.link(START + POLL_PERIOD, |_| true), None);
        assert_eq!(poll.link(START + POLL_PERIOD, |_| true), Some(link));
        assert_eq!(poll.link(START + POLL_PERIOD, |_| false), None);
    }

    #[test]
    fn another_link_a_long_read_or_a_sleep_ends_the_streak() {
        let ends: [fn(&mut BusyPoll, [LinkKey; 2]); 3] = [
            |poll, [_, other]| poll.note_read(other, true),
            |poll, [link, _]| poll.note_read(link, false),
            |poll, _| poll.before_sleep(),
        ];
        for end in ends {
            let (mut poll, links) = after(STREAK);
            end(&mut poll, links);
            assert_eq!([(); 2].map(|()| poll.link(START, |_| true)), [None; 2]);
        }
    }
}
