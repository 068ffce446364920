//! The values of the `log.*` keys.

use strum::{Display, EnumIter, EnumString};

/// The least severe messages to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Nothing but audit records.
    Off,
    /// What the daemon could not do.
    Error,
    /// Drops and refusals.
    #[strum(to_string = "warn", serialize = "warning")]
    Warn,
    /// Start-up, connections and changes.
    Info,
    /// Sockets and attempts.
    Debug,
    /// Everything.
    Trace,
}

/// How a record is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    /// `Journal` if standard error goes there, else `Terminal`.
    Auto,
    /// Time, level and text, coloured on a terminal.
    Terminal,
    /// A syslog priority and text. The journal adds the time.
    Journal,
    /// One object a line.
    Json,
}
