//! Plain mode, for clients without shared memory. They exchange frames over the Unix socket, and
//! the daemon works the socket's queues for them.

mod backlog;
mod command;

use std::cell::{Cell, OnceCell};
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backlog::{Backlog, Step};
use command::Command;
use rds_ipc::control::{ExtendedReply, Frame, Refusal, RefusalCode, Reply, Request};
use rds_ipc::{AsyncEndpoint, Blocking, Endpoint, Item, SendError};
use tokio::io::Interest;
use tokio::sync::Mutex;

use super::stream::{Input, Stream, parse_request, refuse_frame};
use crate::engine::{Credentials, Handle, SocketNumber};

/// Messages are coalesced into writes of about this size.
const WRITE_SIZE: usize = 64 << 10;
/// How long a frame waits before those behind it are read ahead. That copies them, which a stream
/// that only waits for its acknowledgements should not pay for.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(50);

pub(super) struct Session {
    socket: AsyncEndpoint,
    number: SocketNumber,
    address: SocketAddr,
    engine: Handle,
    /// The address of the last message, whose route need not be checked again.
    checked_peer: Cell<Option<IpAddr>>,
    /// Keeps replies from cutting into a message.
    writing: Mutex<()>,
    /// When the client was found to have hung up.
    hung_up_at: OnceCell<tokio::time::Instant>,
}

impl Session {
    pub(super) fn open(
        request: &Request,
        client: Credentials,
        groups: &[u32],
        engine: &Handle,
    ) -> Result<Self, Refusal> {
        let &Request::Plain { bind, send_buffer, receive_buffer, report_undelivered } = request
        else {
            return Err(RefusalCode::Invalid.because("expected a `plain` request"));
        };
        let opened = engine.with(|engine| engine.open_socket_with_groups(client, groups))?;
        let number = opened.number;
        let socket = Endpoint::from_new_files(&opened.files, None)
            .and_then(|endpoint| AsyncEndpoint::new(endpoint, opened.descriptor))
            .map_err(|error| {
                RefusalCode::Resources.because(format_args!("rdsd cannot map a socket: {error}"))
            })?;
        socket.endpoint().options().report_undelivered.store(report_undelivered.into(), Relaxed);
        let address = engine.with(|engine| {
            engine.set_buffers(number, send_buffer, receive_buffer)?;
            engine.bind(number, bind, None)
        })?;
        Ok(Self {
            socket,
            number,
            address,
            engine: engine.clone(),
            checked_peer: Cell::new(None),
            writing: Mutex::new(()),
            hung_up_at: OnceCell::new(),
        })
    }

    /// The socket closes when the client's frames end, so all that it wrote before is still sent.
    pub(super) async fn serve(self, stream: Stream, input: Input) -> io::Result<()> {
        self.reply(&stream, &Reply::Bound { address: self.address }).await;
        let forwarding = async {
            let _ = self.forward_received(&stream).await;
            std::future::pending().await
        };
        tokio::select! {
            () = self.handle_frames(&stream, input) => Ok(()),
            never = forwarding => never,
        }
    }

    /// Errors are ignored: a client that has stopped reading may still have sent frames to handle.
    async fn reply(&self, stream: &Stream, reply: &Reply) {
        let _writing = self.writing.lock().await;
        let _ = stream.reply(reply, &[]).await;
    }

    /// Takes the client's frames in order, until they end.
    async fn handle_frames(&self, stream: &Stream, mut input: Input) {
        let mut backlog = Backlog::default();
        loop {
            let Some(step) = backlog.pop().or_else(|| Step::next(&mut input)) else {
                backlog.read_more(stream, &mut input).await;
                continue;
            };
            let is_last = matches!(step, Step::End(_));
            // In a block, so that a step that does not wait reads no clock.
            let delay = async { tokio::time::sleep(READ_AHEAD_DELAY).await };
            let finished = tokio::select! {
                biased;
                reply = self.perform(stream, &step) => Some(reply),
                () = delay => None,
            };
            let reply = match finished {
                Some(reply) => reply,
                None => {
                    let step = step.into_owned();
                    self.perform_or_cancel(stream, &step, &mut input, &mut backlog).await
                }
            };
            if let Some(reply) = reply {
                self.reply(stream, &reply).await;
            }
            if is_last {
                return;
            }
        }
    }

    /// Returns what to tell the client. If the future is dropped, the step has not been done.
    async fn perform(&self, stream: &Stream, step: &Step<'_>) -> Option<Reply> {
        match step {
            Step::Send { to, wait, payload } => {
                let refusal = self.send(stream, *to, *wait, payload).await.err()?;
                self.checked_peer.set(None);
                Some(Reply::Refused(refusal))
            }
            Step::Answer(body) => Some(reply_for(self.answer(stream, body).await)),
            Step::Reply(reply) => Some(reply.clone()),
            Step::End(error) => error.map(refuse_frame),
        }
    }

