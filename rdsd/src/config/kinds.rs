//! The kinds of value that a key can take: which parser reads each, and within what limits.

use std::ffi::OsStr;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use strum::IntoEnumIterator;
use toml::Value;

/// Why a value was refused.
pub(super) enum Problem {
    /// It is not of this kind, so the error says what the kind accepts.
    WrongKind,
    /// The same, with an example.
    WrongKindWithExample(&'static str),
    /// A more exact reason.
    Invalid(String),
}

/// A parser's own message, such as "invalid digit", helps less than a list of what is accepted.
impl<E: std::error::Error> From<E> for Problem {
    fn from(_: E) -> Self {
        Self::WrongKind
    }
}

pub(super) fn invalid<T>(reason: impl Into<String>) -> Result<T, Problem> {
    Err(Problem::Invalid(reason.into()))
}

type Reader<T> = Box<dyn Fn(&Value) -> Result<T, String>>;

/// Converts between TOML and `T`. Every kind also reads a string, because `--set` gives one.
pub(super) struct Kind<T> {
    /// What is accepted, for the manual and for errors.
    pub accepts: String,
    /// The error says what is wrong; the caller adds the key and the value.
    pub read: Reader<T>,
    /// Gives a value that `read` turns back into the same `T`.
    pub write: Box<dyn Fn(&T) -> Value>,
}

impl<T: 'static> Kind<T> {
    pub fn new<V: Into<Value>>(
        accepts: &str,
        read: impl Fn(&Value) -> Result<T, Problem> + 'static,
        write: impl Fn(&T) -> V + 'static,
    ) -> Self {
        let expected = format!("expected {accepts}");
        let read = move |value: &Value| {
            read(value).map_err(|problem| match problem {
                Problem::WrongKind => expected.clone(),
                Problem::WrongKindWithExample(example) => format!("{expected}, such as {example}"),
                Problem::Invalid(reason) => reason,
            })
        };
        let write = Box::new(move |value: &T| write(value).into());
        Self { accepts: accepts.to_owned(), read: Box::new(read), write }
    }

    /// A kind that is parsed from text, and written with `Display`.
    pub fn parsed(accepts: &str, parse: fn(&str) -> Result<T, Problem>) -> Self
    where
        T: Display,
    {
        Self::new(accepts, move |value| parse(&scalar(value)?), T::to_string)
    }

    /// Reads a value that is part of another kind.
    pub fn read_part(&self, value: &Value) -> Result<T, Problem> {
        (self.read)(value).or_else(invalid)
    }

    /// This kind, or nothing: an empty string or `word`.
    pub fn optional(self, word: &'static str) -> Kind<Option<T>> {
        let Self { accepts, read, write } = self;
        Kind::new(
            &if word.is_empty() { accepts } else { format!("{accepts}, or {word}") },
            move |value| match value.as_str().map(str::trim) {
                Some(text) if text.is_empty() || text.eq_ignore_ascii_case(word) => Ok(None),
                _ => read(value).map(Some).or_else(invalid),
            },
            move |value| value.as_ref().map_or(word.into(), &write),
        )
    }

    /// An array of this kind, a single item, or a string with commas or spaces between items.
    pub fn list(self) -> Kind<Vec<T>> {
        let Self { accepts, read, write } = self;
        let read = move |value: &Value| {
            let items = list_items(value);
            let read = |item| match read(item) {
                Err(reason) if items.len() > 1 => invalid(format!("at {item}: {reason}")),
                result => result.or_else(invalid),
            };
            items.iter().map(read).collect()
        };
        let write = move |values: &Vec<T>| values.iter().map(&write).collect::<Vec<_>>();
        Kind::new(&format!("a list, each item {accepts}"), read, write)
    }
}

fn list_items(value: &Value) -> Vec<Value> {
    let Some(text) = value.as_str().map(str::trim) else {
        return value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
    };
    let text = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    text.split([',', ' ']).filter(|item| !item.is_empty()).map(Value::from).collect()
}

/// A string or a number, as trimmed text.
fn scalar(value: &Value) -> Result<String, Problem> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        _ => Err(Problem::WrongKind),
    }
}

/// The value as TOML, but without quotes around a string.
pub(super) fn unquoted(value: &Value) -> String {
    value.as_str().filter(|text| !text.is_empty()).map_or_else(|| value.to_string(), str::to_owned)
}

/// The standard spelling of a key's name.
pub(super) fn normalise(name: &str) -> String {
    name.trim().to_lowercase().replace('-', "_")
}

