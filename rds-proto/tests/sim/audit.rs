//! What really happened, which the hosts cannot see, and the checks against it.

use std::collections::BTreeMap;

use rds_proto::DropReason::{self, InvConnState, PeerRestart, UserReset};
use rds_proto::{Failure, Time};

use crate::{Host, MAX_HOSTS};

/// A message, as far as checking goes.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// How many times its sender had lost its state.
    life: u32,
    /// Counts from 0 in each life, for each receiver.
    number: u64,
    pub chunks: u32,
}

/// The messages from one host to another, in one life of the sender.
#[derive(Clone, Copy, Debug, Default)]
struct Stream {
    sent: u64,
    /// Those below this have been delivered, in some life of the receiver.
    delivered: u64,
    /// Those below this have left the sender's log.
    freed: u64,
}

/// A connection that was up and is not any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outage {
    pub host: Host,
    pub peer: Host,
    pub reason: DropReason,
    pub at: Time,
}

#[derive(Debug, Default)]
pub struct Audit {
    lives: [u32; MAX_HOSTS],
    streams: BTreeMap<(Host, Host, u32), Stream>,
    /// By sender and receiver, the latest delivery in the receiver's present life.
    latest: [[Option<Message>; MAX_HOSTS]; MAX_HOSTS],
    /// By host and peer, the peer's losses of state that the host has not reported.
    unreported: [[u32; MAX_HOSTS]; MAX_HOSTS],
    /// The host whose operator is resetting a connection at this moment.
    pub resetting: Option<Host>,
    pub outages: Vec<Outage>,
    /// How often things happened, to show that the scenarios reach them.
    pub tally: BTreeMap<&'static str, u64>,
}

impl Audit {
    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn send(&mut self, from: Host, to: Host, chunks: u32) -> Message {
        let life = self.lives[from];
        let stream = self.streams.entry((from, to, life)).or_default();
        stream.sent += 1;
        Message { life, number: stream.sent - 1, chunks }
    }

    /// A receiver that has lost its state may see again what it had not acknowledged.
    pub fn deliver(&mut self, from: Host, to: Host, message: Message) {
        let Message { life, number, .. } = message;
        let stream = self.streams.get_mut(&(from, to, life)).expect("it was sent");
        match self.latest[from][to].replace(message) {
            Some(last) if last.life >= life => assert!(
                (life, number) == (last.life, last.number + 1),
                "lost, duplicated or reordered: {to} got {message:?} from {from} after {last:?}"
            ),
            _ => assert!(
                (stream.freed..=stream.delivered).contains(&number),
                "lost or duplicated: {to} got {message:?} from {from} first, of {stream:?}"
            ),
        }
        stream.delivered = stream.delivered.max(number + 1);
        self.count("delivered");
    }

    pub fn free(&mut self, from: Host, to: Host, message: Message) {
        let stream = self.streams.get_mut(&(from, to, message.life)).expect("it was sent");
        assert!(message.number < stream.delivered, "lost: {from} freed {message:?} for {to}");
        stream.freed = message.number + 1;
    }

    pub fn lose_state(&mut self, host: Host) {
        self.lives[host] += 1;
        for other in 0..MAX_HOSTS {
            self.latest[other][host] = None;
            self.unreported[other][host] += 1;
        }
    }

    /// Whether every message whose sender still has its state is delivered and acknowledged.
    pub fn is_settled(&self) -> bool {
        let mut streams = self.streams.iter();
        streams.all(|(&(from, _, life), s)| life != self.lives[from] || s.freed == s.sent)
    }

    /// A cause must be given, and must not blame what did not happen.
    pub fn report(&mut self, host: Host, peer: Host, failure: &Failure, was_up: bool, at: Time) {
        let reason = failure.reason;
        assert!(!failure.detail.is_empty(), "{reason} has no detail");
        match reason {
            DropReason::Default | InvConnState => {
                panic!("{host} has no real cause for {peer}: {failure}")
            }
            UserReset => assert_eq!(self.resetting, Some(host), "nobody reset it"),
            PeerRestart => {
                let losses = &mut self.unreported[host][peer];
                assert!(*losses > 0, "{host} says that {peer} lost its state, and it has not");
                *losses -= 1;
            }
            _ => {}
        }
        self.count(reason.name());
        if was_up {
            self.outages.push(Outage { host, peer, reason, at });
        }
    }
}
