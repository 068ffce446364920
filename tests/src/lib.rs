//! The harness for tests with real processes, network namespaces and guests.
//!
//! `docs/testing.md` is the guide. Everything here panics when it fails, and ends what it
//! started when dropped.

pub mod audit;
pub mod bonding;
pub mod c_library;
pub mod certificates;
mod daemon;
pub mod lab;
mod netns;
pub mod operations;
pub mod packages;
mod paths;
pub mod peer;
pub mod probe;
mod process;
pub mod requests;
mod traffic;
pub mod transport_suite;

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};
use std::{env, io, thread};

pub use daemon::{Daemon, DaemonBuilder};
pub use netns::Netns;
pub use nix::sys::signal::Signal;
pub use paths::{Build, binary, c_program, preload_library, source, target_dir};
pub use process::{Finished, Process, run, sh, shell};
pub use traffic::Traffic;

/// How long to wait for what should take moments. Only a failing test waits it out.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Waits for `condition` to hold.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Waits for `attempt` to give a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    wait_within(TIMEOUT, what, attempt)
}

/// Like [`wait_for`], with another limit.
#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(value) = attempt() {
            return value;
        }
        assert!(waited < limit, "waited {limit:?} in vain for: {what}");
        thread::sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}

/// Says, past the test runner's capture, that this test cannot run here. Fails under `CI=true`.
#[track_caller]
pub fn skip(why: impl Display) {
    let line = format!("SKIPPED {}: {why}\n", test_name());
    assert!(env::var("CI").as_deref() != Ok("true"), "CI may skip nothing: {line}");
    io::stderr().write_all(line.as_bytes()).unwrap();
    // `make test` repeats these at its end.
    if let Some(list) = env::var_os("RDS_SKIPPED") {
        let mut list = OpenOptions::new().create(true).append(true).open(list).unwrap();
        list.write_all(line.as_bytes()).unwrap();
    }
}

/// A test's size: the environment variable `name`, or else `default`.
pub fn scale(name: &str, default: u64) -> u64 {
    env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// A random loopback address, so that tests and whole test runs can share a machine.
pub fn address() -> IpAddr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255)).into()
}

/// Two such addresses, the lower first.
pub fn address_pair() -> (IpAddr, IpAddr) {
    loop {
        let (lower, higher) = (address(), address());
        if lower < higher {
            return (lower, higher);
        }
    }
}

/// The test runner names each test's thread after it.
fn test_name() -> String {
    thread::current().name().expect("call this on the test's own thread").to_owned()
}