/// A quantity within `range`. It is parsed as an `N`, and stored as a `T`, which may be narrower.
fn bounded<N: Copy + PartialOrd + 'static, T: Copy + TryFrom<N> + Into<N> + 'static>(
    noun: &str,
    range: RangeInclusive<N>,
    parse: fn(&str) -> Result<N, Problem>,
    write: fn(N) -> Value,
) -> Kind<T> {
    let [min, max] = [range.start(), range.end()].map(|&limit| unquoted(&write(limit)));
    let accepts = format!("{noun} from {min} to {max}");
    let read = move |value: &Value| match parse(&scalar(value)?)? {
        number if number < *range.start() => invalid(format!("must be at least {min}")),
        number if number > *range.end() => invalid(format!("must be at most {max}")),
        number => T::try_from(number).or(Err(Problem::WrongKind)),
    };
    Kind::new(&accepts, read, move |&value| write(value.into()))
}

pub(super) fn count<T: Copy + TryFrom<i64> + Into<i64> + 'static>(
    range: RangeInclusive<i64>,
) -> Kind<T> {
    bounded("a whole number", range, |text| Ok(text.parse()?), Value::Integer)
}

pub(super) fn size<T: Copy + TryFrom<u64> + Into<u64> + 'static>(
    range: RangeInclusive<u64>,
) -> Kind<T> {
    let parse = |text: &str| text.parse().map(|ByteSize(bytes)| bytes).or(Err(Problem::WrongKind));
    bounded("a size", range, parse, |bytes| in_whole_units(bytes.into(), SIZE_UNITS, "0"))
}

pub(super) fn power_of_two(size: Kind<u32>) -> Kind<u32> {
    let Kind { accepts, read, write } = size;
    let read = move |value: &Value| {
        Some(read(value).or_else(invalid)?)
            .filter(|n| n.is_power_of_two())
            .ok_or(Problem::WrongKind)
    };
    Kind::new(&format!("{accepts} that is a power of two"), read, write)
}

/// `off` is zero.
pub(super) fn time(range: RangeInclusive<Duration>) -> Kind<Duration> {
    let parse = |text: &str| match text.to_lowercase().replace(['µ', 'μ'], "u").as_str() {
        "0" | "off" => Ok(Duration::ZERO),
        text if text.parse::<f64>().is_ok_and(|n| n.is_finite() && n > 0.0) => {
            invalid(format!("needs a unit, as in \"{text}s\" or \"{text}ms\""))
        }
        text => humantime::parse_duration(text)
            .or(Err(Problem::WrongKindWithExample("\"500ms\" or \"1.5s\""))),
    };
    bounded("a time", range, parse, |time| in_whole_units(time.as_nanos(), TIME_UNITS, "0s"))
}

type Units = [(&'static str, u128); 5];
const SIZE_UNITS: Units =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("", 1)];
const TIME_UNITS: Units =
    [("h", 3_600_000_000_000), ("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];

/// Writes `amount` in the largest unit that divides it, so that it reads back exactly. `bytesize`
/// rounds when it prints, and `humantime` would change what scripts get, such as `60s` to `1m`.
fn in_whole_units(amount: u128, units: Units, zero: &str) -> Value {
    let unit = units.into_iter().find(|&(_, unit)| amount > 0 && amount.is_multiple_of(unit));
    unit.map_or(zero.into(), |(name, unit)| format!("{}{name}", amount / unit).into())
}

/// File permissions. The file reader passes on `0o660` as a string.
pub(super) fn mode() -> Kind<u32> {
    let read = |value: &Value| {
        // A bare 440 could be meant as octal or as decimal, so only a string is taken.
        let digits = value.as_str().ok_or(Problem::WrongKind)?.trim().trim_start_matches("0o");
        Some(u32::from_str_radix(digits, 8)?)
            .filter(|&mode| mode <= 0o777)
            .ok_or(Problem::WrongKind)
    };
    Kind::new("octal permissions in quotes, such as \"0660\"", read, |mode| format!("{mode:04o}"))
}

/// A name or a path.
pub(super) fn text<T: From<String> + AsRef<OsStr> + 'static>(accepts: &str) -> Kind<T> {
    let read = |value: &Value| match scalar(value)? {
        text if text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) => {
            invalid("must be UTF-8 without control characters")
        }
        text => Ok(text.into()),
    };
    Kind::new(accepts, read, |text: &T| text.as_ref().to_string_lossy().into_owned())
}

/// A variant of an enum, in any case.
pub(super) fn choice<T>() -> Kind<T>
where
    T: IntoEnumIterator + Display + FromStr<Err = strum::ParseError> + 'static,
{
    let names: Vec<_> = T::iter().map(|choice| choice.to_string()).collect();
    Kind::parsed(&format!("one of {}", names.join(", ")), |name| Ok(name.to_lowercase().parse()?))
}
