//! The two requests that turn a connection into a socket in plain mode.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use rds_ipc::Proxy;
use rds_ipc::control::{Refusal, RefusalCode};
use serde::Deserialize;

use super::super::groups;
use super::super::stream::{Input, Stream, parse_request};
use super::delivery::{self, Delivery};
use super::frames::Frames;
use super::reply::Answer;
use super::session::Session;
use super::watches::Watches;
use crate::engine::{Credentials, Engine, Fingerprint, Handle, SocketNumber};

#[derive(Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(in crate::control) enum Opening {
    Plain(New),
    Resume(Progress),
}

/// The fields of `Request::Plain`, which is released and cannot grow, and one more.
#[derive(Debug, Deserialize)]
pub(in crate::control) struct New {
    bind: SocketAddr,
    send_buffer: Option<u32>,
    receive_buffer: Option<u32>,
    #[serde(default)]
    report_undelivered: bool,
    #[serde(default)]
    resumable: bool,
}

/// How far a client has got.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(in crate::control) struct Progress {
    /// The frames that it has seen confirmed. It will write all later ones again.
    frames: u64,
    /// The items that it has read.
    items: u64,
}

/// A socket that a proxy has, and has yet to serve.
pub(in crate::control) struct Started {
    session: Session,
    /// Of a new socket.
    descriptor: Option<OwnedFd>,
    progress: Progress,
}

impl Opening {
    /// Whether a request is one of these, well formed or not.
    pub(in crate::control) fn is_asked_for(body: &[u8]) -> bool {
        #[derive(Deserialize)]
        struct Head {
            op: String,
        }
        parse_request(body).is_ok_and(|Head { op }| op == "plain" || op == "resume")
    }

    /// Makes the calling task the proxy of a new socket, or of the one whose descriptor was `shown`.
    pub(in crate::control) async fn start(
        self,
        stream: &Stream,
        client: Credentials,
        shown: Option<Fingerprint>,
        handle: &Handle,
    ) -> Result<Started, Refusal> {
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        handle.with(|engine| match self {
            Self::Plain(new) => {
                let opened =
                    engine.open_socket_with_groups(client, &groups::of_peer(&stream.socket))?;
                let number = opened.number;
                let (proxy, address) = set_up(engine, number, &opened.files, &new, waker.clone())
                    .inspect_err(|_| engine.detach_proxy(number, true))?;
                let session = Session::new(proxy, number, address, new.resumable, handle, waker);
                let descriptor = Some(opened.descriptor);
                Ok(Started { session, descriptor, progress: Progress::default() })
            }
            Self::Resume(progress) => {
                let why = "`resume` needs the socket's descriptor attached";
                let number =
                    engine.identify(shown.ok_or_else(|| RefusalCode::Invalid.because(why))?)?;
                let address = engine.reattach_proxy(number, waker.clone())?;
                let proxy = take_over(engine, number, progress)
                    .inspect_err(|_| engine.detach_proxy(number, false))?;
                let session = Session::new(proxy, number, address, true, handle, waker);
                Ok(Started { session, descriptor: None, progress })
            }
        })
    }
}

fn map(files: &[OwnedFd; 3]) -> Result<Proxy, Refusal> {
    Proxy::new(files).map_err(|error| {
        RefusalCode::Resources.because(format_args!("rdsd cannot map a socket: {error}"))
    })
}

fn set_up(
    engine: &mut Engine,
    number: SocketNumber,
    files: &[OwnedFd; 3],
    new: &New,
    waker: Waker,
) -> Result<(Proxy, SocketAddr), Refusal> {
    engine.attach_proxy(number, waker)?;
    let proxy = map(files)?;
    proxy.endpoint().options().report_undelivered.store(new.report_undelivered.into(), Relaxed);
    engine.set_buffers(number, new.send_buffer, new.receive_buffer)?;
    Ok((proxy, engine.bind(number, new.bind, None)?))
}

fn take_over(
    engine: &mut Engine,
    number: SocketNumber,
    progress: Progress,
) -> Result<Proxy, Refusal> {
    if progress.frames > i64::MAX as u64 || progress.items > i64::MAX as u64 {
        return Err(RefusalCode::Invalid.because("`frames` and `items` must be below 2^63"));
    }
    let mut proxy = map(&engine.socket_files(number)?)?;
    delivery::catch_up(&mut proxy, progress.items)?;
    engine.watch_for_proxy(number);
    Ok(proxy)
}

impl Started {
    /// Serves the client until its frames end, so that all it wrote before it left is still sent.
    pub(in crate::control) async fn serve(self, stream: &Stream, input: Input) {
        let Self { session, mut descriptor, progress } = self;
        // A client that resumes may have asked the last daemon to watch for a flush.
        let watches = Watches::new(&session, stream, descriptor.is_none());
        // Otherwise it stays here, and so the socket ends with this daemon.
        let handed_over = descriptor.take_if(|_| session.is_resumable);
        let _ = stream.reply(&Answer::bound(&session), handed_over.as_slice()).await;
        drop(handed_over);

        let delivery = Delivery::new(&session, stream, progress.items);
        let frames = Frames::new(&session, stream, &delivery, &watches, progress.frames);
        let is_closed = tokio::select! {
            is_closed = frames.handle(input) => is_closed,
            never = delivery.forward() => match never {},
            never = watches.report() => match never {},
            // Said in here, so that a message that is half written is finished first.
            () = async {
                session.until(|proxy| proxy.is_cut_off().then_some(())).await;
                let why = "rdsd has cut this socket off; its log says why";
                session.reply(stream, &Answer::fatal(RefusalCode::UnknownSocket.because(why))).await;
            } => true,
        };
        let close = is_closed || !session.is_resumable;
        session.engine.with(|engine| engine.detach_proxy(session.number, close));
    }
}
