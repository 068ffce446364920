//! The table of sockets: the daemon's half of each, and what it shares with their applications.

mod congestion;
mod files;
mod gates;
mod in_flight;
mod maps;
mod polled;
mod proxied;
mod reaper;
mod receive;
mod routes;
mod send;
mod service;
mod services;
mod signals;
mod socket;
mod users;
mod wait_review;
mod waits;
mod watch;
mod watchers;

use std::io;
use std::net::SocketAddr;
use std::ops::Index;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

pub use files::{Credentials, Fingerprint, Opened, SocketNumber};
pub(crate) use files::{abort_application, remove_files};
pub(crate) use in_flight::Started;
pub(crate) use maps::CongestionMaps;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use polled::Polled;
use rds_proto::grants::{Ledger, Level};
use rds_proto::{Time, TransportKind};
use reaper::Reaper;
pub(crate) use receive::{PREFIX as INCOMING_PREFIX, Placement, Target, incoming};
use rustc_hash::FxHashMap;
pub(crate) use send::{Charge, Envelope, PREFIX as OUTGOING_PREFIX, Route, read_prefix};
pub(crate) use service::{Bounce, Queued};
use slotmap::{Key, SlotMap};
pub(crate) use socket::{DAMAGED, Fault, Socket, SocketEdit};
use users::Users;
use watchers::Watchers;

use crate::config::Limits;
use crate::state::{Advance, Committed, Folder, Journalled, Kind, Transaction, Txn};
use crate::table::{ConnId, RetryList, SocketId, Worklist};

/// The sockets that need some kind of attention.
#[derive(Debug, Default)]
struct Lists {
    /// Their shared memory is looked at on every turn, so their clients need not ring.
    watched: Worklist<SocketId>,
    /// They have unread datagrams at their doorbell.
    rung: Worklist<SocketId>,
    /// They have posted a request.
    asking: Worklist<SocketId>,
    /// They get a token unless their reader takes the message first.
    deferred_tokens: Worklist<SocketId>,
    /// They wait for some port's congestion to end.
    congestion_waiters: Worklist<SocketId>,
    /// The last commit changed something that their application has not been told of.
    unannounced: Worklist<SocketId>,
    /// Their next message found no room in a log.
    stalled: RetryList<SocketId>,
}

#[derive(Debug)]
pub(crate) struct Sockets {
    rows: SlotMap<SocketId, Socket>,
    by_number: FxHashMap<u64, SocketId>,
    by_cookie: FxHashMap<u64, SocketId>,
    by_address: FxHashMap<SocketAddr, SocketId>,
    /// The service sockets that have not been closed.
    services: Worklist<SocketId>,
    lists: Lists,
    polled: Polled,
    /// Holds the doorbells, each with its socket's id as the token.
    epoll: Rc<Epoll>,
    doorbells_due: Time,
    proxies_active_until: Time,
    /// `limits.receive_overrun`.
    overrun: u64,
    pub(crate) users: Users,
    pub(crate) maps: CongestionMaps,
    pub(crate) reaper: Reaper,
    pub(crate) watchers: Watchers,
}

impl Sockets {
    pub(crate) fn new(maps: CongestionMaps, epoll: Rc<Epoll>, limits: &Limits) -> Self {
        Self {
            rows: SlotMap::default(),
            by_number: FxHashMap::default(),
            by_cookie: FxHashMap::default(),
            by_address: FxHashMap::default(),
            services: Worklist::default(),
            lists: Lists::default(),
            polled: Polled::default(),
            epoll,
            doorbells_due: Time::default(),
            proxies_active_until: Time::default(),
            overrun: limits.receive_overrun,
            users: Users::new(limits),
            maps,
            reaper: Reaper::default(),
            watchers: Watchers::default(),
        }
    }

    pub(crate) fn set_limits(&mut self, limits: &Limits) {
        self.overrun = limits.receive_overrun;
        self.users.set_limits(limits);
    }

