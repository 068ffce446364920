//! Keeping a bounce region, which a kernel works on, in step with the application's memory.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::patch::{self, Patch};
use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::RegionTable;
use rds_proto::operation::{Cookie, Descriptor, Kind};

use super::jobs::{self, Data, Order};
use crate::links::Links;
use crate::sockets::{Bounce, Sockets};
use crate::state::Txn;
use crate::table::SocketId;

/// Takes a bounce region that the transport has just made.
pub(crate) fn add(sockets: &mut Sockets, id: SocketId, key: u32, len: usize) {
    let service = sockets.service_mut(id);
    service.bounce_bytes += 2 * len as u64;
    let replaced = service.bounces.insert(key, Bounce { shadow: vec![0; len], stale: false });
    service.bounce_bytes -= replaced.map_or(0, |old| 2 * old.shadow.len() as u64);
    sockets.recount(id);
}

/// Which of a service's bounce regions to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Which {
    /// Those whose keys were freed at the last look too. A read may outlast the message that has
    /// used its key up.
    Stale,
    Freed,
    All,
}

pub(crate) fn withdraw(sockets: &mut Sockets, links: &mut Links, id: SocketId, which: Which) {
    let mut bounces = std::mem::take(&mut sockets.service_mut(id).bounces);
    let socket = &sockets[id];
    // The process may not have listed the latest yet.
    let latest = socket.page.exposed_key.load(Relaxed).checked_sub(1);
    bounces.retain(|&key, bounce| {
        let is_freed = RegionTable(&socket.client).get(key).is_none();
        let was_stale =
            std::mem::replace(&mut bounce.stale, is_freed && latest != Some(key.into()));
        let ends = match which {
            Which::Stale => was_stale && bounce.stale,
            Which::Freed => is_freed,
            Which::All => true,
        };
        ends.then(|| links.withdraw(key)).is_none()
    });
    let service = sockets.service_mut(id);
    service.bounce_bytes = bounces.values().map(|bounce| 2 * bounce.shadow.len() as u64).sum();
    (service.crowded_at, service.bounces) = (bounces.len() + bounces.len() / 4 + 16, bounces);
    sockets.recount(id);
}

/// Takes what the application of a socket has changed in a region. A key from an earlier daemon has
/// no bounce region any more.
pub(crate) fn refresh(
    sockets: &mut Sockets,
    links: &mut Links,
    socket: SocketId,
    key: u32,
    changes: &[u8],
) {
    let mut services = sockets[socket].services.iter().copied();
    if let Some(service) = services.find(|&id| sockets.service(id).bounces.contains_key(&key))
        && let Some(Bounce { shadow, .. }) = sockets.service_mut(service).bounces.get_mut(&key)
        && let Some(patch) = Patch::parse(changes, shadow.len())
        && let Some(region) =
            links.bounce_region(key).filter(|region| region.size() == shadow.len())
    {
        patch.apply(shadow);
        patch.changes().for_each(|(at, bytes)| region.store(at, bytes));
    }
}

/// A kernel's message says that it has used a key. Stages what it has written, if anything, and holds
/// the socket's next records back until that is in place. `false` if there is no room.
#[cold]
pub(crate) fn take_writes(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    (from, to): (SocketAddr, SocketAddr),
    key: u32,
) -> bool {
    let Some(socket) = sockets.bound_to(to) else { return true };
    let Some((service, listing)) = sockets.owner_of(key, socket) else { return true };
    let Some(Bounce { shadow, .. }) = sockets.service(service).bounces.get(&key) else {
        return true;
    };
    let Some(region) = links.bounce_region(key).filter(|region| region.size() == shadow.len())
    else {
        return true;
    };
    let now = region.load();
    let changes = patch::between(shadow, &now);
    if changes.is_none() && !listing.use_once {
        return true;
    }
    let descriptor = Descriptor::request(Kind::Write, Cookie::new(key, 0), 0, 0);
    let order = Order::new(
        Incoming::PATCH,
        from,
        descriptor,
        Data::Bytes(changes.as_deref().unwrap_or_default()),
    );
    let queued = jobs::queue(sockets, links, txn, service, Order { holds: Some(socket), ..order });
    if let Some(bounce) = sockets.service_mut(service).bounces.get_mut(&key).filter(|_| queued) {
        bounce.shadow = now;
    }
    queued
}
