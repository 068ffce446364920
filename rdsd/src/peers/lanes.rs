//! What the base, which is path 0 of lane 0, means for the other lanes and paths to its peer.

use std::ops::RangeInclusive;

use rds_proto::{ConnKey, DropReason, PathKey, Time};

use super::{Conn, Peers};
use crate::state::Txn;
use crate::table::ConnId;

fn all_lanes(key: ConnKey) -> RangeInclusive<PathKey> {
    PathKey::from(key).base()..=PathKey { conn: ConnKey { tos: u8::MAX, ..key }, path: u8::MAX }
}

impl Peers {
    /// Every path of every lane between the two addresses of a key, in the order of their ToS.
    pub(crate) fn lanes(&self, key: ConnKey) -> impl DoubleEndedIterator<Item = ConnId> + '_ {
        self.by_key.range(all_lanes(key)).map(|(_, &id)| id)
    }

    /// The other paths of a base's own lane.
    pub(crate) fn other_paths(&self, base: ConnId) -> Vec<ConnId> {
        let on_lane_0 = |&id: &ConnId| id != base && self[id].key().tos == 0;
        self.lanes(self[base].key()).filter(on_lane_0).collect()
    }

    /// The base of any connection, which may be that connection itself.
    pub(crate) fn base_of(&self, id: ConnId) -> Option<ConnId> {
        self.find(self[id].path_key().base())
    }

    /// Whether it has messages, is the base of a branch that has some or is up, or is a path on
    /// which a kernel that is up may have some.
    pub(crate) fn is_needed(&self, id: ConnId) -> bool {
        let (conn, key) = (&self[id], self[id].path_key());
        let is_up = |conn: &Conn| conn.protocol().primary().is_some();
        let needs_base = |branch: &Conn| {
            branch.protocol().is_branch() && (branch.has_messages() || is_up(branch))
        };
        let kernel_has_it = |base: ConnId| {
            is_up(&self[base]) && key.path < self[base].protocol().features().kernel_paths
        };
        conn.has_messages()
            || key == key.base() && self.lanes(key.conn).any(|lane| needs_base(&self[lane]))
            || key.conn.tos == 0 && key.path > 0 && self.base_of(id).is_some_and(kernel_has_it)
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
        let key = self[id].path_key();
        let cause = cause.filter(|_| key == key.base());
        for lane in self.lanes(key.conn).filter(|&lane| lane != id).collect::<Vec<_>>() {
            cause.inspect(|&cause| self.edit(lane, txn).protocol.handle_base_lane_drop(cause, now));
            self.pending.add(lane);
        }
    }

    /// Whether a request for this lane has to wait for lane 0.
    pub(crate) fn waits_for_base_lane(&self, key: ConnKey, now: Time) -> bool {
        let holds = |base: ConnId| self[base].protocol().holds_back_other_lanes(now);
        key.tos != 0 && self.find(PathKey::from(key).base()).is_some_and(holds)
    }
}
