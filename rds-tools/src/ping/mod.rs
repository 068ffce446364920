//! `rds-ping`: empty messages to port 0, which every RDS host answers.

mod sockets;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use rds_client::control::{ConnectionState, DetailedConnection};
use rds_client::{Daemon, Reason};

use self::sockets::{Ping, Sockets};
use crate::args::{self, Host, Locator};
use crate::interrupt::{Interrupt, is_retryable};
use crate::reach::{Ends, Reach};
use crate::{info, output, text};

/// The longest that a signal between two calls can go unnoticed.
const TICK: Duration = Duration::from_millis(200);

/// Checks that a host answers over RDS, and times the round trip
#[derive(Debug, Parser)]
#[command(name = "rds-ping", version, args_override_self = true)]
#[command(after_help = "Exits with 0 if all COUNT pings were answered, or without -c if any was.")]
pub struct Cli {
    /// Stop after this many pings [default: run until interrupted]
    #[arg(short, long, value_parser = |text: &str| args::number::<u64>(text, 1..=u64::MAX))]
    count: Option<u64>,
    /// The time between pings; with 0, each follows the answer to the last
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = args::time)]
    interval: Duration,
    /// How many sockets take turns to send, from 1 to 32
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = |text: &str| args::number::<u8>(text, 1..=32))]
    sockets: u8,
    /// Send from this address or host name [default: one that rdsd serves and that leads to PEER]
    #[arg(short = 'I', long, value_parser = args::host)]
    local: Option<Host>,
    /// The type of service, or lane; a kernel peer on TCP has only lane 0
    #[arg(short = 'Q', long, default_value_t = 0)]
    #[arg(value_parser = |text: &str| args::number::<u8>(text, 0..=255))]
    tos: u8,
    /// How long to wait for an answer before saying what is wrong, or giving up on the last ping
    #[arg(short = 'W', long, value_name = "SECONDS", default_value = "3")]
    #[arg(value_parser = args::positive_time)]
    timeout: Duration,
    /// An IP address or a host name
    peer: String,
    #[command(flatten)]
    daemon: Locator,
}

/// Runs the command.
pub fn run(cli: Cli) -> Result<()> {
    let mut daemon = cli.daemon.connect()?;
    let host =
        args::host(&cli.peer).map_err(|why| anyhow!("cannot resolve {:?}: {why}", cli.peer))?;
    let reach = Reach::of(&mut daemon)?;
    let (local, peer) = reach.ends(cli.local.as_ref(), &host, cli.timeout)?;
    let sockets = Sockets::open(daemon.path(), (local, peer), cli.tos, cli.sockets)?;
    let now = Instant::now();
    let mut pinger = Pinger {
        cli: &cli,
        reach,
        sockets,
        ends: (local, peer),
        sent: 0,
        last_sent: now,
        last_news: now,
        times: Times::default(),
    };
    let outcome = pinger.run(&Interrupt::catch()?);
    // Cancel unanswered pings, or the daemon would go on trying to deliver them. The call would
    // wait for a daemon that is gone, so check first that it is there.
    if pinger.sockets.are_waiting() && Daemon::at(daemon.path()).is_ok() {
        pinger.sockets.cancel();
    }
    outcome?;
    pinger.conclude()
}

/// Whether it is down, and nothing took its latest attempt.
fn is_refused(connection: &DetailedConnection) -> bool {
    let reason = connection.history.last().map(|drop| drop.reason.parse());
    connection.state != ConnectionState::Up && reason == Some(Ok(Reason::ConnConnectFail))
}

#[derive(Default)]
struct Times {
    count: u64,
    least: Option<Duration>,
    most: Duration,
    sum: Duration,
}

struct Pinger<'a> {
    cli: &'a Cli,
    sockets: Sockets,
    reach: Reach,
    ends: Ends,
    sent: u64,
    last_sent: Instant,
    /// The latest answer or complaint, or the start of the present wait.
    last_news: Instant,
    times: Times,
}

