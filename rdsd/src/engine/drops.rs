//! Telling the operator of drops, recoveries and refusals: in the log, the counters and the events.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use rds_ipc::control::{EventKind, Refusal, RefusalCode};
use rds_proto::{ConnKey, Failure};

use crate::datapath::Context;
use crate::links::Listeners;
use crate::peers::Conn;

/// Its path, unless that is 0.
fn other_path(conn: &Conn) -> Option<u8> {
    Some(conn.path_key().path).filter(|&path| path > 0)
}

pub(super) fn note_up(conn: &mut Conn, cx: &mut Context, after: Option<Duration>) {
    let (ConnKey { local, remote, tos }, transport) = (conn.key(), conn.protocol().transport());
    let down_ms = after.map(|after| after.as_millis() as u64);
    cx.counters.conn_up += 1;
    if std::mem::take(&mut conn.logged) {
        let peer = conn.protocol().durable().peer;
        tracing::info!(%local, %remote, tos, path = other_path(conn), %transport, %peer, down_ms, "connection up");
    }
    cx.hub.publish(EventKind::Up { local, remote, tos, transport, down_ms });
}

pub(super) fn note_failure(conn: &mut Conn, cx: &mut Context, failure: Failure, was_up: bool) {
    let (ConnKey { local, remote, tos }, path) = (conn.key(), other_path(conn));
    let history = conn.protocol().history();
    let (reason, detail) = failure.cause();
    let alike = history.entries().rev().find(|entry| entry.failure.cause().0 == reason);
    let attempts = alike.map_or(1, |entry| entry.count);
    let (reason, code, detail) = (reason.name(), reason.code(), detail.to_owned());
    // Strangers share one throttle, as there can be any number of them.
    let throttle = if conn.protocol().is_wanted() { &mut conn.throttle } else { &mut cx.throttle };
    // Of attempts that fail alike, the 1st, 2nd, 4th, 8th and so on are logged.
    if attempts.is_power_of_two()
        && let Some(suppressed) = throttle.admit(cx.now)
    {
        conn.logged = true;
        if was_up {
            tracing::warn!(%local, %remote, tos, path, reason, code, detail, suppressed, "connection dropped");
        } else {
            tracing::info!(%local, %remote, tos, path, reason, code, detail, attempts, suppressed, "attempt failed");
        }
    }
    // An event has no field for the path.
    let detail = path.map(|path| format!("path {path}: {detail}")).unwrap_or(detail);
    let reason = reason.to_owned();
    cx.hub.publish(if was_up {
        cx.counters.conn_reset += 1;
        EventKind::Drop { local, remote, tos, reason, code, detail }
    } else {
        cx.counters.conn_attempts_failed += 1;
        EventKind::ConnectFailed { local, remote: Some(remote), tos, reason, code, detail }
    });
}

/// A listener failed, or an incoming link did before it belonged to any connection.
pub(super) fn note_listener_failure(
    listeners: &mut Listeners,
    cx: &mut Context,
    local: IpAddr,
    remote: Option<IpAddr>,
    failure: Failure,
) {
    let (reason, detail) = failure.cause();
    let (reason, code, detail) = (reason.name(), reason.code(), detail.to_owned());
    if let Some(suppressed) = cx.throttle.admit(cx.now) {
        let remote = remote.map(tracing::field::display);
        tracing::warn!(%local, remote, reason, code, detail, suppressed, "incoming link failed");
    }
    listeners.record_failure(local, remote, failure, cx.now);
    let reason = reason.into();
    cx.hub.publish(EventKind::ConnectFailed { local, remote, tos: 0, reason, code, detail });
}

/// An incoming link was turned away by `peers.allow`, `tls.plaintext_peers` or a limit.
pub(super) fn note_refused_link(
    listeners: &mut Listeners,
    cx: &mut Context,
    key: ConnKey,
    why: Failure,
) {
    cx.counters.conn_refused += 1;
    note_listener_failure(listeners, cx, key.local, Some(key.remote), why);
}

pub(super) fn note_refusal(cx: &mut Context, refusal: &Refusal) {
    cx.counters.limit_refusals += 1;
    if let Some(suppressed) = cx.throttle.admit(cx.now) {
        tracing::warn!(suppressed, "refused: {refusal}");
    }
}

/// The refusal, noted already, for something that the host would not let the daemon do.
pub(super) fn out_of_resources(cx: &mut Context, what: &str, error: &io::Error) -> Refusal {
    let refusal = RefusalCode::Resources.because(format_args!("rdsd cannot {what}: {error}"));
    note_refusal(cx, &refusal);
    refusal
}
