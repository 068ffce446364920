//! One link, from its first CM event until the daemon closes it.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::rc::Rc;

use rds_proto::DropReason::{IbRecvCompErr, IbSendCompErr};
use rds_proto::cm::{PrivateData, Reject, Version};
use rds_proto::operation::Performed;
use rds_proto::transport::{Event, LinkId, RdmaInfo};
use rds_proto::{ConnKey, Failure, TransportKind};
use strum::Display;

use crate::channel::{Channel, Inbox};
use crate::devices::Built;
use crate::reasons;
use crate::verbs::cm::CmId;
use crate::verbs::completion::Completion;
use crate::verbs::device::ContextKey;
use crate::verbs::dial::Dial;
use crate::verbs::memory::Received;
use crate::verbs::path::PathData;
use crate::verbs::queue_pair::QueuePair;

/// How far the handshake has come. The text completes "while ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub enum Stage {
    #[strum(to_string = "resolving the address")]
    ResolvingAddress,
    #[strum(to_string = "resolving the route")]
    ResolvingRoute,
    /// The CM lets no resolved path be changed, so a second id is being made for the changed one.
    #[strum(to_string = "resolving the address for the service level")]
    ResolvingAgain { path: PathData },
    #[strum(to_string = "setting the service level")]
    SettingPath,
    #[strum(to_string = "proposing version {proposed}")]
    Connecting { proposed: Version, credits: u32 },
    /// The daemon has not answered yet.
    #[strum(to_string = "considering a request")]
    Requested { request: PrivateData, version: Version },
    #[strum(to_string = "accepting")]
    Accepting { request: PrivateData, version: Version },
    #[strum(to_string = "connected")]
    Up,
}

/// What a link holds of the device. All of it goes at the first failure.
pub struct Live {
    pub stage: Stage,
    /// iWARP's connect call. It comes before `built`, which must be dropped after it.
    pub dial: Option<Dial>,
    pub built: Option<Built>,
    pub channel: Option<Channel>,
    /// Receives that overtook the `ESTABLISHED` event, and so the choice of framing.
    pub early: Vec<Received>,
    /// A flush says only that the queue pair broke. It is reported if no event gives the cause. The
    /// flag says whether a tick has passed since.
    pub flushed: Option<(Failure, bool)>,
    pub id: Rc<CmId>,
    pub device: ContextKey,
}

impl Live {
    pub fn new(id: CmId, device: ContextKey, stage: Stage) -> Self {
        let (dial, built, channel, early, flushed) = Default::default();
        Self { stage, dial, built, channel, early, flushed, id: Rc::new(id), device }
    }

    #[inline]
    fn data_path(&mut self) -> Option<(&mut Channel, &mut QueuePair)> {
        let usable = self.flushed.is_none();
        Some((self.channel.as_mut().filter(|_| usable)?, &mut self.built.as_mut()?.queue_pair))
    }

    /// Tells the peer, and releases everything.
    fn end(self, why: &str) {
        match self.stage {
            Stage::ResolvingAddress
            | Stage::ResolvingRoute
            | Stage::ResolvingAgain { .. }
            | Stage::SettingPath
            | Stage::Connecting { .. } => {}
            Stage::Requested { .. } => self.id.reject(&Reject::encode(why)),
            Stage::Accepting { .. } | Stage::Up => self.id.disconnect(),
        }
    }
}

pub struct Link {
    pub id: LinkId,
    pub key: ConnKey,
    pub kind: TransportKind,
    pub live: Result<Live, Failure>,
    pub info: Option<RdmaInfo>,
    pub inbox: Inbox,
    /// The operations on a kernel's memory that have ended.
    pub performed: VecDeque<Performed>,
    /// `Readable` has been reported, and no read has come up short since.
    announced: bool,
    /// A write came up short, so `Writable` is owed.
    blocked: bool,
}

impl Link {
    pub fn new(id: LinkId, key: ConnKey, kind: TransportKind, live: Live) -> Self {
        let (info, inbox, performed, announced, blocked) = Default::default();
        Self { id, key, kind, live: Ok(live), info, inbox, performed, announced, blocked }
    }

    /// Ends the link, unless it has ended already, and returns the first cause.
    pub fn fail(&mut self, failure: Failure, events: &mut Vec<Event>) -> Failure {
        if let Err(first) = &self.live {
            return first.clone();
        }
        let failure = reasons::for_transport(self.kind, failure);
        if let Ok(live) = std::mem::replace(&mut self.live, Err(failure.clone())) {
            live.end(&failure.to_string());
        }
        self.announce(events);
        events.push(Event::Failed { link: self.id, failure: failure.clone() });
        failure
    }

