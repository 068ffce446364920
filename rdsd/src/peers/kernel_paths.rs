//! What the paths of a kernel that numbers them mean for each other, as links come and go.

use std::time::Duration;

use rds_proto::{PathKey, Time};

use super::{Conn, Peers};
use crate::state::Txn;
use crate::table::ConnId;

/// The longest that input is held. After that, progress matters more than order.
pub(crate) const LONGEST_HOLD: Duration = Duration::from_secs(10);

impl Conn {
    /// Asked of the base: whether the kernel is known to have a free path for each that is down.
    pub(crate) fn lets_kernel_paths_dial(&self) -> bool {
        self.key().is_lower()
            && self.protocol().has_passed_barrier()
            && self.branching.merge.is_none()
    }

    /// Asked of the base: the other path that an incoming link is for, whose port names this one.
    pub(crate) fn kernel_path_for_link(&self, path: u8) -> Option<PathKey> {
        let (conn, has_paths) = (self.key(), self.protocol().features().kernel_paths > 0);
        (has_paths && path > 0 && !conn.is_lower()).then_some(PathKey { conn, path })
    }

    fn is_kernel_path(&self) -> bool {
        self.path_key().path > 0 && self.protocol().features().numbers_paths
    }
}

impl Peers {
    /// To be called when any connection has come up. A kernel's path may bring newer messages than
    /// some that are unread on the base, until that has passed its barrier.
    pub(crate) fn hold_new_kernel_path(&mut self, id: ConnId, txn: &mut Txn) {
        if let Some(base) = self.base_of(id).filter(|_| self[id].is_kernel_path()) {
            let is_early =
                !self[base].protocol().has_passed_barrier() && self[base].branching.merge.is_none();
            self.edit(id, txn).protocol.set_holds_input(is_early);
            self.edit(base, txn).protocol.note_path_news();
        }
    }

    /// Ends that hold if it has lasted too long. The base's own hold is a step of a merge.
    pub(crate) fn limit_hold(&mut self, id: ConnId, txn: &mut Txn, now: Time) {
        let since = self[id].protocol().connected_at().filter(|_| self[id].is_kernel_path());
        if since.is_some_and(|since| now - since >= LONGEST_HOLD) {
            self.edit(id, txn).protocol.set_holds_input(false);
        }
    }

    /// To be called when any connection has dropped. That ends a merge, as the kernel has only path
    /// 0 to reconnect on. It may also have started again, and would then take any link for path 0.
    pub(crate) fn doubt_kernel_paths(&mut self, id: ConnId, txn: &mut Txn) {
        let base = self.base_of(id).filter(|&base| base == id || self[id].is_kernel_path());
        let Some(base) = base else { return };
        let was_merging = self[base].branching.merge.take().is_some();
        if base != id && (was_merging || self[id].key().is_lower()) {
            self.edit(base, txn).protocol.confirm_paths();
        }
    }
}
