//! Carrying out what a connection's state machine asks for.

use std::time::Duration;

use rds_proto::connection::{Action, Connection};
use rds_proto::transport::LinkId;
use rds_proto::{DropReason, Failure, Time};

use super::connections::{self, Sequences};
use super::{black_hole, drops, operations};
use crate::datapath::heuristics::placement;
use crate::datapath::receive::{self, Progress};
use crate::datapath::{
    Context, Tables, commit, commit_if_full, expiry, pause, peer_notices, transmit,
};
use crate::state::{Committed, Staging, Txn};
use crate::table::ConnId;

/// How long a connection that only ever sent garbage stays visible in `rds-info`.
const KEEP_STRANGER: Duration = Duration::from_secs(60);

/// Tells a connection of something, if it still exists, and carries out what it wants done.
#[inline]
pub(super) fn tell(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    event: impl FnOnce(&mut Connection, Time),
) {
    if tables.peers.contains(id) {
        event(tables.peers.edit(id, txn).protocol, cx.now);
        tables.peers.pending.add(id);
        run(tables, txn, cx, id);
        commit_if_full(tables, txn, cx);
    }
}

/// The connection may be gone afterwards.
#[inline]
pub(super) fn run(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    while let Some(action) = tables.peers.poll_action(id, txn) {
        carry_out(tables, txn, cx, id, action);
    }
}

fn carry_out(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId, action: Action) {
    let committed = commit(tables, txn, cx);
    let Tables { sockets, peers, links } = tables;
    let (key, kind) = (peers[id].key(), peers[id].protocol().transport());
    peers[id].store_features();
    let mut failed: Option<(LinkId, Failure)> = None;
    match action {
        Action::Dial => {
            let result = links.dial(&committed, id, peers[id].protocol(), &cx.config.peers);
            peers.edit(id, txn).protocol.handle_dialled(result, cx.now);
        }
        Action::Accept(link) => {
            failed = links.accept(&committed, kind, link).err().map(|failure| (link, failure));
        }
        Action::Greet(link, header) => {
            let Some(row) = links.find(kind, link) else { return };
            links[row].outbox.extend(header.bytes());
            failed = links.flush_outbox(&committed, row).err().map(|failure| (link, failure));
        }
        Action::Up { after, .. } => {
            peers[id].start_link();
            peers[id].expires = None;
            peers.tell_other_lanes(id, txn, None, cx.now);
            drops::note_up(&mut peers[id], cx, after);
            peers.hold_new_kernel_path(id, txn);
            operations::vet(tables, txn, cx, id, true);
            review_watchers(tables, txn, cx, id);
        }
        Action::HalfClose(link) => links.half_close(&committed, kind, link),
        Action::Finish(link) => {
            black_hole::before_close(tables, cx, id, link);
            finish_link(tables, txn, cx, id, link);
        }
        Action::Close(link) => {
            black_hole::before_close(tables, cx, id, link);
            close_link(&committed, tables, id, link);
        }
        Action::Measure(link) => transmit::measure(peers, links, txn, cx, id, link),
        Action::Report { failure, was_up } => {
            if was_up {
                peers.edit(id, txn).log.abandon_shared_pages();
                pause::end(sockets, &mut peers[id]);
                expiry::after_drop(&mut peers[id]);
                peers.doubt_kernel_paths(id, txn);
            }
            if was_up && !cx.stopping {
                peers.tell_other_lanes(id, txn, Some(failure.reason), cx.now);
            }
            let lost_state = failure.reason == DropReason::PeerRestart && !was_up;
            let failure = black_hole::explain(peers, links, txn, cx, id, (failure, was_up));
            drops::note_failure(&mut peers[id], cx, failure, was_up);
            // Each lane finds that out for itself, and the first speaks for them all.
            if lost_state && peers.lanes(key).next() == Some(id) {
                for (socket, _) in sockets.watchers.of(key).collect::<Vec<_>>() {
                    peer_notices::lost_state(tables, txn, cx, id, socket);
                    commit_if_full(tables, txn, cx);
                }
            }
            if lost_state {
                operations::forget_answers_from(tables, key);
            }
        }
        Action::Forget => forget(tables, txn, cx, id),
    }
    if let Some((link, failure)) = failed {
        tables.peers.edit(id, txn).protocol.handle_link_failed(link, failure, cx.now);
    }
}

/// Tells the sockets that watch a connection's peer whether it is up, if they believe otherwise.
pub(super) fn review_watchers(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    if tables.sockets.watchers.any(tables.peers[id].key()) {
        while peer_notices::review(tables, txn, cx, id) != Staging::Done {
            commit(tables, txn, cx);
        }
        commit(tables, txn, cx);
    }
}

/// Delivers all that a link's TCP has acknowledged, and then closes it.
fn finish_link(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId, link: LinkId) {
    let kind = tables.peers[id].protocol().transport();
    tables.links.seal(kind, link);
    while let Some(row) = tables.links.find(kind, link) {
        let progress = receive::read(tables, txn, cx, row, true);
        commit(tables, txn, cx);
        match progress {
            Progress::More => {}
            Progress::Deferred => run(tables, txn, cx, id),
            Progress::Failed(failure) if failure.reason == DropReason::TcpBadFrame => {
                tables.peers.edit(id, txn).protocol.handle_link_failed(link, failure, cx.now);
                break;
            }
            _ => break,
        }
    }
    let committed = commit(tables, txn, cx);
    close_link(&committed, tables, id, link);
    tables.peers.edit(id, txn).protocol.handle_finished(link, cx.now);
}

pub(super) fn close_link(committed: &Committed<'_>, tables: &mut Tables, id: ConnId, link: LinkId) {
    let kind = tables.peers[id].protocol().transport();
    if let Some(closed) = tables.links.close(committed, kind, link) {
        placement::discard(&mut tables.sockets, &closed);
    }
}

fn forget(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
    let protocol = tables.peers[id].protocol();
    if protocol.is_wanted() || protocol.links().next().is_some() {
        return;
    }
    if protocol.history().counts().keys().copied().all(is_routine) {
        let key = protocol.key();
        for entry in protocol.history().entries() {
            let failure = entry.failure.clone();
            tables.links.listeners.record_failure(key.local, Some(key.remote), failure, entry.at);
        }
        connections::remove(tables, txn, cx, id, Sequences::Kept);
    } else {
        tables.peers[id].expires = Some(cx.now + KEEP_STRANGER);
    }
}

/// Whether it is a failure that dialling back a port scanner gives, and so not worth a connection.
fn is_routine(reason: DropReason) -> bool {
    use DropReason::{ConnConnectFail, ReconnectTimeout, TcpSendFail, TcpStateClose};
    matches!(reason, ConnConnectFail | ReconnectTimeout | TcpStateClose | TcpSendFail)
}
