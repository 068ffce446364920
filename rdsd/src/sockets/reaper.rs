//! When to look whether a socket has been closed, and whether a closed one can be removed.
//!
//! The daemon is not told of an application's last `close`. It has to probe the descriptor, which
//! it does soon after any hint that a close is coming.

use std::collections::BTreeSet;
use std::time::Duration;

use rds_proto::Time;

use crate::clock::OneShot;
use crate::table::{SocketId, Worklist};

/// A close follows its hint at once, unless the process is preempted in between.
const FIRST_PROBE: Duration = Duration::from_millis(1);
const SECOND_PROBE: Duration = Duration::from_millis(50);
/// Closed sockets whose last message has been acknowledged are removed within this time.
const REMOVAL_DELAY: Duration = Duration::from_millis(50);

/// A look at whether a socket is still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Probe {
    due: Time,
    pub(crate) socket: SocketId,
    is_last: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Reaper {
    probes: BTreeSet<Probe>,
    /// The sockets that have a probe.
    expected: BTreeSet<SocketId>,
    /// Closed sockets that have not been removed yet.
    pub(crate) lingering: Worklist<SocketId>,
    /// When to look at those ahead of the next sweep.
    pub(crate) removal: OneShot,
}

impl Reaper {
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Time> {
        [self.probes.first().map(|probe| probe.due), self.removal.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn expect_close(&mut self, socket: SocketId, now: Time) {
        if self.expected.insert(socket) {
            self.probes.insert(Probe { due: now + FIRST_PROBE, socket, is_last: false });
        }
    }

    /// A probe that is due. Pass it to [`Self::finish_probe`].
    pub(crate) fn next_probe(&mut self, now: Time) -> Option<Probe> {
        self.probes.first().filter(|probe| probe.due <= now)?;
        self.probes.pop_first()
    }

    pub(crate) fn finish_probe(&mut self, probe: Probe, still_open: bool, now: Time) {
        if still_open && !probe.is_last {
            self.probes.insert(Probe { due: now + SECOND_PROBE, is_last: true, ..probe });
        } else {
            self.expected.remove(&probe.socket);
        }
    }

    /// Some lingering socket may be ready for removal.
    pub(crate) fn look_soon(&mut self, now: Time) {
        self.removal.start(now + REMOVAL_DELAY);
    }
}
