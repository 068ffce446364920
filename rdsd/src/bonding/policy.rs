//! Where a group's addresses belong. No I/O and no clock: what is seen goes in, moves come out.
//!
//! Each decision follows from where an address is now, not from what was done before. That is
//! all the recovery that a crash in mid-move needs.

use std::time::{Duration, Instant};

/// How long an address that someone took off a working port is left off. They may be moving it.
pub(super) const GRACE: Duration = Duration::from_secs(1);

/// What works on a port, and so also what an address needs of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    Down,
    Link,
    Rdma,
}

/// Why an address changes place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// This port failed.
    Failover { from: usize },
    /// It can leave this port, because its home has stayed up.
    Failback { from: usize },
    /// It is on no port.
    Missing,
    /// It is on several.
    Doubled,
}

/// Put the address on this port, and on no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Move {
    pub to: usize,
    pub cause: Cause,
}

#[derive(Clone, Copy, Default)]
struct Port {
    link_since: Option<Instant>,
    rdma_since: Option<Instant>,
}

struct Address {
    home: usize,
    needs: Health,
    /// Where it was last seen.
    place: Option<usize>,
    missing_since: Option<Instant>,
}

/// Call [`observe`](Self::observe) for every port, then [`decide`](Self::decide) for every address.
pub(super) struct Policy {
    pub hold_down: Duration,
    ports: Vec<Port>,
    addresses: Vec<Address>,
}

impl Policy {
    /// `addresses` gives each one's home port and what it needs.
    pub fn new(
        hold_down: Duration,
        ports: usize,
        addresses: impl Iterator<Item = (usize, Health)>,
    ) -> Self {
        let address = |(home, needs)| Address { home, needs, place: None, missing_since: None };
        Self {
            hold_down,
            ports: vec![Port::default(); ports],
            addresses: addresses.map(address).collect(),
        }
    }

    pub fn observe(&mut self, port: usize, health: Health, now: Instant) {
        let Port { link_since, rdma_since } = &mut self.ports[port];
        *link_since = (health >= Health::Link).then(|| link_since.unwrap_or(now));
        *rdma_since = (health >= Health::Rdma).then(|| rdma_since.unwrap_or(now));
    }

    /// Since when `port` has been fit for `address`.
    pub fn fit_since(&self, address: usize, port: usize) -> Option<Instant> {
        match self.addresses[address].needs {
            Health::Rdma => self.ports[port].rdma_since,
            _ => self.ports[port].link_since,
        }
    }

    /// When an address that is away may go home, unless its home fails again.
    pub fn failback_at(&self, address: usize) -> Option<Instant> {
        let Address { home, place, .. } = self.addresses[address];
        let since =
            self.fit_since(address, home).filter(|_| place.is_some_and(|port| port != home))?;
        Some(since + self.hold_down)
    }

    /// `holders` are the group's ports that have the address.
    pub fn decide(&mut self, address: usize, holders: &[usize], now: Instant) -> Option<Move> {
        let Address { home, place, missing_since, .. } = self.addresses[address];
        let fit = |port| self.fit_since(address, port).is_some();
        let holder = holders
            .iter()
            .copied()
            .min_by_key(|&port| (!fit(port), Some(port) != place, port != home));
        let state = &mut self.addresses[address];
        state.place = holder.or(place);
        state.missing_since = holder.is_none().then(|| missing_since.unwrap_or(now));

        let (to, cause) = match holder.or(place) {
            None => (self.refuge(address, now)?, Cause::Missing),
            Some(from) if self.fit_since(address, from).is_none() => {
                match self.refuge(address, now) {
                    Some(to) => (to, Cause::Failover { from }),
                    None if holders.len() > 1 => (from, Cause::Doubled),
                    None => return None,
                }
            }
            Some(last) if holder.is_none() => {
                missing_since.filter(|&since| now >= since + GRACE)?;
                (last, Cause::Missing)
            }
            Some(from) if self.failback_at(address).is_some_and(|at| now >= at) => {
                (home, Cause::Failback { from })
            }
            Some(port) if holders.len() > 1 => (port, Cause::Doubled),
            Some(_) => return None,
        };
        Some(Move { to, cause })
    }

    /// Records a move that was made.
    pub fn moved(&mut self, address: usize, to: usize) {
        self.addresses[address].place = Some(to);
    }

    /// The best fit port: one that has stayed up, then the home, then the least loaded.
    fn refuge(&self, address: usize, now: Instant) -> Option<usize> {
        let Address { home, place, .. } = self.addresses[address];
        let rank = |port| {
            let shaky = place.is_some() && now < self.fit_since(address, port)? + self.hold_down;
            let load = self.addresses.iter().filter(|other| other.place == Some(port)).count();
            Some((shaky, port != home, load, port))
        };
        let fit = (0..self.ports.len()).filter(|&port| self.fit_since(address, port).is_some());
        fit.filter_map(rank).min().map(|(.., port)| port)
    }
}

#[cfg(test)]
mod tests;