impl Pinger<'_> {
    fn run(&mut self, interrupt: &Interrupt) -> Result<()> {
        while !interrupt.is_raised() {
            let all_sent = Some(self.sent) == self.cli.count;
            let held = self.cli.interval.is_zero() && self.sockets.are_waiting();
            let until_due = match self.sent {
                0 => Duration::ZERO,
                _ if all_sent || held => TICK,
                _ => self.cli.interval.saturating_sub(self.last_sent.elapsed()),
            };
            let overdue = |since: Instant| since.elapsed() >= self.cli.timeout;
            let hopeless =
                overdue(self.last_sent) && (all_sent || held && self.cli.count.is_some());
            if all_sent && !self.sockets.are_waiting() || hopeless {
                break;
            }
            if self.sockets.are_waiting() && overdue(self.last_news) {
                output::note(&format!("no answer yet{}", self.diagnosis()));
                self.last_news = Instant::now();
            }
            let sent = until_due.is_zero() && self.send()?;
            let wait = match (sent, until_due.is_zero()) {
                (true, _) => Duration::from_nanos(1),
                (false, true) => TICK,
                (false, false) => until_due.min(TICK),
            };
            self.receive(wait)?;
        }
        Ok(())
    }

    /// Whether there was room for a ping.
    fn send(&mut self) -> Result<bool> {
        let (now, was_waiting) = (Instant::now(), self.sockets.are_waiting());
        match self.sockets.send(Ping { number: self.sent + 1, left: now }) {
            Err(error) if is_retryable(&error) => return Ok(false),
            result => result.with_context(|| format!("cannot send to {}", self.ends.1))?,
        };
        if !was_waiting {
            self.last_news = now;
        }
        (self.sent, self.last_sent) = (self.sent + 1, now);
        Ok(true)
    }

    fn receive(&mut self, wait: Duration) -> Result<()> {
        let Some(Ping { number, left }) = self.sockets.receive(wait)? else { return Ok(()) };
        let (time, times) = (left.elapsed(), &mut self.times);
        self.last_news = Instant::now();
        times.count += 1;
        times.least = Some(times.least.map_or(time, |least| least.min(time)));
        (times.most, times.sum) = (times.most.max(time), times.sum + time);
        output::line(&format!("{:4}: {} usec", number, time.as_micros()))
    }

    /// What the daemon knows about why there is no answer, as the end of a sentence.
    fn diagnosis(&self) -> String {
        let report =
            match self.cli.daemon.connect().and_then(|mut daemon| daemon.detailed_report(false)) {
                Ok(report) => report,
                Err(error) => return format!(": {error}"),
            };
        let ours = report.connections.iter().filter(|c| (c.local, c.remote) == self.ends);
        // Of several paths, one that is in trouble explains more.
        let is_calm = |c: &DetailedConnection| c.state == ConnectionState::Up || c.details.dormant;
        let Some(connection) = ours.min_by_key(|c| (c.tos != self.cli.tos, is_calm(c))) else {
            return String::new();
        };
        let state = connection.state;
        if let Some(why) =
            self.reach.explain_silence(self.ends.1).filter(|_| is_refused(connection))
        {
            return format!(": {why}");
        }
        match connection.history.last().filter(|_| state != ConnectionState::Up) {
            None => format!(": the connection is {state}"),
            Some(drop) => {
                let advice = info::advice(&drop.reason);
                format!(": the connection is {state} after {}. {advice}", info::cause(drop))
            }
        }
    }

    fn conclude(&self) -> Result<()> {
        let (Times { count, least, most, sum }, (local, peer)) = (&self.times, self.ends);
        let mut summary = format!("{local} -> {peer}: {} sent, {count} answered", self.sent);
        if let Some(least) = *least {
            let [least, mean, most] = [least, sum.div_f64(*count as f64), *most].map(text::span);
            summary += &format!(", min {least}, mean {mean}, max {most}");
        }
        output::line(&summary)?;
        let enough = *count >= self.cli.count.unwrap_or(1);
        ensure!(enough, "{peer} did not answer every ping{}", self.diagnosis());
        Ok(())
    }
}
