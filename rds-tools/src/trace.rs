//! `rds-ctl trace`: the headers of a peer's frames, as the daemon writes and reads them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::{Args, value_parser};
use rds_client::Daemon;
use rds_client::control::{Direction, TraceRecord, TracedFrame};

use crate::args::{self, Host};
use crate::{output, text};

#[derive(Args, Debug)]
pub(crate) struct Trace {
    /// The peer's address or name
    #[arg(value_parser = args::host)]
    peer: Host,
    /// Only this lane [default: all]
    #[arg(long, value_name = "N")]
    tos: Option<u8>,
    /// Stop after this many frames, and fail if --timeout comes first
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "SECONDS", value_parser = args::time)]
    timeout: Option<Duration>,
    /// Print a JSON object for each frame
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(mut daemon: Daemon, cli: &Trace) -> Result<()> {
    let peers: Vec<_> = cli.peer.addresses().collect();
    let is_known = daemon.report()?.connections.iter().any(|c| peers.contains(&c.remote));
    let mut trace =
        daemon.trace(&peers, cli.tos).with_context(|| format!("cannot trace {}", cli.peer))?;
    // A script that is about to cause traffic can wait for this line.
    let remark = if is_known { "" } else { ", to which there is no connection yet" };
    output::note(&format!("rds-ctl: tracing {}{remark}", cli.peer));
    let (start, mut seen) = (Instant::now(), 0);
    while Some(seen) != cli.count {
        let left = cli.timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        if left.is_some_and(|left| left.is_zero()) {
            let Some(count) = cli.count else { break };
            bail!("the timeout passed after {seen} of {count} frames");
        }
        let Some(record) = trace.recv(left).context("rdsd stopped")? else { continue };
        if cli.json { output::json_line(&record) } else { output::line(&describe(&record)) }?;
        seen += u64::from(matches!(record, TraceRecord::Frame(_)));
    }
    Ok(())
}

fn describe(record: &TraceRecord) -> String {
    match record {
        TraceRecord::Frame(frame) => describe_frame(frame),
        TraceRecord::Skipped { at, frames, bytes } => {
            let causes = [
                (*frames, "frame", "as this reader fell behind"),
                (*bytes, "byte", "of a write that began before the trace"),
            ];
            let causes = causes.into_iter().filter(|&(count, ..)| count > 0);
            let parts =
                causes.map(|(n, unit, why)| format!("{} {why}", text::counted(n as _, unit)));
            format!("{at} skipped {}", parts.collect::<Vec<_>>().join(", and "))
        }
        _ => "a record that is newer than this command".into(),
    }
}

/// This host is always on the left.
fn describe_frame(frame: &TracedFrame) -> String {
    let TracedFrame { at, kind, sequence, ack, len, flags, .. } = frame;
    let (here, arrow, there) = match frame.direction {
        Direction::Out => (frame.source, "->", frame.destination),
        Direction::In => (frame.destination, "<-", frame.source),
    };
    let (here, there) = (SocketAddr::new(frame.local, here), SocketAddr::new(frame.remote, there));
    let mut line = format!("{at} {here} {arrow} {there}");
    for (name, number) in [("tos", frame.tos), ("path", frame.path)] {
        line.extend((number != 0).then(|| format!(" {name} {number}")));
    }
    line += &format!(" {kind} seq {sequence} ack {ack} len {len} flags {flags:#04x}");
    line.extend(frame.detail.as_ref().map(|detail| format!(": {detail}")));
    line
}
