//! Progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use crate::Progress;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum When {
    /// On a terminal, once the walk has taken half a second
    Auto,
    /// From the start, and as whole lines if not on a terminal
    Always,
    /// Not at all
    Never,
}

/// One line that is rewritten, and wiped when this is dropped.
pub(crate) struct Meter {
    terminal: bool,
    due: Option<Instant>,
    shown: bool,
}

impl Meter {
    pub fn new(when: When) -> Self {
        let terminal = io::stderr().is_terminal();
        let due = match when {
            When::Auto if terminal => Some(Instant::now() + Duration::from_millis(500)),
            When::Always => Some(Instant::now()),
            When::Auto | When::Never => None,
        };
        Self { terminal, due, shown: false }
    }

    pub fn update(&mut self, Progress { nodes, links, pending, unanswered }: Progress) {
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        let (end, millis) = if self.terminal { ("\x1b[K\r", 100) } else { ("\n", 1000) };
        let line = format!(
            "walking: {nodes} nodes, {links} links, {pending} queries waiting, {unanswered} unanswered{end}"
        );
        let _ = io::stderr().write_all(line.as_bytes());
        self.due = Some(Instant::now() + Duration::from_millis(millis));
        self.shown = true;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.shown && self.terminal {
            let _ = io::stderr().write_all(b"\x1b[K");
        }
    }
}
