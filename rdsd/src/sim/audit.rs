//! What the applications sent and received, which the daemons cannot see, and the checks of safety.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::LazyLock;

use rds_proto::wire::MAX_PAYLOAD;

use super::{Host, Tally, host_of, untranslated};

/// A payload starts with its number in its stream, and is at least this long.
pub const SHORTEST: usize = size_of::<u64>();
/// The rest of it is taken from [`NOISE`], at one of this many offsets.
const OFFSETS: usize = 4093;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; MAX_PAYLOAD + OFFSETS];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// A sending socket and a receiving one.
pub type Pair = (SocketAddr, SocketAddr);

#[derive(Debug, Default)]
struct Stream {
    /// The length of each message that was accepted.
    accepted: Vec<usize>,
    /// The number of the message that should arrive next.
    next: usize,
    /// Messages below this number fall under an exception to the promise, and may be lost.
    excused: usize,
    /// Only if its messages have deadlines.
    fates: Option<Fates>,
}

/// How many messages of a stream are known to have come to each end.
#[derive(Clone, Copy, Debug, Default)]
struct Fates {
    arrived: usize,
    expired: usize,
    /// Reported as expired, though they may have arrived.
    in_doubt: usize,
}

impl Stream {
    fn missing(&self) -> usize {
        match self.fates {
            Some(Fates { arrived, expired, in_doubt }) => {
                let sure = self.accepted.len().checked_sub(arrived + expired);
                sure.expect("a message arrived that was said never to have left")
                    .saturating_sub(in_doubt)
            }
            None => self.accepted.len() - self.next.max(self.excused),
        }
    }
}

#[derive(Debug, Default)]
pub struct Audit {
    streams: BTreeMap<Pair, Stream>,
    pub tally: Tally,
}

fn filler((from, to): Pair, number: usize, len: usize) -> &'static [u8] {
    let stream = usize::from(from.port()) * 61 + usize::from(to.port());
    &NOISE[(stream * 67 + number) % OFFSETS..][..len - SHORTEST]
}

/// Both ends name a stream alike, whatever a gateway shows them.
fn stream_of((from, to): Pair) -> Pair {
    [from, to].map(|end| SocketAddr::new(untranslated(end.ip()), end.port())).into()
}

impl Audit {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// The payload of a stream's next message.
    pub fn compose(&self, pair: Pair, len: usize) -> Vec<u8> {
        let number = self.streams.get(&stream_of(pair)).map_or(0, |stream| stream.accepted.len());
        [&(number as u64).to_le_bytes(), filler(pair, number, len)].concat()
    }

    /// A `send` has accepted what [`Self::compose`] gave.
    pub fn accept(&mut self, pair: Pair, len: usize) {
        self.streams.entry(stream_of(pair)).or_default().accepted.push(len);
    }

    /// A `recv` has returned a message. It must be the next one, and whole.
    pub fn receive(&mut self, pair: Pair, payload: &[u8]) {
        let stream = self.streams.get_mut(&stream_of(pair));
        let Some((stream, (number, rest))) = stream.zip(payload.split_first_chunk()) else {
            panic!("invented: nothing like this was sent on {pair:?}");
        };
        let (number, Stream { next, excused, .. }) =
            (u64::from_le_bytes(*number) as usize, &*stream);
        let whole = stream.accepted.get(number) == Some(&payload.len());
        assert!(whole && rest == filler(pair, number, payload.len()), "corrupt: {pair:?}");
        assert!(number >= *next, "duplicated or reordered: {pair:?} got {number} for {next}");
        let may_skip = stream.fates.is_some() || number <= *next.max(excused);
        assert!(may_skip, "lost: {pair:?} got {number} for {next}");
        stream.fates.iter_mut().for_each(|fates| fates.arrived += 1);
        stream.next = number + 1;
        self.count("received");
    }

    /// The stream's messages may be lost, but then each must be reported.
    pub fn may_expire(&mut self, pair: Pair) {
        self.streams.entry(pair).or_default().fates.get_or_insert_default();
    }

    pub fn expire(&mut self, pair: Pair, in_doubt: bool) {
        let fates = self.streams.get_mut(&pair).and_then(|stream| stream.fates.as_mut());
        let fates = fates.expect("only a message with a deadline expires");
        *if in_doubt { &mut fates.in_doubt } else { &mut fates.expired } += 1;
        self.count(if in_doubt { "expired in doubt" } else { "expired" });
    }

    /// What has been accepted so far on the `chosen` streams may be lost.
    pub fn excuse(&mut self, chosen: impl Fn(Pair) -> bool) {
        for (_, stream) in self.streams.iter_mut().filter(|(pair, _)| chosen(**pair)) {
            stream.excused = stream.accepted.len();
        }
    }

    /// A host has lost its state folder. Its new sockets may get again what it had not
    /// acknowledged.
    pub fn lose_state(&mut self, host: Host) {
        let here = |address: SocketAddr| host_of(address.ip()) == host;
        self.excuse(|(from, to)| here(from) || here(to));
        self.streams.iter_mut().filter(|((_, to), _)| here(*to)).for_each(|(_, s)| s.next = 0);
    }

    /// A stream that has messages still to arrive, and how many.
    pub fn outstanding(&self) -> Option<(Pair, usize)> {
        self.streams.iter().map(|(&pair, s)| (pair, s.missing())).find(|&(_, count)| count > 0)
    }
}
