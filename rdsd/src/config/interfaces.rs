//! The `interfaces.listen` key, and what it and a wildcard address are looked up in.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rds_proto::TransportKind;
use toml::{Value, toml};

use super::groups::interface as name;
use super::kinds::{Kind, invalid, normalise};
use super::network::transport;

/// Each of the host's interfaces by name, with the addresses that a socket can be bound to.
pub(crate) type HostAddresses = BTreeMap<String, Vec<IpAddr>>;

/// An interface whose addresses are served.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// As `ip link` shows it.
    pub name: String,
    /// `None` stands for [`Config::transport`](super::Config::transport).
    pub transport: Option<TransportKind>,
}

/// Whether a word of `--listen` is meant as an interface, rather than as an address or a host. A dot
/// is taken for a VLAN's only before a number.
pub(crate) fn is_interface_name(word: &str) -> bool {
    let mut parts = word.split('.');
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_@".contains(c);
    word != "localhost"
        && word.starts_with(|c: char| c.is_ascii_alphabetic())
        && parts.next().is_some_and(|first| first.chars().all(is_plain))
        && parts.all(|part| part.parse::<u16>().is_ok())
}

pub(super) fn interface() -> Kind<Interface> {
    let read = |value: &Value| {
        let Value::Table(table) = value else {
            return Ok(Interface { name: name(value)?, transport: None });
        };
        let (mut found, mut kind) = (None, None);
        for (key, value) in table {
            match normalise(key).as_str() {
                "name" => found = Some(name(value)?),
                "transport" => kind = Some(transport().read_part(value)?),
                _ => return invalid(format!("unknown key `{key}`; use `name` and `transport`")),
            }
        }
        let Some(name) = found else { return invalid("`name` is missing") };
        Ok(Interface { name, transport: kind })
    };
    let write = |entry: &Interface| match (entry.name.as_str(), entry.transport) {
        (name, None) => Value::from(name),
        (name, Some(kind)) => toml! { name = name transport = (kind.to_string()) }.into(),
    };
    Kind::new("an interface's name or a table of name and transport", read, write)
}
