//! Holding a socket's records back while an operation that came before them is being carried out.
//!
//! Written data must be in place when its message arrives, and later messages must not pass that
//! one. They all go into the receive ring at once, but the head that the application sees stops at
//! the first **gate**, until a service's thread has given its verdict.
//!
//! ```text
//! tail        gate                  gate        true head
//!  | readable  | the job's message | ... |  ...  |
//! ```

use std::collections::VecDeque;

use rds_ipc::shm::Head;

/// A place in a receive ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) head: Head,
    /// The payload bytes ever delivered before it.
    pub(crate) delivered: u64,
}

/// Names a job: its service socket's number, and its serial number there.
pub(crate) type JobName = (u64, u64);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gate {
    pub(crate) job: JobName,
    pub(crate) at: Mark,
    /// What the job takes in its service's ring, which counts against this socket's port.
    pub(crate) bytes: usize,
}

/// Holds everything back from the start of a take-over until the real gates have been found.
pub(super) const PLACEHOLDER: JobName = (0, 0);

/// In the order of the ring.
#[derive(Debug, Default)]
pub(crate) struct Gates {
    queue: VecDeque<Gate>,
    bytes: usize,
}

impl Gates {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline(always)]
    pub(super) fn first(&self) -> Option<Mark> {
        self.queue.front().map(|gate| gate.at)
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn add(&mut self, gate: Gate) {
        // Only a take-over adds them out of order.
        let is_later = |other: &&Gate| (other.at.head.queued(gate.at.head.position()) as i32) > 0;
        let place = self.queue.len() - self.queue.iter().rev().take_while(is_later).count();
        self.queue.insert(place, gate);
        self.bytes += gate.bytes;
    }

    pub(super) fn remove(&mut self, job: JobName) -> Option<Gate> {
        let gate = self.queue.remove(self.queue.iter().position(|gate| gate.job == job)?)?;
        self.bytes -= gate.bytes;
        Some(gate)
    }
}
