//! The sweep's look at the connections, which keeps those with nothing to do cheap.
//!
//! | A connection with no messages | What happens |
//! |---|---|
//! | is up | With many of them, their heartbeats are spaced out. |
//! | is down, and a socket uses its peer | It takes turns with the others to make one attempt. |
//! | is down, and none does | It does not dial, and is forgotten in time. |

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::connection::Peer;
use rds_proto::{ConnKey, DropReason, Time};
use rustc_hash::FxHashSet;

use super::{actions, choice, kernel_paths, lanes, teardown};
use crate::datapath::{Context, Tables, backpressure, commit};
use crate::peers::Conn;
use crate::state::Txn;
use crate::table::ConnId;

/// An idle connection's heartbeat interval is at least this long for each connection that is up.
/// Heartbeats then take about 2% of a core, however many there are.
const HEARTBEAT_SPACING: Duration = Duration::from_micros(1500);
/// How long a connection redials as usual without any message, which mends a flap.
const KEEP_DIALLING: Duration = Duration::from_secs(5);
/// Attempts that the dormant connections make between them in each sweep.
const ATTEMPTS: usize = 25;
/// How long an unused connection's drops stay visible, if its peer has never answered,
const KEEP_UNANSWERED: Duration = Duration::from_secs(60);
/// and if it has.
const KEEP_ANSWERED: Duration = Duration::from_secs(300);
/// Sweeps between two reviews of the room that peers have granted,
const SWEEPS_PER_ROOM_REVIEW: u64 = 4;
/// and between two searches of the sockets for the peers that they use.
const SWEEPS_PER_SEARCH: u64 = 20;
/// A socket that has stayed on another lane or path than its own tries to move this often.
const SWEEPS_PER_MOVE: u64 = 10;

#[derive(Debug, Default)]
pub(super) struct IdleConnections {
    sweeps: u64,
    /// How many connections were up at the last sweep.
    up: u32,
}

/// The connections that need a closer look.
#[derive(Debug, Default)]
struct Visited {
    watched: Vec<ConnId>,
    down: Vec<ConnId>,
    /// Those with other paths, or with sockets that belong on another.
    branching: Vec<ConnId>,
}

impl IdleConnections {
    pub(super) fn review(&mut self, tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
        self.sweeps += 1;
        let Visited { watched, down, branching } = self.visit_all(tables, txn, cx);
        watched.into_iter().for_each(|id| actions::review_watchers(tables, txn, cx, id));
        let mut search = self.sweeps.is_multiple_of(SWEEPS_PER_SEARCH);
        for &id in &down {
            search |= rest_if_idle(tables, txn, cx, id);
        }
        let dormant: Vec<_> =
            down.iter().copied().filter(|&id| tables.peers[id].protocol().is_dormant()).collect();
        if search && !dormant.is_empty() {
            find_unused(tables, cx.now, &dormant);
        }
        attempt_in_turn(tables, txn, cx, dormant);
        for id in down {
            let peers = &tables.peers;
            let is_over = || peers[id].expires.is_some_and(|at| at <= cx.now);
            if peers.contains(id) && is_over() && !peers.is_needed(id) {
                teardown::forget(
                    tables,
                    txn,
                    cx,
                    id,
                    &DropReason::ConnDestroy.with("it was unused"),
                );
            }
        }
        branching.into_iter().for_each(|id| self.review_branching(tables, txn, cx, id));
    }

    fn review_branching(&self, tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) {
        if !tables.peers.contains(id) {
            return;
        }
        let (conn, key) = (&tables.peers[id], tables.peers[id].path_key());
        if conn.branching.has_detours && self.sweeps.is_multiple_of(SWEEPS_PER_MOVE) {
            choice::choose_again(tables, cx, key.conn);
        }
        if key.path > 0 {
            lanes::close_if_surplus(tables, txn, cx, id);
        } else if tables.peers[id].protocol().features().kernel_paths > 0 {
            kernel_paths::review(tables, txn, cx, id);
        }
    }