    pub(crate) fn epoll(&self) -> &Epoll {
        &self.epoll
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (SocketId, &Socket)> {
        self.rows.iter()
    }

    #[inline]
    pub(crate) fn get(&self, id: SocketId) -> Option<&Socket> {
        self.rows.get(id)
    }

    /// The socket that a log names as the owner of a segment. It may be closed.
    #[inline]
    pub(crate) fn numbered(&self, number: u64) -> Option<SocketId> {
        self.by_number.get(&number).copied()
    }

    /// The open socket at an address.
    #[inline]
    pub(crate) fn bound_to(&self, address: SocketAddr) -> Option<SocketId> {
        self.by_address.get(&address).copied()
    }

    /// The open socket that a descriptor belongs to.
    pub(crate) fn identify(&self, shown: Fingerprint) -> Option<SocketId> {
        let (cookie, inode) = shown.0?;
        // Older kernels count cookies in each network namespace separately, so two can be equal.
        let same_inode = |&id: &SocketId| self.rows[id].page.inode.load(Relaxed) == inode;
        self.by_cookie.get(&cookie).copied().filter(same_inode)
    }

    /// The stored parts of a socket, whose changes the next commit makes.
    #[inline(always)]
    pub(crate) fn edit(&mut self, id: SocketId, txn: &mut Txn) -> SocketEdit<'_> {
        txn.add_socket(id);
        self.rows[id].edit()
    }

    pub(crate) fn insert(&mut self, socket: Socket, now: Time) -> io::Result<SocketId> {
        let id = self.rows.try_insert_with_key(|id| {
            let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            if let Some(bell) = &socket.signals.bell {
                self.epoll.add(bell, EpollEvent::new(flags, id.data().as_ffi()))?;
            }
            io::Result::Ok(socket)
        })?;
        let socket = &self.rows[id];
        if socket.is_open() {
            self.by_cookie.insert(socket.cookie(), id);
            self.by_address.extend(socket.address.map(|address| (address, id)));
        }
        self.by_number.insert(socket.number, id);
        self.users.add_socket(socket.uid);
        if socket.service.is_some() {
            self.link_service(id);
        }
        self.recount(id);
        self.watch(id, now);
        Ok(id)
    }

    /// The address must be free.
    pub(crate) fn bind(&mut self, id: SocketId, address: SocketAddr, transport: TransportKind) {
        let socket = &mut self.rows[id];
        socket.page.set_transport(transport);
        socket.page.bound.set(Some(address));
        socket.address = Some(address);
        self.by_address.insert(address, id);
    }

    /// Frees a socket's port and its receive ring, and returns how many messages were unread. What
    /// it has sent lingers.
    pub(crate) fn close(
        &mut self,
        committed: &Committed<'_>,
        id: SocketId,
        folder: &Folder,
        uptime: Duration,
    ) -> u64 {
        let (socket, mut unread) = (&mut self.rows[id], 0);
        if socket.signals.bell.take().is_some() {
            self.by_cookie.remove(&socket.cookie());
            socket.address.and_then(|address| self.by_address.remove(&address));
        }
        if socket.closed_at().is_none() {
            unread = socket.unread().count() as u64;
            socket.page.closed_at.store(uptime.as_nanos() as u64 + 1, SeqCst);
        }
        // A client that was cut off may still be reading, and must not lose the pages under it.
        if !socket.is_cut_off() {
            socket.trim_receive_ring(committed);
        }
        folder.remove(Kind::Descriptor.of(socket.number));
        if socket.service.is_some() {
            self.unlink_service(id);
        }
        self.recount(id);
        self.watchers.remove_socket(id);
        self.polled.ids.remove(id);
        self.reaper.lingering.add(id);
        unread
    }

    /// Forgets a closed socket, and deletes its files.
    pub(crate) fn remove(&mut self, _: &Committed<'_>, id: SocketId, folder: &Folder) {
        let Some(socket) = self.rows.remove(id) else { return };
        self.by_number.remove(&socket.number);
        self.users.remove_socket(socket.uid, socket.counted_memory);
        let Lists {
            watched,
            rung,
            asking,
            deferred_tokens,
            congestion_waiters,
            unannounced,
            stalled,
        } = &mut self.lists;
        let (stalled, lingering) = (&mut stalled.ids, &mut self.reaper.lingering);
        [
            watched,
            rung,
            asking,
            deferred_tokens,
            congestion_waiters,
            unannounced,
            stalled,
            lingering,
        ]
        .into_iter()
        .for_each(|list| list.remove(id));
        remove_files(folder, socket.number);
    }

