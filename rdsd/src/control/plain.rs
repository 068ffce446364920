//! Plain mode, for clients without shared memory. They exchange frames over the Unix socket, and
//! the daemon works the socket's queues for them.

use std::cell::OnceCell;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::control::{Frame, MAX_REQUEST, Refusal, RefusalCode, Reply, Request};
use rds_ipc::{AsyncEndpoint, Blocking, Endpoint, Received, SendError};
use tokio::io::Interest;
use tokio::sync::Mutex;

use super::stream::{Input, Stream, parse_request, refuse_frame};
use crate::engine::{Credentials, Handle, SocketNumber};

/// Messages are coalesced into writes of about this size.
const WRITE_SIZE: usize = 64 << 10;

pub(super) struct Session {
    socket: AsyncEndpoint,
    number: SocketNumber,
    address: SocketAddr,
    engine: Handle,
    /// Keeps replies from cutting into a message.
    writing: Mutex<()>,
    /// When the client was found to have hung up.
    hung_up_at: OnceCell<tokio::time::Instant>,
}

impl Session {
    pub(super) fn open(
        request: &Request,
        client: Credentials,
        engine: &Handle,
    ) -> Result<Self, Refusal> {
        let &Request::Plain { bind, send_buffer, receive_buffer, report_undelivered } = request
        else {
            return Err(RefusalCode::Invalid.because("expected a `plain` request"));
        };
        let opened = engine.with(|engine| engine.open_socket(client))?;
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
            end = self.handle_frames(&stream, input) => end,
            never = forwarding => never,
        }
    }

    /// Errors are ignored: a client that has stopped reading may still have sent frames to handle.
    async fn reply(&self, stream: &Stream, reply: &Reply) {
        let _writing = self.writing.lock().await;
        let _ = stream.reply(reply, &[]).await;
    }

    async fn handle_frames(&self, stream: &Stream, mut input: Input) -> io::Result<()> {
        let mut last_peer = None;
        loop {
            let reply = match input.next(MAX_REQUEST) {
                Ok(Some(Frame::Datagram { peer, wait, payload })) => {
                    let route_checked = last_peer.replace(peer.ip()) == Some(peer.ip());
                    let Err(refusal) = self.send(stream, peer, route_checked, wait, payload).await
                    else {
                        continue;
                    };
                    last_peer = None;
                    Reply::Refused(refusal)
                }
                Ok(Some(Frame::Json(body))) => {
                    self.answer(stream, body).await.map_or_else(Reply::Refused, |()| Reply::Done)
                }
                Ok(None) => match stream.fill(&mut input).await? {
                    true => continue,
                    false => return Ok(()),
                },
                Err(error) => {
                    self.reply(stream, &refuse_frame(error)).await;
                    return Ok(());
                }
            };
            self.reply(stream, &reply).await;
        }
    }

    async fn send(
        &self,
        stream: &Stream,
        to: SocketAddr,
        route_checked: bool,
        wait: bool,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        if !route_checked {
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
            Request::Flush => tokio::select! {
                flushed = self.socket.flush() => flushed.map_err(|error| refusal(error, self.address)),
                () = hangup(stream) => Ok(()),
            },
            Request::Cancel { to } => self.engine.with(|engine| engine.cancel(self.number, to)),
            Request::SetBuffers { send, receive } => {
                self.engine.with(|engine| engine.set_buffers(self.number, send, receive))
            }
            _ => Err(RefusalCode::Invalid
                .because("plain mode takes only `flush`, `cancel` and `set_buffers`")),
        }
    }

    async fn forward_received(&self, stream: &Stream) -> io::Result<()> {
        let mut bytes = Vec::new();
        loop {
            self.socket.receive(false, |item| encode(item, &mut bytes)).await?;
            let (endpoint, fd) = (self.socket.endpoint(), self.socket.as_fd());
            while bytes.len() < WRITE_SIZE
                && endpoint
                    .receive(fd, Blocking::No, false, |item| encode(item, &mut bytes))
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
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
}

fn encode(item: Received<'_>, out: &mut Vec<u8>) {
    match item {
        Received::Message(message) => {
            Frame::Datagram { peer: message.source(), wait: true, payload: message.payload }
                .encode(out)
        }
        Received::Undelivered(to) => Frame::encode_json(&Reply::Undelivered { to }, out),
        Received::CongestionCleared(_) => {}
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
