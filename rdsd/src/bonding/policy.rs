//! Where a group's addresses belong. No I/O and no clock: what is seen goes in, moves come out.
//!
//! Each decision follows from where an address is now, not from what was done before. That is
//! all the recovery that a crash in mid-move needs.

use std::time::{Duration, Instant};

/// The wait before restoring an address that something else removed, in case it is being moved.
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
    Duplicated,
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

    /// Since when `port` has had all that `address` needs.
    pub fn healthy_since(&self, address: usize, port: usize) -> Option<Instant> {
        match self.addresses[address].needs {
            Health::Rdma => self.ports[port].rdma_since,
            _ => self.ports[port].link_since,
        }
    }

    /// When an address that is away may go home, unless its home fails again.
    pub fn failback_at(&self, address: usize) -> Option<Instant> {
        let Address { home, place, .. } = self.addresses[address];
        let since =
            self.healthy_since(address, home).filter(|_| place.is_some_and(|port| port != home))?;
        Some(since + self.hold_down)
    }

    /// `holders` are the group's ports that have the address.
    pub fn decide(&mut self, address: usize, holders: &[usize], now: Instant) -> Option<Move> {
        let Address { home, place, missing_since, .. } = self.addresses[address];
        let healthy = |port| self.healthy_since(address, port).is_some();
        let holder = holders
            .iter()
            .copied()
            .min_by_key(|&port| (!healthy(port), Some(port) != place, port != home));
        let state = &mut self.addresses[address];
        state.place = holder.or(place);
        state.missing_since = holder.is_none().then(|| missing_since.unwrap_or(now));

        let (to, cause) = match holder.or(place) {
            None => (self.best_port(address, now)?, Cause::Missing),
            Some(from) if self.healthy_since(address, from).is_none() => {
                match self.best_port(address, now) {
                    Some(to) => (to, Cause::Failover { from }),
                    None if holders.len() > 1 => (from, Cause::Duplicated),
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
            Some(port) if holders.len() > 1 => (port, Cause::Duplicated),
            Some(_) => return None,
        };
        Some(Move { to, cause })
    }

    /// Records a move that was made.
    pub fn moved(&mut self, address: usize, to: usize) {
        self.addresses[address].place = Some(to);
    }

    /// Among healthy ports, prefers one past its hold-down, then the home, then the least loaded.
    fn best_port(&self, address: usize, now: Instant) -> Option<usize> {
        let Address { home, place, .. } = self.addresses[address];
        let rank = |port| {
            let in_hold_down =
                place.is_some() && now < self.healthy_since(address, port)? + self.hold_down;
            let load = self.addresses.iter().filter(|other| other.place == Some(port)).count();
            Some((in_hold_down, port != home, load, port))
        };
        let healthy =
            (0..self.ports.len()).filter(|&port| self.healthy_since(address, port).is_some());
        healthy.filter_map(rank).min().map(|(.., port)| port)
    }
}

#[cfg(test)]
mod tests;
