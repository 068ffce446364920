//! From a socket's send ring into the logs of its connections, or their backlogs.
//!
//! The client can change its ring at any moment, so each length is read once and checked.

use std::net::SocketAddr;
use std::num::NonZeroU64;

use rds_ipc::Completion;
use rds_ipc::shm::record::{Extension, Outgoing, Report};
use rds_ipc::shm::{self, ClientPage, Head, QueueFile, QueuePage, Record};
use rds_proto::operation::Descriptor;
use rds_proto::wire::{DESCRIPTOR_LEN, HEADER_LEN, Header, MAX_OPERATION_PAYLOAD, flag};
use zerocopy::{FromZeros, IntoBytes};

use super::Context;
use super::completion::{self, Ended};
use super::operations::started::Request;
use super::release::Why;
use crate::peers::Peers;
use crate::sockets::{
    Charge, DAMAGED, Envelope, Fault, OUTGOING_PREFIX, Route, Sockets, read_prefix,
};
use crate::state::{Added, Advance, FastPath, Origin, Terms, Txn};
use crate::table::{ConnId, SocketId};

/// Bytes of frames that a socket may add to each connection in one turn: one packet, as TCP hands
/// them to a device. Where TCP paces its packets, a longer write would arm a timer for each. This
/// way, copying the next packet fills the gap instead.
const BUDGET: usize = 60 << 10;

const NO_SPACE: &str = "a queue cannot grow in the state folder";
const OVER_LIMIT: &str = "it is over its send buffers, or its user over limits.memory_per_user";

/// One turn's work on a socket's ring.
#[derive(Debug)]
pub(crate) struct Drain {
    pub(crate) socket: SocketId,
    pub(crate) source: SocketAddr,
    /// The end of the records that it may take.
    pub(crate) head: Head,
    /// The socket is over a limit, and may add nothing to logs.
    pub(crate) over_limit: bool,
    /// It has found the socket to be streaming to some address.
    pub(crate) streaming: bool,
    /// It is for a cancel or the end of a linger: there is no budget, and the caller is asked
    /// whether to keep each message.
    screened: bool,
    /// The position of the message that the caller has just routed.
    routed: Option<u32>,
    /// Bytes of frames that it has added or skipped.
    frames: usize,
    /// How many it may add for each connection.
    budget: usize,
}

/// Why [`copy`] stopped.
#[derive(Debug)]
pub(crate) enum Stop {
    /// The ring is empty, or the budget or the journal is used up.
    Done,
    /// Call [`route`] or [`skip`] for this message, and then [`copy`] again.
    Ask(Unrouted),
    /// It has taken an operation to this address, which the caller must record before the commit.
    /// Then call [`copy`] again.
    Started(Request, SocketAddr),
    /// The same for a patch to the bounce region with this key, which the caller must make.
    Refresh(u32, Vec<u8>),
    /// The next message must wait, for this reason.
    NoRoom(&'static str),
    Fault(Fault),
}

/// The next message of a ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unrouted {
    slot: u16,
    address: u128,
    port: u16,
    len: usize,
    next: u32,
    completion: Option<Completion>,
    pub(crate) request: Option<Request>,
}

impl Unrouted {
    pub(crate) fn destination(&self) -> SocketAddr {
        SocketAddr::new(shm::address::from_bytes(self.address.to_ne_bytes()), self.port)
    }

    /// Its end, if it is discarded.
    pub(crate) fn ended(&self, why: Why) -> Ended {
        let (to, kind) = (self.destination(), why.completion(false));
        Ended { completion: self.completion, count: 1, to, kind, operation: self.request.is_some() }
    }
}

