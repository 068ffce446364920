//! The failures of peers that have no connection to keep them: those that were refused, and those
//! that asked to be dialled back in vain.

use std::collections::VecDeque;
use std::net::IpAddr;

use rds_proto::connection::Entry;

/// Entries kept for each listener. Anyone can cause one, so the oldest gives way.
const KEPT: usize = 64;

/// One entry for each peer and reason, with the latest detail and time. The latest is last.
#[derive(Debug, Default)]
pub(crate) struct FailedPeers(VecDeque<(IpAddr, Entry)>);

impl FailedPeers {
    pub(super) fn record(&mut self, peer: IpAddr, mut entry: Entry) {
        let reason = entry.failure.cause().0;
        let alike = self.iter().position(|(ip, old)| ip == peer && old.failure.cause().0 == reason);
        match alike.and_then(|index| self.0.remove(index)) {
            Some((_, old)) => entry.count = entry.count.saturating_add(old.count),
            None if self.0.len() == KEPT => _ = self.0.pop_front(),
            None => {}
        }
        self.0.push_back((peer, entry));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (IpAddr, &Entry)> {
        self.0.iter().map(|(peer, entry)| (*peer, entry))
    }
}

#[cfg(test)]
mod tests {
    use rds_proto::{DropReason, Time};

    use super::*;

    #[test]
    fn a_crowd_is_bounded_and_does_not_push_out_a_peer_that_keeps_trying() {
        let (mut peers, steady) = (FailedPeers::default(), IpAddr::from([10, 0, 0, 1]));
        let failure = DropReason::PeerRefused.with("test");
        let entry = Entry { failure, at: Time::default(), was_up: false, count: 1, down: None };
        for host in 0..200 {
            peers.record([10, 0, 1, host].into(), entry.clone());
            peers.record(steady, entry.clone());
        }
        assert_eq!(peers.iter().count(), KEPT);
        assert_eq!(peers.iter().last().map(|(ip, entry)| (ip, entry.count)), Some((steady, 200)));
    }
}
