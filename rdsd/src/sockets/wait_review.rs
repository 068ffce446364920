//! Finding out what keeps each socket from sending.
//!
//! A client refuses its own sends, in shared memory. So the daemon finds this out afterwards, in
//! its sweep and before a report, and adds nothing to the path of a message.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::control::SocketWait;
use rds_ipc::shm::total_send_limit;
use rds_proto::Time;

use super::waits::{Obstacle, Wait, Waits};
use super::{CongestionMaps, Socket, Sockets};

impl Sockets {
    /// Brings every socket's [`Waits`] up to date. The pages of an idle socket are left untouched.
    pub(crate) fn review_waits(&mut self, now: Time) {
        for (id, socket) in &mut self.rows {
            let awaits_port = self.lists.congestion_waiters.contains(id);
            let is_idle = !socket.needs_sweep && socket.send.uncredited() == 0;
            if is_idle && !awaits_port && socket.waits.list.is_empty() {
                continue;
            }
            let mut found = Vec::new();
            if socket.is_open() && socket.service.is_none() {
                found = refusing_ports(socket, &self.maps, awaits_port);
                found.extend(full_buffers(socket).take(SocketWait::LIMIT - found.len()));
            }
            let waits = &mut socket.waits;
            let continued = |obstacle| {
                let earlier = waits.iter().find(|wait| wait.obstacle == obstacle);
                earlier.unwrap_or(Wait { obstacle, since: now })
            };
            let list = found.into_iter().map(continued).collect();
            *waits = Waits { list, clearings: self.maps.clearings() };
        }
    }
}

/// `awaits_port` says that the socket has asked to be told when a port clears.
fn refusing_ports(socket: &Socket, maps: &CongestionMaps, awaits_port: bool) -> Vec<Obstacle> {
    // A sender is told when its port clears. If it still wants to send there, it leaves a new note.
    let cleared = maps.cleared_since(socket.waits.clearings);
    let earlier = socket.waits.iter().filter_map(|wait| match wait.obstacle {
        Obstacle::Port(to) if awaits_port && cleared >> (to.port() % 64) & 1 == 0 => Some(to),
        _ => None,
    });
    let locate = |(slot, port)| Some((socket.destinations().nth(slot)?, port).into());
    let noted = socket.client.take_congested().filter_map(locate);
    let mut ports: Vec<SocketAddr> = earlier.chain(noted).collect();
    ports.retain(|to| maps.is_congested(to.ip(), to.port()));
    ports.sort_unstable();
    ports.dedup();
    if ports.is_empty() && awaits_port {
        return infer_ports(socket, maps);
    }
    ports.into_iter().take(SocketWait::LIMIT).map(Obstacle::Port).collect()
}

/// For a client that leaves no notes: the congested ports of the addresses that it sends to. One
/// that polls has at least said what they are modulo 64.
fn infer_ports(socket: &Socket, maps: &CongestionMaps) -> Vec<Obstacle> {
    let polled = Some(socket.client.congested_ports.load(Relaxed)).filter(|&bits| bits != 0);
    let at = |address| maps.congested(address, polled.unwrap_or(u64::MAX));
    let ports: Vec<_> = socket.destinations().flat_map(at).take(SocketWait::LIMIT).collect();
    match ports[..] {
        [only] => vec![Obstacle::Port(only)],
        _ => ports.into_iter().map(Obstacle::PossiblePort).collect(),
    }
}

fn full_buffers(socket: &Socket) -> impl Iterator<Item = Obstacle> + '_ {
    let (client, page) = (&socket.client, &socket.page);
    let (buffer, outstanding) = (page.send_buffer.load(Relaxed), page.outstanding(client));
    let total = (outstanding >= total_send_limit(buffer)).then_some(Obstacle::Total);
    let slots = if outstanding >= buffer { socket.send.slots.len() } else { 0 };
    let addresses = socket.destinations().take(slots).enumerate();
    let full = addresses.filter(move |&(slot, _)| page.outstanding_to(client, slot) >= buffer);
    total.into_iter().chain(full.map(|(_, address)| Obstacle::Buffer(address)))
}
