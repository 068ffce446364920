//! Answering one client's requests.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rds_ipc::control::{ExtendedReply, Frame, Refusal, RefusalCode, Reply, Request};
use rds_ipc::shm::LAYOUT;
use rds_proto::{ConnKey, DropReason, TransportKind};

use super::stream::{Input, MAX_JSON, Stream, parse_request, refuse_frame};
use super::{Services, plain};
use crate::config;
use crate::engine::{Credentials, Engine, Fingerprint};
use crate::live::Values;

pub(super) async fn serve(
    stream: Stream,
    client: Credentials,
    services: Services,
) -> io::Result<()> {
    let mut input = Input::default();
    loop {
        let request = match input.next(MAX_JSON) {
            Ok(Some(Frame::Json(body))) => parse_request(body),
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
            Err(error) => return stream.reply(&refuse_frame(error), &[]).await,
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
            Ok(request @ Request::Plain { .. }) => {
                match plain::Session::open(&request, client, &services.engine) {
                    Ok(session) => return session.serve(stream, input).await,
                    Err(refusal) => Err(refusal),
                }
            }
            Ok(Request::Info { queues }) => {
                let report = services.engine.with(|engine| engine.detailed_report(queues));
                stream.reply(&ExtendedReply::Info(Box::new(report)), &[]).await?;
                tokio::task::yield_now().await;
                continue;
            }
            Ok(Request::Get { key }) => values(services.live.get(key.as_deref())),
            Ok(Request::Set { assignments }) => require_privilege(client)
                .and_then(|()| values(services.live.set(&assignments, &name(client)))),
            Ok(Request::Reload) => {
                require_privilege(client).and_then(|()| values(services.live.reload(&name(client))))
            }
            Ok(request) => services.engine.with(|engine| answer(engine, request, client, attached)),
            Err(refusal) => Err(refusal),
        };
        let (reply, descriptors) =
            answer.unwrap_or_else(|refusal| (Reply::Refused(refusal), Vec::new()));
        stream.reply(&reply, &descriptors).await?;
        // Requests that are already buffered must not keep the engine from its turn.
        tokio::task::yield_now().await;
    }
}

fn answer(
    engine: &mut Engine,
    request: Request,
    client: Credentials,
    attached: Option<Fingerprint>,
) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
    let socket = match attached {
        Some(descriptor) => engine.identify(descriptor),
        None => {
            Err(RefusalCode::Invalid.because("this request needs a socket's descriptor attached"))
        }
    };
    let reply = match request {
        Request::Open { layout } => {
            check_layout(layout)?;
            let opened = engine.open_socket(client)?;
            return Ok((
                Reply::Done,
                [opened.descriptor].into_iter().chain(opened.files).collect(),
            ));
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
        Request::Reset { local, remote, tos } => reset(engine, client, local, remote, tos)?,
        _ => return Err(RefusalCode::Invalid.because("that request belongs to plain mode")),
    };
    Ok((reply, Vec::new()))
}

fn values(result: Result<Values, config::Error>) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
    let values = result.map_err(|error| RefusalCode::Invalid.because(error))?;
    Ok((Reply::Values { values }, Vec::new()))
}

fn name(client: Credentials) -> String {
    format!("user {}, process {}", client.uid, client.pid)
}

fn check_layout(layout: u32) -> Result<(), Refusal> {
    let why =
        || format!("the client has shared-memory layout {layout}, and this rdsd has {LAYOUT}");
    if layout == LAYOUT { Ok(()) } else { Err(RefusalCode::Version.because(why())) }
}

/// Resets and changes are for root and the daemon's own user.
fn require_privilege(client: Credentials) -> Result<(), Refusal> {
    let own = nix::unistd::geteuid().as_raw();
    if client.uid == 0 || client.uid == own {
        return Ok(());
    }
    let why =
        format!("user {} may not do that: it takes root or rdsd's own user ({own})", client.uid);
    Err(RefusalCode::NotPermitted.because(why))
}

fn reset(
    engine: &mut Engine,
    client: Credentials,
    local: IpAddr,
    remote: Option<IpAddr>,
    tos: Option<u8>,
) -> Result<Reply, Refusal> {
    require_privilege(client)?;
    let (local, remote) = (local.to_canonical(), remote.map(|remote| remote.to_canonical()));
    let matches = |key: ConnKey, kind: TransportKind| {
        // Only RDMA has a connection for each type of service. Elsewhere, all share one.
        let lane = tos.is_none_or(|tos| tos == key.tos || !kind.is_rdma());
        key.local == local && remote.is_none_or(|remote| remote == key.remote) && lane
    };
    let failure = DropReason::UserReset.with(format_args!("by {}", name(client)));
    Ok(Reply::Reset {
        connections: engine
            .reset_connections(|key, kind| matches(key, kind).then(|| failure.clone())),
    })
}
