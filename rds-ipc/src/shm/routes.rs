//! The daemon's rules on where messages may go, published so that a client can check a new
//! destination without waiting for the daemon.
//!
//! The rules lie at the end of the congestion table's addresses, two entries to a rule:
//!
//! ```text
//! | an address | SERVED, or the prefix length of an allowed network plus V4 or V6 |
//! ```
//!
//! Clients look for congested ports only in the first `used` addresses, so those that know nothing
//! of the rules never see them. The header has the number of rules and a checksum. A reader ignores
//! rules that do not match it: they are being replaced, or so many addresses were congested at once
//! that their entries were needed.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::address::{self, SharedIp};
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::{CongestionTable, Mapping};

/// In `vet_routes`: every destination is accepted.
const OPEN: u32 = 0;
/// In `vet_routes`: only the daemon knows. A daemon that publishes no rules stores this or
/// [`OPEN`], which also withdraws any rules that an earlier daemon left in the file.
const UNPUBLISHED: u32 = 1;
/// In `vet_routes`: the rules are in the table.
const PUBLISHED: u32 = 2;
/// In `vet_routes`, added to either of those two: few connections are left.
const NEAR_LIMIT: u32 = 4;

const SERVED: u128 = 1 << 8;
const V4: u128 = 2 << 8;
const V6: u128 = 3 << 8;
const PREFIX_LEN: u128 = 0xff;

/// An address as [`address::to_bits`] gives it, and what the rule says of it.
type Rule = [u128; 2];

/// What decides whether the daemon accepts a destination.
#[derive(Clone, Copy, Debug)]
pub struct Routes<'a> {
    served: &'a [IpAddr],
    allowed: &'a [IpNet],
    near_connection_limit: bool,
}

impl<'a> Routes<'a> {
    /// The daemon sends from a `served` address to another, or to an `allowed` network. With none
    /// served, it sends only within loopback. While it is `near_connection_limit`, clients ask it
    /// about every new destination.
    pub fn new(served: &'a [IpAddr], allowed: &'a [IpNet], near_connection_limit: bool) -> Self {
        Self { served, allowed, near_connection_limit }
    }

    /// Daemon: makes the routes known to clients. If there is no room for the rules, a client that
    /// may not wait accepts every destination, and leaves the decision to the daemon.
    pub fn publish(self, table: &Mapping<CongestionTable>) {
        let state = if self.is_open() {
            OPEN
        } else if self.write_rules(table) {
            PUBLISHED
        } else {
            UNPUBLISHED
        };
        let near_limit = if self.near_connection_limit { NEAR_LIMIT } else { 0 };
        table.vet_routes.store(state | near_limit, Release);
    }

    fn is_open(self) -> bool {
        let allows_all =
            |v4| self.allowed.iter().any(|net| net.prefix_len() == 0 && net.addr().is_ipv4() == v4);
        !self.served.is_empty()
            && allows_all(true)
            && allows_all(false)
            && !self.near_connection_limit
    }

    fn rules(self) -> impl Iterator<Item = Rule> {
        let served = self.served.iter().map(|&served| [address::to_bits(served), SERVED]);
        // A daemon that serves only loopback has no use for the networks, and is spared their page.
        let allowed = self.allowed.iter().filter(move |_| !self.served.is_empty()).map(|net| {
            let family = if net.addr().is_ipv4() { V4 } else { V6 };
            [address::to_bits(net.addr()), family | u128::from(net.prefix_len())]
        });
        served.chain(allowed)
    }

    fn write_rules(self, table: &Mapping<CongestionTable>) -> bool {
        let count = self.rules().count() as u64;
        let Some(entries) = entries(table, count) else { return false };
        // Every new connection publishes again, and seldom changes the rules.
        let unchanged = table.route_rules.load(Relaxed) == count
            && has_rules(table)
            && entries.iter().map(load).eq(self.rules());
        if unchanged {
            return true;
        }
        if let Some(first) = entries.first() {
            let start = table.offset_of(first);
            if !table.populate(start..start + size_of_val(entries)) {
                return false;
            }
        }
        for (entry, rule) in entries.iter().zip(self.rules()) {
            entry[0].set_bits(rule[0]);
            entry[1].set_bits(rule[1]);
        }
        table.route_checksum.store(self.rules().fold(0, add_to_checksum), Relaxed);
        table.route_rules.store(count, Release);
        true
    }
}

fn has_rules(table: &CongestionTable) -> bool {
    table.vet_routes.load(Acquire) & !NEAR_LIMIT == PUBLISHED
}

/// Client: whether the daemon has so few connections left that it should be asked for one.
pub(super) fn is_near_connection_limit(table: &CongestionTable) -> bool {
    table.vet_routes.load(Relaxed) & NEAR_LIMIT != 0
}

/// Where `count` rules go, unless congested addresses reach that far.
fn entries(table: &CongestionTable, count: u64) -> Option<&[[SharedIp; 2]]> {
    let unused = table.addresses.get(table.used.load(Relaxed) as usize..)?;
    let (_, pairs) = unused.as_rchunks();
    pairs.get(pairs.len().checked_sub(count.try_into().ok()?)?..)
}

fn load(entry: &[SharedIp; 2]) -> Rule {
    entry.each_ref().map(SharedIp::bits)
}

/// Part of the layout, so not a library's hash, whose values may change between versions.
fn add_to_checksum(checksum: u64, [address, kind]: Rule) -> u64 {
    let mix =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    [address, kind]
        .into_iter()
        .flat_map(|bits| [bits as u64, (bits >> 64) as u64])
        .fold(checksum, mix)
}

