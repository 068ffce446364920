//! Turns a record into one line.
//!
//! The formatters of `tracing-subscriber` name the JSON fields differently, write no syslog
//! priority, and let a newline in a message start a forged record.

use std::fmt;
use std::time::SystemTime;

use rds_text::{escape, escape_json};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

#[derive(Clone, Copy)]
pub(super) enum Style {
    Terminal { colour: bool },
    Journal,
    Json,
}

impl Style {
    pub(super) fn event(self, event: &Event<'_>) -> String {
        let mut record = Record::default();
        event.record(&mut record);
        self.line(SystemTime::now(), *event.metadata().level(), &record)
    }

    /// The line that reports how many records were dropped.
    pub(super) fn gap(self, missed: u64) -> String {
        let message = "log records were lost, because standard error was not being read".to_owned();
        let record = Record { message, fields: vec![("missed", missed.into())] };
        self.line(SystemTime::now(), Level::WARN, &record)
    }

    fn line(self, at: SystemTime, level: Level, record: &Record) -> String {
        let time = humantime::format_rfc3339_millis(at);
        let (priority, ansi) = match level {
            Level::ERROR => (3, 31),
            Level::WARN => (4, 33),
            Level::INFO => (6, 32),
            _ => (7, 34),
        };
        match self {
            Self::Terminal { colour: false } => format!("{time} {level:>5} {}\n", record.text()),
            Self::Terminal { colour: true } => {
                format!("\x1b[2m{time}\x1b[0m \x1b[{ansi}m{level:>5}\x1b[0m {}\n", record.text())
            }
            Self::Journal => format!("<{priority}>{}\n", record.text()),
            Self::Json => record.json(&time.to_string(), level) + "\n",
        }
    }
}

#[derive(Default)]
struct Record {
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Record {
    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        match (field.name(), value.into()) {
            ("message", Value::String(text)) => self.message = text,
            (name, value) => self.fields.push((name, value)),
        }
    }

    fn text(&self) -> String {
        let mut out = self.message.clone();
        for (name, value) in &self.fields {
            out += &match value.as_str() {
                Some(word) if !word.is_empty() && !word.contains([' ', '"', '=']) => {
                    format!(" {name}={word}")
                }
                _ => format!(" {name}={value}"),
            };
        }
        escape(&out).into_owned()
    }

    fn json(&self, time: &str, level: Level) -> String {
        let mut object: serde_json::Map<_, _> =
            self.fields.iter().map(|(name, value)| ((*name).to_owned(), value.clone())).collect();
        object.insert("time".to_owned(), time.into());
        object.insert("level".to_owned(), level.as_str().to_lowercase().into());
        object.insert("message".to_owned(), self.message.as_str().into());
        escape_json(&Value::Object(object).to_string()).into_owned()
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\n<0>b\x1b[2J\u{9b}\u{202e}é";

    fn line(style: Style) -> String {
        let fields = vec![("peer", "10.0.0.2".into()), ("why", "x\x7f y".into()), ("n", 3.into())];
        style.line(SystemTime::UNIX_EPOCH, Level::WARN, &Record { message: HOSTILE.into(), fields })
    }

    #[test]
    fn foreign_text_stays_on_one_harmless_line() {
        let text = r#"a\n<0>b\u{1b}[2J\u{9b}\u{202e}é peer=10.0.0.2 why="x\u{7f} y" n=3"#;
        assert_eq!(line(Style::Journal), format!("<4>{text}\n"));
        let terminal = line(Style::Terminal { colour: false });
        assert_eq!(terminal, format!("1970-01-01T00:00:00.000Z  WARN {text}\n"));
    }

    #[test]
    fn json_keeps_the_text_exactly_and_shows_none_of_it_raw() {
        let json = line(Style::Json);
        assert_eq!(escape(json.trim_end()), json.trim_end());
        let object: Value = serde_json::from_str(&json).unwrap();
        assert_eq!(object["message"], HOSTILE);
        assert_eq!(object["level"], "warn");
        assert_eq!(object["n"], 3);
    }
}
