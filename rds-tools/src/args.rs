//! Kinds of argument that the commands share.

use std::fmt;
use std::net::{IpAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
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

/// A whole number, which as for Oracle's commands may be hexadecimal (`0x10`), and may end in `k`,
/// `m` or `g` for a power of 1,024.
pub(crate) fn number<T: TryFrom<u64>>(text: &str, range: RangeInclusive<u64>) -> Result<T, String> {
    let text = text.to_ascii_lowercase();
    let scaled = |(suffix, shift)| Some((text.strip_suffix(suffix)?, 1u64 << shift));
    let suffixes = [('k', 10), ('m', 20), ('g', 30)];
    let (digits, scale) = suffixes.into_iter().find_map(scaled).unwrap_or((&text, 1));
    let (digits, radix) = digits.strip_prefix("0x").map_or((digits, 10), |digits| (digits, 16));
    let number = u64::from_str_radix(digits, radix).ok().and_then(|n| n.checked_mul(scale));
    let number = number.filter(|n| range.contains(n)).and_then(|n| n.try_into().ok());
    number.ok_or_else(|| match range.into_inner() {
        (least, u64::MAX) => format!("expected a whole number, {least} or more"),
        (least, most) => format!("expected a whole number from {least} to {most}"),
    })
}

/// An IP address or a host name, and its addresses in the form that the daemon reports them in.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    name: String,
    /// At least one, in the resolver's order.
    addresses: Vec<IpAddr>,
}

impl Host {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + Clone {
        self.addresses.iter().copied()
    }

    /// The first of the addresses that have the least key.
    pub fn best_by<K: Ord>(&self, key: impl Fn(&IpAddr) -> K) -> IpAddr {
        self.addresses().min_by_key(key).expect("a host has an address")
    }

    /// The same host, with IPv4 preferred whatever the resolver's order.
    pub fn ipv4_first(mut self) -> Self {
        self.addresses.sort_by_key(IpAddr::is_ipv6);
        self
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self { name: address.to_string(), addresses: vec![address] }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

pub(crate) fn host(text: &str) -> Result<Host, String> {
    const EXPECTED: &str = "expected an IP address, such as 10.0.0.1 or ::1, or a host name";
    // No name server need be asked about what cannot be a name.
    if text.is_empty() || !text.chars().all(|c| c.is_alphanumeric() || ".-_:%".contains(c)) {
        return Err(EXPECTED.into());
    }
    let mut addresses = Vec::new();
    for found in (text, 0).to_socket_addrs().map_err(|error| format!("{EXPECTED} ({error})"))? {
        let address = found.ip().to_canonical();
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    if addresses.is_empty() {
        Err(EXPECTED.into())
    } else {
        Ok(Host { name: text.into(), addresses })
    }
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

    #[test]
    fn times_and_numbers_may_be_written_as_for_oracles_commands() {
        let times = ["5msec", "0.5ms", "250us", "250usec"].map(|text| time(text).unwrap());
        assert_eq!(times, [5000, 500, 250, 250].map(Duration::from_micros));
        let any = |text| number::<u64>(text, 0..=u64::MAX);
        let numbers = ["010", "0x1F", "2k", "1M", "0x2g"].map(|text| any(text).unwrap());
        assert_eq!(numbers, [10, 31, 2048, 1 << 20, 2 << 30]);
        assert!(["", "k", "0x", "-1", "1.5", "99999999999g"].iter().all(|text| any(text).is_err()));
        assert_eq!(
            number::<u8>("1k", 0..=255),
            Err("expected a whole number from 0 to 255".into())
        );
    }
}
