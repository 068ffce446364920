//! Bringing a kernel down to one TCP path.
//!
//! A kernel that knew another kernel at this address still counts on eight paths, each with its own
//! queue and sequences. Told at once that there is one, it would never send what waits on the other
//! seven. So a kernel that has not probed is offered no path count at first, which a new kernel
//! takes to mean one. If more paths show up, they are read for a while, then told, and then all
//! closed once all that was written is acknowledged. Only path 0 comes back.

use std::time::Duration;

use super::timers::Timer;
use super::{Action, Connection, Role};
use crate::wire::{Extensions, Header, PING_PORT, PROBE_PORT};
use crate::{DropReason, Time, TransportKind};

const KERNEL_PATHS: usize = 8;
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
    /// Linux numbers paths by their arrival and mixes them up, so it is offered one.
    pub(super) fn path_offer(&self) -> Extensions {
        let told =
            self.durable.single_path || matches!(self.paths, Paths::Offered | Paths::Closing);
        let paths = (self.transport == TransportKind::Tcp && told).then_some(1);
        Extensions { paths, ..Extensions::default() }
    }

    /// The offer in an unsolicited answer to a probe, which a kernel reads even with pings off.
    pub(super) fn unasked_offer(&mut self) -> Header {
        let (sequence, extensions) = (self.own_sequence().into(), self.path_offer().encode());
        Header { sequence, extensions, ..Header::new(PING_PORT, PROBE_PORT, 0) }
    }

    /// A link has come up: starts to wait for other paths, if the peer may have some.
    pub(super) fn watch_paths(&mut self, now: Time) {
        self.paths = Paths::One;
        if self.is_kernel_over_tcp() && !self.durable.single_path {
            self.step(Paths::Unsure, now + PATH_TIMEOUT);
            let is_path = |role, expected: Option<_>| role == Role::Extra && expected.is_some();
            if !self.key.is_lower() && self.links.iter().any(|l| is_path(l.role, l.expected)) {
                self.another_path(now);
            }
        }
    }

    /// The kernel has sent a probe. It does so only while it knows no path count, so it can be told
    /// one.
    pub(super) fn probed(&mut self) {
        (self.durable.single_path, self.paths) = (true, Paths::One);
    }

    /// The first numbered frame on a link. A kernel that is new to this address counts from 1.
    #[cold]
    pub(super) fn first_sequence(&mut self, header: &Header) {
        let is_probe = header.source == PROBE_PORT && header.destination == PING_PORT;
        if self.paths == Paths::Unsure && header.sequence.get() > 1 && !is_probe {
            self.open_other_paths();
        }
    }

    /// A kernel with the higher address waits to be dialled on each path, and refuses any that
    /// it does not have.
    pub(super) fn open_other_paths(&mut self) {
        if self.key.is_lower() && matches!(self.paths, Paths::Unsure | Paths::Assumed) {
            self.dial_probe_links(KERNEL_PATHS - 1);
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
                (self.durable.single_path, self.paths) = (true, Paths::One);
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
