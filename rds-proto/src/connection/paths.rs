//! Bringing a kernel down to one TCP path, when it is not known which link is which path.
//!
//! A kernel that knew another kernel at this address still counts on eight paths, each with its own
//! queue and sequences. Told at once that there is one, it would never send what waits on the other
//! seven. So a kernel that has not probed is offered no path count at first, which a new kernel
//! takes to mean one. If more paths show up, they are read for a while, then told, and then all
//! closed once all that was written is acknowledged. Only path 0 comes back.
//!
//! A kernel that numbers its paths comes through here only if it has the lower address, and only
//! until its count is known: see [`super::numbered_paths`].

use std::time::Duration;

use super::timers::Timer;
use super::{Action, Connection, HELLO_SEQUENCE, Role};
use crate::wire::{Extensions, Header, MAX_PATHS, PING_PORT, PROBE_PORT};
use crate::{DropReason, Time, TransportKind};

/// How long another path may take to show up. Linux redials each within a second.
const PATH_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the other paths get to empty, once new messages take path 0.
const PATH_DRAIN: Duration = Duration::from_secs(1);
/// How often to look whether a ping has acknowledged everything written.
const RECHECK: Duration = Duration::from_millis(10);

/// What is known of a kernel's paths. Each step but the first two ends at [`Timer::Paths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Paths {
    /// There is one, or the peer is not a kernel over TCP.
    One,
    /// No other showed up.
    Assumed,
    /// Others may still show up.
    Unsure,
    /// There may be others to dial, once it is known that the kernel refuses those it lacks.
    Suspected,
    /// There are others.
    Many,
    /// There are others, and the kernel is being told that there is one.
    Offered,
    /// Waiting for a ping to acknowledge everything written, to close them all.
    Closing,
}

impl Paths {
    /// Whether a link may be any of several paths, so that its sequences are unknown.
    pub(super) fn are_mixed(self) -> bool {
        matches!(self, Self::Many | Self::Offered | Self::Closing)
    }

    /// Whether a second link from the lower address is another path rather than a replacement.
    pub(super) fn may_be_many(self) -> bool {
        !matches!(self, Self::One | Self::Assumed)
    }
}

impl Connection {
    /// Gives a probe, or an answer to one, the extensions that tell a kernel of the paths.
    pub(super) fn offering_paths(&self, header: Header) -> Header {
        let merging = matches!(self.paths, Paths::Offered | Paths::Closing)
            || self.session.as_ref().is_some_and(|session| session.merging);
        let paths = match self.features.kernel_paths {
            // Only path 0 gives a count, or an old one could overtake a newer one.
            _ if self.transport != TransportKind::Tcp || self.is_branch() => None,
            _ if merging => Some(1),
            0 => self.durable.single_path.then_some(1),
            // A greeting may reach another kernel, which would mix the paths up.
            _ if header.sequence == HELLO_SEQUENCE => None,
            count => Some(count.into()),
        };
        let extensions = Extensions { paths, ..Extensions::default() }.encode();
        let mut header = Header { extensions, ..header };
        // Other kernels would log that they do not know it.
        if self.features.numbers_paths {
            header.set_numbers_paths();
        }
        header
    }

    /// The offer in an unsolicited answer to a probe, which a kernel reads even with pings off.
    pub(super) fn unasked_offer(&mut self, now: Time) -> Header {
        let sequence = self.own_sequence();
        self.session.iter_mut().for_each(|session| session.barrier.note_offer(sequence));
        self.schedule_measure(now);
        let answer = Header { sequence: sequence.into(), ..Header::new(PING_PORT, PROBE_PORT, 0) };
        self.offering_paths(answer)
    }

    /// A link has come up: starts to wait for other paths, if the peer may have some.
    pub(super) fn watch_paths(&mut self, now: Time) {
        self.paths = Paths::One;
        let known = self.durable.single_path || self.features.kernel_paths > 0 || self.path > 0;
        if self.is_kernel_over_tcp() && !known {
            self.step(Paths::Unsure, now + PATH_TIMEOUT);
            let is_path = |role, expected: Option<_>| role == Role::Extra && expected.is_some();
            if !self.key.is_lower() && self.links.iter().any(|l| is_path(l.role, l.expected)) {
                self.another_path(now);
            }
        }
    }

