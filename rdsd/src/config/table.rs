//! What the table of keys is made of.

use strum::Display;
use toml::Value;

use super::{Config, Error, KEYS};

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
    pub(super) about: &'static [&'static str],
    pub(super) accepts: fn() -> String,
    pub(super) read: fn(&mut Config, &Value) -> Result<(), String>,
    pub(super) write: fn(&Config) -> Value,
}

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
        bare(&self.value(config))
    }

    /// What it is for, in Markdown.
    pub fn about(&self) -> String {
        self.about.concat().trim().to_owned()
    }

    /// The values that it takes, in words.
    pub fn accepts(&self) -> String {
        (self.accepts)()
    }

    pub(super) fn value(&self, config: &Config) -> Value {
        (self.write)(config)
    }

    pub(super) fn store(&self, config: &mut Config, value: &Value) -> Result<(), Error> {
        (self.read)(config, value)
            .map_err(|problem| Error::new(format!("{} = {}: {problem}", self.name, bare(value))))
    }

    /// The section, empty at the top level, and the name within it.
    pub(super) fn parts(&self) -> (&'static str, &'static str) {
        self.name.split_once('.').unwrap_or(("", self.name))
    }
}

pub(super) fn normalise(name: &str) -> String {
    name.trim().to_lowercase().replace('-', "_")
}

pub(super) fn is_section(name: &str) -> bool {
    !name.is_empty() && KEYS.iter().any(|key| key.parts().0 == name)
}

fn bare(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        other => other.to_string(),
    }
}

fn unknown(name: &str) -> Error {
    if is_section(name) {
        let members = KEYS.iter().filter(|key| key.parts().0 == name).map(|key| key.name);
        let members = members.collect::<Vec<_>>().join(", ");
        return Error::new(format!("`{name}` is a section; its keys are {members}"));
    }
    // Anyone may ask for a key, and the distance costs the product of the lengths.
    let name: String = name.chars().take(80).collect();
    let leaf = name.rsplit('.').next().unwrap_or_default();
    let distance = |key: &&Key| {
        let whole = strsim::damerau_levenshtein(&name, key.name);
        // The right name in the wrong section is nearer than all but a slip of the finger.
        (if key.parts().1 == leaf { whole.min(2) } else { whole }, key.name != leaf, whole)
    };
    let nearest = KEYS.iter().min_by_key(distance).map_or("", |key| key.name);
    let hint = if nearest == leaf { ", which goes above the first [section]" } else { "" };
    Error::new(format!("unknown key `{name}`; the nearest known key is `{nearest}`{hint}"))
}

/// Declares [`Config`], its sections and [`KEYS`].
///
/// A key is `name: Type = default, Applies, kind;`, where the kind is a `kinds::Kind<Type>`.
/// Its doc comment is also its text in the manual and in the example file.
macro_rules! keys {
    (
        { $($(#[doc = $top_doc:literal])+
            $top:ident: $top_type:ty = $top_default:expr, $top_applies:ident, $top_kind:expr;)* }
        $($section:ident: $Section:ident {
            $($(#[doc = $doc:literal])+
              $field:ident: $type:ty = $default:expr, $applies:ident, $kind:expr;)*
        })*
    ) => {
        /// Every setting. Fields are named as the keys are.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Config {
            $($(#[doc = $top_doc])+ pub $top: $top_type,)*
            $(#[doc = concat!("The `", stringify!($section), ".*` keys.")] pub $section: $Section,)*
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($top: $top_default,)* $($section: $Section::default(),)* }
            }
        }

        $(
            #[doc = concat!("The `", stringify!($section), ".*` keys.")]
            #[derive(Clone, Debug, PartialEq)]
            pub struct $Section { $($(#[doc = $doc])+ pub $field: $type,)* }

            impl Default for $Section {
                fn default() -> Self {
                    Self { $($field: $default,)* }
                }
            }
        )*

        /// Every key, in the manual's order.
        pub static KEYS: &[Key] = &[
            $(keys!(@key stringify!($top), [$top], $top_type, $top_applies, $top_kind,
                [$($top_doc),+]),)*
            $($(keys!(@key concat!(stringify!($section), ".", stringify!($field)),
                [$section.$field], $type, $applies, $kind, [$($doc),+]),)*)*
        ];
    };
    (@key $name:expr, [$($path:tt)+], $type:ty, $applies:ident, $kind:expr, $about:expr) => {
        Key {
            name: $name,
            applies: Applies::$applies,
            about: &$about,
            accepts: || Kind::<$type>::accepts(&$kind),
            read: |config, value| Kind::<$type>::read(&$kind, value).map(|v| config.$($path)+ = v),
            write: |config| Kind::<$type>::write(&$kind, &config.$($path)+),
        }
    };
}
pub(super) use keys;
