//! The table of keys, written out for people.

use super::{Applies, Config, ExtendedConfig, KEYS, Key};

const EXAMPLE_HEADING: &str = "\
# rdsd's configuration. Every key is shown with its default; remove the # to change one.
#
# Check this file with `rdsd --config FILE --check-config`, and apply it to a running daemon
# with `systemctl reload rdsd` or `rds-ctl reload`.
";

/// The Markdown table in `docs/configuration.md`.
pub fn markdown() -> String {
    let defaults = ExtendedConfig::default();
    let mut out =
        "| Key | Default | Accepts | Change | Meaning |\n|---|---|---|---|---|\n".to_owned();
    for key in KEYS {
        let (default, accepts, about) = (key.text_in(&defaults), key.accepts(), key.about());
        let Key { name, applies, .. } = key;
        out += &format!("| `{name}` | `{default}` | {accepts} | {applies} | {about} |\n");
    }
    out
}

/// The example file: every key explained and commented out.
pub fn example() -> String {
    let defaults = ExtendedConfig::default();
    let body = sections(|key| {
        let about: String = key.about.iter().map(|line| format!("#{line}\n")).collect();
        let restart = if key.applies == Applies::Restart { "# Needs a restart.\n" } else { "" };
        format!("\n{about}{restart}#{}", assignment(key, &defaults))
    });
    format!("{EXAMPLE_HEADING}{body}")
}

/// A file that loads as `config`.
pub fn file(config: &Config) -> String {
    extended_file(&config.clone().into())
}

/// The same, with the keys of every release.
pub fn extended_file(config: &ExtendedConfig) -> String {
    sections(|key| assignment(key, config))
}

fn assignment(key: &Key, config: &ExtendedConfig) -> String {
    format!("{} = {}\n", key.parts().1, key.value(config))
}

fn sections(entry: impl Fn(&Key) -> String) -> String {
    let mut out = String::new();
    let mut current = "";
    for key in KEYS {
        if key.parts().0 != current {
            current = key.parts().0;
            out += &format!("\n[{current}]\n");
        }
        out += &entry(key);
    }
    out
}
