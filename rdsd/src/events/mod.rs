//! Hands events to subscribers, none of which can slow the daemon.
//!
//! The engine calls [`Hub::publish`], which never waits. Each subscriber's own task runs
//! [`Subscription::serve`].

mod queue;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::ErrorKind::WouldBlock;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use queue::Queue;
use rds_ipc::control::{Event, EventKind, Frame};
use rds_proto::{DropReason, Reason};
use slab::Slab;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::config;

/// What has passed through a [`Hub`] since the daemon started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Events that some subscriber had no room for, once for each.
    pub missed: u64,
    /// Subscribers closed because not even an overflow notice could be delivered.
    pub dead_subscribers: u64,
    /// Drops of connections that were up, by the [nearest](Reason::nearest) reason that the first
    /// release had.
    pub drops: BTreeMap<DropReason, u64>,
    /// Failed attempts.
    pub failed_connects: BTreeMap<DropReason, u64>,
}

/// The failures that have passed through a [`Hub`], by their exact reasons.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failures {
    /// Drops of connections that were up.
    pub drops: BTreeMap<Reason, u64>,
    /// Failed attempts.
    pub failed_connects: BTreeMap<Reason, u64>,
}

/// Passes each event to every subscriber. Clones share one hub.
#[derive(Clone, Default)]
pub struct Hub(Rc<Shared>);

#[derive(Default)]
struct Shared {
    mailboxes: RefCell<Slab<Rc<Mailbox>>>,
    totals: RefCell<Totals>,
    failures: RefCell<Failures>,
}

struct Mailbox {
    queue: RefCell<Queue>,
    /// While an overflow notice is queued: when it was queued or the subscriber last read.
    stalled_since: Cell<Option<Instant>>,
    changed: Notify,
}

impl Hub {
    /// Stamps an event with the time and queues it for every subscriber.
    pub fn publish(&self, kind: EventKind) {
        let totals = &mut *self.0.totals.borrow_mut();
        totals.tally(&mut self.0.failures.borrow_mut(), &kind);
        let mailboxes = self.0.mailboxes.borrow();
        if mailboxes.is_empty() {
            return;
        }
        let frame = Rc::from(encode(kind, SystemTime::now()));
        for (_, mailbox) in mailboxes.iter() {
            if !mailbox.queue.borrow_mut().push(&frame) {
                totals.missed += 1;
                if mailbox.stalled_since.get().is_some() {
                    continue;
                }
                mailbox.stalled_since.set(Some(Instant::now()));
            }
            mailbox.changed.notify_one();
        }
    }

    /// Starts queueing events. Call it before replying, so that none after the reply is missed.
    pub fn subscribe(&self, settings: &config::Events) -> Subscription {
        let mailbox = Rc::new(Mailbox {
            queue: RefCell::new(Queue::new(settings.queue as usize)),
            stalled_since: Cell::new(None),
            changed: Notify::new(),
        });
        let slot = self.0.mailboxes.borrow_mut().insert(mailbox.clone());
        Subscription { hub: self.clone(), slot, mailbox, timeout: settings.timeout }
    }

    /// How many subscribers there are.
    pub fn subscribers(&self) -> usize {
        self.0.mailboxes.borrow().len()
    }

    /// The totals so far.
    pub fn totals(&self) -> Totals {
        self.0.totals.borrow().clone()
    }

    /// The failures so far.
    pub fn failures(&self) -> Failures {
        self.0.failures.borrow().clone()
    }
}

impl Totals {
    fn tally(&mut self, exact: &mut Failures, kind: &EventKind) {
        let (counts, exact, code) = match kind {
            EventKind::Drop { code, .. } => (&mut self.drops, &mut exact.drops, code),
            EventKind::ConnectFailed { code, .. } => {
                (&mut self.failed_connects, &mut exact.failed_connects, code)
            }
            _ => return,
        };
        if let Some(reason) = Reason::from_repr(*code) {
            *counts.entry(reason.nearest()).or_default() += 1;
            *exact.entry(reason).or_default() += 1;
        }
    }

    /// The entries for a report's `counters`.
    pub fn counters(&self) -> [(&'static str, u64); 2] {
        [("events_missed", self.missed), ("event_subscribers_dead", self.dead_subscribers)]
    }
}

fn encode(kind: EventKind, at: SystemTime) -> Vec<u8> {
    let mut frame = Vec::new();
    let at = humantime::format_rfc3339_millis(at).to_string();
    Frame::encode_json(&Event { kind, at }, &mut frame);
    frame
}

/// One subscriber's queue in a [`Hub`]. Dropping it unsubscribes.
pub struct Subscription {
    hub: Hub,
    slot: usize,
    mailbox: Rc<Mailbox>,
    timeout: Duration,
}

impl Subscription {
    /// Writes events to `stream` until the subscriber hangs up, sends anything or times out.
    pub async fn serve(self, stream: &UnixStream) {
        let Mailbox { queue, stalled_since, changed } = &*self.mailbox;
        let mut unsent = Vec::new();
        loop {
            if unsent.is_empty() {
                queue.borrow_mut().take_batch(&mut unsent);
            }
            let deadline = stalled_since.get().map(|since| since + self.timeout);
            tokio::select! {
                biased;
                _ = stream.writable(), if !unsent.is_empty() => match stream.try_write(&unsent) {
                    Ok(count) => {
                        unsent.drain(..count);
                        stalled_since.set(queue.borrow().holds_notice().then(Instant::now));
                    }
                    Err(error) if error.kind() == WouldBlock => {}
                    Err(_) => return,
                },
                _ = stream.readable() => {
                    if !stream.try_read(&mut [0]).is_err_and(|error| error.kind() == WouldBlock) {
                        return;
                    }
                }
                () = changed.notified() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    return self.report_dead(stream);
                }
            }
        }
    }

    fn report_dead(&self, stream: &UnixStream) {
        self.hub.0.totals.borrow_mut().dead_subscribers += 1;
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
        tracing::warn!(pid, "closed an event subscriber that read nothing for {:?}", self.timeout);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.hub.0.mailboxes.borrow_mut().remove(self.slot);
    }
}
