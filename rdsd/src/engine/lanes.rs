//! What lane 0 of an RDMA peer means for its other lanes.

use rds_proto::{ConnKey, DropReason};

use super::Engine;

impl Engine {
    /// To be called when any connection that was up has dropped.
    pub(super) fn tell_other_lanes(&mut self, index: usize, cause: DropReason) {
        let dropped = &self.conns[index].protocol;
        let key = dropped.key();
        if key.tos != 0 || !dropped.transport().is_rdma() || self.stopping {
            return;
        }
        for tos in 1..=u8::MAX {
            if let Some(&lane) = self.by_key.get(&ConnKey { tos, ..key }) {
                self.conns[lane].protocol.handle_base_lane_drop(cause, self.now);
                self.pending.add(lane);
            }
        }
    }

    /// Whether a request for this lane has to wait for lane 0.
    pub(super) fn waits_for_base_lane(&self, key: ConnKey) -> bool {
        let holds = |&base: &usize| self.conns[base].protocol.holds_back_other_lanes(self.now);
        key.tos != 0 && self.by_key.get(&ConnKey { tos: 0, ..key }).is_some_and(holds)
    }
}
