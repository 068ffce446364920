//! `rds-ctl`: commands for the running daemon, and for its certificates.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use crate::args::{self, Host, Locator};
use crate::certs::{self, Certs};
use crate::trace::{self, Trace};
use crate::{output, text};

/// Resets and traces connections and changes the settings of a running rdsd, and makes its certificates
#[derive(Debug, Parser)]
#[command(name = "rds-ctl", version)]
#[command(after_help = "reset, trace, set and reload need root or the daemon's own user.")]
pub struct Cli {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    daemon: Locator,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Drop a connection with the reason user_reset; it reconnects, and nothing is lost
    Reset {
        /// This host's address or name
        #[arg(value_parser = args::host)]
        local: Host,
        /// The peer's address or name; 0.0.0.0 or :: means every peer
        #[arg(value_parser = args::host)]
        remote: Host,
        /// Only this lane [default: all]
        #[arg(long, value_name = "N")]
        tos: Option<u8>,
    },
    /// Print the header of each frame to and from a peer, also under TLS and on RDMA
    Trace(Trace),
    /// Print the value of a key, or every key with its value
    Get {
        /// A key, such as heartbeat.interval, or a section, such as heartbeat
        key: Option<String>,
    },
    /// Change keys, all or none; the configuration file stays as it is
    Set {
        /// Such as heartbeat.interval=500ms
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = assignment)]
        assignments: Vec<String>,
    },
    /// Read the configuration file again and apply it, all or none
    Reload,
    /// Make a CA, hosts' certificates and revocation lists for TLS; needs no daemon
    Certs(Certs),
}

fn assignment(text: &str) -> Result<String, &'static str> {
    text.contains('=').then(|| text.into()).ok_or("expected KEY=VALUE, such as log.level=debug")
}

/// Runs the command.
pub fn run(cli: Cli) -> Result<()> {
    let connect = || cli.daemon.connect();
    match cli.action {
        Action::Reset { local, remote, tos } => {
            let (mut daemon, mut count) = (connect()?, 0);
            for from in local.addresses() {
                for to in remote.addresses() {
                    count += daemon.reset(from, Some(to).filter(|to| !to.is_unspecified()), tos)?;
                }
            }
            ensure!(count > 0, "no connection from {local} to {remote}; rds-info -n lists them");
            output::line(&format!("reset {}", text::counted(count as usize, "connection")))
        }
        Action::Trace(command) => trace::run(connect()?, &command),
        Action::Get { key } => match connect()?.get(key.as_deref())? {
            one if one.len() == 1 => one.values().try_for_each(|value| output::line(value)),
            several => list(&several),
        },
        Action::Set { assignments } => changes(&connect()?.set(&assignments)?),
        Action::Reload => changes(&connect()?.reload()?),
        Action::Certs(command) => certs::run(command),
    }
}

fn list(values: &BTreeMap<String, String>) -> Result<()> {
    values.iter().try_for_each(|(key, value)| output::line(&format!("{key} = {value}")))
}

fn changes(values: &BTreeMap<String, String>) -> Result<()> {
    if values.is_empty() { output::line("nothing changed") } else { list(values) }
}
