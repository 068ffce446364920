//! The receiver's side of flow control: from a peer's requests to the ports' ledgers, and back.

use rds_proto::Time;
use rds_proto::grants::Event;

use super::Context;
use crate::peers::Peers;
use crate::sockets::Sockets;
use crate::state::Txn;
use crate::table::{ConnId, SocketId};

/// Acts on the frames of flow control that a connection has received, and on its link's changes.
pub(crate) fn take_events(
    sockets: &mut Sockets,
    peers: &mut Peers,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
) {
    let receiver = peers[id].receiver();
    let at = |sockets: &Sockets, port| sockets.bound_to((receiver, port).into());
    while let Some(event) = peers[id].poll_grant_event() {
        match event {
            Event::Asked(port, ask) => match at(sockets, port) {
                Some(socket) => {
                    peers[id].accounts.insert(port);
                    sockets.ledger(socket).ask(id, ask);
                    serve_port(sockets, peers, socket, cx.now);
                    cx.counters.recv_grant_waits +=
                        u64::from(ask.need > 0 && sockets.ledger(socket).has_waiters());
                }
                None => peers[id].grant(port, ask.grant_unbound()),
            },
            Event::Released(port) => {
                let socket = at(sockets, port);
                if !socket.is_some_and(|socket| sockets.ledger(socket).release(id)) {
                    peers[id].accounts.remove(&port);
                }
                socket.inspect(|&socket| serve_port(sockets, peers, socket, cx.now));
            }
            Event::Void => void(sockets, peers, id, cx.now),
            Event::Granted(port) => peers.edit(id, txn).backlogs.set_due(port),
            _ => _ = peers[id].review_backlogs(),
        }
    }
}

/// Gives all that a connection had asked for or been granted to the others.
pub(crate) fn void(sockets: &mut Sockets, peers: &mut Peers, id: ConnId, now: Time) {
    for port in std::mem::take(&mut peers[id].accounts) {
        if let Some(socket) = sockets.bound_to((peers[id].receiver(), port).into()) {
            sockets.ledger(socket).void(id);
            serve_port(sockets, peers, socket, now);
        }
    }
}

/// Grants what a socket has room for. Requests that must wait are served when the socket has been
/// read, or when what it had promised arrives or is given back.
pub(super) fn serve_port(sockets: &mut Sockets, peers: &mut Peers, id: SocketId, now: Time) {
    let Some(bound) = sockets[id].address else { return };
    // First, so that a reader who empties the socket meanwhile is still noticed.
    let relieved = sockets.is_relieved(id);
    let level = sockets.level(id);
    while let Some((conn, bytes)) = sockets.ledger(id).next_grant(level) {
        peers[conn].grant(bound.port(), bytes);
        peers.pending.add(conn);
    }
    if sockets.ledger(id).has_waiters() && !relieved {
        sockets.await_relief(id, now);
    }
}

/// A socket is closing. What waits for its port may come, to be discarded or taken by the next.
pub(crate) fn close_port(sockets: &mut Sockets, peers: &mut Peers, id: SocketId) {
    let Some(bound) = sockets[id].address else { return };
    for (conn, ask) in std::mem::take(sockets.ledger(id)).into_waiters() {
        peers[conn].grant(bound.port(), ask.grant_unbound());
        peers.pending.add(conn);
    }
}
