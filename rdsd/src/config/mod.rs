//! The daemon's settings.
//!
//! `keys.rs` declares every key once. The structs, their defaults, the file and `--set` parsers,
//! the reference in `docs/configuration.md` and the example file all follow from it.

mod file;
mod groups;
mod keys;
mod kinds;
mod network;
pub mod reference;
mod table;

use std::fmt;
use std::path::PathBuf;

pub use groups::{Group, Port};
pub use keys::*;
pub use network::Listen;
pub use table::{Applies, Key};
use toml::Value;

use crate::logging::escape;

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
        let text = text.trim();
        let as_toml = text.starts_with(['[', '{', '"', '\'']).then(|| text.parse().ok()).flatten();
        Key::find(key)?.store(self, &as_toml.unwrap_or_else(|| Value::from(text)))
    }

    /// Like [`set`](Self::set), for `KEY=VALUE`.
    pub fn assign(&mut self, assignment: &str) -> Result<(), Error> {
        let Some((key, text)) = assignment.split_once('=') else {
            return Err(Error::new(format!("`{assignment}` is not of the form KEY=VALUE")));
        };
        self.set(key, text)
    }

    /// The keys whose values differ in `other`.
    pub fn differences(&self, other: &Self) -> Vec<&'static Key> {
        KEYS.iter().filter(|key| key.value(self) != key.value(other)).collect()
    }

    /// Checks the rules that span several keys.
    pub fn check(&self) -> Result<(), Error> {
        let require = |holds: bool, key: &str, relation: &str, other: &str| {
            if holds {
                return Ok(());
            }
            let limit = self.get(other)?;
            Err(Error::refused(self, key, format!("must be {relation} {other} ({limit})")))
        };
        let Self { heartbeat, reconnect, socket, limits, .. } = self;
        let patient = heartbeat.timeout > heartbeat.interval;
        require(patient, "heartbeat.timeout", "longer than", "heartbeat.interval")?;
        let ordered = reconnect.min_delay <= reconnect.max_delay;
        require(ordered, "reconnect.min_delay", "at most", "reconnect.max_delay")?;
        for (key, size) in [
            ("socket.send_buffer", socket.send_buffer),
            ("socket.receive_buffer", socket.receive_buffer),
        ] {
            require(size <= limits.max_buffer, key, "at most", "limits.max_buffer")?;
        }
        self.check_listeners()?;
        self.check_bonding()
    }
}