    /// The kernel knows no path count, so it can be told one.
    pub(super) fn has_one_path(&mut self) {
        (self.durable.single_path, self.paths) = (true, Paths::One);
    }

    /// The first numbered frame on a link. A kernel that is new to this address counts from 1.
    #[cold]
    pub(super) fn first_sequence(&mut self, header: &Header, now: Time) {
        if self.paths == Paths::Unsure && header.sequence.get() > 1 && !header.is_probe() {
            self.suspect_other_paths(now);
        }
    }

    /// A kernel with the higher address waits to be dialled on each path.
    pub(super) fn suspect_other_paths(&mut self, now: Time) {
        let doubtful = matches!(self.paths, Paths::Unsure | Paths::Assumed);
        if doubtful && self.key.is_lower() && !self.features.numbers_paths {
            match self.numbering_known {
                true => self.dial_probe_links(usize::from(MAX_PATHS) - 1),
                false => self.step(Paths::Suspected, now + PATH_TIMEOUT),
            }
        }
    }

    /// The kernel does not number its paths, and so refuses any link for which it has none.
    pub(super) fn open_suspected_paths(&mut self, now: Time) {
        if self.paths == Paths::Suspected {
            self.step(Paths::Unsure, now + PATH_TIMEOUT);
            self.dial_probe_links(usize::from(MAX_PATHS) - 1);
        }
    }

    /// Dials probe links: links beside the primary one, which are only ever read.
    pub(super) fn dial_probe_links(&mut self, count: usize) {
        let probing = self.links.iter().any(|link| link.is_probe_link());
        if self.session.is_some() && !probing && !self.actions.contains(&Action::Dial) {
            self.actions.extend(std::iter::repeat_n(Action::Dial, count));
        }
    }

    /// A link beside the primary one has shown itself to be a path.
    pub(super) fn another_path(&mut self, now: Time) {
        if !matches!(self.paths, Paths::Offered | Paths::Closing) {
            self.durable.single_path = false;
            self.step(Paths::Many, now + PATH_TIMEOUT);
        }
    }

    /// The primary link has gone.
    pub(super) fn leave_paths(&mut self, now: Time) {
        self.timers.stop(Timer::Paths);
        self.actions.retain(|action| *action != Action::Dial);
        if self.paths.are_mixed() {
            // The next link may be another path, with other counts in both directions.
            (self.durable.synchronised, self.durable.next_rx) = (false, 0);
        }
        // A probe link may occupy the kernel's path that the next link needs.
        for link in self.links.clone().into_iter().filter(|link| link.is_probe_link()) {
            self.retire(link.id, true, now);
        }
    }

    pub(super) fn advance_paths(&mut self, now: Time) {
        let all_acknowledged = self.acknowledged + 1 >= self.transmitted;
        let Some(session) = &mut self.session else { return };
        match self.paths {
            Paths::One | Paths::Assumed => {}
            Paths::Unsure => {
                // Otherwise the next ping carries the offer.
                session.owe_pong |= self.answers_pings != Some(true);
                (self.durable.single_path, self.paths) = (true, Paths::Assumed);
                self.settle_path_count();
            }
            // One that numbers its paths would have probed on this link.
            Paths::Suspected if self.answers_pings == Some(false) => self.open_suspected_paths(now),
            Paths::Suspected => {
                session.owe_ping = true;
                self.step(Paths::Suspected, now + PATH_TIMEOUT);
            }
            Paths::Many => {
                session.owe_pong = true;
                self.step(Paths::Offered, now + PATH_DRAIN);
            }
            Paths::Offered if session.owe_pong || self.paused => {
                self.step(Paths::Offered, now + PATH_DRAIN)
            }
            Paths::Closing if all_acknowledged => {
                let detail = "the kernel's paths are now one";
                self.reset(DropReason::Reconfigured.with(detail), now);
                self.has_one_path();
            }
            Paths::Offered | Paths::Closing => {
                session.owe_ping |= !session.writes_held;
                self.step(Paths::Closing, now + RECHECK);
            }
        }
    }

    fn step(&mut self, paths: Paths, until: Time) {
        self.paths = paths;
        self.timers.set(Timer::Paths, until);
    }
}
