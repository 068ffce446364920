//! Reading one busy TCP link without asking epoll first, which saves a system call on each hop of
//! a conversation.

use std::time::Duration;

use rds_proto::transport::LinkId;
use rds_proto::{Time, TransportKind};

use super::Engine;

/// A link is the favourite once this many short reads in a row were from it.
const STREAK: u32 = 16;
/// How often the transports are polled meanwhile. A read from any other link ends the streak.
const POLL_PERIOD: Duration = Duration::from_micros(100);

#[derive(Debug, Default)]
pub(super) struct Favourite {
    streak: Option<(LinkId, u32)>,
    poll_due: Time,
}

impl Favourite {
    #[inline]
    pub(super) fn note_read(&mut self, kind: TransportKind, id: LinkId, long: bool) {
        let before = self.streak.filter(|&(last, _)| last == id).map_or(0, |(_, reads)| reads);
        self.streak = (kind == TransportKind::Tcp && !long).then_some((id, STREAK.min(before + 1)));
    }

    /// Whatever ends the sleep is known only to a poll.
    pub(super) fn before_sleep(&mut self) {
        *self = Self::default();
    }
}

impl Engine {
    /// Finds the links to read. `wrote` says that this turn has just written to one.
    #[inline]
    pub(super) fn look_for_input(&mut self, wrote: bool) {
        let Favourite { streak, poll_due } = self.favourite;
        let streak = streak.filter(|&(_, reads)| reads == STREAK && self.now < poll_due);
        match streak.and_then(|(id, _)| self.by_link.get(&(TransportKind::Tcp, id))) {
            Some(&link) if !self.paused.contains(self.links[link].conn) => {
                if !wrote {
                    self.readable.add(link);
                }
            }
            _ => {
                self.favourite.poll_due = self.now + POLL_PERIOD;
                self.poll_transports();
            }
        }
    }
}
