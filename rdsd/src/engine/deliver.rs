//! Into a socket's receive ring, from a link or from a same-host log.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::SystemTime;

use rds_ipc::shm::address;
use rds_ipc::shm::record::Incoming;
use rds_proto::ConnKey;
use rds_proto::connection::Connection;
use rds_proto::wire::{HEADER_LEN, Header, PING_PORT};

use super::Engine;

/// Bytes that one same-host connection moves in one turn.
const LOOP_BUDGET: usize = 512 << 10;

/// What the messages of one batch have in common.
#[derive(Debug)]
pub(super) struct Arrival {
    local: IpAddr,
    prefix: Incoming,
    last_chance: bool,
    /// The port that the last message went to, its socket, and how far that had been read.
    target: Option<Target>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    port: u16,
    pub(super) socket: usize,
    pub(super) tail: u32,
    pub(super) cap: u64,
}

impl Arrival {
    pub(super) fn new(key: ConnKey, last_chance: bool) -> Self {
        let prefix = prefix(Incoming::MESSAGE, (key.remote, 0).into());
        Self { local: key.local, prefix, last_chance, target: None }
    }
}

pub(super) fn prefix(kind: u16, from: SocketAddr) -> Incoming {
    let time = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Incoming {
        port: from.port().into(),
        kind: kind.into(),
        address: address::to_bytes(from.ip()),
        time: (time.as_micros() as u64).into(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Done,
    NoSocket,
    NoRoom,
}

impl Engine {
    /// Stages one message for the socket at `port`.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        arrival: &mut Arrival,
        source: u16,
        port: u16,
        payload: &[u8],
    ) -> Delivery {
        if arrival.target.is_none_or(|target| target.port != port) {
            arrival.target = self.target((arrival.local, port).into());
            arrival.target.inspect(|target| self.evict_landing(target.socket));
        }
        let Some(target) = arrival.target else {
            self.counters.recv_drop_no_sock += u64::from(source != PING_PORT);
            return Delivery::NoSocket;
        };
        // Copying the prefix just after a store to it would stall.
        if arrival.prefix.port != source {
            arrival.prefix.port = source.into();
        }
        let socket = &mut self.sockets[target.socket];
        let (uid, held) = (socket.uid, socket.page.size());
        let capped = u64::from(socket.receive_head.queued(target.tail)) > target.cap;
        if (capped && !arrival.last_chance) || !socket.push(target.tail, &arrival.prefix, payload) {
            return self.no_room(arrival, target);
        }
        if socket.page.size() != held {
            let now_held = socket.page.size();
            self.account(uid, held as u64, now_held as u64);
        }
        self.batch.sockets.add(target.socket);
        self.counters.recv_messages += 1;
        self.counters.recv_bytes += payload.len() as u64;
        Delivery::Done
    }

    /// Stages the frames at the start of `bytes` that continue `last`, which was just delivered.
    /// Returns the last of them and their length. Whatever is unusual is left to the caller.
    #[inline(never)]
    pub(super) fn deliver_series<'a>(
        &mut self,
        conn: usize,
        arrival: &Arrival,
        mut last: &'a Header,
        bytes: &'a [u8],
    ) -> (&'a Header, usize) {
        let Some(target) = arrival.target.filter(|target| last.destination == target.port) else {
            return (last, 0);
        };
        let socket = &mut self.sockets[target.socket];
        let (uid, held) = (socket.uid, socket.page.size());
        let (mut rest, mut messages) = (bytes, 0);
        while let Some(header) = Header::peek(rest)
            && Connection::continues(last, header)
            && let Ok(len) = header.check()
            && let Some((payload, after)) = rest[HEADER_LEN..].split_at_checked(len)
            && u64::from(socket.receive_head.queued(target.tail)) <= target.cap
            && socket.push(target.tail, &arrival.prefix, payload)
        {
            (last, rest, messages) = (header, after, messages + 1);
        }
        let now_held = socket.page.size();
        if now_held != held {
            self.account(uid, held as u64, now_held as u64);
        }
        let taken = bytes.len() - rest.len();
        let payload = taken as u64 - messages * HEADER_LEN as u64;
        self.conns[conn].received.add_many(messages, payload);
        self.counters.recv_messages += messages;
        self.counters.recv_bytes += payload;
        (last, taken)
    }

    pub(super) fn target(&self, address: SocketAddr) -> Option<Target> {
        let index = *self.by_address.get(&address)?;
        let socket = &self.sockets[index];
        let cap = socket.page.space_limit() + self.config.limits.receive_overrun;
        Some(Target { port: address.port(), socket: index, tail: socket.read_cursor().tail, cap })
    }

    #[cold]
    fn no_room(&mut self, arrival: &mut Arrival, target: Target) -> Delivery {
        arrival.target = None;
        if arrival.last_chance {
            self.counters.recv_drop_no_room += 1;
            return Delivery::Done;
        }
        // The socket may be dead, or its cursor a lie that would hold the connection up for ever.
        let socket = &mut self.sockets[target.socket];
        self.sweep.expect_close(socket.number, self.now);
        if !socket.page.is_relieved(socket.read_cursor()) {
            socket.awaited = true;
            socket.page.congested.store(1, SeqCst);
            self.watch(target.socket);
        }
        Delivery::NoRoom
    }

    /// A message from the socket at `sender` found no socket at `to`.
    pub(super) fn undelivered(&mut self, sender: SocketAddr, to: SocketAddr) {
        self.counters.send_undelivered += 1;
        if let Some(&index) = self.by_address.get(&sender) {
            self.notify_undelivered(index, to);
        }
    }

    /// Tells a socket, if it wants to know, that a message to `to` was not delivered.
    pub(super) fn notify_undelivered(&mut self, index: usize, to: SocketAddr) {
        self.evict_landing(index);
        let overrun = self.config.limits.receive_overrun;
        let socket = &mut self.sockets[index];
        if !socket.is_open() || socket.client.report_undelivered.load(Relaxed) == 0 {
            return;
        }
        let (uid, held, tail) = (socket.uid, socket.receive_memory(), socket.read_cursor().tail);
        let capped =
            u64::from(socket.receive_head.queued(tail)) > socket.page.space_limit() + overrun;
        if capped || !socket.push(tail, &prefix(Incoming::UNDELIVERED, to), &[]) {
            self.counters.recv_drop_no_room += 1;
        }
        let now_held = socket.receive_memory();
        self.batch.sockets.add(index);
        self.account(uid, held, now_held);
    }

    /// Delivers a same-host connection's log.
    pub(super) fn loop_back(&mut self, index: usize) {
        if self.paused.contains(index) {
            return;
        }
        let key = self.conns[index].protocol.key();
        let (mut forward, mut back) =
            (Arrival::new(key.reversed(), false), Arrival::new(key, false));
        let (mut at, mut moved) = (self.conns[index].log.start(), 0);
        // Delivery needs the whole engine, and never touches a log.
        let log = self.conns[index].log.reader();
        while let Some(run) = log.run(at) {
            if moved > LOOP_BUDGET {
                self.pending.add(index);
                break;
            }
            let Some(origin) = run.origin() else {
                at = run.next;
                continue;
            };
            for (header, payload) in run.messages() {
                let (source, port) = (header.source.get(), header.destination.get());
                if header.sequence.get() >= self.conns[index].protocol.durable().next_rx {
                    let delivery = if port == PING_PORT {
                        self.deliver(&mut back, PING_PORT, source, &[])
                    } else {
                        self.deliver(&mut forward, source, port, payload)
                    };
                    match delivery {
                        Delivery::NoRoom => return self.pause(index),
                        _ if port == PING_PORT => self.counters.recv_ping += 1,
                        Delivery::NoSocket if origin.report => {
                            self.undelivered((key.local, source).into(), (key.remote, port).into());
                        }
                        Delivery::NoSocket | Delivery::Done => {}
                    }
                    self.conns[index].received.add(payload.len());
                }
                self.conns[index].protocol.handle_looped(header.sequence.get());
                self.batch.conns.add(index);
            }
            (at, moved) = (run.next, moved + run.frames.len());
            self.commit_if_full();
        }
    }
}
