//! The daemon's settings.
//!
//! `keys.rs` declares every key once. The structs, their defaults, the file and `--set` parsers,
//! the reference in `docs/configuration.md` and the example file all follow from it.

mod check;
mod extended;
mod file;
mod groups;
mod interfaces;
mod keys;
mod kinds;
pub(crate) mod log;
mod lookup;
mod network;
mod port_rules;
pub mod reference;
mod served;
mod table;
mod tls;

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

pub use extended::ExtendedConfig;
pub use groups::{Group, Port};
pub use interfaces::Interface;
pub(crate) use interfaces::{HostAddresses, is_interface_name};
pub use keys::*;
pub use network::Listen;
pub use port_rules::PortRules;
use rds_proto::TransportKind;
use rds_text::escape;
pub(crate) use served::{Origin, Served};
use strum::Display;
use toml::Value;

/// When a change to a key takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Applies {
    /// On a running daemon.
    Live,
    /// Only at start-up.
    Restart,
}

/// One setting.
#[derive(Debug)]
pub struct Key {
    /// Its dotted name, such as `heartbeat.interval`.
    pub name: &'static str,
    /// When a change takes effect.
    pub applies: Applies,
    about: &'static [&'static str],
    accepts: fn() -> String,
    read: fn(&mut ExtendedConfig, &Value) -> Result<(), String>,
    write: fn(&ExtendedConfig) -> Value,
    equal: fn(&ExtendedConfig, &ExtendedConfig) -> bool,
}

/// Why a configuration was refused. Its text is one line, safe for a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    place: Option<(PathBuf, Option<usize>)>,
    message: String,
}

impl Error {
    /// An error about no key in particular.
    pub fn new(message: impl Into<String>) -> Self {
        Self { place: None, message: message.into() }
    }

    /// Refuses the value that `key` has in `config`. `problem` names the limit.
    pub fn refused(config: &Config, key: &str, problem: impl fmt::Display) -> Self {
        Self::new(format!("{key} = {}: {problem}", config.get(key).unwrap_or_default()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((path, line)) = &self.place {
            write!(f, "{}", escape(&path.to_string_lossy()))?;
            if let Some(line) = line {
                write!(f, ", line {line}")?;
            }
            f.write_str(": ")?;
        }
        f.write_str(&escape(&self.message))
    }
}

impl std::error::Error for Error {}

impl Config {
    /// The value of `key`, in a form that [`set`](Self::set) reads back.
    pub fn get(&self, key: &str) -> Result<String, Error> {
        Ok(Key::find(key)?.text(self))
    }

    /// Changes one key. Call [`check`](Self::check) once all changes are made.
    ///
    /// `text` needs no quotes, and a list may be written with commas alone. TOML is accepted too.
    pub fn set(&mut self, key: &str, text: &str) -> Result<(), Error> {
        self.change(|all| all.set(key, text))
    }

    /// Like [`set`](Self::set), for `KEY=VALUE`.
    pub fn assign(&mut self, assignment: &str) -> Result<(), Error> {
        self.change(|all| all.assign(assignment))
    }

    fn change(
        &mut self,
        change: impl FnOnce(&mut ExtendedConfig) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut all = ExtendedConfig::from(self.clone());
        change(&mut all)?;
        all.try_into().map(|new| *self = new)
    }

    /// The keys whose values differ in `other`.
    pub fn differences(&self, other: &Self) -> Vec<&'static Key> {
        ExtendedConfig::from(self.clone()).differences(&other.clone().into())
    }

    /// Each configured address with its transport, a wildcard too.
    pub fn listeners(&self) -> impl Iterator<Item = (IpAddr, TransportKind)> + '_ {
        self.listen.iter().map(|entry| (entry.address, entry.transport.unwrap_or(self.transport)))
    }

    /// Whether bonding looks after this address, and so puts it on a port if it is on none.
    pub fn is_bonded(&self, address: IpAddr) -> bool {
        let ports = self.bonding.groups.iter().flat_map(|group| &group.ports);
        ports.flat_map(|port| &port.addresses).any(|network| network.addr() == address)
    }
}

impl Peers {
    /// Whether rdsd may talk to `peer`.
    pub fn allows(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.allow.iter().any(|network| network.contains(&peer))
    }
}
