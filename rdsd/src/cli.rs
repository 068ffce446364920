//! The command line.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{CommandFactory, Parser, ValueHint};

use crate::config::{self, Config, ExtendedConfig};

const AFTER_LONG_HELP: &str = "\
Settings come from the defaults, then the file, then the flags, then --set.

SIGHUP reads them all again and applies the result as a whole, or not at all. SIGTERM and SIGINT \
stop the daemon; the next one on the same socket takes over its sockets and messages.";

/// Serves RDS (Reliable Datagram Sockets) to the applications on this host
#[derive(Clone, Debug, Default, Parser)]
#[command(name = "rdsd", version, after_long_help = AFTER_LONG_HELP)]
pub struct Cli {
    /// Read settings from this TOML file; without it, no file is read
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,

    /// The Unix socket for applications [default: $RDSD_SOCKET, else /run/rdsd/rdsd.sock, else
    /// under $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    pub socket: Option<PathBuf>,

    /// Serve this local address, this interface's, or every one (0.0.0.0 for IPv4, :: for both
    /// families); may be repeated [default: loopback only]
    #[arg(long, value_name = "ADDR")]
    pub listen: Vec<String>,

    /// The transport of addresses that name none; ib also covers RoCE [default: tcp]
    #[arg(long, value_parser = ["tcp", "ib", "iwarp"], ignore_case = true)]
    pub transport: Option<String>,

    /// Set a configuration key, such as heartbeat.interval=500ms; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,

    /// Check the settings, print them as a file, and exit
    #[arg(long)]
    pub check_config: bool,
}

/// The command's description, for its man page and shell completions.
pub fn command() -> clap::Command {
    Cli::command()
}

impl Cli {
    /// Builds and checks the configuration. Each call reads the file again.
    pub fn load(&self) -> Result<Config, config::Error> {
        self.load_extended()?.try_into()
    }

    /// The same, with the keys of every release.
    pub fn load_extended(&self) -> Result<ExtendedConfig, config::Error> {
        let file = self.config.as_deref().map(ExtendedConfig::read);
        let mut config = file.transpose()?.unwrap_or_default();
        if let Some(path) = &self.socket {
            config.socket.path = Some(path.clone());
        }
        if !self.listen.is_empty() {
            let all = self.listen.join(",");
            let (interfaces, addresses): (Vec<_>, Vec<_>) = match all.contains(['[', '{']) {
                true => (Vec::new(), vec![&*all]),
                false => all.split([',', ' ']).partition(|word| config::is_interface_name(word)),
            };
            config.set("listen", &addresses.join(","))?;
            config.set("interfaces.listen", &interfaces.join(","))?;
        }
        if let Some(transport) = &self.transport {
            config.set("transport", transport)?;
        }
        for assignment in &self.set {
            config.assign(assignment)?;
        }
        config.check()?;
        Ok(config)
    }
}

/// What `--check-config` prints. A reader that has gone away is not an error.
pub fn print_config(config: &Config) -> io::Result<()> {
    print_extended_config(&config.clone().into())
}

pub(crate) fn print_extended_config(config: &ExtendedConfig) -> io::Result<()> {
    match io::stdout().write_all(config::reference::extended_file(config).as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
