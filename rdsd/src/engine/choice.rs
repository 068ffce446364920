//! Choosing the lane and the path for a socket's messages, and keeping them in order when that
//! choice changes.
//!
//! A socket's messages to one peer are on one connection at a time. It moves to another only once
//! none is left on the old one. A socket that streams never comes to that by itself, so for a short
//! while after a change it is made to wait.

use std::net::IpAddr;

use rds_ipc::control::Refusal;
use rds_proto::{ConnKey, PathKey, TransportKind};

use super::routes::{self, Limit};
use crate::datapath::{Context, Tables, commit};
use crate::state::Txn;
use crate::table::{ConnId, SocketId};

/// The connection for a socket's next message. It is now wanted.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub(super) conn: ConnId,
    /// It is not the socket's own, but has earlier messages of the socket.
    pub(super) detour: bool,
    /// Those will soon be gone, so it is better to wait and choose again.
    pub(super) may_wait: bool,
}

pub(super) fn for_socket(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    to: IpAddr,
    limit: Limit,
) -> Result<Choice, Refusal> {
    let bound = tables.sockets[socket].address.ok_or_else(routes::not_bound)?;
    let (listeners, allowed) = (&tables.links.listeners, &cx.config.peers);
    let lane = listeners.key_for(bound.ip(), to, tables.sockets[socket].tos(), allowed)?;
    let (mut own, mut earlier) = (lane.into(), None);
    if listeners.transport_between(bound.ip(), to, allowed)? == TransportKind::Tcp {
        own = own_branch(tables, cx, lane, bound.port());
        earlier = with_earlier_messages(tables, txn, cx, socket, own);
    }
    let key = earlier.unwrap_or(own);
    let id = routes::wanted(tables, txn, cx, key, limit)?;
    let (conn, detour) = (&mut tables.peers[id], key != own);
    conn.branching.has_detours |= detour;
    let is_draining = conn.protocol().primary().is_some() && conn.backlogs().is_empty();
    let may_wait = detour && is_draining && conn.branching.lets_sockets_move(cx.now);
    Ok(Choice { conn: id, detour, may_wait })
}

/// Until the peer is known, it is taken to have every branch. One that it turns out to lack is
/// merged into the base.
fn own_branch(tables: &Tables, cx: &Context, lane: ConnKey, port: u16) -> PathKey {
    let base = tables.peers.find(PathKey::from(lane).base());
    let fanout = base.and_then(|base| tables.peers[base].protocol().fanout());
    let (lanes, paths) = fanout.map_or((true, cx.config.added.tcp.paths), |f| (f.lanes, f.paths));
    let conn = ConnKey { tos: if lanes { lane.tos } else { 0 }, ..lane };
    PathKey { conn, path: path_of(port, paths) }
}

/// Fibonacci hashing, which spreads ports evenly whether they are consecutive or ten apart.
fn path_of(port: u16, paths: u8) -> u8 {
    /// 65,536 divided by the golden ratio.
    const MULTIPLIER: u16 = 40503;
    ((u32::from(port.wrapping_mul(MULTIPLIER)) * u32::from(paths)) >> 16) as u8
}

/// The connection to the same peer that has the socket's latest message, unless that can only be
/// its own. While a branch is being merged into the base both may have some, and the branch has the
/// later ones.
fn with_earlier_messages(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    socket: SocketId,
    own: PathKey,
) -> Option<PathKey> {
    let peers = &tables.peers;
    let is_other = |id: ConnId| peers[id].path_key() != own && peers[id].has_messages();
    if tables.sockets[socket].send.outstanding() == 0 || !peers.lanes(own.conn).any(is_other) {
        return None;
    }
    commit(tables, txn, cx);
    let (peers, number) = (&tables.peers, tables.sockets[socket].number);
    let has_some = |&id: &ConnId| {
        let mut origins = peers[id].segments().filter_map(|(_, segment)| segment.origin());
        origins.any(|origin| origin.socket == number)
    };
    peers.lanes(own.conn).rev().find(has_some).map(|id| peers[id].path_key())
}

/// Has the sockets that use a peer choose again, and wait a moment if that lets them move.
pub(super) fn choose_again(tables: &mut Tables, cx: &Context, key: ConnKey) {
    for id in tables.peers.lanes(key).collect::<Vec<_>>() {
        tables.peers[id].branching.let_sockets_move(cx.now);
    }
    tables.sockets.forget_routes(key);
}

/// Follows a change in the branches that a base's peer has.
pub(super) fn review_fanout(tables: &mut Tables, cx: &Context, base: ConnId) {
    let conn = &mut tables.peers[base];
    let Some(new) = conn.protocol().fanout() else { return };
    let old = conn.branching.fanout.replace(new);
    let key = conn.key();
    // With no other connection to the peer, every socket is on the base.
    let all_on_base = new.paths == 1 && tables.peers.lanes(key).nth(1).is_none();
    if old.map_or(!all_on_base, |old| old != new) {
        choose_again(tables, cx, key);
    }
}

#[cfg(test)]
mod tests {
    use super::path_of;

    #[test]
    fn ports_in_the_usual_series_reach_every_path() {
        for paths in 1..=8 {
            for step in [1, 2, 8, 10, 100, 1000] {
                let mut used: Vec<_> = (0..32).map(|n| path_of(4000 + n * step, paths)).collect();
                used.sort_unstable();
                used.dedup();
                assert_eq!(used, (0..paths).collect::<Vec<_>>(), "every {step}th port");
            }
        }
    }
}
