//! Carrying out the client's frames, in order.
//!
//! A frame's reply is written before the next frame is begun. So after a crash the only frame that
//! may be carried out twice is one that came last and queued nothing, and all of those are
//! idempotent.

use std::cell::{Cell, OnceCell};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::{Blocked, Proxy, SendError};
use tokio::io::Interest;
use tokio::time::Instant;

use super::super::stream::{Input, Stream};
use super::backlog::{Action, Backlog, Step};
use super::command::Command;
use super::delivery::Delivery;
use super::reply::{Answer, Limits};
use super::session::Session;
use super::watches::Watches;

/// How long a frame waits before those behind it are read ahead. That copies them, which a stream
/// that only waits for its acknowledgements should not pay for.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(50);
/// A few messages are confirmed after this long. Doing so at once would wake the
/// client once more in each round trip.
const CONFIRM_DELAY: Duration = Duration::from_millis(10);
/// The bytes of a message's frame before its payload.
const MESSAGE_HEAD: usize = 24;

pub(super) struct Frames<'a> {
    session: &'a Session,
    stream: &'a Stream,
    delivery: &'a Delivery<'a>,
    watches: &'a Watches<'a>,
    /// The frames that the client had seen confirmed when it connected.
    confirmed: u64,
    /// The bytes of the messages since the last reply.
    unconfirmed: Cell<u64>,
    /// When those get a reply regardless.
    confirm_at: Cell<Instant>,
    /// The address of the last message, whose route need not be checked again.
    checked_peer: Cell<Option<IpAddr>>,
    /// When the client was found to have hung up.
    hung_up_at: OnceCell<Instant>,
}

impl<'a> Frames<'a> {
    pub(super) fn new(
        session: &'a Session,
        stream: &'a Stream,
        delivery: &'a Delivery<'a>,
        watches: &'a Watches<'a>,
        confirmed: u64,
    ) -> Self {
        session.frames_done.set(session.proxy.borrow().frames_taken(confirmed));
        let (unconfirmed, checked_peer, hung_up_at) = Default::default();
        Self {
            session,
            stream,
            delivery,
            watches,
            confirmed,
            unconfirmed,
            confirm_at: Cell::new(Instant::now()),
            checked_peer,
            hung_up_at,
        }
    }

    /// Goes on until the frames end. Returns whether that was with a `close`.
    pub(super) async fn handle(&self, mut input: Input) -> bool {
        let mut backlog = Backlog::after(self.confirmed, self.session.is_resumable);
        loop {
            tokio::task::consume_budget().await;
            let Some(step) = backlog.next(&mut input) else {
                let due = async { tokio::time::sleep_until(self.confirm_at.get()).await };
                tokio::select! {
                    biased;
                    () = backlog.read_more(self.stream, &mut input) => {}
                    () = due, if self.unconfirmed.get() > 0 => {
                        self.conclude(backlog.last_frame(), None, 0, Ok(())).await;
                    }
                }
                continue;
            };
            let is_close = matches!(step.action, Action::Request(Command::Close));
            let size = match &step.action {
                Action::Read(items) => match self.delivery.acknowledge(*items) {
                    Ok(()) => continue,
                    Err(refusal) => return self.end(Some(refusal)).await,
                },
                Action::End(refusal) => return self.end(refusal.clone()).await,
                Action::Send { payload, .. } => MESSAGE_HEAD + payload.len(),
                Action::Request(_) | Action::Reply(_) => 0,
            };
            let (frame, to) = (step.frame, step.destination());
            // In a block, so that a step that does not wait reads no clock.
            let delay = async { tokio::time::sleep(READ_AHEAD_DELAY).await };
            let finished = tokio::select! {
                biased;
                outcome = self.perform(&step) => Some(outcome),
                () = delay => None,
            };
            let outcome = match finished {
                Some(outcome) => outcome,
                None => self.perform_or_cancel(&step.into_owned(), &mut input, &mut backlog).await,
            };
            self.conclude(frame, to, size, outcome).await;
            if is_close {
                return true;
            }
        }
    }

    async fn end(&self, refusal: Option<Refusal>) -> bool {
        if let Some(refusal) = refusal {
            self.session.reply(self.stream, &Answer::fatal(refusal)).await;
        }
        false
    }

    /// Tells the client what it needs to know of a frame, which was a message of `size` bytes if it
    /// has a destination.
    async fn conclude(
        &self,
        frame: u64,
        to: Option<SocketAddr>,
        size: usize,
        outcome: Result<(), Refusal>,
    ) {
        let mut is_owed_reply = to.is_none() || outcome.is_err();
        if let Some(to) = to.filter(|_| self.session.is_resumable && outcome.is_ok()) {
            let obstacle = self.session.proxy.borrow().obstacle(to);
            if let Some(blocked) = obstacle {
                self.watches.block(blocked).await;
            }
            if self.unconfirmed.get() == 0 {
                self.confirm_at.set(Instant::now() + CONFIRM_DELAY);
            }
            self.unconfirmed.update(|bytes| bytes + size as u64);
            let window = Limits::of(&self.session.proxy.borrow()).window;
            is_owed_reply = 2 * self.unconfirmed.get() >= window;
        }
        if is_owed_reply {
            self.unconfirmed.set(0);
            self.session
                .reply(self.stream, &Answer::to_frame(self.session, frame, to, outcome))
                .await;
        }
        self.session.frames_done.update(|done| done.max(frame));
    }

