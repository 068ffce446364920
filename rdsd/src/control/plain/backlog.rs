//! The client's frames as numbered steps, and those behind one that waits. They are read ahead to
//! find a `cancel` or a `read`, which may be the only thing that can end the wait. All others keep
//! their order.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::net::SocketAddr;

use rds_ipc::control::{Frame, MAX_REQUEST, Refusal};

use super::super::stream::{Input, Stream, parse_request, refuse_frame};
use super::command::Command;

/// Reading ahead stops at this many bytes, so that a client that keeps writing is still held back.
const LIMIT: usize = 4 << 20;

/// One thing to do for the client.
#[derive(Debug)]
pub(super) enum Action<'a> {
    Send {
        to: SocketAddr,
        wait: bool,
        payload: Cow<'a, [u8]>,
    },
    Request(Command),
    /// A request whose outcome is known: it is malformed, or was carried out ahead of its turn.
    Reply(Result<(), Refusal>),
    /// The client of a resumable socket has read this many items. That frame has no number.
    Read(u64),
    /// The frames have ended, with the connection or at one that is malformed.
    End(Option<Refusal>),
}

#[derive(Debug)]
pub(super) struct Step<'a> {
    /// Its frame's number. The first after `plain` is 1.
    pub(super) frame: u64,
    pub(super) action: Action<'a>,
}

impl Step<'_> {
    pub(super) fn into_owned(self) -> Step<'static> {
        let action = match self.action {
            Action::Send { to, wait, payload } => {
                Action::Send { to, wait, payload: payload.into_owned().into() }
            }
            Action::Request(command) => Action::Request(command),
            Action::Reply(outcome) => Action::Reply(outcome),
            Action::Read(items) => Action::Read(items),
            Action::End(refusal) => Action::End(refusal),
        };
        Step { frame: self.frame, action }
    }

    /// Whether the client is owed a reply for it, which a later reply must not overtake.
    pub(super) fn is_request(&self) -> bool {
        matches!(self.action, Action::Request(_) | Action::Reply(_))
    }

    /// Where it goes, if it is a message.
    pub(super) fn destination(&self) -> Option<SocketAddr> {
        if let Action::Send { to, .. } = self.action { Some(to) } else { None }
    }

    /// Whether it is a message that a `cancel` for one destination, or for all, discards.
    pub(super) fn is_covered_by(&self, only: Option<SocketAddr>) -> bool {
        self.destination().is_some_and(|to| {
            only.is_none_or(|only| only.ip().to_canonical() == to.ip() && only.port() == to.port())
        })
    }

    /// The memory that it takes.
    fn size(&self) -> usize {
        let held = match &self.action {
            Action::Send { payload, .. } => payload.len(),
            Action::Reply(Err(refusal)) => refusal.message.len(),
            _ => 0,
        };
        size_of::<Self>() + held
    }
}

/// The steps that have been read ahead, oldest first.
pub(super) struct Backlog {
    steps: VecDeque<Step<'static>>,
    size: usize,
    /// The number of the last frame that was read.
    last_frame: u64,
    is_resumable: bool,
}

impl Backlog {
    pub(super) fn after(last_frame: u64, is_resumable: bool) -> Self {
        Self { steps: VecDeque::new(), size: 0, last_frame, is_resumable }
    }

    pub(super) fn last_frame(&self) -> u64 {
        self.last_frame
    }

    /// The next step, from here or else from `input`, if all of its frame has been read.
    pub(super) fn next<'a>(&mut self, input: &'a mut Input) -> Option<Step<'a>> {
        let Some(step) = self.steps.pop_front() else { return self.parse(input) };
        self.size -= step.size();
        if self.steps.is_empty() {
            self.steps.shrink_to_fit();
        }
        Some(step)
    }

    fn parse<'a>(&mut self, input: &'a mut Input) -> Option<Step<'a>> {
        let action = match input.next(MAX_REQUEST).transpose()? {
            Ok(Frame::Datagram { peer, wait, payload }) => {
                Action::Send { to: peer, wait, payload: payload.into() }
            }
            Ok(Frame::Json(body)) => match parse_request(body) {
                Ok(Command::Read { items }) if self.is_resumable => Action::Read(items),
                Ok(command) => Action::Request(command),
                Err(refusal) => Action::Reply(Err(refusal)),
            },
            Err(error) => Action::End(Some(refuse_frame(error))),
        };
        self.last_frame += u64::from(!matches!(action, Action::Read(_)));
        Some(Step { frame: self.last_frame, action })
    }

    pub(super) fn push(&mut self, step: Step<'_>) {
        self.size += step.size();
        self.steps.push_back(step.into_owned());
    }

    /// Adds the last step.
    pub(super) fn end(&mut self, refusal: Option<Refusal>) {
        self.push(Step { frame: self.last_frame, action: Action::End(refusal) });
    }

    pub(super) fn has_request(&self) -> bool {
        self.steps.iter().any(Step::is_request)
    }

    /// Removes the messages that a `cancel` covers, and returns how many.
    pub(super) fn discard(&mut self, only: Option<SocketAddr>) -> usize {
        let before = self.steps.len();
        self.steps.retain(|step| !step.is_covered_by(only));
        self.size = self.steps.iter().map(Step::size).sum();
        before - self.steps.len()
    }

    /// Reads more bytes into `input`, or adds the last step if there are none.
    pub(super) async fn read_more(&mut self, stream: &Stream, input: &mut Input) {
        match stream.fill(input).await {
            Ok(true) => return,
            Ok(false) => {}
            Err(error) => tracing::debug!(%error, "a plain-mode connection ended"),
        }
        self.end(None);
    }

    /// Takes frames in until one is a `cancel`, and gives its number and destination. Each `read`
    /// on the way goes to `acknowledge`. It never ends if the backlog fills or the frames end
    /// first. Dropping the future loses nothing.
    pub(super) async fn read_to_cancel(
        &mut self,
        stream: &Stream,
        input: &mut Input,
        acknowledge: impl Fn(u64) -> Result<(), Refusal>,
    ) -> (u64, Option<SocketAddr>) {
        let is_end = |step: &Step<'_>| matches!(step.action, Action::End(_));
        while self.size < LIMIT && !self.steps.back().is_some_and(is_end) {
            tokio::task::consume_budget().await;
            let Some(step) = self.parse(input) else {
                self.read_more(stream, input).await;
                continue;
            };
            match step.action {
                Action::Request(Command::Cancel { to }) => return (step.frame, to),
                Action::Read(items) => acknowledge(items).unwrap_or_else(|why| self.end(Some(why))),
                _ => self.push(step),
            }
        }
        std::future::pending().await
    }
}
