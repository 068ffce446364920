//! `rds-info`: the daemon's state as tables, JSON, a stream of events or a live view.

mod bonding;
mod drops;
mod events;
mod label;
mod rdma;
mod regions;
mod screen;
mod tables;
mod tls;
mod waits;
mod watch;

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, value_parser};
pub(crate) use drops::{advice, cause};
use ipnet::IpNet;
use rds_client::control::DetailedReport;

use crate::args::{self, Locator};
use crate::output;

/// Shows the sockets, connections and drops of a running rdsd
#[derive(Debug, Parser)]
#[command(name = "rds-info", version, args_override_self = true)]
#[command(after_help = "With no table named, it prints all of them. Times are in UTC.")]
pub struct Cli {
    /// Print JSON: one object, a list for --reasons, or an object a line for --events
    #[arg(long)]
    json: bool,
    /// Show only what concerns this address, host name or network (10.0.0.0/24); may be repeated
    #[arg(long, value_name = "ADDR", value_parser = networks)]
    peer: Vec<Peers>,
    /// Accepted for compatibility; IPv6 is always shown
    #[arg(short, long)]
    all: bool,
    /// Accepted for compatibility; only one daemon is shown, and so one network namespace
    #[arg(short = 'N', long)]
    namespaces: bool,
    /// Add every optional column to the RDMA links
    #[arg(short, long)]
    verbose: bool,
    /// Add only these optional columns to the RDMA links, such as send_bytes,recv_bytes
    #[arg(short = 'o', long, value_name = "NAMES")]
    fields: Option<String>,
    /// List every drop reason with its advice; needs no daemon
    #[arg(long, conflicts_with_all = ["Selection", "events", "watch", "peer"])]
    reasons: bool,
    /// Print events as they happen
    #[arg(long, conflicts_with_all = ["Selection", "watch"])]
    events: bool,
    /// With --events: stop after this many, and fail if --timeout comes first
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    #[arg(requires = "events", conflicts_with_all = ["Selection", "watch", "reasons"])]
    count: Option<u64>,
    /// With --events: stop after this long
    #[arg(long, value_name = "SECONDS", value_parser = args::time)]
    #[arg(requires = "events", conflicts_with_all = ["Selection", "watch", "reasons"])]
    timeout: Option<Duration>,
    /// Show a live view of connections and drops in the terminal
    #[arg(long, conflicts_with_all = ["Selection", "json"])]
    watch: bool,
    /// With --watch: the time between updates [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = args::positive_time)]
    #[arg(requires = "watch", conflicts_with_all = ["Selection", "json", "events", "reasons"])]
    interval: Option<Duration>,
    #[command(flatten)]
    daemon: Locator,
    #[command(flatten)]
    tables: Selection,
}

/// The tables that were asked for.
#[derive(Args, Debug, Default, PartialEq)]
#[command(next_help_heading = "Tables")]
struct Selection {
    /// Counters
    #[arg(short, long)]
    counters: bool,
    /// The addresses served
    #[arg(short, long)]
    listeners: bool,
    /// Bonding groups, and where each of their addresses is
    #[arg(short, long)]
    bonding: bool,
    /// Sockets
    #[arg(short = 'k', long)]
    sockets: bool,
    /// The regions and RDMA operations of each socket
    #[arg(long)]
    regions: bool,
    /// Connections
    #[arg(short = 'n', long)]
    connections: bool,
    /// Paths: when each connection came up, and why it last dropped
    #[arg(short, long)]
    paths: bool,
    /// Messages delivered and not read
    #[arg(short, long)]
    receive_queue: bool,
    /// Messages not yet written to a link
    #[arg(short, long)]
    send_queue: bool,
    /// Messages written and not acknowledged
    #[arg(short = 't', long)]
    retransmit_queue: bool,
    /// TCP links
    #[arg(short = 'T', long)]
    tcp: bool,
    /// Which links have TLS, and the peers' certificates
    #[arg(long)]
    tls: bool,
    /// RDMA links
    #[arg(short = 'I', long)]
    ib: bool,
    /// The latest drops of each connection, oldest first
    #[arg(short = 'H', long)]
    history: bool,
    /// Drops summed by reason and peer, with advice for the latest
    #[arg(short, long)]
    drops: bool,
    /// What each blocked socket and connection waits for, and since when
    #[arg(short, long)]
    waits: bool,
}

impl Selection {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn names_a_queue(&self) -> bool {
        self.receive_queue || self.send_queue || self.retransmit_queue
    }
}

fn networks(text: &str) -> Result<Peers, String> {
    if text.contains('/') {
        let expected = "expected an IP address, a host name, or a network such as 10.0.0.0/24";
        return Ok(Peers(vec![text.parse().map_err(|_| expected)?]));
    }
    Ok(Peers(args::host(text)?.addresses().map(IpNet::from).collect()))
}

/// The peers that were asked for. None means all.
#[derive(Clone, Debug)]
struct Peers(Vec<IpNet>);

impl Peers {
    fn include(&self, peer: IpAddr) -> bool {
        self.0.is_empty() || self.0.iter().any(|network| network.contains(&peer))
    }

    /// Leaves out what concerns other peers, and puts the rest in a steady order.
    fn narrow(&self, mut report: DetailedReport) -> DetailedReport {
        report.connections.retain(|connection| self.include(connection.remote));
        report.connections.sort_by_key(|c| (c.local, c.remote, c.tos, c.details.path));
        report.failed_peers.retain(|row| self.include(row.remote));
        report.sockets.retain(|socket| socket.connected.is_none_or(|to| self.include(to.ip())));
        for socket in &mut report.sockets {
            socket.details.waits.retain(|wait| wait.address.is_none_or(|to| self.include(to)));
        }
        report.sockets.sort_by_key(|socket| (socket.bound, socket.inode));
        if let Some(queues) = &mut report.queues {
            for queue in [&mut queues.receive, &mut queues.send, &mut queues.retransmit] {
                queue.retain(|message| self.include(message.remote.ip()));
            }
        }
        report
    }
}

/// Runs the command.
pub fn run(cli: Cli) -> Result<()> {
    if cli.reasons {
        return drops::print_reasons(cli.json);
    }
    let mut daemon = cli.daemon.connect()?;
    let peers = Peers(cli.peer.iter().flat_map(|peers| &peers.0).copied().collect());
    if cli.namespaces {
        let path = daemon.path().display();
        output::note(&format!(
            "rds-info: -N shows only the rdsd at {path}; name others with --socket"
        ));
    }
    if cli.events {
        return events::follow(daemon, &cli, &peers);
    }
    if cli.watch {
        return watch::run(daemon.path(), peers, cli.interval.unwrap_or(Duration::from_secs(1)));
    }
    let queues = cli.tables.names_a_queue() || cli.tables.is_empty() && !cli.json;
    let mut report = daemon.detailed_report(queues)?;
    if cli.json {
        return output::json(&peers.narrow(report));
    }
    drops::count_once(&mut report);
    let report = peers.narrow(report);
    let (fields, unknown) = rdma::choose(cli.fields.as_deref(), cli.verbose);
    output::print(&tables::render(&report, &cli.tables, &fields))?;
    for name in unknown {
        output::note(&format!("rds-info: -o: no column is named {name}"));
    }
    // Standard output has only the tables that were named.
    if let Some(problem) = waits::problem(&report).filter(|_| !cli.tables.is_empty()) {
        output::note(&problem);
    }
    if report.queues.is_some_and(|queues| queues.truncated) {
        output::note("rds-info: the queues hold more messages than are listed");
    }
    Ok(())
}

#[cfg(test)]
mod sample;
