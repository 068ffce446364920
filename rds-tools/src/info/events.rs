//! `--events`.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rds_client::Daemon;
use rds_client::control::EventKind;

use super::drops::with_detail;
use super::{Cli, Peers};
use crate::{output, text};

pub(super) fn follow(daemon: Daemon, cli: &Cli, peers: &Peers) -> Result<()> {
    let path = daemon.path().to_owned();
    let mut events = daemon.subscribe()?;
    // A script that is about to cause an event can wait for this line.
    output::note(&format!("rds-info: following the events of {}", path.display()));
    let (start, mut seen) = (Instant::now(), 0);
    while Some(seen) != cli.count {
        let left = cli.timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        if left.is_some_and(|left| left.is_zero()) {
            let Some(count) = cli.count else { break };
            bail!("the timeout passed after {seen} of {count} events");
        }
        let event = events.recv(left).context("rdsd stopped, or closed the subscription")?;
        let Some(event) = event.filter(|event| concerns(&event.kind, peers)) else { continue };
        if cli.json {
            output::json_line(&event)?;
        } else {
            output::line(&format!("{} {}", event.at, describe(&event.kind)))?;
        }
        seen += 1;
    }
    Ok(())
}

/// An event that names no peer may concern any.
fn concerns(event: &EventKind, peers: &Peers) -> bool {
    match *event {
        EventKind::Up { remote, .. }
        | EventKind::Drop { remote, .. }
        | EventKind::ConnectFailed { remote: Some(remote), .. }
        | EventKind::Congestion { address: remote, .. } => peers.include(remote),
        _ => true,
    }
}

fn describe(event: &EventKind) -> String {
    match event {
        EventKind::Up { local, remote, tos, transport, down_ms } => {
            let down = down_ms.map(|ms| format!(", after {} down", text::span_ms(ms)));
            format!("up {local} -> {remote} tos {tos}: {transport}{}", down.unwrap_or_default())
        }
        EventKind::Drop { local, remote, tos, reason, detail, .. } => {
            format!("drop {local} -> {remote} tos {tos}: {}", with_detail(reason, detail))
        }
        EventKind::ConnectFailed { local, remote, tos, reason, detail, .. } => {
            let peer = remote.map(|remote| format!(" -> {remote} tos {tos}")).unwrap_or_default();
            format!("connect_failed {local}{peer}: {}", with_detail(reason, detail))
        }
        EventKind::Congestion { address, port, congested } => {
            let state = if *congested { "congested" } else { "clear" };
            format!("congestion {}: {state}", SocketAddr::new(*address, *port))
        }
        EventKind::Device { name, change } => format!("device {name}: {change}"),
        EventKind::Config { keys } => format!("config changed: {}", keys.join(", ")),
        EventKind::Overflow { missed } => format!("overflow: {missed} missed here"),
        EventKind::Unknown => "unknown: an event that is newer than this command".into(),
    }
}
