//! `rds-bench`: verified streams and round trips.
//!
//! The sending side ([`client`]) drives every test with messages ([`message`]), so the receiving
//! side ([`server`]) is the same on a thread of this process as on another host.

mod cli;
mod client;
mod daemons;
mod ledger;
mod message;
mod progress;
mod report;
mod server;
mod site;
mod topology;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use cli::Cli;
use cli::{Sizes, Test};
use client::{Limits, Sender};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use progress::Progress;
use rds_client::RdsSocket;
use report::{Latency, Outcome, Stream};
use topology::Topology;

use crate::interrupt::Interrupt;
use crate::reach::Reach;
use crate::{args, output};

/// The longest that a blocked thread goes without looking whether it should stop.
const TICK: Duration = Duration::from_millis(100);

/// Runs the command.
pub fn run(cli: Cli) -> Result<()> {
    // Each socket is a descriptor. Daemons started from here inherit the limit.
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
    let interrupt = Interrupt::catch()?;
    if let Some(host) = &cli.serve {
        let mut daemon = cli.daemon.connect()?;
        let address = Reach::of(&mut daemon)?.local(host, None);
        let bind = |port| args::bind(daemon.path(), address, port);
        let sockets = [bind(cli.port)?, bind(cli.port + 1)?];
        output::note(&format!("rds-bench: serving on {address} port {}", cli.port));
        let idle = || {
            while !interrupt.is_raised() {
                thread::sleep(TICK);
            }
            Ok(())
        };
        return serving(sockets.chunks(1), idle);
    }
    let topology = Topology::new(&cli, &interrupt)?;
    let _idle = topology.idle_sockets(cli.idle)?;
    let bench = Bench { cli: &cli, topology: &topology, interrupt: &interrupt };
    for &test in cli.tests.iter().take_while(|_| !interrupt.is_raised()) {
        let outcome = bench.run(test)?;
        let printed = match cli.json {
            true => output::json_line(&outcome),
            false => output::print(&outcome.to_string()),
        };
        let intact = outcome.stream.is_none_or(|stream| stream.tally.is_clean());
        ensure!(intact, "messages were lost, duplicated, reordered or corrupt");
        printed?;
    }
    Ok(())
}

/// Serves each group of sockets on a thread of its own while `work` runs.
fn serving<'a, R>(
    groups: impl Iterator<Item = &'a [RdsSocket]>,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let servers: Vec<_> = groups.map(|g| scope.spawn(|| server::serve(g, &done))).collect();
        let result = work();
        done.store(true, Ordering::Relaxed);
        servers.into_iter().try_for_each(join)?;
        result
    })
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct Bench<'a> {
    cli: &'a Cli,
    topology: &'a Topology,
    interrupt: &'a Interrupt,
}

impl Bench<'_> {
    fn run(&self, test: Test) -> Result<Outcome> {
        let (topology, cli) = (self.topology, self.cli);
        let (sinks, sink_addresses) = topology.receivers(usize::MAX, cli.port)?;
        let (echoes, echo_address) = topology.receivers(1, cli.port + 1)?;
        let groups = sinks.chunks(sinks.len().div_ceil(cli.threads.into()).max(1));
        serving(groups.chain(echoes.chunks(1)), || {
            let streams = if test == Test::Latency { 0 } else { usize::MAX };
            let streamers = topology.senders(streams)?;
            if let Some(tos) = cli.bulk_tos.filter(|_| test == Test::Loaded) {
                streamers.iter().try_for_each(|socket| socket.set_tos(tos))?;
            }
            let mut streamers = self.greet(streamers, &sink_addresses)?;
            let pingers = usize::from(test != Test::Stream);
            let pinger = self.greet(topology.senders(pingers)?, &echo_address)?.pop();
            let cpu = topology.cpu_time();
            let (stream, latency) = self.measure(test, &mut streamers, pinger.as_ref())?;
            let cpu = topology.cpu_time().zip(cpu).map(|(after, before)| after - before);
            Ok(Outcome::new(test, topology.shape(cli.idle), stream, latency, cpu))
        })
    }

    /// Brings every connection up, so that no measurement includes that.
    fn greet(&self, sockets: Vec<RdsSocket>, peers: &[SocketAddr]) -> Result<Vec<Sender<'_>>> {
        let sender = |socket| Sender::new(socket, peers, self.cli.patience, self.interrupt);
        let senders = sockets.into_iter().map(sender).collect::<Result<Vec<_>>>()?;
        client::greet(&senders)?;
        Ok(senders)
    }

    fn measure(
        &self,
        test: Test,
        streamers: &mut [Sender<'_>],
        pinger: Option<&Sender<'_>>,
    ) -> Result<(Option<Stream>, Option<Latency>)> {
        let (cli, progress, stop) = (self.cli, Progress::default(), AtomicBool::new(false));
        let time = cli.time.or(cli.count.is_none().then_some(Duration::from_secs(2)));
        let limits = Limits { time, count: cli.count, rate: cli.rate, stop: &stop };
        let background = Limits { time: None, count: None, rate: None, stop: &stop };
        let unseen = Progress::default();
        thread::scope(|scope| {
            let _display = (!cli.quiet).then(|| progress.show(scope, test));
            let Some(pinger) = pinger else {
                let stream = self.stream(scope, streamers, cli.size, limits, &progress);
                return Ok((Some(stream()?), None));
            };
            let bulk = (!streamers.is_empty())
                .then(|| self.stream(scope, streamers, cli.bulk_size, background, &unseen));
            let latency = client::round_trips(pinger, cli.size, limits, &progress);
            stop.store(true, Ordering::Relaxed);
            Ok((bulk.map(|finish| finish()).transpose()?, Some(latency?)))
        })
    }

    /// Starts the sending threads, and returns what waits for their result.
    fn stream<'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        senders: &'scope mut [Sender<'_>],
        sizes: Sizes,
        limits: Limits<'scope>,
        progress: &'scope Progress,
    ) -> impl FnOnce() -> Result<Stream> + 'scope {
        let groups = senders.chunks_mut(senders.len().div_ceil(self.cli.threads.into()));
        let (count, burst, start) = (groups.len(), self.cli.burst, Instant::now());
        let spawn = |(index, group)| {
            let share = limits.share(index as u64, count as u64);
            scope.spawn(move || client::stream(group, sizes, burst, share, progress))
        };
        let threads: Vec<_> = groups.enumerate().map(spawn).collect();
        move || {
            let tally = threads.into_iter().map(join).sum::<Result<_>>()?;
            Ok(Stream::new(sizes, tally, start.elapsed()))
        }
    }
}
