//! The sending side.

use std::collections::BTreeSet;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use hdrhistogram::Histogram;
use rds_client::RdsSocket;

use super::TICK;
use super::cli::Sizes;
use super::ledger::Tally;
use super::message::{HEADER, Header, Kind};
use super::progress::Progress;
use super::report::Latency;
use crate::interrupt::{Interrupt, is_retryable};
use crate::text;

/// About how many bytes are sent between two looks at the clock.
const BATCH_BYTES: usize = 256 << 10;
/// Round trips that touch the queues' pages before any is timed.
const WARM_UP: u64 = 20;
/// After Ctrl-C, how long a stream that does not move is still waited for.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(2);

/// When a test ends, and how fast it may go.
#[derive(Clone, Copy)]
pub(super) struct Limits<'a> {
    pub time: Option<Duration>,
    pub count: Option<u64>,
    pub rate: Option<u64>,
    pub stop: &'a AtomicBool,
}

impl Limits<'_> {
    /// The part that falls to one of several threads.
    pub fn share(self, index: u64, threads: u64) -> Self {
        let part = |total: u64| total / threads + u64::from(index < total % threads);
        Self { count: self.count.map(part), rate: self.rate.map(|rate| part(rate).max(1)), ..self }
    }

    /// Waits until more is due, and says how many, up to `most`. Zero ends the test.
    fn allow(&self, start: Instant, done: u64, most: u64, interrupt: &Interrupt) -> u64 {
        let most = most.min(self.count.map_or(most, |count| count - done));
        loop {
            let elapsed = start.elapsed();
            let stopped = self.stop.load(Ordering::Relaxed) || interrupt.is_raised();
            if most == 0 || stopped || self.time.is_some_and(|time| elapsed >= time) {
                return 0;
            }
            let Some(rate) = self.rate else { return most };
            match Duration::from_secs_f64(done as f64 / rate as f64).checked_sub(elapsed) {
                Some(early) => thread::sleep(early.min(TICK)),
                None => return most.min(rate.div_ceil(1000)),
            }
        }
    }
}

/// One socket, with a stream to each receiver.
pub(super) struct Sender<'a> {
    socket: RdsSocket,
    /// Each receiver, and the number of its next message.
    streams: Vec<(SocketAddr, u64)>,
    timeout: Duration,
    interrupt: &'a Interrupt,
}

impl<'a> Sender<'a> {
    pub fn new(
        socket: RdsSocket,
        peers: &[SocketAddr],
        timeout: Duration,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        socket.set_read_timeout(Some(TICK))?;
        socket.set_write_timeout(Some(TICK))?;
        socket.set_report_undelivered(true);
        Ok(Self { socket, streams: peers.iter().map(|&to| (to, 0)).collect(), timeout, interrupt })
    }

    /// Repeats `call` while it would block, for up to `self.timeout`.
    #[inline]
    fn retry<R>(&self, peer: SocketAddr, mut call: impl FnMut() -> io::Result<R>) -> Result<R> {
        let mut since = None;
        loop {
            match call() {
                Ok(result) => return Ok(result),
                Err(error) => {
                    self.check_retry(error, peer, *since.get_or_insert_with(Instant::now))?
                }
            }
        }
    }

    #[cold]
    fn check_retry(&self, error: io::Error, peer: SocketAddr, since: Instant) -> Result<()> {
        if error.kind() == io::ErrorKind::ConnectionRefused {
            return Err(anyhow!("{error}; is `rds-bench --serve {}` running there?", peer.ip()));
        }
        ensure!(is_retryable(&error), "cannot exchange messages with {peer}: {error}");
        let waited = since.elapsed();
        let limit = if self.interrupt.is_raised() { INTERRUPT_TIMEOUT } else { self.timeout };
        let hint = "rds-info -d shows why connections drop";
        ensure!(waited < limit, "{peer} has not responded for {}; {hint}", text::span(waited));
        Ok(())
    }

    #[inline]
    fn send(&self, to: SocketAddr, header: Header) -> Result<()> {
        let word = header.bytes();
        let parts = [IoSlice::new(&word), IoSlice::new(header.body().unwrap_or_default())];
        self.retry(to, || self.socket.send_vectored(&parts, Some(to))).map(drop)
    }

    fn send_to_all(&self, kind: Kind) -> Result<()> {
        let mut streams = self.streams.iter();
        streams.try_for_each(|&(to, next)| self.send(to, Header::new(kind, next, HEADER)))
    }

