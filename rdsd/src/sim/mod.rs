//! The simulator: real engines, state folders and client libraries on a simulated network, in
//! virtual time. Everything that happens follows from a seed.
//!
//! A scenario makes a [`World`](world::World), has its applications send, and inflicts faults. The
//! [`Audit`](audit::Audit) checks safety as each message arrives. Once the faults have ended, the
//! world checks progress: every accepted message arrives, and every blocked sender resumes.
//!
//! `RDS_SIM_SEEDS=N` runs that many seeds of random faults and of request and reply, and a tenth as
//! many of the other scenarios. They start at `RDS_SIM_FROM`. `RDS_SIM_SEED=N` replays one, and prints all that
//! happens.

mod app;
mod audit;
mod backlog;
pub(crate) mod burst;
mod chaos;
mod crashes;
mod daemon;
mod environment;
mod faults;
mod linux;
mod nat;
mod neighbours;
mod net;
mod notices;
mod operations;
mod operator;
mod request_reply;
mod setup;
mod timing;
mod world;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, panic, thread};

use fastrand::Rng;

/// An index, in the order of addresses.
type Host = usize;
const MAX_HOSTS: usize = 4;

/// How often things happened, to show that the scenarios reach them.
type Tally = BTreeMap<&'static str, u64>;

const MICROSECOND: Duration = Duration::from_micros(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Seeds of each scenario, unless the environment says otherwise.
const SEEDS: u64 = 200;

static REPLAY: LazyLock<Option<u64>> = LazyLock::new(|| number("RDS_SIM_SEED"));

macro_rules! trace {
    ($now:expr, $($text:tt)*) => {
        if $crate::sim::REPLAY.is_some() {
            println!("{:11.6} {}", $now.as_nanos() as f64 / 1e9, format_args!($($text)*));
        }
    };
}
use trace;

fn number(name: &str) -> Option<u64> {
    Some(env::var(name).ok()?.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// One of a host's addresses. No packet ever goes to them.
fn address_of(host: Host, number: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, host as u8, number + 1).into()
}

fn host_of(address: IpAddr) -> Host {
    let IpAddr::V4(address) = address else { panic!("{address} is not simulated") };
    address.octets()[2].into()
}

/// The address that its host knows it by, if a gateway has changed it.
fn untranslated(address: IpAddr) -> IpAddr {
    in_network(address, 10)
}

fn in_network(address: IpAddr, network: u8) -> IpAddr {
    let IpAddr::V4(address) = address else { panic!("{address} is not simulated") };
    let [_, b, c, d] = address.octets();
    Ipv4Addr::new(network, b, c, d).into()
}

/// Every order of magnitude between the two is as likely as any other.
fn between(rng: &mut Rng, least: usize, most: usize) -> usize {
    let floor = least << rng.u32(..=(most / least).ilog2());
    rng.usize(floor..=(2 * floor).min(most))
}

/// The same, for times.
fn span(rng: &mut Rng, least: Duration, most: Duration) -> Duration {
    Duration::from_nanos(between(rng, least.as_nanos() as usize, most.as_nanos() as usize) as u64)
}

/// For a scenario with few ways to go, which gets a tenth of a long campaign's seeds.
fn explore(expected: &[&str], scenario: fn(Rng) -> Tally) {
    let seeds = number("RDS_SIM_SEEDS").map_or(SEEDS, |all| (all / 10).max(all.min(SEEDS)));
    run_seeds(seeds, expected, scenario);
}

fn explore_fully(expected: &[&str], scenario: fn(Rng) -> Tally) {
    run_seeds(number("RDS_SIM_SEEDS").unwrap_or(SEEDS), expected, scenario);
}

/// Runs a scenario for each seed, and checks that between them they met all of `expected`.
fn run_seeds(seeds: u64, expected: &[&str], scenario: fn(Rng) -> Tally) {
    if let Some(seed) = *REPLAY {
        let log = tracing_subscriber::fmt().without_time().with_test_writer().finish();
        return drop(tracing::subscriber::with_default(log, || scenario(Rng::with_seed(seed))));
    }
    let mut total = Tally::new();
    for seed in (number("RDS_SIM_FROM").unwrap_or(0)..).take(seeds as usize) {
        let tally =
            panic::catch_unwind(|| scenario(Rng::with_seed(seed))).unwrap_or_else(|cause| {
                let test = thread::current().name().unwrap_or_default().to_owned();
                println!(
                    "replay: RDS_SIM_SEED={seed} cargo test -p rdsd --lib {test} -- --nocapture"
                );
                panic::resume_unwind(cause)
            });
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
    }
    total.retain(|_, count| *count > 0);
    println!("{seeds} seeds: {total:?}");
    for what in expected.iter().filter(|_| seeds >= SEEDS) {
        assert!(total.contains_key(what), "no seed came to {what}");
    }
}
