//! Untrusted text, such as the description that a node gives of itself.

use std::fmt;

use rds_text::{escape, escape_json};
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
        f.write_str(&escape(&self.0))
    }
}

/// Indented JSON that is safe for a terminal.
pub(crate) fn to_json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(format!("{}\n", escape_json(&serde_json::to_string_pretty(value)?)))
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
        assert_eq!(escape(json.trim_end()), json.trim_end());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), NASTY);
    }

    #[test]
    fn a_field_need_not_be_terminated_or_utf8() {
        assert_eq!(Text::from_field(b"ab  \0cd").raw(), "ab");
        assert_eq!(Text::from_field(b"ab\xff").raw(), "ab\u{fffd}");
    }
}
