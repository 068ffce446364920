//! The frames behind one that waits. They are read ahead to find a `cancel`, which may be the only
//! thing that can end the wait. All others keep their order.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::net::SocketAddr;

use rds_ipc::control::{Frame, FrameError, MAX_REQUEST, Reply};

use super::super::stream::{Input, Stream, parse_request};
use super::command::Command;

/// Reading ahead stops at this many bytes, so that a client that keeps writing is still held back.
const LIMIT: usize = 4 << 20;

/// One thing to do for the client.
#[derive(Debug)]
pub(super) enum Step<'a> {
    Send {
        to: SocketAddr,
        wait: bool,
        payload: Cow<'a, [u8]>,
    },
    /// A request, in JSON.
    Answer(Cow<'a, [u8]>),
    /// The reply to a `cancel` that was carried out ahead of its turn.
    Reply(Reply),
    /// The frames have ended, with the connection or at one that is malformed.
    End(Option<FrameError>),
}

impl<'a> Step<'a> {
    /// The step for the next frame, if all of that has been read.
    pub(super) fn next(input: &'a mut Input) -> Option<Self> {
        Some(match input.next(MAX_REQUEST).transpose()? {
            Ok(Frame::Datagram { peer, wait, payload }) => {
                Self::Send { to: peer, wait, payload: payload.into() }
            }
            Ok(Frame::Json(body)) => Self::Answer(body.into()),
            Err(error) => Self::End(Some(error)),
        })
    }

    pub(super) fn into_owned(self) -> Step<'static> {
        match self {
            Self::Send { to, wait, payload } => {
                Step::Send { to, wait, payload: payload.into_owned().into() }
            }
            Self::Answer(body) => Step::Answer(body.into_owned().into()),
            Self::Reply(reply) => Step::Reply(reply),
            Self::End(error) => Step::End(error),
        }
    }

    /// Whether the client is owed a reply for it, which a later reply must not overtake.
    pub(super) fn is_request(&self) -> bool {
        matches!(self, Self::Answer(_) | Self::Reply(_))
    }

    /// The memory that it takes.
    fn size(&self) -> usize {
        let held = match self {
            Self::Send { payload: bytes, .. } | Self::Answer(bytes) => bytes.len(),
            Self::Reply(_) | Self::End(_) => 0,
        };
        size_of::<Self>() + held
    }
}

/// A `cancel` that was read ahead.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cancel {
    /// One destination, or all.
    pub(super) to: Option<SocketAddr>,
}

impl Cancel {
    /// Whether `step` is a message that this discards.
    pub(super) fn covers(self, step: &Step<'_>) -> bool {
        let Step::Send { to, .. } = step else { return false };
        self.to.is_none_or(|only| only.ip().to_canonical() == to.ip() && only.port() == to.port())
    }
}

/// The steps that have been read ahead, oldest first.
#[derive(Default)]
pub(super) struct Backlog {
    steps: VecDeque<Step<'static>>,
    size: usize,
}

impl Backlog {
    pub(super) fn push(&mut self, step: Step<'_>) {
        self.size += step.size();
        self.steps.push_back(step.into_owned());
    }

    pub(super) fn pop(&mut self) -> Option<Step<'static>> {
        let step = self.steps.pop_front()?;
        self.size -= step.size();
        if self.steps.is_empty() {
            self.steps.shrink_to_fit();
        }
        Some(step)
    }

    pub(super) fn has_request(&self) -> bool {
        self.steps.iter().any(Step::is_request)
    }

    /// Removes the messages that `cancel` covers, and returns how many.
    pub(super) fn discard(&mut self, cancel: Cancel) -> usize {
        let before = self.steps.len();
        self.steps.retain(|step| !cancel.covers(step));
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
        self.push(Step::End(None));
    }

    /// Takes frames in until one is a `cancel`. It never ends if the backlog fills or the frames
    /// end first. Dropping the future loses nothing.
    pub(super) async fn read_to_cancel(&mut self, stream: &Stream, input: &mut Input) -> Cancel {
        while self.size < LIMIT && !matches!(self.steps.back(), Some(Step::End(_))) {
            tokio::task::consume_budget().await;
            let Some(step) = Step::next(input) else {
                self.read_more(stream, input).await;
                continue;
            };
            if let Step::Answer(body) = &step
                && let Ok(Command::Cancel { to }) = parse_request(body)
            {
                return Cancel { to };
            }
            self.push(step);
        }
        std::future::pending().await
    }
}