    /// As `perform`, for a step that waits. Meanwhile each `cancel` behind it is carried out, on
    /// the messages that the socket has queued and on those that have yet to get that far.
    async fn perform_or_cancel(
        &self,
        stream: &Stream,
        step: &Step<'_>,
        input: &mut Input,
        backlog: &mut Backlog,
    ) -> Option<Reply> {
        loop {
            let cancel = tokio::select! {
                biased;
                reply = self.perform(stream, step) => return reply,
                cancel = backlog.read_to_cancel(stream, input) => cancel,
            };
            let discarded = backlog.discard(cancel) + usize::from(cancel.covers(step));
            let reply = reply_for(self.engine.with(|engine| {
                engine.note_cancelled_sends(discarded as u64);
                engine.cancel(self.number, cancel.to)
            }));
            if step.is_request() || backlog.has_request() {
                backlog.push(Step::Reply(reply));
            } else {
                self.reply(stream, &reply).await;
            }
            if cancel.covers(step) {
                return None;
            }
            // Cancels that are already buffered must not keep the engine from its turn.
            tokio::task::yield_now().await;
        }
    }

    async fn send(
        &self,
        stream: &Stream,
        to: SocketAddr,
        wait: bool,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        if self.checked_peer.replace(Some(to.ip())) != Some(to.ip()) {
            self.engine.with(|engine| engine.check_route(self.number, to.ip()))?;
        }
        let sent = if wait {
            tokio::select! {
                biased;
                sent = self.socket.send(Some(to), payload) => sent,
                () = self.linger_expired(stream) => {
                    self.engine.with(|engine| engine.note_abandoned_send(self.address));
                    Err(SendError::TimedOut)
                }
            }
        } else {
            tokio::task::consume_budget().await;
            self.socket.endpoint().send(
                self.socket.as_fd(),
                Some(to),
                &[IoSlice::new(payload)],
                Blocking::No,
            )
        };
        sent.map(drop).map_err(|error| refusal(error, to))
    }

    /// Ends when the client has been gone for the linger time.
    async fn linger_expired(&self, stream: &Stream) {
        hangup(stream).await;
        let linger = self.engine.with(|engine| engine.config().socket.linger);
        let since = *self.hung_up_at.get_or_init(tokio::time::Instant::now);
        tokio::time::sleep_until(since + linger).await;
    }

    async fn answer(&self, stream: &Stream, body: &[u8]) -> Result<(), Refusal> {
        match parse_request(body)? {
            Command::Flush => tokio::select! {
                flushed = self.socket.flush() => flushed.map_err(|error| refusal(error, self.address)),
                () = hangup(stream) => Ok(()),
            },
            Command::Cancel { to } => self.engine.with(|engine| engine.cancel(self.number, to)),
            Command::SetBuffers { send, receive } => {
                self.engine.with(|engine| engine.set_buffers(self.number, send, receive))
            }
            Command::SetOptions(options) => options.apply(self.socket.endpoint()),
            Command::Other => Err(RefusalCode::Invalid.because(
                "plain mode takes only `flush`, `cancel`, `set_buffers` and `set_options`",
            )),
        }
    }

    async fn forward_received(&self, stream: &Stream) -> io::Result<()> {
        let mut bytes = Vec::new();
        loop {
            self.socket.receive_item(false, |item| encode(item, &mut bytes)).await?;
            let (endpoint, fd) = (self.socket.endpoint(), self.socket.as_fd());
            while bytes.len() < WRITE_SIZE
                && endpoint
                    .receive_item(fd, Blocking::No, false, |item| encode(item, &mut bytes))
                    .is_ok()
            {}
            let _writing = self.writing.lock().await;
            stream.write(&bytes, &[]).await?;
            bytes.clear();
            bytes.shrink_to(if endpoint.is_readable() { usize::MAX } else { 4096 });
        }
    }
}

/// Ends once the client has closed its connection, even if there are frames left to read.
async fn hangup(stream: &Stream) {
    while stream.socket.ready(Interest::WRITABLE).await.is_ok_and(|ready| !ready.is_write_closed())
    {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn reply_for(outcome: Result<(), Refusal>) -> Reply {
    outcome.map_or_else(Reply::Refused, |()| Reply::Done)
}

fn encode(item: Item<'_>, out: &mut Vec<u8>) {
    match item {
        Item::Message(message) => {
            Frame::Datagram { peer: message.source(), wait: true, payload: message.payload }
                .encode(out)
        }
        Item::Notice(notice) => Frame::encode_json(&ExtendedReply::from(notice), out),
        _ => {}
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
