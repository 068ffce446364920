//! Following a socket's full send buffer to its cause, in the connection that should drain it.

use std::net::IpAddr;

use rds_ipc::control::{SocketWait, WaitCause};
use rds_proto::connection::State;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Calendar, millis};
use crate::peers::Peers;
use crate::sockets::{Socket, Sockets};

/// What the connections are doing with the messages of sockets whose buffers are full.
#[derive(Default)]
pub(super) struct Holdups {
    /// The local and remote addresses of connections that have messages and no link.
    down: FxHashSet<(IpAddr, IpAddr)>,
    /// By a socket's number and a peer, a port for which the socket has messages in a backlog.
    backlogged: FxHashMap<(u64, IpAddr), u16>,
}

impl Holdups {
    pub(super) fn find(sockets: &Sockets, peers: &Peers) -> Self {
        let waits = sockets.iter().flat_map(|(_, socket)| socket.waits.iter());
        let full: FxHashSet<_> = waits.filter_map(|wait| wait.full_buffer()).collect();
        let mut holdups = Self::default();
        for (_, conn) in peers.iter().filter(|(_, conn)| full.contains(&conn.key().remote)) {
            let key = conn.key();
            if conn.protocol().state() != State::Up {
                holdups.down.extend(conn.has_messages().then_some((key.local, key.remote)));
                continue;
            }
            let segments = conn.backlogs().ports().flat_map(|port| conn.backlog(port));
            for origin in segments.filter_map(|(_, segment)| segment.origin()) {
                holdups.backlogged.entry((origin.socket, key.remote)).or_insert(origin.port);
            }
        }
        holdups
    }

    pub(super) fn of(&self, socket: &Socket, calendar: Calendar) -> Vec<SocketWait> {
        let described = socket.waits.iter().map(|wait| {
            let mut report = wait.outline();
            if let Some((peer, local)) = wait.full_buffer().zip(socket.address) {
                report.port = self.backlogged.get(&(socket.number, peer)).copied();
                if report.port.is_some() {
                    report.cause = WaitCause::RoomAtPort;
                } else if self.down.contains(&(local.ip(), peer)) {
                    report.cause = WaitCause::PeerDown;
                }
            }
            report.since = calendar.date(wait.since);
            report.waited_ms = millis(calendar.now - wait.since);
            report
        });
        described.collect()
    }
}
