//! The groups of active bonding.

use std::net::IpAddr;

use ipnet::IpNet;
use toml::{Value, toml};

use super::kinds::{Kind, Problem, invalid, normalise, text};
use super::network::unicast;

/// Ports that stand in for each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Its name in logs and reports.
    pub name: String,
    /// At least two.
    pub ports: Vec<Port>,
}

/// A network interface in a [`Group`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The interface's name.
    pub interface: String,
    /// The addresses whose home it is, each with its prefix length. A spare port has none.
    pub addresses: Vec<IpNet>,
}

/// An entry of `bonding.groups`.
pub(super) fn group() -> Kind<Group> {
    let read = |value: &Value| {
        let (mut name, mut ports) = (String::new(), Vec::new());
        for (key, value) in value.as_table().ok_or(Problem::WrongKind)? {
            match normalise(key).as_str() {
                "name" => name = text("a name").read_part(value)?,
                "ports" => ports = port().list().read_part(value)?,
                _ => return invalid(format!("unknown key `{key}`; use `name` and `ports`")),
            }
        }
        if ports.len() < 2 {
            return invalid("a group needs at least two ports");
        }
        if ports.iter().all(|port| port.addresses.is_empty()) {
            return invalid("no port of the group has `addresses`, so there is nothing to move");
        }
        if name.is_empty() {
            name = ports.iter().map(|port| port.interface.as_str()).collect::<Vec<_>>().join("+");
        }
        Ok(Group { name, ports })
    };
    Kind::new("a table of name and ports", read, |Group { name, ports }| {
        toml! { name = (name.as_str()) ports = ((port().list().write)(ports)) }
    })
}

fn port() -> Kind<Port> {
    let read = |value: &Value| {
        let Value::Table(table) = value else {
            return Ok(Port { interface: interface(value)?, addresses: Vec::new() });
        };
        let (mut name, mut addresses) = (None, Vec::new());
        for (key, value) in table {
            match normalise(key).as_str() {
                "interface" => name = Some(interface(value)?),
                "addresses" | "address" => addresses.extend(movable().list().read_part(value)?),
                _ => {
                    return invalid(format!(
                        "unknown key `{key}`; use `interface` and `addresses`"
                    ));
                }
            }
        }
        let Some(interface) = name else { return invalid("a port needs an `interface`") };
        Ok(Port { interface, addresses })
    };
    Kind::new("an interface's name or a table of interface and addresses", read, |port| {
        let addresses = (movable().list().write)(&port.addresses);
        toml! { interface = (port.interface.as_str()) addresses = addresses }
    })
}

pub(super) fn interface(value: &Value) -> Result<String, Problem> {
    let name: String = text("an interface's name").read_part(value)?;
    if !(1..=15).contains(&name.len()) || name.contains(['/', ':', ' ']) {
        return invalid("an interface's name has 1 to 15 bytes, and no slash, colon or space");
    }
    Ok(name)
}

/// An address that can move between ports.
fn movable() -> Kind<IpNet> {
    Kind::parsed("an address with its prefix length, such as 10.0.0.1/24", |text| {
        let network: IpNet = text.parse()?;
        match unicast(network.addr())? {
            address if address != network.addr() => invalid("write an IPv4 address as IPv4"),
            address if address.is_loopback() => invalid("a loopback address cannot move"),
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                invalid("a link-local address cannot move")
            }
            _ => Ok(network),
        }
    })
}
