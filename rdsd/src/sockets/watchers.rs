//! The sockets that want peer notices, by the peers that they use.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::ConnKey;

use super::Sockets;
use crate::table::SocketId;

/// A local address and a peer's.
type Pair = (IpAddr, IpAddr);

#[derive(Debug, Default)]
pub(crate) struct Watchers {
    sockets: BTreeSet<SocketId>,
    /// Each socket has whether it was last told that the peer is down.
    by_pair: BTreeMap<Pair, BTreeMap<SocketId, bool>>,
}

impl Watchers {
    pub(crate) fn any(&self, key: ConnKey) -> bool {
        self.by_pair.contains_key(&(key.local, key.remote))
    }

    /// The sockets that watch a connection's peer, with whether each believes it to be down.
    pub(crate) fn of(&self, key: ConnKey) -> impl Iterator<Item = (SocketId, bool)> + '_ {
        self.by_pair
            .get(&(key.local, key.remote))
            .into_iter()
            .flatten()
            .map(|(&id, &down)| (id, down))
    }

    pub(crate) fn set_told_down(&mut self, key: ConnKey, id: SocketId, down: bool) {
        let sockets = self.by_pair.get_mut(&(key.local, key.remote));
        sockets.and_then(|sockets| sockets.get_mut(&id)).into_iter().for_each(|told| *told = down);
    }

    /// The last connection to a peer is gone.
    pub(crate) fn remove_peer(&mut self, key: ConnKey) {
        self.by_pair.remove(&(key.local, key.remote));
    }

    pub(super) fn remove_socket(&mut self, id: SocketId) {
        if self.sockets.remove(&id) {
            self.by_pair.retain(|_, sockets| {
                sockets.remove(&id);
                !sockets.is_empty()
            });
        }
    }
}

impl Sockets {
    /// A socket has sent to a peer, or received from it.
    #[inline]
    pub(crate) fn note_peer(&mut self, id: SocketId, peer: IpAddr) {
        if self.rows[id].client.watch_peers.load(Relaxed) != 0 {
            self.add_watched_peer(id, peer);
        }
    }

    #[cold]
    fn add_watched_peer(&mut self, id: SocketId, peer: IpAddr) {
        if let (true, Some(bound)) = (self.review_watcher(id), self.rows[id].address) {
            self.watchers.by_pair.entry((bound.ip(), peer)).or_default().entry(id).or_default();
        }
    }

    /// Follows the socket's option, and returns whether it is on.
    pub(crate) fn review_watcher(&mut self, id: SocketId) -> bool {
        let socket = &self.rows[id];
        let on = socket.is_open() && socket.client.watch_peers.load(Relaxed) != 0;
        let Some(bound) = socket.address.filter(|_| on) else {
            self.watchers.remove_socket(id);
            return false;
        };
        if self.watchers.sockets.insert(id) {
            for peer in socket.destinations() {
                self.watchers.by_pair.entry((bound.ip(), peer)).or_default().insert(id, false);
            }
        }
        true
    }
}
