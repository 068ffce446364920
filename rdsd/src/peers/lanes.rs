//! What lane 0 to a peer means for the other lanes to it.

use std::ops::RangeInclusive;

use rds_proto::{ConnKey, DropReason, Time};

use super::{Conn, Peers};
use crate::state::Txn;
use crate::table::ConnId;

fn all_lanes(key: ConnKey) -> RangeInclusive<ConnKey> {
    ConnKey { tos: 0, ..key }..=ConnKey { tos: u8::MAX, ..key }
}

impl Peers {
    /// Every lane between the two addresses of a key, in the order of their ToS.
    pub(crate) fn lanes(&self, key: ConnKey) -> impl Iterator<Item = ConnId> + '_ {
        self.by_key.range(all_lanes(key)).map(|(_, &id)| id)
    }

    /// Whether it has messages, or is lane 0 for a lane over TCP that has some or is up.
    pub(crate) fn is_needed(&self, id: ConnId) -> bool {
        let key = self[id].key();
        let needs_base = |lane: &Conn| {
            lane.protocol().is_tcp_lane()
                && (lane.has_messages() || lane.protocol().primary().is_some())
        };
        self[id].has_messages()
            || key.tos == 0 && self.lanes(key).any(|lane| needs_base(&self[lane]))
    }

    /// The peer has sent a congestion map. It outdates any that a pause has set aside, and may
    /// concern any backlog.
    pub(crate) fn note_map(&mut self, key: ConnKey) {
        for (_, &id) in self.by_key.range(all_lanes(key)) {
            self.rows[id].pause.iter_mut().for_each(|pause| pause.lifted_map = None);
            if self.rows[id].review_backlogs() {
                self.pending.add(id);
            }
        }
    }

    /// To be called when any connection has come up, or has dropped for this cause.
    pub(crate) fn tell_other_lanes(
        &mut self,
        id: ConnId,
        txn: &mut Txn,
        cause: Option<DropReason>,
        now: Time,
    ) {
        let key = self[id].key();
        for lane in self.lanes(key).filter(|&lane| key.tos == 0 && lane != id).collect::<Vec<_>>() {
            cause.inspect(|&cause| self.edit(lane, txn).protocol.handle_base_lane_drop(cause, now));
            self.pending.add(lane);
        }
    }

    /// Whether a request for this lane has to wait for lane 0.
    pub(crate) fn waits_for_base_lane(&self, key: ConnKey, now: Time) -> bool {
        let holds = |base: ConnId| self[base].protocol().holds_back_other_lanes(now);
        key.tos != 0 && self.find(ConnKey { tos: 0, ..key }).is_some_and(holds)
    }
}