    /// The body of one answer of this kind from each receiver.
    fn receive_from_all(&self, kind: Kind) -> Result<Vec<Vec<u8>>> {
        let mut silent: BTreeSet<_> = self.streams.iter().map(|&(peer, _)| peer).collect();
        let mut bodies = Vec::new();
        while let Some(&peer) = silent.first() {
            let mut take = |message: &[u8], from| {
                let answer = Header::split(message).filter(|(h, _)| h.kind() == Some(kind));
                bodies.extend(answer.filter(|_| silent.remove(&from)).map(|(_, b)| b.to_vec()));
            };
            self.retry(peer, || self.socket.recv_with(&mut take))?;
        }
        Ok(bodies)
    }

    fn round_trip(&self, number: u64, len: usize) -> Result<Duration> {
        let (peer, header) = (self.streams[0].0, Header::new(Kind::Echo, number, len));
        let is_echo = |message: &[u8], from| {
            from == peer && Header::split(message) == header.body().map(|body| (header, body))
        };
        let start = Instant::now();
        self.send(peer, header)?;
        let intact = self.retry(peer, || self.socket.recv_with(is_echo))?;
        ensure!(intact, "the answer to round trip {number} is not what was sent");
        Ok(start.elapsed())
    }
}

/// Opens every stream.
pub(super) fn greet(senders: &[Sender<'_>]) -> Result<()> {
    senders.iter().try_for_each(|sender| sender.send_to_all(Kind::Hello))?;
    senders.iter().try_for_each(|sender| sender.receive_from_all(Kind::Ready).map(drop))
}

/// Sends `burst` messages on each stream in turn, then waits for the receivers' tallies.
pub(super) fn stream(
    senders: &mut [Sender<'_>],
    sizes: Sizes,
    burst: u64,
    limits: Limits<'_>,
    progress: &Progress,
) -> Result<Tally> {
    let (start, interrupt) = (Instant::now(), senders[0].interrupt);
    let batch = (BATCH_BYTES / sizes.most).clamp(1, 1024) as u64;
    let mut random = fastrand::Rng::new();
    let (mut sent, mut which, mut stream, mut in_burst) = (0, 0, 0, 0);
    while let due @ 1.. = limits.allow(start, sent, batch, interrupt) {
        for _ in 0..due {
            let sender = &mut senders[which];
            let (to, number) = sender.streams[stream];
            sender.send(to, Header::new(Kind::Data, number, sizes.pick(&mut random)))?;
            sender.streams[stream].1 += 1;
            let streams = sender.streams.len();
            let _ = wraps(&mut in_burst, burst as usize)
                && wraps(&mut stream, streams)
                && wraps(&mut which, senders.len());
        }
        sent += due;
        progress.add(due);
    }
    senders.iter().try_for_each(|sender| sender.send_to_all(Kind::End))?;
    let mut tallies = Vec::new();
    for sender in senders.iter() {
        for body in sender.receive_from_all(Kind::Tally)? {
            tallies.push(serde_json::from_slice(&body).context("a receiver's tally is corrupt")?);
        }
    }
    Ok(Tally { sent, ..tallies.into_iter().sum() })
}

/// Adds one to `digit` modulo `base`, and says whether it wrapped to zero.
#[inline]
fn wraps(digit: &mut usize, base: usize) -> bool {
    *digit = if *digit + 1 == base { 0 } else { *digit + 1 };
    *digit == 0
}

/// Times round trips, one at a time.
pub(super) fn round_trips(
    sender: &Sender<'_>,
    sizes: Sizes,
    limits: Limits<'_>,
    progress: &Progress,
) -> Result<Latency> {
    let (mut random, mut nanoseconds) = (fastrand::Rng::new(), Histogram::<u64>::new(3)?);
    (0..WARM_UP).try_for_each(|number| sender.round_trip(number, sizes.most).map(drop))?;
    let start = Instant::now();
    while limits.allow(start, nanoseconds.len(), 1, sender.interrupt) > 0 {
        let time = sender.round_trip(WARM_UP + nanoseconds.len(), sizes.pick(&mut random))?;
        nanoseconds.record(time.as_nanos() as u64)?;
        progress.add(1);
    }
    // The receiver forgets the stream that the greeting opened.
    sender.send_to_all(Kind::End)?;
    sender.receive_from_all(Kind::Tally)?;
    Ok(Latency::new(sizes, &nanoseconds))
}
