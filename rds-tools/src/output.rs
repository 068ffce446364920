//! Standard output and error. Unlike `println!`, nothing here panics when a pipe closes.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Context, Result};
use rds_text::{escape, escape_json};
use serde::Serialize;

/// Whatever read the output has seen enough, as `head` does. It ends the command quietly.
#[derive(Debug)]
pub(crate) struct ReaderGone;

impl fmt::Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ReaderGone {}

/// Prints text in which everything foreign is already escaped.
pub(crate) fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        result => result.context("cannot write the output"),
    }
}

/// Prints one line, escaped.
pub(crate) fn line(line: &str) -> Result<()> {
    print(&format!("{}\n", escape(line)))
}

/// Prints an indented JSON document.
pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    print(&format!("{}\n", escape_json(&serde_json::to_string_pretty(value)?)))
}

/// Prints JSON on one line.
pub(crate) fn json_line(value: &impl Serialize) -> Result<()> {
    print(&format!("{}\n", escape_json(&serde_json::to_string(value)?)))
}

/// Prints one line, escaped, on standard error.
pub(crate) fn note(line: &str) {
    let _ = io::stderr().write_all(format!("{}\n", escape(line)).as_bytes());
}
