//! The command line.

use std::fmt::Display;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::{CommandFactory, Parser};

use crate::progress::{Meter, When};
use crate::text::to_json;
use crate::{Fabric, Settings, Text, Umad, compare, render, route, snapshot, walk};

const EXIT_PARTIAL: u8 = 3;
const EXIT_CHANGED: u8 = 4;

const EXIT_HELP: &str = "\
Exit status:
  0  everything answered and, with --compare, nothing changed
  1  an error, such as no InfiniBand port
  2  bad usage
  3  a partial result: something did not answer
  4  with --compare: everything answered, and something changed";

/// List the switches, adapters and links of an InfiniBand subnet, or what changed in it
#[derive(Parser)]
#[command(name = "rds-fabric", version, after_help = EXIT_HELP)]
struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a Graphviz graph
    #[arg(long, visible_alias = "graphviz", conflicts_with_all = ["json", "compare", "hops"])]
    dot: bool,
    /// List every port, with or without a link
    #[arg(long, conflicts_with_all = ["dot", "compare", "hops"])]
    ports: bool,
    /// Show the hops to a node: a description or its first word, a GUID, or a LID
    #[arg(long, value_name = "NODE", conflicts_with = "compare")]
    hops: Option<String>,
    /// Also write a snapshot
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Show what changed since a snapshot
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Read a snapshot instead of walking the subnet
    #[arg(long, value_name = "FILE", conflicts_with_all = ["device", "port"])]
    load: Option<PathBuf>,
    /// The local adapter to start from [default: the first with an InfiniBand link]
    #[arg(short = 'C', long, value_name = "NAME")]
    device: Option<String>,
    /// The local port to start from
    #[arg(short = 'P', long, value_name = "NUMBER")]
    port: Option<u8>,
    /// The most queries that may await an answer, from 1 to 64
    #[arg(short, long, value_name = "COUNT", default_value = "4", value_parser = window)]
    window: NonZeroUsize,
    /// How long to wait for each answer
    #[arg(short, long, value_name = "TIME", default_value = "500ms", value_parser = timeout)]
    timeout: Duration,
    /// How often to repeat a query that got no answer
    #[arg(short, long, value_name = "COUNT", default_value_t = 2)]
    retries: u8,
    /// The subnet's management key, in decimal or with 0x
    #[arg(long, value_name = "KEY", value_parser = m_key)]
    m_key: Option<u64>,
    /// Read the management key from a file, which keeps it out of the process list
    #[arg(long, value_name = "FILE", conflicts_with = "m_key")]
    m_key_file: Option<PathBuf>,
    /// When to show progress on standard error
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    progress: When,
}

fn window(text: &str) -> Result<NonZeroUsize, &'static str> {
    let window = text.parse::<NonZeroUsize>().ok();
    window.filter(|window| window.get() <= 64).ok_or("expected a number from 1 to 64")
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let range = Duration::from_millis(1)..=Duration::from_secs(60);
    let time = humantime::parse_duration(text).ok();
    time.filter(|time| range.contains(time)).ok_or("expected a time from 1ms to 60s, with its unit")
}

fn m_key(text: &str) -> Result<u64, &'static str> {
    let key = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    key.map_err(|_| "expected a 64-bit number, in decimal or with 0x")
}

/// The command line's definition, for man pages and completions.
pub fn command() -> clap::Command {
    Args::command()
}

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(status) => status.into(),
        Err(error) => {
            warn(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// An error may quote a snapshot, so all of it is escaped.
fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "rds-fabric: {}", Text::new(message));
}

fn run(args: &Args) -> anyhow::Result<u8> {
    let before = args.compare.as_deref().map(snapshot::load).transpose()?;
    let fabric = match &args.load {
        Some(path) => snapshot::load(path)?,
        None => discover(args)?,
    };
    let (output, changed) = report(args, &fabric, before.as_ref())?;
    match io::stdout().write_all(output.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        written => written.context("cannot write the result")?,
    }
    if before.is_some_and(|before| !before.complete) {
        warn("the snapshot is partial, so what is listed as new may have been there");
    }
    match &args.save {
        Some(path) if snapshot::would_lose(path, &fabric) => {
            warn(format_args!("kept {}: it is complete, and this result is not", path.display()));
        }
        Some(path) => snapshot::save(path, &fabric)?,
        None => {}
    }
    if !fabric.complete {
        warn(format_args!("partial result; queries unanswered: {}", fabric.unanswered.len()));
        return Ok(EXIT_PARTIAL);
    }
    Ok(if changed { EXIT_CHANGED } else { 0 })
}

fn discover(args: &Args) -> anyhow::Result<Fabric> {
    let m_key = match &args.m_key_file {
        Some(path) => std::fs::read_to_string(path)
            .map_err(anyhow::Error::from)
            .and_then(|text| m_key(text.trim()).map_err(|error| anyhow!(error)))
            .with_context(|| format!("cannot read a key from {}", path.display()))?,
        None => args.m_key.unwrap_or(0),
    };
    let settings =
        Settings { window: args.window, timeout: args.timeout, retries: args.retries, m_key };
    let wire = Umad::open(args.device.as_deref(), args.port)?;
    let mut meter = Meter::new(args.progress);
    let fabric = walk(wire, settings, |progress| meter.update(progress))?;
    drop(meter);
    if fabric.links.is_empty() && fabric.complete {
        warn("the local port has no link, so nothing beyond it can be seen");
    }
    Ok(fabric)
}

/// What to print, and whether it shows a change.
fn report(args: &Args, fabric: &Fabric, before: Option<&Fabric>) -> anyhow::Result<(String, bool)> {
    if let Some(before) = before {
        let changes = compare(before, fabric);
        let output =
            if args.json { to_json(&changes)? } else { render::comparison(&changes, fabric) };
        return Ok((output, !changes.is_empty()));
    }
    let output = match &args.hops {
        Some(name) if args.json => to_json(&route::hops(fabric, name)?)?,
        Some(name) => render::hops(&route::hops(fabric, name)?, fabric),
        None if args.json => to_json(fabric)?,
        None if args.dot => render::graphviz(fabric),
        None => render::listing(fabric, args.ports),
    };
    Ok((output, false))
}