    /// The one pass over all of them.
    fn visit_all(&mut self, tables: &mut Tables, txn: &mut Txn, cx: &mut Context) -> Visited {
        let committed = commit(tables, txn, cx);
        let Tables { sockets, peers, .. } = tables;
        let interval = HEARTBEAT_SPACING * std::mem::take(&mut self.up);
        let (mut visited, mut changed) = (Visited::default(), Vec::new());
        for (id, conn) in peers.iter_mut() {
            conn.trim(&committed, &cx.folder);
            let (key, deadline) = (conn.key(), conn.protocol().deadline());
            if self.sweeps.is_multiple_of(SWEEPS_PER_ROOM_REVIEW) {
                conn.review_room(|port| sockets.maps.is_congested(key.remote, port));
            }
            let is_watched = sockets.watchers.any(key);
            conn.set_idle_interval(
                (!is_watched && !conn.has_messages()).then_some(interval),
                cx.now,
            );
            let protocol = conn.protocol();
            self.up += u32::from(protocol.primary().is_some());
            visited.watched.extend(is_watched.then_some(id));
            visited
                .down
                .extend((protocol.primary().is_none() && !conn.is_same_host()).then_some(id));
            let has_paths = conn.path_key().path > 0 || protocol.features().kernel_paths > 0;
            visited.branching.extend((has_paths || conn.branching.has_detours).then_some(id));
            let has_work = protocol.owes_control() || protocol.has_grant_events();
            changed.extend((has_work || protocol.deadline() != deadline).then_some(id));
        }
        changed.into_iter().for_each(|id| _ = peers.pending.add(id));
        visited
    }
}

/// Lets a connection that is down go dormant, if it has no reason to dial. Returns whether it did.
fn rest_if_idle(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: ConnId) -> bool {
    let (peers, protocol) = (&tables.peers, tables.peers[id].protocol());
    // A lane that waits for lane 0 has made no attempt of its own.
    let since = peers[id].outage_since().unwrap_or_default();
    if !protocol.is_wanted()
        || protocol.is_dormant()
        || cx.now - since < KEEP_DIALLING
        || peers.is_needed(id)
    {
        return false;
    }
    let (remote, carried_maps) = (protocol.key().remote, !protocol.is_branch());
    tables.peers.edit(id, txn).protocol.let_rest();
    // A sender that waits for one of the peer's ports may go on. Its message wakes the connection.
    let brings_maps =
        |conn: &Conn| conn.key().remote == remote && conn.protocol().primary().is_some();
    if carried_maps
        && tables.sockets.maps.ports(remote) > 0
        && !tables.peers.iter().any(|(_, conn)| brings_maps(conn))
    {
        backpressure::take_map(&mut tables.sockets, cx, remote, &[]);
    }
    commit(tables, txn, cx);
    true
}

/// Sets the time to forget each dormant connection whose peer no open socket has sent to or watches.
fn find_unused(tables: &mut Tables, now: Time, dormant: &[ConnId]) {
    let Tables { sockets, peers, .. } = tables;
    let pair = |key: ConnKey| (key.local, key.remote);
    let mut unused: FxHashSet<(IpAddr, IpAddr)> =
        dormant.iter().map(|&id| pair(peers[id].key())).collect();
    for (_, socket) in sockets.iter().filter(|(_, socket)| socket.is_open()) {
        if let Some(bound) = socket.address {
            socket.destinations().for_each(|peer| _ = unused.remove(&(bound.ip(), peer)));
        }
    }
    for &id in dormant {
        let conn = &mut peers[id];
        let answered = conn.protocol().durable().peer != Peer::Unknown;
        let end =
            conn.expires.unwrap_or(now + if answered { KEEP_ANSWERED } else { KEEP_UNANSWERED });
        conn.expires = (unused.contains(&pair(conn.key())) && !sockets.watchers.any(conn.key()))
            .then_some(end);
    }
}

/// Has those dormant connections that are in use, and have waited longest, make one attempt each.
fn attempt_in_turn(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, mut dormant: Vec<ConnId>) {
    let last_try = |id: ConnId| tables.peers[id].protocol().dialled_at().unwrap_or_default();
    let delay = cx.config.reconnect.max_delay / 2;
    let may_try = |id: ConnId| {
        let conn = &tables.peers[id];
        conn.expires.is_none() && conn.protocol().may_dial() && cx.now - last_try(id) >= delay
    };
    dormant.retain(|&id| may_try(id));
    dormant.sort_by_key(|&id| last_try(id));
    for id in dormant.into_iter().take(ATTEMPTS) {
        actions::tell(tables, txn, cx, id, |protocol, now| {
            protocol.want(now);
            protocol.let_rest();
        });
    }
}
