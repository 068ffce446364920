//! What lane 0 to a peer means for the other lanes to it.

use rds_proto::{ConnKey, DropReason, Time};

use super::Peers;
use crate::state::Txn;
use crate::table::ConnId;

impl Peers {
    /// To be called when any connection that was up has dropped.
    pub(crate) fn tell_other_lanes(
        &mut self,
        id: ConnId,
        txn: &mut Txn,
        cause: DropReason,
        now: Time,
    ) {
        let key = self[id].key();
        if key.tos != 0 || !self[id].protocol().transport().has_lanes() {
            return;
        }
        for tos in 1..=u8::MAX {
            if let Some(lane) = self.find(ConnKey { tos, ..key }) {
                self.edit(lane, txn).protocol.handle_base_lane_drop(cause, now);
                self.pending.add(lane);
            }
        }
    }

    /// Whether a request for this lane has to wait for lane 0.
    pub(crate) fn waits_for_base_lane(&self, key: ConnKey, now: Time) -> bool {
        let holds = |base: ConnId| self[base].protocol().holds_back_other_lanes(now);
        key.tos != 0 && self.find(ConnKey { tos: 0, ..key }).is_some_and(holds)
    }
}