/// The network of a rule that allows one.
fn network([bits, kind]: Rule) -> Option<IpNet> {
    let address = Ipv6Addr::from(bits.to_ne_bytes());
    let address = match kind & !PREFIX_LEN {
        V4 => address.to_ipv4_mapped()?.into(),
        V6 => address.into(),
        _ => return None,
    };
    IpNet::new(address, (kind & PREFIX_LEN) as u8).ok()
}

/// Client: whether the daemon would send from `local` to `remote`, if the table says. It neither
/// waits nor allocates.
pub(super) fn reaches(table: &CongestionTable, local: IpAddr, remote: IpAddr) -> Option<bool> {
    if !has_rules(table) {
        return None;
    }
    let entries = entries(table, table.route_rules.load(Acquire))?;
    let (mut checksum, mut from_served, mut to_allowed) = (0, false, false);
    // Each rule is loaded once, so that the checksum covers the values that decide.
    for rule in entries.iter().map(load) {
        checksum = add_to_checksum(checksum, rule);
        from_served |= rule == [address::to_bits(local), SERVED];
        to_allowed |= rule == [address::to_bits(remote), SERVED]
            || network(rule).is_some_and(|network| network.contains(&remote));
    }
    let reaches = match entries {
        [] => local.is_loopback() && remote.is_loopback(),
        _ => from_served && to_allowed,
    };
    (checksum == table.route_checksum.load(Relaxed)).then_some(reaches)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::super::Access;
    use super::*;

    fn table() -> Mapping<CongestionTable> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(std::mem::offset_of!(CongestionTable, maps) as u64).unwrap();
        Mapping::new(file.as_fd(), Access::Write).unwrap()
    }

    fn publish(table: &Mapping<CongestionTable>, served: &[&str], allowed: &[&str]) {
        let served: Vec<_> = served.iter().map(|text| text.parse().unwrap()).collect();
        let allowed: Vec<_> = allowed.iter().map(|text| text.parse().unwrap()).collect();
        Routes::new(&served, &allowed, false).publish(table);
    }

    fn check(table: &CongestionTable, local: &str, remote: &str) -> Option<bool> {
        reaches(table, local.parse().unwrap(), remote.parse().unwrap())
    }

    #[test]
    fn a_served_address_reaches_the_others_and_the_allowed_networks() {
        let table = table();
        publish(&table, &["10.0.0.1", "10.9.0.1", "fd00::1"], &["10.1.0.0/16", "fd01::/64"]);
        for (local, remote, reached) in [
            ("10.0.0.1", "10.9.0.1", true),
            ("10.0.0.1", "10.1.255.255", true),
            ("10.0.0.1", "10.2.0.0", false),
            ("10.0.0.1", "127.0.0.1", false),
            ("10.1.0.1", "10.1.0.2", false),
            ("fd00::1", "fd01::ffff", true),
            ("fd00::1", "fd01:0:0:1::", false),
        ] {
            assert_eq!(check(&table, local, remote), Some(reached), "{local} to {remote}");
        }
    }

    #[test]
    fn an_ipv6_network_allows_no_ipv4_address() {
        let table = table();
        publish(&table, &["10.0.0.1"], &["::/0", "::ffff:0:0/96"]);
        assert_eq!(check(&table, "10.0.0.1", "10.0.0.2"), Some(false));
    }

    #[test]
    fn with_nothing_served_only_loopback_is_reached() {
        let table = table();
        publish(&table, &["10.0.0.1"], &[]);
        publish(&table, &[], &["0.0.0.0/0", "::/0"]);
        assert_eq!(check(&table, "127.0.0.1", "127.1.2.3"), Some(true));
        assert_eq!(check(&table, "127.0.0.1", "10.0.0.2"), Some(false));
        assert_eq!(check(&table, "10.0.0.1", "127.0.0.1"), Some(false));
    }

    #[test]
    fn clients_check_nothing_while_every_destination_is_accepted() {
        let (table, served) = (table(), [[10, 0, 0, 1].into()]);
        let everyone = ["0.0.0.0/0", "::/0"].map(|text| text.parse().unwrap());
        for near_connection_limit in [true, false] {
            Routes::new(&served, &everyone, near_connection_limit).publish(&table);
            assert_eq!(table.vet_routes.load(Relaxed) != 0, near_connection_limit);
            assert_eq!(is_near_connection_limit(&table), near_connection_limit);
            assert_eq!(
                check(&table, "10.0.0.1", "10.0.0.2"),
                near_connection_limit.then_some(true)
            );
        }
    }

    #[test]
    fn a_daemon_that_publishes_no_rules_withdraws_the_old_ones() {
        let table = table();
        publish(&table, &["10.0.0.1"], &[]);
        table.vet_routes.store(true.into(), Relaxed);
        assert_eq!(check(&table, "10.0.0.1", "10.0.0.2"), None);
    }

    #[test]
    fn congested_addresses_take_precedence_and_leave_no_wrong_answer() {
        let table = table();
        let publish = || publish(&table, &["10.0.0.1"], &["10.1.0.0/16"]);
        publish();
        let (entry, congested) = (CongestionTable::ENTRIES - 4, [10, 0, 0, 7].into());
        table.addresses[entry].set(congested);
        table.used.store(entry as u32 + 1, Relaxed);
        assert_eq!(check(&table, "10.0.0.1", "10.1.0.1"), None);

        table.used.store(0, Relaxed);
        assert_eq!(check(&table, "10.0.0.1", "10.1.0.1"), None);

        table.used.store(entry as u32 + 1, Relaxed);
        publish();
        assert_eq!(table.addresses[entry].get(), congested);
        assert_eq!(table.vet_routes.load(Relaxed), UNPUBLISHED);

        table.used.store(0, Relaxed);
        publish();
        assert_eq!(check(&table, "10.0.0.1", "10.1.0.1"), Some(true));
    }
}