/// Starts a drain, unless the ring is empty. A `screened` one takes all that is there, and asks
/// about each message.
#[inline]
pub(crate) fn begin(
    sockets: &Sockets,
    cx: &Context,
    id: SocketId,
    screened: bool,
) -> Result<Option<Drain>, Fault> {
    let socket = &sockets[id];
    if !socket.has_unsent() {
        return if socket.client.is_intact() { Ok(None) } else { Err(DAMAGED) };
    }
    let source = socket.address.ok_or("it sent before it was bound")?;
    // The client enforces the exact limit. This one only bounds what a client that lies can gain.
    let limit = shm::total_send_limit(cx.config.limits.max_buffer.into())
        + 2 * MAX_OPERATION_PAYLOAD as u64;
    let outstanding = socket.send.uncredited();
    // A socket with nothing outstanding can always send, so its user's other sockets cannot stop it
    // for good.
    let over_limit =
        outstanding > limit || (outstanding > 0 && sockets.users.is_over_memory(socket.uid));
    Ok(Some(Drain {
        socket: id,
        source,
        head: socket.send_head(),
        over_limit,
        streaming: false,
        screened,
        routed: None,
        frames: 0,
        budget: BUDGET,
    }))
}

/// Stages messages in the order of the ring, for as long as their connections are known.
#[inline]
pub(crate) fn copy(
    sockets: &mut Sockets,
    peers: &mut Peers,
    txn: &mut Txn,
    cx: &mut Context,
    drain: &mut Drain,
) -> Stop {
    let Drain { source, head, screened, over_limit, .. } = *drain;
    let tokens_wait = !screened && completion::must_wait(sockets, drain.socket);
    let outdated = sockets[drain.socket].from_earlier_boot;
    let (socket, routed) = (sockets.edit(drain.socket, txn), drain.routed.take());
    let (ring, report, urgent_at) =
        (socket.client.ring(), socket.wants_reports(), socket.urgent_at());
    socket.send.pass += 1;
    let (pass, mut previous) = (socket.send.pass, None);
    loop {
        let record = match ring.peek(head, socket.send.tail) {
            Ok(Some(record)) => record,
            Ok(None) => return Stop::Done,
            Err(corrupt) => return Stop::Fault(corrupt.0),
        };
        let Some(Envelope { prefix, deadline, mut completion, extension, offset, len }) =
            Envelope::read(&record)
        else {
            return Stop::Fault("a message's size is out of range");
        };
        let frames = drain.frames + HEADER_LEN + len;
        let budget = drain.budget * txn.conns().len().max(1);
        if (frames > budget || txn.is_full()) && drain.frames > 0 && !screened {
            return Stop::Done;
        }
        let mut request = None;
        match extension {
            Some(Extension::Refresh(key)) => {
                let mut patch = vec![0; len];
                record.copy_to(offset, &mut patch);
                (drain.frames, socket.send.tail) = (frames, record.next);
                return Stop::Refresh(key, patch);
            }
            Some(Extension::Operation(report)) => {
                let Some(read) = read_request(&record, offset, completion, report) else {
                    return Stop::Fault("an operation makes no sense");
                };
                (completion, request) =
                    (Some(Completion::on_failure(read.descriptor.id.get())), Some(read));
            }
            _ => {}
        }
        let (slot, port) = (prefix.slot.get(), prefix.port.get());
        let Some(destination) = socket.client.destinations.get(usize::from(slot)) else {
            return Stop::Fault("a message's destination is out of range");
        };
        let just_routed = routed == Some(socket.send.tail);
        let Some(entry) = socket.send.open_slot(socket.page, slot) else {
            return Stop::NoRoom(NO_SPACE);
        };
        // The slot's address is compared once in a pass. It cannot change while the slot has
        // messages, and it shares a cache line with a word that every send writes.
        let is_current = |route: &Route| {
            entry.checked_in == pass
                || route.address == destination.address.bits()
                    && !(route.detour && entry.outstanding == 0)
        };
        let route = entry.route.filter(|route| just_routed || !screened && is_current(route));
        let Some(Route { conn, .. }) = route.filter(|route| peers.contains(route.conn)) else {
            let address = destination.address.bits();
            return Stop::Ask(Unrouted {
                slot,
                address,
                port,
                len,
                next: record.next,
                completion,
                request,
            });
        };
        entry.checked_in = pass;
        let outstanding = entry.outstanding;

        if over_limit {
            return Stop::NoRoom(OVER_LIMIT);
        }
        if tokens_wait && completion.is_some() {
            return Stop::NoRoom(completion::UNREAD);
        }

        let (id, size, room) = (conn, HEADER_LEN + len, peers[conn].room(port));
        let (conn, waits) = (peers.edit(id, txn), size > room);
        let mut header = conn.protocol.next_header(source.port(), report);
        (header.destination, header.len) = (port.into(), (len as u32).into());
        if let Some(Extension::Cookie(cookie)) = extension {
            header.set_cookie(cookie.key(), cookie.offset());
        }
        let origin = Origin { socket: socket.number, slot, port, report };
        let deadline = if outdated { deadline.map(|_| NonZeroU64::MIN) } else { deadline };
        let mut terms = Terms { deadline, completion, ..Terms::default() };
        let log = if waits {
            conn.backlogs.tail((conn.protocol.path_key(), port), size, &cx.folder, txn).map(
                |tail| {
                    (header.sequence, terms.advance) = (tail.sequence.into(), tail.advance);
                    tail.log
                },
            )
        } else {
            Some(&mut *conn.log)
        };
        if request.is_some() {
            header.flags |= flag::OPERATION;
            (terms.operation, terms.advance) = (true, Advance::Slot);
        }
        let appended = log.and_then(|log| {
            let payload = log.append_on(origin, terms, &header)?;
            record.copy_to(offset, payload);
            if let Some(request) = &request {
                // The one that was checked, in case the client has changed its own since.
                payload[..DESCRIPTOR_LEN].copy_from_slice(request.descriptor.as_bytes());
            }
            Some(log)
        });
        let Some(log) = appended else {
            // With a grant it needs no backlog.
            conn.protocol.ask_for_room(port, size);
            peers.pending.add(id);
            return Stop::NoRoom(NO_SPACE);
        };
        if !socket.client.is_intact() {
            // The file was truncated during the copy, which is now partly zeros.
            log.retract(len);
            return Stop::Fault(DAMAGED);
        }
        let (mut added, mut next) = (Added::one(len), record.next);
        let is_plain = deadline.is_none() && completion.is_none() && extension.is_none();
        if !screened && previous.replace((slot, port)) == Some((slot, port)) && is_plain {
            // Bundles let more frames share a packet, but those beyond the port's room would only
            // go to a backlog.
            let packed = cx.heuristics.bundler.frames_in(BUDGET, conn.protocol, len);
            drain.budget = packed.min(drain.frames.saturating_add(room)).max(BUDGET);
            let limit =
                budget.saturating_sub(frames).min(if waits { usize::MAX } else { room - size });
            let more = log.extend(limit, |fast_path| {
                let end = copy_alike(ring.adjacent(head, next), prefix, header, fast_path);
                end.filter(|_| socket.client.is_intact()).inspect(|&end| next = end).is_some()
            });
            added = added + more;
        }
        if outstanding + added.charge >= urgent_at || completion.is_some_and(|c| c.on_success) {
            log.mark_urgent();
        }
        let bytes = (added.bytes + added.count * HEADER_LEN as u64) as usize;
        match request {
            None => drain.streaming |= socket.send.charge(slot, added),
            Some(_) => txn.add_words(socket.send.charge_operation(slot, added).into()),
        }
        if waits {
            conn.backlogs.take_sequences(added.count);
            cx.counters.send_backlogged += added.count;
            let charge = Charge { slot, bytes: added.charge, advance: Advance::None };
            let is_advanced = terms.advance != Advance::None && request.is_none();
            if is_advanced && socket.send.advance(charge, terms.advance) {
                txn.add_word();
            }
        } else {
            conn.protocol.take_sequences(added.count);
            conn.protocol.spend_room(port, bytes);
        }
        conn.expiry.note(terms);
        conn.traffic.sent.add(added.count, added.bytes);
        cx.counters.count_sent(added.count, added.bytes);
        drain.frames += bytes;
        socket.send.tail = next;
        if let Some(request) = request {
            *conn.unvetted |=
                !(conn.protocol.has_operations() || conn.protocol.reaches_kernel_memory());
            return Stop::Started(request, (conn.protocol.key().remote, port).into());
        }
    }
}