    /// Gives back the pages of rings that are empty and have hardly been used since the last call.
    /// No message may be being placed in the socket.
    pub(crate) fn trim(&mut self, committed: &Committed<'_>, id: SocketId) {
        self.poll_if_unheard(id);
        self.rows[id].trim(committed);
        self.recount(id);
    }

    /// Stages the return of a charge to a socket's send buffer.
    #[inline]
    pub(crate) fn credit(&mut self, id: SocketId, txn: &mut Txn, charge: Charge, now: Time) {
        if self.edit(id, txn).send.credit(charge) {
            txn.add_word();
        }
        let socket = &self.rows[id];
        if !socket.is_open() && socket.send.outstanding() == 0 {
            self.reaper.look_soon(now);
        }
    }

    /// Stages the return of a charge, or part of it, ahead of its acknowledgement.
    pub(crate) fn advance(&mut self, id: SocketId, txn: &mut Txn, charge: Charge, to: Advance) {
        if self.edit(id, txn).send.advance(charge, to) {
            txn.add_word();
        }
    }

    /// What a socket's port has promised to connections.
    pub(crate) fn ledger(&mut self, id: SocketId) -> &mut Ledger<ConnId> {
        &mut self.rows[id].receive.ledger
    }

    /// How full a socket is, for its ledger. A user who is over the memory limit gets nothing more
    /// until the socket is empty.
    pub(crate) fn level(&self, id: SocketId) -> Level {
        let (socket, target) = (&self.rows[id], self.target_of(id));
        let cap = if self.users.is_over_memory(socket.uid) { 1 } else { target.cap as usize };
        let receive = &socket.receive;
        Level { unread: receive.head.queued(target.tail) as usize + receive.gates.bytes(), cap }
    }

    /// Where a message for this address would go.
    #[inline]
    pub(crate) fn target(&self, address: SocketAddr) -> Option<Target> {
        self.bound_to(address).map(|id| self.target_of(id))
    }

    #[inline]
    pub(crate) fn target_of(&self, id: SocketId) -> Target {
        let socket = &self.rows[id];
        let cap = socket.page.space_limit() + self.overrun;
        Target { socket: id, tail: socket.read_cursor().tail, cap }
    }

    /// The message that is being read from a link straight into a socket's ring.
    #[inline]
    pub(crate) fn placement_mut(&mut self, id: SocketId) -> &mut Option<Placement> {
        &mut self.rows[id].receive.placement
    }

    /// Brings the memory of a socket's user up to date.
    #[inline]
    pub(crate) fn recount(&mut self, id: SocketId) {
        let socket = &mut self.rows[id];
        let memory = socket.send.outstanding() + socket.receive_memory();
        let before = std::mem::replace(&mut socket.counted_memory, memory);
        if memory != before {
            self.users.change_memory(socket.uid, before, memory);
        }
    }
}

impl Index<SocketId> for Sockets {
    type Output = Socket;

    #[inline(always)]
    fn index(&self, id: SocketId) -> &Socket {
        &self.rows[id]
    }
}

impl Journalled<SocketId> for Sockets {
    #[inline]
    fn record<'a>(&'a self, id: SocketId, transaction: &mut Transaction<'a>) {
        let Socket { page, send, receive, service, .. } = &self.rows[id];
        if let Some(service) = service {
            service.record(page, transaction);
        }
        send.record(page, transaction);
        receive.record(page, transaction);
    }

    #[inline]
    fn applied(&mut self, id: SocketId) {
        let socket = &mut self.rows[id];
        socket.send.applied();
        if let Some(service) = &mut socket.service {
            service.in_flight.applied();
        }
        if socket.send.made_room || socket.receive.arrived {
            self.lists.unannounced.add(id);
        }
        self.recount(id);
    }
}
