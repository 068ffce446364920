//! Reads the TOML file, however an editor saved it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use toml::de::{DeTable, DeValue, ValueDeserializer};
use toml::{Spanned, Value};

use super::kinds::normalise;
use super::lookup::is_section;
use super::{Config, Error, ExtendedConfig, Key};

/// Far beyond any real file. It keeps a wrong path from filling memory.
const MAX_BYTES: u64 = 4 << 20;

impl Config {
    /// The defaults, overridden by a file. Call [`check`](Self::check) once all changes are made.
    pub fn read(path: &Path) -> Result<Self, Error> {
        ExtendedConfig::read(path)?.try_into()
    }
}

impl ExtendedConfig {
    /// See [`Config::read`].
    pub fn read(path: &Path) -> Result<Self, Error> {
        let place = |line, error| Error { place: Some((path.to_owned(), line)), ..error };
        let bytes =
            read_bounded(path).map_err(|error| place(None, Error::new(error.to_string())))?;
        let text = clean(&decode(&bytes));
        let mut config = parse(&text).map_err(|(offset, error)| {
            let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
            place(Some(line), error)
        })?;
        config.added.tls.resolve_paths(path);
        Ok(config)
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("larger than 4MiB, so not a configuration file"));
    }
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte-order mark. Invalid bytes become U+FFFD, which does no harm in a
/// comment, and which no kind of value accepts.
fn decode(bytes: &[u8]) -> String {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let mut text = String::with_capacity(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
    // `false` leaves out half a character at the end, which `echo >>FILE` adds to a UTF-16 file.
    let _ = decoder.decode_to_string(bytes, &mut text, false);
    text
}

/// Replaces what TOML forbids but an editor does not show: the byte-order marks of joined files,
/// lone carriage returns, and the no-break spaces of text pasted from a web page.
fn clean(text: &str) -> String {
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ")
}

/// An error, and the byte offset that it is about.
type Located = (usize, Error);

fn parse(text: &str) -> Result<ExtendedConfig, Located> {
    let document = DeTable::parse(text).map_err(|error| syntax_error(text, &error))?;
    let mut entries = Vec::new();
    flatten("", document.into_inner(), &mut entries);
    entries.sort_by_key(|(name, _)| name.span().start);

    let mut config = ExtendedConfig::default();
    let mut seen = HashSet::new();
    for (name, value) in entries {
        let at = |error| (name.span().start, error);
        let key = Key::find(name.get_ref()).map_err(at)?;
        if !seen.insert(key.name) {
            return Err(at(Error::new(format!("`{}` is set twice", key.name))));
        }
        let value = to_value(value).map_err(|error| syntax_error(text, &error))?;
        key.store(&mut config, &value).map_err(at)?;
    }
    Ok(config)
}

fn syntax_error(text: &str, error: &toml::de::Error) -> Located {
    let offset = error.span().map_or(0, |span| span.start);
    let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |at| at + 1);
    let line: String = text[start..].chars().take_while(|&c| c != '\n').take(100).collect();
    let hint = match line.split_once('=').map(|(_, value)| value.trim_start()) {
        _ if line.contains(['“', '”', '‘', '’']) => "; use straight quotes",
        Some(value) if !value.contains(['"', '\'']) && !error.message().contains("duplicate") => {
            "; times, sizes, names and addresses go in quotes"
        }
        _ => "",
    };
    (offset, Error::new(format!("{} in `{}`{hint}", error.message().trim(), line.trim())))
}

type Entry<'a> = (Spanned<String>, Spanned<DeValue<'a>>);

/// Lists values under their dotted names. A table is a value only if a key has its name.
fn flatten<'a>(prefix: &str, table: DeTable<'a>, entries: &mut Vec<Entry<'a>>) {
    for (name, value) in table {
        let dotted = format!("{prefix}{}", normalise(name.get_ref()));
        match value.get_ref() {
            DeValue::Table(inner)
                if is_section(&dotted) || (!inner.is_empty() && Key::find(&dotted).is_err()) =>
            {
                flatten(&format!("{dotted}."), inner.clone(), entries);
            }
            _ => entries.push((Spanned::new(name.span(), dotted), value)),
        }
    }
}

/// An octal integer becomes a string, so that `socket.mode` can tell `0o660` from `432`.
fn to_value(value: Spanned<DeValue<'_>>) -> Result<Value, toml::de::Error> {
    match value.get_ref() {
        DeValue::Integer(number) if number.radix() == 8 => {
            Ok(format!("0o{}", number.as_str()).into())
        }
        _ => Value::deserialize(ValueDeserializer::from(value)),
    }
}
