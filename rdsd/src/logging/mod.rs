//! Logs on standard error, for a terminal, the journal or a JSON collector.
//!
//! Every record is one line, whatever a client or a peer put into it.

mod line;
mod sink;

use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use line::Style;
pub use line::escape;
use sink::Sink;
use strum::{Display, EnumIter, EnumString};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use crate::config::Log;

/// The least severe messages to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// Nothing.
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

static LOGGER: OnceLock<(reload::Handle<Logger, Registry>, Sink)> = OnceLock::new();

/// Writes out the last records when it is dropped.
#[must_use = "dropping it at once leaves the last records unwritten at exit"]
pub struct Guard(());

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some((_, sink)) = LOGGER.get() {
            sink.flush();
        }
    }
}

/// Starts logging. Keep the guard until the process ends.
pub fn init(settings: &Log) -> Guard {
    LOGGER.get_or_init(|| {
        let sink = Sink::start(io::stderr());
        let (layer, handle) = reload::Layer::new(Logger::new(settings, sink.clone()));
        // A program that embeds the daemon may have its own subscriber, which then stays.
        let _ = tracing::subscriber::set_global_default(Registry::default().with(layer));
        (handle, sink)
    });
    Guard(())
}

/// Changes the level and format of a running log.
pub fn apply(settings: &Log) {
    if let Some((handle, sink)) = LOGGER.get() {
        let _ = handle.reload(Logger::new(settings, sink.clone()));
    }
}

struct Logger {
    level: LevelFilter,
    style: Style,
    sink: Sink,
}

impl Logger {
    fn new(settings: &Log, sink: Sink) -> Self {
        let level = match settings.level {
            Level::Off => LevelFilter::OFF,
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
            Level::Trace => LevelFilter::TRACE,
        };
        let style = match settings.format {
            Format::Json => Style::Json,
            Format::Journal => Style::Journal,
            Format::Auto if stderr_is_journal() => Style::Journal,
            Format::Auto | Format::Terminal => Style::Terminal { colour: wants_colour() },
        };
        Self { level, style, sink }
    }
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        self.sink.write(self.style.event(event), |missed| self.style.gap(missed));
    }
}

fn wants_colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// `JOURNAL_STREAM` is inherited, so it counts only if it names this very descriptor.
fn stderr_is_journal() -> bool {
    let (Ok(stream), Ok(stat)) =
        (std::env::var("JOURNAL_STREAM"), nix::sys::stat::fstat(io::stderr()))
    else {
        return false;
    };
    stream == format!("{}:{}", stat.st_dev, stat.st_ino)
}
