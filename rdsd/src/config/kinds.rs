//! The kinds of value that a key can take, and how each is read and written.

use std::ffi::OsStr;
use std::fmt::Display;
use std::time::Duration;

use bytesize::ByteSize;
use strum::IntoEnumIterator;
use toml::Value;

/// Converts between TOML and `T`. Every kind also reads a string, as `--set` gives one.
pub(super) trait Kind<T> {
    /// What is accepted, for the manual and for errors.
    fn accepts(&self) -> String;

    /// The error says what is wrong; the caller adds the key and the value.
    fn read(&self, value: &Value) -> Result<T, String>;

    /// Gives a value that `read` turns back into the same `T`.
    fn write(&self, value: &T) -> Value;

    /// The error for a value of some other kind.
    fn expected(&self) -> String {
        format!("expected {}", self.accepts())
    }

    /// A string or a number, as trimmed text.
    fn scalar(&self, value: &Value) -> Result<String, String> {
        match value {
            Value::String(text) => Ok(text.trim().to_owned()),
            Value::Integer(number) => Ok(number.to_string()),
            Value::Float(number) => Ok(number.to_string()),
            _ => Err(self.expected()),
        }
    }
}

fn within<T: PartialOrd>(value: T, min: T, max: T, show: fn(T) -> String) -> Result<T, String> {
    if value < min {
        Err(format!("must be at least {}", show(min)))
    } else if value > max {
        Err(format!("must be at most {}", show(max)))
    } else {
        Ok(value)
    }
}

/// A whole number between two bounds, inclusive.
pub(super) struct Count(pub u32, pub u32);

impl<T: Copy + TryFrom<i128> + Into<i64>> Kind<T> for Count {
    fn accepts(&self) -> String {
        format!("a whole number from {} to {}", self.0, self.1)
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let expected = || Kind::<T>::expected(self);
        let number: i128 = Kind::<T>::scalar(self, value)?.parse().map_err(|_| expected())?;
        let number = within(number, self.0.into(), self.1.into(), |n| n.to_string())?;
        T::try_from(number).map_err(|_| expected())
    }

    fn write(&self, value: &T) -> Value {
        Value::Integer((*value).into())
    }
}

/// A number of bytes between two bounds, inclusive.
pub(super) struct Size(pub u64, pub u64);