/// The operation in a record whose payload is at `offset`, if it is one that a client may start.
#[inline(never)]
fn read_request(
    record: &Record<'_>,
    offset: usize,
    token: Option<Completion>,
    report: Report,
) -> Option<Request> {
    let (following, mut descriptor) =
        (record.size().checked_sub(offset + DESCRIPTOR_LEN)?, Descriptor::new_zeroed());
    record.copy_to(offset, descriptor.as_mut_bytes());
    descriptor
        .check(following)
        .filter(|_| !descriptor.is_answer() && descriptor.flags & !Descriptor::SILENT == 0)?;
    Some(Request { descriptor, token: token?.token, report })
}

/// The fast path: copies records for as long as they have this prefix, and returns the position
/// after the last. They follow the message with this header.
#[inline(never)]
fn copy_alike<'a>(
    records: impl Iterator<Item = Record<'a>>,
    prefix: Outgoing,
    header: Header,
    fast_path: &mut FastPath<'_>,
) -> Option<u32> {
    // A local copy stays in registers.
    let (mut local, mut sequence, mut end) =
        (std::mem::take(fast_path), header.sequence.get(), None);
    for record in records {
        let same = |(next, _): &(Outgoing, usize)| next.as_bytes() == prefix.as_bytes();
        let Some((_, len)) = read_prefix(&record).filter(same) else { break };
        sequence += 1;
        let Some(payload) = local.push_like(&header, sequence, len) else { break };
        record.copy_to(OUTGOING_PREFIX, payload);
        end = Some(record.next);
    }
    *fast_path = local;
    end
}

