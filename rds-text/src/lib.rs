//! Escapes text that a client, a peer or a switch chose, so that it cannot start a new line, send
//! commands to a terminal or reorder the text around it.
//!
//! `str::escape_debug` would do, but it also escapes the quotes and backslashes of a whole message.

use std::borrow::Cow;

/// Writes each character that does not print as Rust would, such as `\n` or `\u{1b}`.
pub fn escape(text: &str) -> Cow<'_, str> {
    replace(text, |c| !is_printable(c), |c| c.escape_default().to_string())
}

/// Does the same for serialised JSON, without changing its value. JSON requires escapes only below
/// U+0020, so serialisers leave DEL, the C1 controls and direction overrides as they are.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    let escape =
        |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    replace(json, |c| c >= '\x7f' && !is_printable(c), escape)
}

fn is_printable(c: char) -> bool {
    if c.is_ascii() {
        return !c.is_ascii_control();
    }
    // `escape_debug` is the only way to the standard library's table of printable characters. It
    // escapes a combining accent at the start of a string, so `c` is tested after a letter.
    String::from_iter(['a', c]).escape_debug().count() == 2
}

fn replace(text: &str, matches: fn(char) -> bool, with: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(matches) {
        return text.into();
    }
    text.chars().map(|c| if matches(c) { with(c) } else { c.to_string() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNSAFE: &str = "\0\x1b[2J\r\n\x7f\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}\u{e0001}";
    const ORDINARY: &str = "é e\u{301} हिन्दी 网 'a' \"b\" c\\d";

    #[test]
    fn only_what_does_not_print_is_escaped() {
        let shown =
            r"\u{0}\u{1b}[2J\r\n\u{7f}\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}\u{e0001}";
        assert_eq!(escape(&format!("{UNSAFE}{ORDINARY}")), format!("{shown}{ORDINARY}"));
    }

    #[test]
    fn json_keeps_its_value_and_its_layout() {
        let json = serde_json::to_string_pretty(&[UNSAFE, ORDINARY]).unwrap();
        let json = escape_json(&json);
        assert_eq!(serde_json::from_str::<[String; 2]>(&json).unwrap(), [UNSAFE, ORDINARY]);
        assert_eq!(json.lines().map(str::is_ascii).collect::<Vec<_>>(), [true, true, false, true]);
        assert!(json.lines().all(|line| escape(line) == line), "{json:?}");
    }
}
