//! The half of a turn that goes from transports to sockets.

use rds_ipc::control::EventKind;
use rds_proto::transport::{Event, LinkId};
use rds_proto::{ConnKey, TransportKind};

use super::{actions, connections, drops, lanes, operations, routes};
use crate::datapath::receive::{self, Progress};
use crate::datapath::{Context, Tables, commit, pause};
use crate::links::{Link, Links};
use crate::state::Txn;
use crate::table::LinkKey;

/// Finds the links to read. `wrote` says that this turn has just written to one.
#[inline]
pub(super) fn find_input(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, wrote: bool) {
    let Tables { peers, links, .. } = tables;
    let usable = |key| links.get(key).is_some_and(|link| !peers.paused.ids.contains(link.conn));
    match cx.heuristics.busy_poll.link(cx.now, usable) {
        // The answer to what has just been written cannot be there yet.
        Some(_) if wrote => {}
        Some(key) => _ = links.readable.add(key),
        None => poll_transports(tables, txn, cx),
    }
}

pub(super) fn poll_transports(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    let mut events = std::mem::take(&mut tables.links.events);
    for kind in [TransportKind::Tcp, TransportKind::Ib, TransportKind::Iwarp] {
        tables.links.poll(kind, cx.now, &mut events);
        events.drain(..).for_each(|event| handle_event(tables, txn, cx, kind, event));
    }
    tables.links.events = events;
}

fn handle_event(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    kind: TransportKind,
    event: Event,
) {
    let links = &mut tables.links;
    match event {
        Event::Readable(link) => {
            let Some(key) = links.find(kind, link) else { return };
            links.readable.add(key);
            if kind == TransportKind::Ib {
                let conn = links[key].conn;
                operations::take_performed(tables, txn, cx, conn, link);
            }
        }
        Event::Writable(link) => {
            links.find(kind, link).inspect(|&key| resume_writing(tables, txn, cx, key));
        }
        Event::Established { link, greeting } => {
            let Some(key) = links.find(kind, link) else { return };
            links.readable.add(key);
            let conn = links[key].conn;
            actions::tell(tables, txn, cx, conn, |protocol, now| {
                protocol.handle_established(link, greeting, now);
            });
        }
        Event::Failed { link, failure } => {
            let Some(key) = links.find(kind, link) else { return };
            let conn = links[key].conn;
            let failure = links.needed_tls(key, tables.peers[conn].key().remote).unwrap_or(failure);
            actions::tell(tables, txn, cx, conn, |protocol, now| {
                protocol.handle_link_failed(link, failure, now);
            });
        }
        Event::Incoming { link, key } => take_link(tables, txn, cx, (kind, link), key),
        Event::ListenerFailed { local, remote, failure } => {
            drops::note_listener_failure(&mut links.listeners, cx, local, remote, failure);
        }
        Event::Device { name, change } => device_changed(links, cx, name, change),
    }
}

fn resume_writing(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, key: LinkKey) {
    let Link { id, conn, .. } = tables.links[key];
    tables.links[key].blocked = false;
    tables.peers.pending.add(conn);
    if tables.peers[conn].protocol().primary() != Some(id) {
        let committed = commit(tables, txn, cx);
        if let Err(failure) = tables.links.flush_outbox(&committed, key) {
            tables.peers.edit(conn, txn).protocol.handle_link_failed(id, failure, cx.now);
        }
    }
}

/// Gives an incoming link to its connection, or turns it away.
fn take_link(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    (kind, link): (TransportKind, LinkId),
    key: ConnKey,
) {
    let found = routes::for_link(tables, txn, cx, kind, key.into()).and_then(|conn| {
        match tables.peers[conn].kernel_path_for_link(tables.links.path_of(kind, link)) {
            Some(path) => routes::for_link(tables, txn, cx, kind, path),
            None => Ok(conn),
        }
    });
    let conn = match found {
        Ok(conn) => conn,
        Err(why) => {
            tables.links.reject(kind, link);
            return drops::note_refused_link(&mut tables.links.listeners, cx, key, why);
        }
    };
    tables.links.insert_incoming(kind, link, (conn, tables.peers[conn].path_key()));
    let (too_early, stopping) = (tables.peers.waits_for_base_lane(key, cx.now), cx.stopping);
    actions::tell(tables, txn, cx, conn, |protocol, now| {
        if stopping {
            protocol.shut_down(connections::stopping(), now);
        }
        match too_early {
            true => protocol.handle_incoming_before_base_lane(link, now),
            false => protocol.handle_incoming(link, now),
        }
    });
}

pub(super) fn device_changed(links: &mut Links, cx: &mut Context, name: String, change: String) {
    if let Some(suppressed) = cx.throttle.admit(cx.now) {
        tracing::info!(device = name, change, suppressed, "device changed");
    }
    cx.hub.publish(EventKind::Device { name, change });
    links.listeners.retry_soon(cx.now);
}

/// Gives each readable link one read, and commits what it brought. Those that a turn does not
/// reach are first in the next.
#[inline]
pub(super) fn serve_links(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    for _ in 0..tables.links.readable.len() {
        let Some(key) = tables.links.readable.pop() else { break };
        let Link { id: link, conn, .. } = tables.links[key];
        let progress = receive::read(tables, txn, cx, key, false);
        commit(tables, txn, cx);
        match progress {
            // Another link of the connection may be the one that is paused.
            Progress::Drained if tables.peers.paused.ids.contains(conn) => {}
            Progress::Drained => pause::end(&mut tables.sockets, &mut tables.peers[conn]),
            Progress::Abandoned => {}
            Progress::OtherBranch(branch) => lanes::hand_over(tables, txn, cx, key, branch),
            Progress::Held => {
                tables.peers.limit_hold(conn, txn, cx.now);
                pause::stop_reading(&mut tables.peers, txn, cx.now, conn);
            }
            Progress::More | Progress::Deferred => _ = tables.links.readable.add(key),
            Progress::Paused(port) => {
                pause::begin(&mut tables.sockets, &mut tables.peers, txn, cx, conn, port)
            }
            Progress::NeedsTls(failure) => {
                tables.peers.edit(conn, txn).protocol.handle_link_needs_tls(link, failure, cx.now);
            }
            Progress::Failed(failure) => {
                tables.peers.edit(conn, txn).protocol.handle_link_failed(link, failure, cx.now);
            }
        }
        if tables.peers.contains(conn) {
            tables.peers.pending.add(conn);
        }
        actions::run(tables, txn, cx, conn);
        if cx.heuristics.grace.gives_way() {
            break;
        }
    }
}
