//! A test's result, for people and as JSON.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::cli::{Sizes, Test};
use super::ledger::Tally;
use crate::text::{counted, short, span};

/// Who talks to whom.
#[derive(Debug, Serialize)]
pub(super) struct Shape {
    pub senders: usize,
    pub receivers: usize,
    /// Pairs of addresses that different daemons serve.
    pub connections: usize,
    pub idle_sockets: u16,
}

#[derive(Debug, Serialize)]
pub(super) struct Stream {
    #[serde(flatten)]
    sizes: Sizes,
    /// From the first send until every receiver has reported.
    seconds: f64,
    messages_per_second: f64,
    bytes_per_second: f64,
    #[serde(flatten)]
    pub tally: Tally,
}

impl Stream {
    pub fn new(sizes: Sizes, tally: Tally, time: Duration) -> Self {
        let seconds = time.as_secs_f64();
        let [messages_per_second, bytes_per_second] =
            [tally.received, tally.bytes].map(|total| total as f64 / seconds);
        Self { sizes, seconds, messages_per_second, bytes_per_second, tally }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Latency {
    #[serde(flatten)]
    sizes: Sizes,
    round_trips: u64,
    min_us: f64,
    mean_us: f64,
    p50_us: f64,
    p90_us: f64,
    p99_us: f64,
    p999_us: f64,
    max_us: f64,
}

impl Latency {
    pub fn new(sizes: Sizes, nanoseconds: &Histogram<u64>) -> Self {
        let [min_us, p50_us, p90_us, p99_us, p999_us, max_us] = [0.0, 0.5, 0.9, 0.99, 0.999, 1.0]
            .map(|quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
        let (round_trips, mean_us) = (nanoseconds.len(), nanoseconds.mean().round() / 1e3);
        Self { sizes, round_trips, min_us, mean_us, p50_us, p90_us, p99_us, p999_us, max_us }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    test: Test,
    #[serde(flatten)]
    shape: Shape,
    pub stream: Option<Stream>,
    latency: Option<Latency>,
    /// Of this process and the daemons that it started, for a message or else a round trip.
    cpu_ns_per_message: Option<f64>,
}

impl Outcome {
    pub fn new(
        test: Test,
        shape: Shape,
        stream: Option<Stream>,
        latency: Option<Latency>,
        cpu: Option<Duration>,
    ) -> Self {
        let count = match (&stream, &latency) {
            (Some(stream), None) => stream.tally.received,
            (None, Some(latency)) => latency.round_trips,
            _ => 0,
        };
        let cpu = cpu.filter(|_| count > 0).map(|cpu| cpu.as_nanos() as f64 / count as f64);
        Self { test, shape, stream, latency, cpu_ns_per_message: cpu }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { senders, receivers, connections, idle_sockets } = self.shape;
        let one = |count: usize| if self.stream.is_some() { count } else { count.min(1) };
        let route = match one(connections) {
            0 => "on one host".into(),
            count => format!("over {}", counted(count, "connection")),
        };
        let ends = [counted(one(senders), "sender"), counted(one(receivers), "receiver")];
        write!(f, "{}: {} to {} {route}", self.test, ends[0], ends[1])?;
        if idle_sockets > 0 {
            write!(f, ", beside {}", counted(idle_sockets.into(), "idle socket"))?;
        }
        writeln!(f)?;
        if let Some(Stream { sizes, seconds, messages_per_second, bytes_per_second, tally }) =
            &self.stream
        {
            let [messages, bytes] = [*messages_per_second, *bytes_per_second].map(short);
            writeln!(f, "  rate        {messages} msg/s, {bytes}B/s, with messages of {sizes}")?;
            let Tally { sent, received, lost, duplicated, reordered, corrupt, .. } = tally;
            writeln!(f, "  verified    {received} of {sent} messages in {seconds:.2}s")?;
            write!(f, "  faults      {lost} lost, {duplicated} duplicated, ")?;
            writeln!(f, "{reordered} reordered, {corrupt} corrupt")?;
        }
        if let Some(l) = &self.latency {
            let [min, p50, p90, p99, p999, max] =
                [l.min_us, l.p50_us, l.p90_us, l.p99_us, l.p999_us, l.max_us].map(microseconds);
            writeln!(f, "  round trip  p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p999}")?;
            writeln!(f, "  range       {min} to {max} in {} trips of {}", l.round_trips, l.sizes)?;
        }
        match self.cpu_ns_per_message {
            Some(ns @ ..1e3) => writeln!(f, "  CPU         {ns:.0}ns each, daemons included"),
            Some(ns) => {
                writeln!(f, "  CPU         {} each, daemons included", microseconds(ns / 1e3))
            }
            None => Ok(()),
        }
    }
}

fn microseconds(figure: f64) -> String {
    span(Duration::from_secs_f64(figure / 1e6))
}
