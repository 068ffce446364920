//! Sockets whose doorbell does not work, which the daemon looks at on a timer instead.
//!
//! A doorbell has an abstract address, and a descriptor reaches only those of the network namespace
//! that it was made in. So a daemon that takes a socket over in another namespace is never rung. Nor
//! is one whose client has a sandbox that forbids the call.

use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rds_proto::Time;

use super::Sockets;
use crate::table::{SocketId, Worklist};

const PERIOD: Duration = Duration::from_millis(5);
/// The sweep can come between a message and its ring, but hardly twice with no ring in between.
const MISSED_RINGS: u8 = 2;
/// Sockets that join the list are logged at most this often.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// The inode of the daemon's network namespace, or zero without `/proc`.
pub(super) static NAMESPACE: LazyLock<u64> =
    LazyLock::new(|| std::fs::metadata("/proc/self/ns/net").map_or(0, |found| found.ino()));

#[derive(Debug, Default)]
pub(super) struct Polled {
    pub(super) ids: Worklist<SocketId>,
    due: Time,
    /// A socket has joined since the last warning.
    unreported: bool,
    warn_at: Time,
}

impl Polled {
    pub(super) fn deadline(&self) -> Option<Time> {
        (!self.ids.is_empty()).then_some(self.due)
    }

    fn add(&mut self, id: SocketId) {
        self.unreported |= self.ids.add(id);
    }
}

impl Sockets {
    /// Polls a socket that was made in another network namespace.
    pub(super) fn poll_if_foreign(&mut self, id: SocketId) {
        let made_in = self.rows[id].page.namespace.load(Relaxed);
        if made_in != 0 && *NAMESPACE != 0 && made_in != *NAMESPACE {
            self.polled.add(id);
        }
    }

    /// For the sweep: polls a socket that keeps having work for which it has not rung.
    pub(super) fn poll_if_unheard(&mut self, id: SocketId) {
        let socket = &self.rows[id];
        let is_parked = socket.page.parked.load(Relaxed) % 2 == 1;
        let has_sent = socket.has_unsent() && !self.is_stalled(id);
        if is_parked && (has_sent || socket.client.attention.load(Relaxed) != 0) {
            let signals = &mut self.rows[id].signals;
            signals.missed_rings = signals.missed_rings.saturating_add(1);
            if signals.missed_rings >= MISSED_RINGS {
                self.polled.add(id);
            }
        }
    }

    /// A socket's doorbell has been rung, and so works.
    #[inline]
    pub(super) fn note_ring(&mut self, id: SocketId) {
        if std::mem::take(&mut self.rows[id].signals.missed_rings) >= MISSED_RINGS {
            self.polled.ids.remove(id);
        }
    }

    /// Watches the polled sockets that have work, if it is time to look.
    #[inline]
    pub(super) fn poll_if_due(&mut self, now: Time) {
        if self.polled.deadline().is_some_and(|due| due <= now) {
            self.poll(now);
        }
    }

    #[cold]
    fn poll(&mut self, now: Time) {
        self.polled.due = now + PERIOD;
        for _ in 0..self.polled.ids.len() {
            let Some(id) = self.polled.ids.pop() else { break };
            self.polled.ids.add(id);
            if self.has_work(id) {
                self.watch(id, now);
            }
        }
        if self.polled.warn_at <= now
            && std::mem::take(&mut self.polled.unreported)
            && let Some(problem) = self.problem()
        {
            self.polled.warn_at = now + WARNING_PERIOD;
            tracing::warn!("{problem}");
        }
    }

    /// What an operator should know about the sockets, in a sentence.
    pub(crate) fn problem(&self) -> Option<String> {
        let (pid, count) = (self.rows[self.polled.ids.iter().next()?].pid(), self.polled.ids.len());
        Some(format!(
            "{count} of the sockets cannot wake rdsd, one of process {pid} among them, and are polled \
             every {PERIOD:?}. Either rdsd has restarted in another network namespace, and the \
             applications should open new sockets, or their sandbox forbids sending to abstract \
             Unix sockets"
        ))
    }
}
