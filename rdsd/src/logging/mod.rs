//! Logs on standard error, for a terminal, the journal or a JSON collector.
//!
//! Every record is one line, whatever a client or a peer put into it.

pub(crate) mod audit;
mod line;
mod sink;

use std::borrow::Cow;
use std::io::{self, IsTerminal};
use std::panic::AssertUnwindSafe;
use std::sync::OnceLock;

use line::Style;
use sink::Sink;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_appender::non_blocking::WorkerGuard;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry, reload};

use crate::config::Log;
pub use crate::config::log::{Format, FormatIter, Level, LevelIter};

static LOGGER: OnceLock<reload::Handle<Logger, Registry>> = OnceLock::new();

/// Spells out control characters, so that untrusted text stays text on one line.
#[deprecated = "use `rds_text::escape`"]
pub fn escape(text: &str) -> Cow<'_, str> {
    rds_text::escape(text)
}

/// Writes out the last records and ends the log when it is dropped.
#[must_use = "dropping it ends the log"]
pub struct Guard(
    // Only `drop` touches the worker, so a panic cannot leave it half changed.
    Option<AssertUnwindSafe<WorkerGuard>>,
);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(AssertUnwindSafe(worker)) = self.0.take() {
            sink::finish(worker);
        }
    }
}

/// Starts logging. Keep the guard until the process ends.
pub fn init(settings: &Log) -> Guard {
    let mut guard = Guard(None);
    LOGGER.get_or_init(|| {
        let (sink, worker) = Sink::start(io::stderr());
        guard.0 = Some(AssertUnwindSafe(worker));
        let logger = Logger { level: level(settings), style: style(settings), sink };
        let (layer, handle) = reload::Layer::new(logger);
        // A program that embeds the daemon may have its own subscriber, which then stays.
        let _ = tracing::subscriber::set_global_default(Registry::default().with(layer));
        handle
    });
    guard
}

/// Changes the level and format of a running log.
pub fn apply(settings: &Log) {
    if let Some(handle) = LOGGER.get() {
        let _ = handle.modify(|log| (log.level, log.style) = (level(settings), style(settings)));
    }
}

/// Reports records that were dropped, without waiting for another record to follow them.
pub(crate) fn report_gap() {
    if let Some(handle) = LOGGER.get() {
        let _ = handle.with_current(|log| log.sink.report_gap(|missed| log.style.gap(missed)));
    }
}

struct Logger {
    level: LevelFilter,
    style: Style,
    sink: Sink,
}

fn level(settings: &Log) -> LevelFilter {
    match settings.level {
        Level::Off => LevelFilter::OFF,
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
        Level::Trace => LevelFilter::TRACE,
    }
}

fn style(settings: &Log) -> Style {
    match settings.format {
        Format::Json => Style::Json,
        Format::Journal => Style::Journal,
        Format::Auto if stderr_is_journal() => Style::Journal,
        Format::Auto | Format::Terminal => Style::Terminal { colour: wants_colour() },
    }
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= self.level || metadata.target() == audit::TARGET
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        // The least severe audit records are of this level.
        Some(self.level.max(LevelFilter::INFO))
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