    /// If the future is dropped, the step has not been done.
    async fn perform(&self, step: &Step<'_>) -> Result<(), Refusal> {
        match &step.action {
            // An earlier proxy has dealt with it.
            _ if step.frame <= self.session.frames_done.get() => Ok(()),
            Action::Send { to, wait, payload } => {
                let sent = self.send(step.frame, *to, *wait, payload).await;
                sent.inspect_err(|_| self.checked_peer.set(None))
            }
            Action::Request(command) => self.answer(step.frame, *command).await,
            Action::Reply(outcome) => outcome.clone(),
            Action::Read(_) | Action::End(_) => Ok(()),
        }
    }

    /// As `perform`, for a step that waits. Meanwhile each `cancel` behind it is carried out, on
    /// the messages that the socket has queued and on those that have yet to get that far.
    async fn perform_or_cancel(
        &self,
        step: &Step<'_>,
        input: &mut Input,
        backlog: &mut Backlog,
    ) -> Result<(), Refusal> {
        let acknowledge = |items| self.delivery.acknowledge(items);
        loop {
            let (frame, to) = tokio::select! {
                biased;
                outcome = self.perform(step) => return outcome,
                cancel = backlog.read_to_cancel(self.stream, input, acknowledge) => cancel,
            };
            let discarded = backlog.discard(to) + usize::from(step.is_covered_by(to));
            let outcome = self.session.engine.with(|engine| {
                engine.note_cancelled_sends(discarded as u64);
                engine.cancel(self.session.number, to)
            });
            // In a resumable socket, a reply also confirms every frame before its own.
            if self.session.is_resumable || step.is_request() || backlog.has_request() {
                backlog.push(Step { frame, action: Action::Reply(outcome) });
            } else {
                let answer = Answer::to_frame(self.session, frame, None, outcome);
                self.session.reply(self.stream, &answer).await;
            }
            if step.is_covered_by(to) {
                return Ok(());
            }
            // Cancels that are already buffered must not keep the engine from its turn.
            tokio::task::yield_now().await;
        }
    }

    async fn send(
        &self,
        frame: u64,
        to: SocketAddr,
        wait: bool,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let Session { engine, number, address, .. } = self.session;
        if self.checked_peer.replace(Some(to.ip())) != Some(to.ip()) {
            engine.with(|engine| engine.check_route(*number, to.ip()))?;
        }
        // The client of a resumable socket is told to stop instead, so that other peers pass.
        let heeds_limits = !(wait && self.session.is_resumable);
        let attempt = |proxy: &mut Proxy| {
            let is_possible = heeds_limits && payload.len() <= proxy.max_message();
            let sent = match is_possible.then(|| proxy.obstacle(to)).flatten() {
                Some(Blocked::Port(_)) => Err(SendError::Congested),
                Some(_) => Err(SendError::Full),
                None => proxy.push(frame, to, payload),
            };
            self.session.announce(proxy);
            let waits = wait && matches!(sent, Err(SendError::Congested | SendError::Full));
            (!waits).then_some(sent)
        };
        let sent = tokio::select! {
            biased;
            sent = self.session.until(attempt) => sent,
            () = self.linger_expired() => {
                engine.with(|engine| engine.note_abandoned_send(*address));
                Err(SendError::TimedOut)
            }
        };
        sent.map_err(|error| refusal(error, to))
    }

    /// Ends when the client has been gone for the linger time.
    async fn linger_expired(&self) {
        hangup(self.stream).await;
        let linger = self.session.engine.with(|engine| engine.config().socket.linger);
        let since = *self.hung_up_at.get_or_init(Instant::now);
        tokio::time::sleep_until(since + linger).await;
    }

    async fn answer(&self, frame: u64, command: Command) -> Result<(), Refusal> {
        let &Session { ref engine, number, .. } = self.session;
        match command {
            Command::Flush => tokio::select! {
                () = self.session.until(|proxy| proxy.endpoint().is_flushed().then_some(())) => {}
                () = hangup(self.stream) => {}
            },
            Command::WatchFlush => self.watches.await_flush(frame),
            Command::Close => {}
            Command::Cancel { to } => engine.with(|engine| engine.cancel(number, to))?,
            Command::Route { to } => engine.with(|engine| engine.check_route(number, to))?,
            Command::SetBuffers { send, receive } => {
                engine.with(|engine| engine.set_buffers(number, send, receive))?;
            }
            Command::SetOptions(options) => {
                options.apply(self.session.proxy.borrow().endpoint())?
            }
            Command::Read { .. } => {
                return Err(RefusalCode::Invalid.because("`read` is for resumable sockets"));
            }
            Command::Other => {
                return Err(RefusalCode::Invalid.because(
                    "plain mode takes only `cancel`, `close`, `flush`, `read`, `route`, \
                     `set_buffers`, `set_options` and `watch_flush`",
                ));
            }
        }
        Ok(())
    }
}

/// Ends once the client has closed its connection, even if there are frames left to read.
async fn hangup(stream: &Stream) {
    while stream.socket.ready(Interest::WRITABLE).await.is_ok_and(|ready| !ready.is_write_closed())
    {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn refusal(error: SendError, to: SocketAddr) -> Refusal {
    let code = match error {
        SendError::Full => RefusalCode::WouldBlock,
        SendError::Congested => RefusalCode::Congested,
        SendError::TooLarge { .. } => RefusalCode::TooLarge,
        _ => RefusalCode::Invalid,
    };
    code.because(format_args!("not sent to {to}: {error}"))
}
