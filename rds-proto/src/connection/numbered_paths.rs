//! Kernels that number their TCP paths by source port, as Linux 7 and Oracle's do.
//!
//! Such a kernel takes its count of paths from the last probe or answer that had one. A link for
//! which it has no free path is not refused: it is parked, and the kernel accepts nobody else
//! meanwhile. So a path is dialled only once the kernel is known to have taken the count.
//!
//! Its sockets change paths as soon as the count does, and it keeps them in order only on the way
//! up from one path. Any other change therefore goes through one path, by a **merge**. The driver
//! leads that, as it concerns every path.

use super::{Connection, Paths, Peer};
use crate::transport::LinkId;
use crate::wire::{Extensions, Header, MAX_PATHS, PROBE_PORT};
use crate::{DropReason, Failure, Time, TransportKind};

/// A sender that is blocked has chosen its path already, and adds its message only once the path
/// has room. That can be after the first answer, but hardly after the second.
const ROUNDS: u8 = 2;

/// Probes in a row. Once they are answered, the kernel has taken their count of paths, and all that
/// it had queued on this path has been read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Barrier {
    rounds_left: u8,
    /// Earlier frames do not count.
    first: u64,
    /// The unsolicited answer that stands in for them, when the kernel's pings are off.
    offer: Option<u64>,
}

impl Barrier {
    pub(super) fn note_offer(&mut self, sequence: u64) {
        self.offer.get_or_insert(sequence);
    }
}

impl Connection {
    /// The number to put in the source port of its next link, if a kernel may be there to read it.
    pub fn path_to_dial(&self) -> Option<u8> {
        let lasting = self.may_meet_tcp_kernel() && self.key.is_lower();
        (lasting && self.durable.peer != Peer::Rdsd).then_some(self.path)
    }

    /// Whether anything has happened since the last call that the driver's care of the other paths
    /// depends on.
    pub fn take_path_news(&mut self) -> bool {
        std::mem::take(&mut self.path_news)
    }

    /// Whether [`Self::take_path_news`] would say so.
    #[inline]
    pub fn has_path_news(&self) -> bool {
        self.path_news
    }

    /// Makes [`Self::take_path_news`] say so.
    pub fn note_path_news(&mut self) {
        self.path_news = true;
    }

    /// Asked of the base: whether a kernel has several paths, but not as many as are wanted.
    pub fn has_wrong_path_count(&self) -> bool {
        ![0, self.paths_for_kernel()].contains(&self.features.kernel_paths)
    }

    /// Whether its link must not be read for now, because a kernel's messages on it may be newer
    /// than some on another path.
    #[inline]
    pub fn holds_input(&self) -> bool {
        self.holds_input
    }

    /// Starts or ends that. It also ends with the link.
    pub fn set_holds_input(&mut self, holds: bool) {
        self.holds_input = holds;
    }

    /// Starts a barrier on its link: see [`Self::has_passed_barrier`].
    pub fn start_barrier(&mut self) {
        let Some(session) = &mut self.session else { return };
        session.barrier = Barrier { rounds_left: ROUNDS, first: self.durable.next_tx, offer: None };
        session.owe_ping = true;
        session.owe_pong |= self.answers_pings == Some(false);
    }

