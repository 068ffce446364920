//! Settings that are addresses: what to serve, and whom.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;
use rds_proto::TransportKind;
use toml::{Value, toml};

use super::kinds::{Kind, Problem, invalid, normalise};

/// A local address to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listen {
    /// A unicast address, or an unspecified one as a wildcard. An IPv4-mapped one has been turned into IPv4.
    pub address: IpAddr,
    /// `None` stands for [`Config::transport`](super::Config::transport).
    pub transport: Option<TransportKind>,
}

pub(super) fn transport() -> Kind<TransportKind> {
    Kind::parsed("one of tcp, ib, iwarp", |name| match name.parse() {
        _ if name.eq_ignore_ascii_case("roce") => Ok(TransportKind::Ib),
        Ok(TransportKind::Loop) | Err(_) => Err(Problem::WrongKind),
        Ok(kind) => Ok(kind),
    })
}

/// Checks that `address` names one host, and turns an IPv4-mapped address into IPv4.
pub(super) fn unicast(address: IpAddr) -> Result<IpAddr, Problem> {
    let address = address.to_canonical();
    if address.is_unspecified() || address.is_multicast() || address == Ipv4Addr::BROADCAST {
        invalid("must be a unicast address")
    } else {
        Ok(address)
    }
}

/// An entry of `listen`.
pub(super) fn listener() -> Kind<Listen> {
    let host = Kind::parsed("an IP address", |text| match text.parse::<IpAddr>() {
        Ok(address) if address.to_canonical().is_unspecified() => Ok(address.to_canonical()),
        Ok(address) => unicast(address),
        Err(_) => invalid(
            "expected an IP address, with no host name, port, prefix or zone; an interface goes \
             in interfaces.listen",
        ),
    });
    let read = move |value: &Value| {
        let Value::Table(table) = value else {
            return Ok(Listen { address: host.read_part(value)?, transport: None });
        };
        let (mut address, mut kind) = (None, None);
        for (key, value) in table {
            match normalise(key).as_str() {
                "address" => address = Some(host.read_part(value)?),
                "transport" => kind = Some(transport().read_part(value)?),
                _ => return invalid(format!("unknown key `{key}`; use `address` and `transport`")),
            }
        }
        let Some(address) = address else { return invalid("`address` is missing") };
        Ok(Listen { address, transport: kind })
    };
    let write = |entry: &Listen| match (entry.address.to_string(), entry.transport) {
        (address, None) => Value::from(address),
        (address, Some(kind)) => toml! { address = address transport = (kind.to_string()) }.into(),
    };
    Kind::new("an IP address or a table of address and transport", read, write)
}

/// A CIDR block, or one address.
pub(super) fn network() -> Kind<IpNet> {
    Kind::parsed("an IP address or a network such as 10.0.0.0/24", |text| {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from))?.trunc();
        // Peers are compared as IPv4, so an IPv4-mapped network would otherwise match nobody.
        match network.addr().to_canonical() {
            IpAddr::V4(address) if network.addr().is_ipv6() => {
                Ok(IpNet::new(address.into(), network.prefix_len() - 96)?)
            }
            _ => Ok(network),
        }
    })
}

pub(super) fn endpoint() -> Kind<SocketAddr> {
    Kind::parsed("an IP address and a port", |text| {
        let text = text.replace("localhost:", "127.0.0.1:");
        text.parse().or(Err(Problem::WrongKindWithExample("127.0.0.1:9385")))
    })
}
