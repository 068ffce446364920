//! Answering one client's requests.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rds_ipc::control::{
    ExtendedReply, ExtendedRequest, Frame, Refusal, RefusalCode, Reply, Request,
};
use rds_ipc::shm::fences::STORE_DELAY;
use rds_ipc::shm::{LAYOUT, RobustMutex};

use super::stream::{Input, MAX_JSON, Stream, parse_request, refuse_frame};
use super::{Services, groups, plain, privileged, trace};
use crate::engine::{Credentials, Engine, Fingerprint, Handle, Opened, SocketNumber};

/// How long a process that maps a socket waits for one that holds its lock by the bias.
const BIAS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn serve(
    stream: Stream,
    client: Credentials,
    services: Services,
) -> io::Result<()> {
    let mut input = Input::default();
    loop {
        let request = match input.next(MAX_JSON) {
            Ok(Some(Frame::Json(body))) if plain::Opening::is_asked_for(body) => {
                let (opening, shown) =
                    (parse_request::<plain::Opening>(body), input.descriptor.take());
                let started = match opening {
                    Ok(opening) => opening.start(&stream, client, shown, &services.engine).await,
                    Err(refusal) => Err(refusal),
                };
                match started {
                    Ok(session) => {
                        session.serve(&stream, input).await;
                        return Ok(());
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            Ok(Some(Frame::Json(body))) => match parse_request(body) {
                Err(refusal) => match parse_request(body) {
                    Ok(ExtendedRequest::OpenService) => {
                        let shown = input.descriptor.take();
                        let opened = services.engine.with(|engine| {
                            engine.open_service(identify(engine, shown)?, client.pid)
                        });
                        let (reply, descriptors) =
                            opened.map_or_else(|why| alone(Reply::Refused(why)), hand_over);
                        stream.reply(&reply, &descriptors).await?;
                        tokio::task::yield_now().await;
                        continue;
                    }
                    Ok(ExtendedRequest::Trace { peers, tos }) => {
                        return trace::serve(&stream, &services, client, (peers, tos)).await;
                    }
                    _ => Err(refusal),
                },
                request => request,
            },
            Ok(Some(Frame::Datagram { .. })) => {
                Err(RefusalCode::NotBound.because("send a `plain` request before any datagram"))
            }
            Ok(None) => match stream.fill(&mut input).await {
                Ok(true) => continue,
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    let refusal = RefusalCode::Resources
                        .because(format_args!("rdsd cannot take a descriptor: {error}"));
                    return stream.reply(&Reply::Refused(refusal), &[]).await;
                }
                end => return end.map(drop),
            },
            Err(error) => return stream.reply(&Reply::Refused(refuse_frame(error)), &[]).await,
        };
        let attached = input.descriptor.take();
        let answer = match request {
            Ok(Request::Subscribe) => {
                let subscription =
                    services.engine.with(|engine| services.hub.subscribe(&engine.config().events));
                stream.reply(&Reply::Done, &[]).await?;
                subscription.serve(&stream.socket).await;
                return Ok(());
            }
            Ok(Request::Info { queues }) => {
                let report = services.engine.with(|engine| engine.detailed_report(queues));
                stream.reply(&ExtendedReply::Info(Box::new(report)), &[]).await?;
                tokio::task::yield_now().await;
                continue;
            }
            Ok(Request::Get { key }) => match services.live.get(key.as_deref()) {
                Ok(values) => Ok(alone(Reply::Values { values })),
                Err(error) => Err(RefusalCode::Invalid.because(error)),
            },
            Ok(Request::Set { assignments }) => {
                privileged::set(&services, client, &assignments).map(alone)
            }
            Ok(Request::Reload) => privileged::reload(&services, client).map(alone),
            Ok(Request::Reset { local, remote, tos }) => {
                privileged::reset(&services, client, local, remote, tos).map(alone)
            }
            Ok(request) => {
                let ready = match request {
                    Request::Attach { .. } => end_bias(&services.engine, attached).await,
                    _ => Ok(()),
                };
                let answer = |engine: &mut _| answer(engine, request, &stream, client, attached);
                ready.and_then(|()| services.engine.with(answer))
            }
            Err(refusal) => Err(refusal),
        };
        let (reply, descriptors) = answer.unwrap_or_else(|refusal| alone(Reply::Refused(refusal)));
        stream.reply(&reply, &descriptors).await?;
        // Requests that are already buffered must not keep the engine from its turn.
        tokio::task::yield_now().await;
    }
}

/// The library that is about to map a socket may be one that knows nothing of biased locks. So the
/// bias ends here, and the reply waits until no thread is using it.
async fn end_bias(engine: &Handle, shown: Option<Fingerprint>) -> Result<(), Refusal> {
    let any_lock = |test: fn(&RobustMutex) -> bool| {
        engine
            .with(|engine| engine.locks(identify(engine, shown)?).map(|locks| locks.map(test)))
            .is_ok_and(|results| results.contains(&true))
    };
    if any_lock(RobustMutex::forbid_bias) {
        tokio::time::sleep(STORE_DELAY).await;
    }
    let end = Instant::now() + BIAS_TIMEOUT;
    while any_lock(RobustMutex::is_held_by_bias) {
        if Instant::now() > end {
            let why = "another process is stopped in the middle of a call on this socket";
            return Err(RefusalCode::Resources.because(why));
        }
        tokio::time::sleep(STORE_DELAY).await;
    }
    Ok(())
}

fn answer(
    engine: &mut Engine,
    request: Request,
    stream: &Stream,
    client: Credentials,
    attached: Option<Fingerprint>,
) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
    let socket = identify(engine, attached);
    let reply = match request {
        Request::Open { layout } => {
            check_layout(layout)?;
            return engine
                .open_socket_with_groups(client, &groups::of_peer(&stream.socket))
                .map(hand_over);
        }
        Request::Attach { layout } => {
            check_layout(layout)?;
            return Ok((Reply::Done, engine.socket_files(socket?)?.into()));
        }
        Request::Bind { address, transport } => {
            Reply::Bound { address: engine.bind(socket?, address, transport)? }
        }
        Request::SetBuffers { send, receive } => {
            engine.set_buffers(socket?, send, receive).map(|()| Reply::Done)?
        }
        Request::Cancel { to } => engine.cancel(socket?, to).map(|()| Reply::Done)?,
        Request::Route { to } => engine.check_route(socket?, to).map(|()| Reply::Done)?,
        _ => return Err(RefusalCode::Invalid.because("that request belongs to plain mode")),
    };
    Ok(alone(reply))
}

fn identify(engine: &Engine, attached: Option<Fingerprint>) -> Result<SocketNumber, Refusal> {
    let missing =
        || RefusalCode::Invalid.because("this request needs a socket's descriptor attached");
    let number = engine.identify(attached.ok_or_else(missing)?)?;
    // Its proxy trusts its files, so its client must never get them.
    if engine.is_plain(number) {
        return Err(RefusalCode::Invalid.because("that socket is in plain mode"));
    }
    Ok(number)
}

/// The reply that gives a client a new socket.
fn hand_over(opened: Opened) -> (Reply, Vec<OwnedFd>) {
    (Reply::Done, [opened.descriptor].into_iter().chain(opened.files).collect())
}

/// A reply with no descriptors.
fn alone(reply: Reply) -> (Reply, Vec<OwnedFd>) {
    (reply, Vec::new())
}

fn check_layout(layout: u32) -> Result<(), Refusal> {
    let why =
        || format!("the client has shared-memory layout {layout}, and this rdsd has {LAYOUT}");
    if layout == LAYOUT { Ok(()) } else { Err(RefusalCode::Version.because(why())) }
}