    /// Whether it is up, and the kernel has taken all that was written before the last barrier, and
    /// sent all that it had queued by then. With its pings off, only the first is known.
    pub fn has_passed_barrier(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.barrier.rounds_left == 0)
    }

    /// Has the base offer one path. It [holds its input](Self::holds_input) from the moment that
    /// the kernel has taken that.
    pub fn start_merge(&mut self) {
        self.session.iter_mut().for_each(|session| session.merging = true);
        self.start_barrier();
    }

    /// Has the base offer all of the kernel's paths again, and make sure that it has them.
    pub fn confirm_paths(&mut self) {
        self.session.iter_mut().for_each(|session| session.merging = false);
        self.holds_input = false;
        self.start_barrier();
    }

    /// The other paths are closed. The next link offers as many as are wanted.
    pub fn finish_merge(&mut self, why: Failure, now: Time) {
        self.features.kernel_paths = 0;
        self.has_one_path();
        self.reset(why, now);
    }

    /// A kernel spreads its sockets evenly only over a power of two.
    fn paths_for_kernel(&self) -> u8 {
        1 << self.wanted_paths.ilog2()
    }

    /// A link has come up. The kernel may have forgotten its paths.
    pub(super) fn resume_numbered_paths(&mut self) {
        self.path_news = self.transport == TransportKind::Tcp && !self.is_branch();
        if self.path == 0 && self.features.kernel_paths > 0 {
            self.start_barrier();
        }
    }

    /// Offers several paths to a kernel that has been offered none or one, if it should have them.
    pub(super) fn settle_path_count(&mut self) {
        let features = self.features;
        if self.path > 0 || !features.numbers_paths || features.kernel_paths > 0 {
            return;
        }
        let count = match self.durable.single_path {
            _ if self.session.is_none() => return,
            true => self.paths_for_kernel(),
            // It may have messages on paths that it remembers, and never says how many those are.
            false if self.key.is_lower() => MAX_PATHS,
            false => return,
        };
        if count > 1 {
            (self.features.kernel_paths, self.durable.single_path) = (count, false);
            (self.paths, self.path_news) = (Paths::One, true);
            self.start_barrier();
        }
    }

    /// Whether a frame is from a kernel that has started again, whatever its sequence.
    #[cold]
    pub(super) fn is_from_new_kernel(&self, header: &Header) -> bool {
        let differs = |generation| ![0, generation].contains(&self.durable.peer_generation);
        self.is_kernel_over_tcp()
            && Extensions::parse(&header.extensions).generation.is_some_and(differs)
    }

    /// A kernel's probe, or its answer to one.
    pub(super) fn read_kernel_probe(&mut self, link: LinkId, header: &Header, now: Time) {
        if self.is_from_new_kernel(header) {
            self.report_restart(Peer::Kernel, now);
        }
        self.durable.peer_generation =
            Extensions::parse(&header.extensions).generation.unwrap_or(0);
        let numbers = header.numbers_paths();
        if self.path > 0 {
            // It probes only on its path 0.
            if header.is_probe() || !numbers {
                let detail = "the kernel has taken this link for its path 0";
                self.handle_link_failed(link, DropReason::PeerRefused.with(detail), now);
            }
            return;
        }
        self.path_news |= self.features.numbers_paths != numbers;
        (self.features.numbers_paths, self.numbering_known) = (numbers, true);
        if !numbers {
            // Such a kernel probes only while it knows no count. Nor does it know one if it has
            // replaced a kernel that numbered its paths.
            if std::mem::take(&mut self.features.kernel_paths) > 0 || header.is_probe() {
                self.has_one_path();
            }
            return self.open_suspected_paths(now);
        }
        // Its count of paths comes from an exchange on path 0, and this is the first frame there.
        let on_path_0 = header.is_probe() || self.key.is_lower();
        if header.sequence == 1 && on_path_0 && self.features.kernel_paths == 0 {
            self.has_one_path();
        }
        self.settle_path_count();
    }

    /// A ping of the connection's own has been answered.
    pub(super) fn advance_barrier(&mut self, port: u16, sequence: u64) {
        let Some(session) = self.session.as_mut().filter(|s| s.barrier.rounds_left > 0) else {
            return;
        };
        if port == PROBE_PORT && sequence >= session.barrier.first {
            // The kernel queues its answer just before it takes the count.
            self.holds_input |= session.merging && session.barrier.rounds_left == ROUNDS;
            session.barrier.rounds_left -= 1;
            self.path_news = true;
        }
        session.owe_ping |= session.barrier.rounds_left > 0;
    }

    /// The kernel's pings are off, and its TCP has acknowledged the sequence `through`.
    pub(super) fn advance_barrier_unanswered(&mut self, through: u64) {
        let Some(session) = self.session.as_mut().filter(|s| s.barrier.rounds_left > 0) else {
            return;
        };
        session.owe_pong |= session.barrier.offer.is_none();
        if session.barrier.offer.is_some_and(|offer| through >= offer) {
            self.holds_input |= session.merging;
            (session.barrier.rounds_left, self.path_news) = (0, true);
        }
    }
}
