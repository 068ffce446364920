//! The requests that are for root and the daemon's own user. Each leaves an audit record.

use std::net::IpAddr;
use std::rc::Rc;

use rds_ipc::control::{Refusal, RefusalCode, Reply};
use rds_proto::{ConnKey, DropReason};

use super::Services;
use crate::config;
use crate::engine::{Credentials, Engine};
use crate::links::Trace;
use crate::live::{Values, describe_changes};
use crate::logging::audit::{Action, Actor, Outcome, Record};

/// A result, and what the audit log says of it.
type Done<T = Reply> = (T, String);

pub(super) fn set(
    services: &Services,
    client: Credentials,
    assignments: &[String],
) -> Result<Reply, Refusal> {
    let set = || changed(services.live.set(assignments, &name(client)));
    audited(services, client, Action::Set, assignments.join(" "), set)
}

pub(super) fn reload(services: &Services, client: Credentials) -> Result<Reply, Refusal> {
    let reload = || changed(services.live.reload(&name(client)));
    audited(services, client, Action::Reload, String::new(), reload)
}

pub(super) fn reset(
    services: &Services,
    client: Credentials,
    local: IpAddr,
    remote: Option<IpAddr>,
    tos: Option<u8>,
) -> Result<Reply, Refusal> {
    let (local, remote) = (local.to_canonical(), remote.map(|remote| remote.to_canonical()));
    let drop_matches = |engine: &mut Engine| {
        let lanes = tos.map(|tos| engine.connections_carrying(tos));
        let matches = |key: ConnKey| {
            let lane = lanes.as_ref().is_none_or(|lanes| lanes.contains(&key));
            key.local == local && remote.is_none_or(|remote| remote == key.remote) && lane
        };
        let failure = DropReason::UserReset.with(format_args!("by {}", name(client)));
        engine.reset_connections(|key, _| matches(key).then(|| failure.clone()))
    };
    let peer = remote.map_or("every peer".into(), |remote| remote.to_string());
    let lane = tos.map(|tos| format!(", tos {tos}")).unwrap_or_default();
    audited(services, client, Action::Reset, format!("{local} to {peer}{lane}"), || {
        let connections = services.engine.with(drop_matches);
        Ok((Reply::Reset { connections }, format!("connections reset: {connections}")))
    })
}

pub(super) fn trace(
    services: &Services,
    client: Credentials,
    peers: Vec<IpAddr>,
    tos: Option<u8>,
) -> Result<Rc<Trace>, Refusal> {
    let peers: Vec<_> = peers.iter().map(IpAddr::to_canonical).collect();
    let names: Vec<_> = peers.iter().map(IpAddr::to_string).collect();
    let lane = tos.map(|tos| format!(", tos {tos}")).unwrap_or_default();
    audited(services, client, Action::Trace, format!("{}{lane}", names.join(" ")), || {
        Ok((services.engine.with(|engine| engine.start_trace(peers, tos))?, String::new()))
    })
}

/// Carries a request out if the client may make it, and records the outcome.
fn audited<T>(
    services: &Services,
    client: Credentials,
    action: Action,
    request: String,
    carry_out: impl FnOnce() -> Result<Done<T>, Refusal>,
) -> Result<T, Refusal> {
    let command = String::from_utf8_lossy(&client.command()).into_owned();
    let actor = Some(Actor { uid: client.uid, pid: client.pid, command });
    let (outcome, detail, answer) = match require_privilege(client).map(|()| carry_out()) {
        Ok(Ok((reply, detail))) => (Outcome::Allowed, detail, Ok(reply)),
        Ok(Err(refusal)) => (Outcome::Failed, refusal.message.clone(), Err(refusal)),
        Err(refusal) => (Outcome::Denied, String::new(), Err(refusal)),
    };
    services
        .engine
        .with(|engine| engine.audit(&Record { action, outcome, actor, request, detail }));
    answer
}

fn require_privilege(client: Credentials) -> Result<(), Refusal> {
    let own = nix::unistd::geteuid().as_raw();
    if client.uid == 0 || client.uid == own {
        return Ok(());
    }
    let why =
        format!("user {} may not do that: it takes root or rdsd's own user ({own})", client.uid);
    Err(RefusalCode::NotPermitted.because(why))
}

fn changed(result: Result<Values, config::Error>) -> Result<Done, Refusal> {
    let values = result.map_err(|error| RefusalCode::Invalid.because(error))?;
    let detail = describe_changes(&values);
    Ok((Reply::Values { values }, detail))
}

fn name(client: Credentials) -> String {
    format!("user {}, process {}", client.uid, client.pid)
}
