//! The addresses that a configuration comes to, on a host whose own addresses come and go.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rds_proto::TransportKind;

use super::{ExtendedConfig, HostAddresses};

/// Why an address is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// `listen` names it.
    Listed,
    /// The host has it, and a wildcard or its interface covers it.
    Found,
    /// It was found once. The host has lost it, but sockets or messages wait for its return.
    Gone,
}

/// The addresses served, each with its transport.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Served {
    pub(crate) addresses: BTreeMap<IpAddr, (TransportKind, Origin)>,
    /// They change with the host's.
    pub(crate) follows_host: bool,
}

impl Served {
    /// The transport of a local address, if it is served. With nothing configured, loopback is.
    pub(crate) fn transport(&self, address: IpAddr) -> Option<TransportKind> {
        if self.addresses.is_empty() && !self.follows_host {
            return address.is_loopback().then_some(TransportKind::Loop);
        }
        self.addresses.get(&address).map(|&(kind, _)| kind)
    }

    pub(crate) fn origin(&self, address: IpAddr) -> Option<Origin> {
        self.addresses.get(&address).map(|&(_, origin)| origin)
    }

    /// Whether nothing can be dialled from an address until the host has it again.
    pub(crate) fn is_absent(&self, address: IpAddr) -> bool {
        self.follows_host && self.origin(address).is_none_or(|origin| origin == Origin::Gone)
    }

    pub(crate) fn with_origin(&self, wanted: Origin) -> impl Iterator<Item = IpAddr> + '_ {
        let chosen = self.addresses.iter().filter(move |(_, (_, origin))| *origin == wanted);
        chosen.map(|(&address, _)| address)
    }

    /// What would carry messages between two addresses, if `peers.allow` lets it.
    pub(crate) fn carrier(&self, local: IpAddr, remote: IpAddr) -> Option<TransportKind> {
        match (self.transport(local)?, self.transport(remote)) {
            (_, Some(_)) => Some(TransportKind::Loop),
            (TransportKind::Loop, None) => None,
            (kind, None) => Some(kind),
        }
    }
}

impl ExtendedConfig {
    /// Whether what is served depends on the host's addresses.
    pub(crate) fn follows_host(&self) -> bool {
        !self.added.interfaces.listen.is_empty()
            || self.listen.iter().any(|entry| entry.address.is_unspecified())
    }

    /// What it serves on `host`. Of the addresses `in_use`, it keeps those that may come back.
    ///
    /// An address's own entry decides its transport, then its interface's, then a wildcard.
    pub(crate) fn served(
        &self,
        host: &HostAddresses,
        in_use: impl IntoIterator<Item = (IpAddr, Option<TransportKind>)>,
    ) -> Served {
        let mut addresses = BTreeMap::new();
        let mut add =
            |address, kind, origin| _ = addresses.entry(address).or_insert((kind, origin));
        for (address, kind) in self.listeners().filter(|(address, _)| !address.is_unspecified()) {
            add(address, kind, Origin::Listed);
        }
        for (name, kind) in self.interfaces() {
            host.get(name).into_iter().flatten().for_each(|&ip| add(ip, kind, Origin::Found));
        }
        for &address in host.values().flatten().filter(|&&ip| self.has_wildcard_for(ip)) {
            add(address, TransportKind::Tcp, Origin::Found);
        }
        for (address, last) in in_use {
            let by_wildcard = self.has_wildcard_for(address).then_some(TransportKind::Tcp);
            if let Some(likely) = self.interfaces().map(|(_, kind)| kind).next().or(by_wildcard) {
                add(address, last.unwrap_or(likely), Origin::Gone);
            }
        }
        Served { addresses, follows_host: self.follows_host() }
    }

    /// Each configured interface with its transport.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = (&str, TransportKind)> {
        let all = self.added.interfaces.listen.iter();
        all.map(|entry| (entry.name.as_str(), entry.transport.unwrap_or(self.transport)))
    }

    /// `::` covers IPv4 as well, as it does for a TCP server on Linux.
    fn has_wildcard_for(&self, address: IpAddr) -> bool {
        let covers = |any: IpAddr| any.is_unspecified() && (any.is_ipv6() || address.is_ipv4());
        self.listen.iter().any(|entry| covers(entry.address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `assignments` serve on one host, while 10.9.0.1 and fd09::1 are in use.
    fn served(assignments: &[&str]) -> String {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let host = [("eth0", &["10.0.0.1", "fd00::1"][..]), ("ib0", &["10.1.0.1", "10.1.0.2"])];
        let host = host.map(|(name, ips)| (name.into(), ips.iter().map(|it| ip(it)).collect()));
        let mut config = ExtendedConfig::default();
        assignments.iter().for_each(|assignment| config.assign(assignment).unwrap());
        let served = config.served(&host.into(), [(ip("10.9.0.1"), None), (ip("fd09::1"), None)]);
        let each = served.addresses.iter().map(|(ip, (kind, why))| format!("{ip} {kind} {why:?}"));
        each.collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn the_most_exact_entry_decides_and_only_what_may_return_is_kept() {
        assert_eq!(served(&["listen=10.0.0.1"]), "10.0.0.1 tcp Listed");
        assert_eq!(
            served(&["listen=0.0.0.0"]),
            "10.0.0.1 tcp Found, 10.1.0.1 tcp Found, 10.1.0.2 tcp Found, 10.9.0.1 tcp Gone"
        );
        assert_eq!(
            served(&["listen=::,10.1.0.2", "interfaces.listen={ name = 'ib0', transport = 'ib' }"]),
            "10.0.0.1 tcp Found, 10.1.0.1 ib Found, 10.1.0.2 tcp Listed, 10.9.0.1 ib Gone, \
             fd00::1 tcp Found, fd09::1 ib Gone"
        );
    }
}