    /// Gives back an iWARP request that is still unanswered. Releasing that would block until the
    /// answer or the driver's timeout, so it is kept until its call fails or its next event.
    pub fn close(self) -> Option<Live> {
        let mut live = self.live.ok()?;
        if live.dial.as_mut().is_some_and(|dial| !dial.give_up()) {
            return Some(live);
        }
        live.end("declined: a connect race, a connection that was still up, or peers.allow");
        None
    }

    pub fn is_on(&self, device: ContextKey) -> bool {
        self.live.as_ref().is_ok_and(|live| live.device == device)
    }

    /// Takes one completion. [`Link::settle`] must follow the batch.
    #[inline]
    pub fn complete(&mut self, completion: Completion) -> Result<(), Failure> {
        let Ok(live) = &mut self.live else { return Ok(()) };
        let Some(Built { queue_pair, .. }) = &mut live.built else { return Ok(()) };
        if queue_pair.ends_transfer(completion)
            && let Some(channel) = &mut live.channel
        {
            self.performed.extend(channel.end_transfer(queue_pair, completion)?);
        }
        if !completion.succeeded() {
            if completion.was_flushed() && live.flushed.is_some() {
                return Ok(());
            }
            let reason = if completion.is_send() { IbSendCompErr } else { IbRecvCompErr };
            let failure = reason.with(completion.describe());
            if !completion.was_flushed() {
                return Err(failure);
            }
            live.flushed = Some((failure, false));
        } else if completion.is_send() {
            queue_pair.sent(completion);
        } else if let Some(buffer) = queue_pair.received(completion) {
            match &mut live.channel {
                Some(channel) => channel.receive(queue_pair, buffer, &mut self.inbox)?,
                None => live.early.push(buffer),
            }
        }
        Ok(())
    }

    /// Does what is due after completions, and reports what they made possible.
    #[inline]
    pub fn settle(&mut self, events: &mut Vec<Event>) {
        self.announce(events);
        let Some((channel, queue_pair)) = self.live.as_mut().ok().and_then(Live::data_path) else {
            return;
        };
        let resumed = match channel.has_unfinished_frame() {
            true => channel.write(queue_pair, &[], &mut self.performed).map(drop),
            false => Ok(()),
        };
        if let Err(failure) = resumed.and_then(|()| channel.replenish(queue_pair)) {
            self.fail(failure, events);
        } else if self.blocked && channel.has_room(queue_pair) {
            self.blocked = false;
            events.push(Event::Writable(self.id));
        }
    }

    #[inline]
    fn announce(&mut self, events: &mut Vec<Event>) {
        if !self.announced && !self.inbox.is_empty() || !self.performed.is_empty() {
            self.announced = true;
            events.push(Event::Readable(self.id));
        }
    }

    /// Gives up on learning why a queue pair was flushed, once a whole tick has passed.
    pub fn tick(&mut self, events: &mut Vec<Event>) {
        let Ok(Live { flushed: Some((failure, waited)), .. }) = &mut self.live else { return };
        if std::mem::replace(waited, true) {
            let failure = failure.clone();
            self.fail(failure, events);
        }
    }

    pub fn write(
        &mut self,
        bytes: &[IoSlice<'_>],
        events: &mut Vec<Event>,
    ) -> Result<usize, Failure> {
        let live = self.live.as_mut().map_err(|failure| failure.clone())?;
        let written = match live.data_path() {
            Some((channel, queue_pair)) => channel.write(queue_pair, bytes, &mut self.performed),
            None => Ok((0, true)),
        };
        let (count, short) = written.map_err(|failure| self.fail(failure, events))?;
        self.blocked |= short;
        if !self.performed.is_empty() {
            self.announce(events);
        }
        Ok(count)
    }

    pub fn read(&mut self, into: &mut [u8], events: &mut Vec<Event>) -> Result<usize, Failure> {
        let count = match &mut self.live {
            Err(failure) if self.inbox.is_empty() => return Err(failure.clone()),
            Ok(Live { built: Some(Built { queue_pair, .. }), .. }) => {
                self.inbox.read(into, |buffer| queue_pair.stage_receive(buffer))
            }
            _ => self.inbox.read(into, drop),
        };
        self.announced &= count == into.len();
        self.settle(events);
        Ok(count)
    }
}
