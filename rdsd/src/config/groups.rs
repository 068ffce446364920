//! The groups of active bonding.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use toml::{Table, Value};

use super::kinds::{Kind, List, Text};
use super::network::Unicast;
use super::table::normalise;
use super::{Config, Error};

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

impl Config {
    /// Whether bonding looks after this address, and so puts it on a port if it is on none.
    pub fn is_bonded(&self, address: IpAddr) -> bool {
        let ports = self.bonding.groups.iter().flat_map(|group| &group.ports);
        ports.flat_map(|port| &port.addresses).any(|network| network.addr() == address)
    }

    pub(super) fn check_bonding(&self) -> Result<(), Error> {
        let refuse = |problem| Err(Error::new(format!("bonding.groups: {problem}")));
        let (mut names, mut interfaces, mut addresses) =
            <(HashSet<_>, HashSet<_>, HashSet<_>)>::default();
        for Group { name, ports } in &self.bonding.groups {
            if !names.insert(name) {
                return refuse(format!("two groups are named {name}"));
            }
            if let Some(port) = ports.iter().find(|port| !interfaces.insert(&port.interface)) {
                return refuse(format!("{} is listed twice", port.interface));
            }
            for address in ports.iter().flat_map(|port| &port.addresses).map(IpNet::addr) {
                if !addresses.insert(address) {
                    return refuse(format!("{address} is listed twice"));
                }
                if !self.listen.iter().any(|entry| entry.address == address) {
                    return refuse(format!("{address} is not served; add it to listen"));
                }
            }
        }
        Ok(())
    }
}

fn table<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Table::from_iter(fields.map(|(name, value)| (name.to_owned(), value))).into()
}

/// An entry of `bonding.groups`.
pub(super) struct PortGroup;

impl Kind<Group> for PortGroup {
    fn accepts(&self) -> String {
        "a table of name and ports".to_owned()
    }

    fn read(&self, value: &Value) -> Result<Group, String> {
        let (mut name, mut ports) = (String::new(), Vec::new());
        for (key, value) in value.as_table().ok_or_else(|| self.expected())? {
            match normalise(key).as_str() {
                "name" => name = Text("a name").read(value)?,
                "ports" => ports = List(Member).read(value)?,
                _ => return Err(format!("unknown key `{key}`; use `name` and `ports`")),
            }
        }
        if ports.len() < 2 {
            return Err("a group needs at least two ports".to_owned());
        }
        if ports.iter().all(|port| port.addresses.is_empty()) {
            return Err(
                "no port of the group has `addresses`, so there is nothing to move".to_owned()
            );
        }
        if name.is_empty() {
            name = ports.iter().map(|port| port.interface.as_str()).collect::<Vec<_>>().join("+");
        }
        Ok(Group { name, ports })
    }

    fn write(&self, group: &Group) -> Value {
        table([("name", group.name.as_str().into()), ("ports", List(Member).write(&group.ports))])
    }
}

struct Member;

impl Kind<Port> for Member {
    fn accepts(&self) -> String {
        "an interface's name or a table of interface and addresses".to_owned()
    }

    fn read(&self, value: &Value) -> Result<Port, String> {
        let Value::Table(table) = value else {
            return Ok(Port { interface: interface(value)?, addresses: Vec::new() });
        };
        let (mut name, mut addresses) = (None, Vec::new());
        for (key, value) in table {
            match normalise(key).as_str() {
                "interface" => name = Some(interface(value)?),
                "addresses" | "address" => addresses.extend(List(Prefixed).read(value)?),
                _ => return Err(format!("unknown key `{key}`; use `interface` and `addresses`")),
            }
        }
        Ok(Port { interface: name.ok_or("a port needs an `interface`")?, addresses })
    }

    fn write(&self, port: &Port) -> Value {
        let addresses = List(Prefixed).write(&port.addresses);
        table([("interface", port.interface.as_str().into()), ("addresses", addresses)])
    }
}

fn interface(value: &Value) -> Result<String, String> {
    let name: String = Text("an interface's name").read(value)?;
    if !(1..=15).contains(&name.len()) || name.contains(['/', ':', ' ']) {
        return Err(
            "an interface's name has 1 to 15 bytes, and no slash, colon or space".to_owned()
        );
    }
    Ok(name)
}

struct Prefixed;

impl Kind<IpNet> for Prefixed {
    fn accepts(&self) -> String {
        "an address with its prefix length, such as 10.0.0.1/24".to_owned()
    }

    fn read(&self, value: &Value) -> Result<IpNet, String> {
        let network: IpNet = self.scalar(value)?.parse().map_err(|_| self.expected())?;
        match Unicast.read(&network.addr().to_string().into())? {
            address if address != network.addr() => Err("write an IPv4 address as IPv4".to_owned()),
            address if address.is_loopback() => Err("a loopback address cannot move".to_owned()),
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                Err("a link-local address cannot move".to_owned())
            }
            _ => Ok(network),
        }
    }

    fn write(&self, value: &IpNet) -> Value {
        value.to_string().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = r#"[{ ports = [{ interface = "a", addresses = "10.0.0.1/24" }, "b"] }]"#;

    fn load(groups: &str) -> Result<Config, Error> {
        let mut config = Config::default();
        config.set("listen", "10.0.0.1")?;
        config.set("bonding.groups", groups)?;
        config.check().map(|()| config)
    }

    #[test]
    fn a_group_reads_back_as_it_is_printed() {
        let config = load(GOOD).unwrap();
        assert_eq!(config.bonding.groups[0].name, "a+b");
        assert_eq!(config.bonding.groups[0].ports[0].addresses[0].to_string(), "10.0.0.1/24");
        assert_eq!(load(&config.get("bonding.groups").unwrap()), Ok(config));
    }

    #[test]
    fn mistakes_are_named() {
        for (from, to, wanted) in [
            (r#", "b""#, "", "at least two ports"),
            (r#""b""#, r#""a""#, "a is listed twice"),
            (r#""b""#, r#""b:1""#, "no slash, colon or space"),
            ("/24", "", "with its prefix length"),
            ("/24", "/24, 10.0.0.1/25", "10.0.0.1 is listed twice"),
            ("10.0.0.1/24", "", "nothing to move"),
            ("10.0.0.1", "10.0.0.2", "10.0.0.2 is not served"),
            ("10.0.0.1", "fe80::1", "link-local"),
            ("10.0.0.1", "224.0.0.1", "unicast"),
            ("interface", "device", "unknown key `device`"),
        ] {
            let error = load(&GOOD.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(wanted), "{error}");
        }
    }
}
