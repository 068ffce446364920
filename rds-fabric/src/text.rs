//! Text that somebody else chose.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

/// Text from a node or a snapshot. It displays with control characters escaped.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Text(String);

impl Text {
    /// Wraps anything printable.
    pub fn new(text: impl ToString) -> Self {
        Self(text.to_string())
    }

    /// Reads a fixed-size field that ends at its first NUL, if it has one.
    pub(crate) fn from_field(field: &[u8]) -> Self {
        let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
        Self::new(String::from_utf8_lossy(text).trim_end_matches(' '))
    }

    /// The text as it came, which is not safe for a terminal.
    pub fn raw(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match is_harmless(c) {
            true => f.write_char(c),
            false => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// The standard library's idea of printable also leaves out direction overrides and the like.
fn is_harmless(c: char) -> bool {
    matches!(c, ' '..='~') || c.escape_debug().len() == 1
}

/// JSON that is also safe for a terminal: serde_json leaves DEL and C1 controls as they are.
pub(crate) fn to_json(value: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(value)? + "\n";
    if json.bytes().all(|byte| byte < 0x7f) {
        return Ok(json);
    }
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '\n' || is_harmless(c) {
            safe.push(c);
        } else {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    Ok(safe)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NASTY: &str = "a\x1b[2J\r\n\x7f\u{9b}\u{202e}\u{e0001}é\"";

    #[test]
    fn controls_display_as_escapes() {
        let shown = r#"a\u{1b}[2J\r\n\u{7f}\u{9b}\u{202e}\u{e0001}é""#;
        assert_eq!(Text::new(NASTY).to_string(), shown);
    }

    #[test]
    fn json_keeps_the_text_and_holds_no_controls() {
        let json = to_json(&Text::new(NASTY)).unwrap();
        assert!(json.trim_end().chars().all(is_harmless), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), NASTY);
    }

    #[test]
    fn a_field_need_not_be_terminated_or_utf8() {
        assert_eq!(Text::from_field(b"ab  \0cd").raw(), "ab");
        assert_eq!(Text::from_field(b"ab\xff").raw(), "ab\u{fffd}");
    }
}
