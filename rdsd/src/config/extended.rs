//! Every setting: those of the first release, whose structs are exhaustive, and those added since.

use std::ops::{Deref, DerefMut};

use toml::Value;

use super::{Added, Config, Error, KEYS, Key};

/// A [`Config`], to which it dereferences, and the keys that it has no fields for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExtendedConfig {
    /// The keys of the first release.
    pub base: Config,
    /// Those added since.
    pub added: Added,
}

impl ExtendedConfig {
    /// See [`Config::get`].
    pub fn get(&self, key: &str) -> Result<String, Error> {
        Ok(Key::find(key)?.text_in(self))
    }

    /// See [`Config::set`].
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
        // Two values may print alike and still differ, as when a user's name has a new number.
        let differs = |key: &&Key| !(key.equal)(self, other) || key.value(self) != key.value(other);
        KEYS.iter().filter(differs).collect()
    }
}

impl Deref for ExtendedConfig {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.base
    }
}

impl DerefMut for ExtendedConfig {
    fn deref_mut(&mut self) -> &mut Config {
        &mut self.base
    }
}

/// The added keys have their defaults.
impl From<Config> for ExtendedConfig {
    fn from(base: Config) -> Self {
        Self { base, added: Added::default() }
    }
}

/// Fails rather than lose an added key that is not at its default.
impl TryFrom<ExtendedConfig> for Config {
    type Error = Error;

    fn try_from(all: ExtendedConfig) -> Result<Self, Error> {
        if all.added == Added::default() {
            return Ok(all.base);
        }
        let lost = all.differences(&all.base.clone().into());
        let names: Vec<_> = lost.iter().map(|key| key.name).collect();
        Err(Error::new(format!("{} needs an ExtendedConfig", names.join(", "))))
    }
}