/// Answers [`Stop::Ask`]: the message, and later ones to its address, go to this connection.
pub(crate) fn route(
    sockets: &mut Sockets,
    txn: &mut Txn,
    drain: &mut Drain,
    message: Unrouted,
    (conn, detour): (ConnId, bool),
) {
    let send = sockets.edit(drain.socket, txn).send;
    send.slots[usize::from(message.slot)].route =
        Some(Route { address: message.address, conn, detour });
    drain.routed = Some(send.tail);
}

/// Answers [`Stop::Ask`]: the message is discarded, and its sender gets the credit back.
pub(crate) fn skip(
    sockets: &mut Sockets,
    txn: &mut Txn,
    cx: &Context,
    drain: &mut Drain,
    message: Unrouted,
) {
    let (send, added) = (sockets.edit(drain.socket, txn).send, Added::one(message.len));
    send.tail = message.next;
    let mut charge = Charge { slot: message.slot, bytes: added.charge, advance: Advance::None };
    if message.request.is_some() {
        txn.add_words(send.charge_operation(message.slot, added).into());
        charge.advance = Advance::Slot;
    } else {
        send.charge(message.slot, added);
    }
    drain.frames += HEADER_LEN + message.len;
    sockets.credit(drain.socket, txn, charge, cx.now);
}

/// Ends a drain. Returns whether it has emptied the ring.
#[inline]
pub(crate) fn finish(sockets: &mut Sockets, txn: &mut Txn, drain: &Drain) -> bool {
    let send = sockets.edit(drain.socket, txn).send;
    // Only a ring that cannot grow refuses for want of space.
    send.made_room |= drain.head.order() >= ClientPage::MAX_ORDER;
    drain.head.queued(send.tail) == 0
}
