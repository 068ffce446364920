//! Nothing hangs, and nobody waits for a slow neighbour. `make flow` runs these at full size.

mod idle;
mod lanes;
mod request_reply;
mod stopped_reader;

use rds_tests::Daemon;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// One daemon, or two that talk over TCP. The first and the last are a test's two ends.
fn hosts(count: usize) -> Vec<Daemon> {
    match count {
        1 => vec![Daemon::start()],
        _ => <[Daemon; 2]>::from(Daemon::pair()).into(),
    }
}