/// `ByteSize` rounds when it prints, and a value must read back exactly.
fn exact_size(bytes: u64) -> String {
    let mut units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter();
    match units.find(|&(_, shift)| bytes != 0 && bytes.trailing_zeros() >= shift) {
        Some((unit, shift)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

impl<T: Copy + TryFrom<u64> + Into<u64>> Kind<T> for Size {
    fn accepts(&self) -> String {
        format!("a size from {} to {}", exact_size(self.0), exact_size(self.1))
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let expected = || Kind::<T>::expected(self);
        let size: ByteSize = Kind::<T>::scalar(self, value)?.parse().map_err(|_| expected())?;
        T::try_from(within(size.0, self.0, self.1, exact_size)?).map_err(|_| expected())
    }

    fn write(&self, value: &T) -> Value {
        exact_size((*value).into()).into()
    }
}

/// A size that is also a power of two.
pub(super) struct PowerOfTwo(pub Size);

impl Kind<u32> for PowerOfTwo {
    fn accepts(&self) -> String {
        format!("{} that is a power of two", Kind::<u32>::accepts(&self.0))
    }

    fn read(&self, value: &Value) -> Result<u32, String> {
        Some(self.0.read(value)?).filter(|n: &u32| n.is_power_of_two()).ok_or(self.expected())
    }

    fn write(&self, value: &u32) -> Value {
        self.0.write(value)
    }
}

/// A duration between two bounds, inclusive. `off` is zero.
pub(super) struct Span(pub Duration, pub Duration);

fn exact_span(span: Duration) -> String {
    let nanos = span.as_nanos();
    let units = [("h", 3_600_000_000_000), ("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000)];
    match units.into_iter().find(|&(_, unit)| nanos.is_multiple_of(unit)) {
        _ if nanos == 0 => "0s".to_owned(),
        Some((name, unit)) => format!("{}{name}", nanos / unit),
        None => format!("{nanos}ns"),
    }
}

impl Kind<Duration> for Span {
    fn accepts(&self) -> String {
        format!("a time from {} to {}", exact_span(self.0), exact_span(self.1))
    }

    fn read(&self, value: &Value) -> Result<Duration, String> {
        let text = self.scalar(value)?.to_lowercase().replace(['µ', 'μ'], "u");
        let span = match text.as_str() {
            "0" | "off" => Duration::ZERO,
            _ if text.parse::<f64>().is_ok_and(|n| n.is_finite() && n > 0.0) => {
                return Err(format!("needs a unit, as in \"{text}s\" or \"{text}ms\""));
            }
            _ => humantime::parse_duration(&text)
                .map_err(|_| format!("{}, such as \"500ms\" or \"1.5s\"", self.expected()))?,
        };
        within(span, self.0, self.1, exact_span)
    }

    fn write(&self, value: &Duration) -> Value {
        exact_span(*value).into()
    }
}

/// File permissions. The file reader passes on `0o660` as a string.
pub(super) struct Mode;

impl Kind<u32> for Mode {
    fn accepts(&self) -> String {
        "octal permissions in quotes, such as \"0660\"".to_owned()
    }

    fn read(&self, value: &Value) -> Result<u32, String> {
        // A bare 440 could be meant as octal or as decimal.
        let digits = value.as_str().map(|text| text.trim().trim_start_matches("0o"));
        let mode = digits.and_then(|digits| u32::from_str_radix(digits, 8).ok());
        mode.filter(|&mode| mode <= 0o777).ok_or_else(|| self.expected())
    }

    fn write(&self, value: &u32) -> Value {
        format!("{value:04o}").into()
    }
}

/// A name or a path, with a description of it.
pub(super) struct Text(pub &'static str);

impl<T: From<String> + AsRef<OsStr>> Kind<T> for Text {
    fn accepts(&self) -> String {
        self.0.to_owned()
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let text = Kind::<T>::scalar(self, value)?;
        if text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
            return Err("must be UTF-8 without control characters".to_owned());
        }
        Ok(text.into())
    }

    fn write(&self, value: &T) -> Value {
        value.as_ref().to_string_lossy().into_owned().into()
    }
}

/// A variant of an enum, in any case.
pub(super) struct Choice;

impl<T: IntoEnumIterator + Display + std::str::FromStr> Kind<T> for Choice {
    fn accepts(&self) -> String {
        let names: Vec<_> = T::iter().map(|choice| choice.to_string()).collect();
        format!("one of {}", names.join(", "))
    }

    fn read(&self, value: &Value) -> Result<T, String> {
        let name = Kind::<T>::scalar(self, value)?.to_lowercase();
        name.parse().map_err(|_| Kind::<T>::expected(self))
    }

    fn write(&self, value: &T) -> Value {
        value.to_string().into()
    }
}

/// Another kind, or nothing: an empty string or the given word.
pub(super) struct Optional<K>(pub K, pub &'static str);

impl<T, K: Kind<T>> Kind<Option<T>> for Optional<K> {
    fn accepts(&self) -> String {
        match self.1 {
            "" => self.0.accepts(),
            word => format!("{}, or {word}", self.0.accepts()),
        }
    }

    fn read(&self, value: &Value) -> Result<Option<T>, String> {
        match value.as_str().map(str::trim) {
            Some(text) if text.is_empty() || text.eq_ignore_ascii_case(self.1) => Ok(None),
            _ => self.0.read(value).map(Some),
        }
    }

    fn write(&self, value: &Option<T>) -> Value {
        value.as_ref().map_or(self.1.into(), |value| self.0.write(value))
    }
}

/// An array of another kind, a single table, or a string with commas or spaces between items.
pub(super) struct List<K>(pub K);

impl<T, K: Kind<T>> Kind<Vec<T>> for List<K> {
    fn accepts(&self) -> String {
        format!("a list, each item {}", self.0.accepts())
    }

    fn read(&self, value: &Value) -> Result<Vec<T>, String> {
        let items = match value {
            Value::Array(items) => items.clone(),
            Value::String(text) => {
                let text = text.trim();
                let text = text.strip_prefix('[').and_then(|t| t.strip_suffix(']')).unwrap_or(text);
                text.split([',', ' ']).filter(|item| !item.is_empty()).map(Value::from).collect()
            }
            single => vec![single.clone()],
        };
        let read = |item| match self.0.read(item) {
            Err(problem) if items.len() > 1 => Err(format!("at {item}: {problem}")),
            result => result,
        };
        items.iter().map(read).collect()
    }

    fn write(&self, values: &Vec<T>) -> Value {
        Value::Array(values.iter().map(|value| self.0.write(value)).collect())
    }
}
