//! The command line.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Parser, ValueEnum, value_parser};
use rds_client::MAX_MESSAGE;
use serde::Serialize;

use super::message::HEADER;
use crate::args::{self, Host, Locator};

const EXAMPLES: &str = "\
Examples:
  rds-bench --spawn                              through two daemons of its own
  rds-bench --spawn stream --size 8KiB --json
  rds-bench --spawn --senders 40 --receivers 25  over 1,000 connections
  rds-bench                                      on this host, through the running daemon
  rds-bench --serve 10.0.0.2                     on one host, and then on another:
  rds-bench --peer 10.0.0.2

Every message is checked. It exits with 1 if any was lost, duplicated, reordered or corrupt.";

/// Measures the message rate and round trip of rdsd, and verifies every message
#[derive(Debug, Parser)]
#[command(name = "rds-bench", version, after_help = EXAMPLES)]
pub struct Cli {
    /// What to measure
    #[arg(value_name = "TEST", default_values = ["stream", "latency"])]
    pub(super) tests: Vec<Test>,
    /// The size of a message, from 8 to 1MiB, or a range such as 8..64KiB
    #[arg(short, long, default_value = "64", value_parser = sizes)]
    pub(super) size: Sizes,
    /// The size of the messages that the loaded test streams
    #[arg(long, value_name = "SIZE", default_value = "64KiB", value_parser = sizes)]
    pub(super) bulk_size: Sizes,
    /// How long each test runs [default: 2, or no limit with --count]
    #[arg(short, long, value_name = "SECONDS", value_parser = args::positive_time)]
    pub(super) time: Option<Duration>,
    /// End each test after this many messages or round trips
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(super) count: Option<u64>,
    /// Send at most this many messages or round trips a second
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(super) rate: Option<u64>,
    /// Messages sent to one receiver before turning to the next
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub(super) burst: u64,
    /// Share the sending sockets among this many threads, and the receiving sockets likewise
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    pub(super) threads: u16,
    /// Give up when nothing has moved for this long
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = args::positive_time)]
    pub(super) patience: Duration,
    /// Print each test's result as one line of JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Show no progress
    #[arg(short, long)]
    pub(super) quiet: bool,

    /// Start daemons on loopback for this run, and stop them afterwards
    #[arg(long, value_name = "DAEMONS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "two", help_heading = "Where")]
    #[arg(conflicts_with_all = ["from", "to", "peer", "socket"])]
    pub(super) spawn: Option<Spawn>,
    /// A setting for those daemons; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "spawn", help_heading = "Where")]
    #[arg(conflicts_with_all = ["from", "to", "peer", "socket"])]
    pub(super) set: Vec<String>,
    /// Send from this address, through the daemon at SOCKET if given; may be repeated [default:
    /// the daemon's first address]
    #[arg(long, value_name = "ADDR[@SOCKET]", value_parser = place, help_heading = "Where")]
    pub(super) from: Vec<Place>,
    /// Receive at this address, likewise; may be repeated [default: the first --from]
    #[arg(long, value_name = "ADDR[@SOCKET]", value_parser = place, help_heading = "Where")]
    pub(super) to: Vec<Place>,
    /// Send to a host that runs --serve; may be repeated
    #[arg(long, value_name = "ADDR", value_parser = args::host, help_heading = "Where")]
    #[arg(conflicts_with_all = ["to", "receivers"])]
    pub(super) peer: Vec<Host>,
    /// Receive at this address for other hosts' --peer, until interrupted
    #[arg(long, value_name = "ADDR", value_parser = args::host, help_heading = "Where")]
    #[arg(conflicts_with_all = ["tests", "spawn", "set", "from", "to", "peer"])]
    pub(super) serve: Option<Host>,
    /// For --serve and --peer: this RDS port and the next
    #[arg(long, default_value_t = 4100, value_parser = value_parser!(u16).range(2..65535))]
    #[arg(help_heading = "Where")]
    pub(super) port: u16,
    /// Sending sockets at each --from; with --spawn, each has an address of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=8000))]
    #[arg(help_heading = "Where")]
    pub(super) senders: u16,
    /// Receiving sockets, likewise; every sender sends to all of them
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u16).range(1..=8000))]
    #[arg(help_heading = "Where")]
    pub(super) receivers: u16,
    /// Keep this many idle sockets open on each daemon
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Where")]
    pub(super) idle: u16,
    /// The type of service, or lane; a kernel peer on TCP has only lane 0
    #[arg(short = 'Q', long, default_value_t = 0, help_heading = "Where")]
    pub(super) tos: u8,
    /// The lane of the stream in the loaded test [default: --tos]
    #[arg(long, value_name = "TOS", help_heading = "Where")]
    pub(super) bulk_tos: Option<u8>,
    #[command(flatten)]
    pub(super) daemon: Locator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Test {
    /// The rate of a one-way stream
    Stream,
    /// Round trips, one at a time
    Latency,
    /// Round trips beside a bulk stream, on the same connection unless it has --bulk-tos
    Loaded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Spawn {
    /// One daemon for both sides: same-host delivery
    One,
    /// One for the senders and one for the receivers
    Two,
    /// One for each address
    Each,
}

/// An address, and the daemon that serves it if that is not the usual one.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub host: Host,
    pub socket: Option<PathBuf>,
}

fn place(text: &str) -> Result<Place, String> {
    let (address, socket) = text.split_once('@').map_or((text, None), |(a, s)| (a, Some(s.into())));
    Ok(Place { host: args::host(address)?, socket })
}

/// The sizes of messages, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Sizes {
    #[serde(rename = "min_size")]
    pub least: usize,
    #[serde(rename = "max_size")]
    pub most: usize,
}

impl Sizes {
    /// Every power of two is as likely as the next, so that large messages do not crowd small out.
    #[inline]
    pub fn pick(self, random: &mut fastrand::Rng) -> usize {
        if self.least == self.most {
            return self.least;
        }
        let octave = 1 << random.u32(self.least.ilog2()..=self.most.ilog2());
        random.usize(self.least.max(octave)..=self.most.min(2 * octave - 1))
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { least, most } if least == most => write!(f, "{least} B"),
            Self { least, most } => write!(f, "{least} to {most} B"),
        }
    }
}

fn sizes(text: &str) -> Result<Sizes, String> {
    let one = |text: &str| match text.trim().parse::<ByteSize>().map(|size| size.as_u64() as usize)
    {
        Ok(size @ HEADER..=MAX_MESSAGE) => Ok(size),
        _ => Err(format!("expected a size from {HEADER} to 1MiB, or a range such as 8..64KiB")),
    };
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    let sizes = Sizes { least: one(least)?, most: one(most)? };
    if sizes.least > sizes.most { Err("the smaller size goes first".into()) } else { Ok(sizes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_gives_sizes_from_end_to_end() {
        let (range, mut random) = (sizes("10..1MiB").unwrap(), fastrand::Rng::with_seed(1));
        let picks: Vec<_> = (0..10_000).map(|_| range.pick(&mut random)).collect();
        assert_eq!((picks.iter().min(), picks.iter().max()), (Some(&10), Some(&MAX_MESSAGE)));
        assert!(["7", "2MiB", "9..8", "..", "big"].iter().all(|text| sizes(text).is_err()));
    }
}
