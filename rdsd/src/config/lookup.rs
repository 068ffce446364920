//! Finds a key by its name, and reads or changes its value.

use toml::Value;

use super::kinds::{normalise, unquoted};
use super::{Config, Error, ExtendedConfig, KEYS, Key};

impl Key {
    /// Looks a key up, whatever its case. The error suggests the nearest one.
    pub fn find(name: &str) -> Result<&'static Self, Error> {
        let name = normalise(name);
        KEYS.iter().find(|key| key.name == name).ok_or_else(|| unknown(&name))
    }

    /// The key with this name, or the keys of the section with it.
    pub fn select(name: &str) -> Result<Vec<&'static Self>, Error> {
        let section = normalise(name);
        if is_section(&section) {
            return Ok(KEYS.iter().filter(|key| key.parts().0 == section).collect());
        }
        Self::find(name).map(|key| vec![key])
    }

    /// Its value in `config`, without quotes.
    pub fn text(&self, config: &Config) -> String {
        self.text_in(&config.clone().into())
    }

    /// The same, for a key of any release.
    pub fn text_in(&self, config: &ExtendedConfig) -> String {
        unquoted(&self.value(config))
    }

    /// What it is for, in Markdown.
    pub fn about(&self) -> String {
        self.about.concat().trim().to_owned()
    }

    /// The values that it takes, in words.
    pub fn accepts(&self) -> String {
        (self.accepts)()
    }

    pub(super) fn value(&self, config: &ExtendedConfig) -> Value {
        (self.write)(config)
    }

    pub(super) fn store(&self, config: &mut ExtendedConfig, value: &Value) -> Result<(), Error> {
        (self.read)(config, value).map_err(|problem| {
            Error::new(format!("{} = {}: {problem}", self.name, unquoted(value)))
        })
    }

    /// The section, empty at the top level, and the name within it.
    pub(super) fn parts(&self) -> (&'static str, &'static str) {
        self.name.split_once('.').unwrap_or(("", self.name))
    }
}

pub(super) fn is_section(name: &str) -> bool {
    !name.is_empty() && KEYS.iter().any(|key| key.parts().0 == name)
}

fn unknown(name: &str) -> Error {
    if is_section(name) {
        let members = KEYS.iter().filter(|key| key.parts().0 == name).map(|key| key.name);
        let members = members.collect::<Vec<_>>().join(", ");
        return Error::new(format!("`{name}` is a section; its keys are {members}"));
    }
    // Any client can send a name, and edit distance takes time in proportion to its length.
    let name: String = name.chars().take(80).collect();
    let leaf = name.rsplit('.').next().unwrap_or_default();
    let distance = |key: &&Key| {
        let whole = strsim::damerau_levenshtein(&name, key.name);
        // The right name in the wrong section counts as two edits, so only a small typo beats it.
        (if key.parts().1 == leaf { whole.min(2) } else { whole }, key.name != leaf, whole)
    };
    let nearest = KEYS.iter().min_by_key(distance).map_or("", |key| key.name);
    let hint = if nearest == leaf { ", which goes above the first [section]" } else { "" };
    Error::new(format!("unknown key `{name}`; the nearest known key is `{nearest}`{hint}"))
}
