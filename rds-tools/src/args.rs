//! Kinds of argument that the commands share.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueHint};
use rds_client::{ControlError, Daemon, RdsSocket};

/// Keeps sums with `Instant` from overflowing.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Which daemon to talk to.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Locator {
    /// The daemon's Unix socket [default: $RDSD_SOCKET, else /run/rdsd/rdsd.sock, else under
    /// $XDG_RUNTIME_DIR]
    #[arg(long, global = true, value_name = "PATH", value_hint = ValueHint::FilePath)]
    #[arg(display_order = 100)]
    pub socket: Option<PathBuf>,
}

impl Locator {
    pub fn connect(&self) -> Result<Daemon, ControlError> {
        self.socket.as_ref().map_or_else(Daemon::find, Daemon::at)
    }
}

/// Binds a socket, and names the address if that fails.
pub(crate) fn bind(daemon: &Path, address: IpAddr, port: u16) -> anyhow::Result<RdsSocket> {
    RdsSocket::bind_at(daemon, (address, port))
        .map_err(|error| anyhow::anyhow!("cannot bind to {address} port {port}: {error}"))
}

/// A time in seconds, such as `0.5`, or with a unit, such as `500ms`.
pub(crate) fn time(text: &str) -> Result<Duration, String> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let time = time.ok_or("expected seconds, such as 0.5, or a time with a unit, such as 500ms")?;
    Ok(time.min(LONGEST))
}

/// The same, above zero.
pub(crate) fn positive_time(text: &str) -> Result<Duration, String> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "it must be above zero".into())
}

/// An IP address in the form that the daemon reports it in.
pub(crate) fn address(text: &str) -> Result<IpAddr, String> {
    let address = text.parse().map_err(|_| "expected an IP address, such as 10.0.0.1 or ::1")?;
    Ok(IpAddr::to_canonical(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_need_no_unit() {
        assert_eq!(time("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(time("20ms"), Ok(Duration::from_millis(20)));
        assert_eq!(time("1e19"), Ok(LONGEST));
        assert!(["-1", "nan", "inf", "soon", ""].iter().all(|text| time(text).is_err()));
        assert!(positive_time("0").is_err());
    }
}
