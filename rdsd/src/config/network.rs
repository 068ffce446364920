//! Settings that are addresses: what to serve, and whom.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use rds_proto::TransportKind;
use toml::{Table, Value};

use super::kinds::Kind;
use super::table::normalise;
use super::{Config, Error, Peers};

/// A local address to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen {
    /// A unicast address. An IPv4-mapped one has been turned into IPv4.
    pub address: IpAddr,
    /// `None` stands for [`Config::transport`].
    pub transport: Option<TransportKind>,
}

impl Config {
    /// Each configured address with its transport.
    pub fn listeners(&self) -> impl Iterator<Item = (IpAddr, TransportKind)> + '_ {
        self.listen.iter().map(|entry| (entry.address, entry.transport.unwrap_or(self.transport)))
    }

    pub(super) fn check_listeners(&self) -> Result<(), Error> {
        let mut seen = HashSet::new();
        match self.listen.iter().find(|entry| !seen.insert(entry.address)) {
            Some(Listen { address, .. }) => {
                Err(Error::refused(self, "listen", format!("{address} is listed twice")))
            }
            None => Ok(()),
        }
    }
}

impl Peers {
    /// Whether rdsd may talk to `peer`.
    pub fn allows(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.allow.iter().any(|network| network.contains(&peer))
    }
}

pub(super) fn every_network() -> Vec<IpNet> {
    vec![Ipv4Net::default().into(), Ipv6Net::default().into()]
}

/// A transport that can be chosen.
pub(super) struct Transport;

impl Kind<TransportKind> for Transport {
    fn accepts(&self) -> String {
        "one of tcp, ib, iwarp".to_owned()
    }

    fn read(&self, value: &Value) -> Result<TransportKind, String> {
        let name = self.scalar(value)?;
        match name.parse() {
            _ if name.eq_ignore_ascii_case("roce") => Ok(TransportKind::Ib),
            Ok(TransportKind::Loop) | Err(_) => Err(self.expected()),
            Ok(kind) => Ok(kind),
        }
    }

    fn write(&self, value: &TransportKind) -> Value {
        value.to_string().into()
    }
}

/// The address of one host.
pub(super) struct Unicast;

impl Kind<IpAddr> for Unicast {
    fn accepts(&self) -> String {
        "an IP address".to_owned()
    }

    fn read(&self, value: &Value) -> Result<IpAddr, String> {
        let text = self.scalar(value)?;
        let Ok(address) = text.parse::<IpAddr>().map(|address| address.to_canonical()) else {
            return Err("expected an IP address, with no host name, port, prefix or zone".into());
        };
        if address.is_unspecified() {
            Err("RDS has no wildcard address; name each local address to serve".to_owned())
        } else if address.is_multicast() || address == Ipv4Addr::BROADCAST {
            Err("must be a unicast address".to_owned())
        } else {
            Ok(address)
        }
    }

    fn write(&self, value: &IpAddr) -> Value {
        value.to_string().into()
    }
}

/// An entry of `listen`.
pub(super) struct Listener;

impl Kind<Listen> for Listener {
    fn accepts(&self) -> String {
        "an IP address or a table of address and transport".to_owned()
    }

    fn read(&self, value: &Value) -> Result<Listen, String> {
        let Value::Table(table) = value else {
            return Ok(Listen { address: Unicast.read(value)?, transport: None });
        };
        let (mut address, mut transport) = (None, None);
        for (name, value) in table {
            match normalise(name).as_str() {
                "address" => address = Some(Unicast.read(value)?),
                "transport" => transport = Some(Transport.read(value)?),
                _ => return Err(format!("unknown key `{name}`; use `address` and `transport`")),
            }
        }
        Ok(Listen { address: address.ok_or("`address` is missing")?, transport })
    }

    fn write(&self, value: &Listen) -> Value {
        let address = Unicast.write(&value.address);
        let Some(transport) = &value.transport else { return address };
        let fields = [("address", address), ("transport", Transport.write(transport))];
        Table::from_iter(fields.map(|(name, value)| (name.to_owned(), value))).into()
    }
}

/// A CIDR block, or one address.
pub(super) struct Network;

impl Kind<IpNet> for Network {
    fn accepts(&self) -> String {
        "an IP address or a network such as 10.0.0.0/24".to_owned()
    }

    fn read(&self, value: &Value) -> Result<IpNet, String> {
        let text = self.scalar(value)?;
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let network = network.map_err(|_| self.expected())?.trunc();
        // Peers are compared as IPv4, so a mapped network would otherwise match nobody.
        match network.addr().to_canonical() {
            IpAddr::V4(address) if network.addr().is_ipv6() => {
                IpNet::new(address.into(), network.prefix_len() - 96).map_err(|_| self.expected())
            }
            _ => Ok(network),
        }
    }

    fn write(&self, value: &IpNet) -> Value {
        value.to_string().into()
    }
}

/// An address and a port.
pub(super) struct Endpoint;

impl Kind<SocketAddr> for Endpoint {
    fn accepts(&self) -> String {
        "an IP address and a port".to_owned()
    }

    fn read(&self, value: &Value) -> Result<SocketAddr, String> {
        let text = self.scalar(value)?.replace("localhost:", "127.0.0.1:");
        text.parse().map_err(|_| format!("{}, such as 127.0.0.1:9385", self.expected()))
    }

    fn write(&self, value: &SocketAddr) -> Value {
        value.to_string().into()
    }
}
