//! Giving a service's thread something to do.

use std::net::SocketAddr;
use std::time::SystemTime;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::service::{Job, MAX_OPERATIONS};
use rds_proto::operation::Descriptor;
use zerocopy::{FromZeros, IntoBytes};

use crate::datapath::heuristics::placement;
use crate::links::Links;
use crate::sockets::{INCOMING_PREFIX as PREFIX, Placement, Queued, Sockets, incoming};
use crate::state::Txn;
use crate::table::SocketId;

/// What a service's ring may hold, whatever peers and its own process do. Grants and the limits on
/// operations in flight keep it well below this.
const MAX_BYTES: u32 = 64 << 20;
const MAX_JOBS: usize = 1 << 16;

/// The bytes that a job brings.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Data<'a> {
    Bytes(&'a [u8]),
    /// So many, which are in the service's [`placement`] already.
    Placed(usize),
}

impl Data<'_> {
    pub(crate) const NONE: Self = Self::Bytes(&[]);

    pub(super) fn len(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Placed(len) => len,
        }
    }

    pub(super) fn is_empty(self) -> bool {
        self.len() == 0
    }
}

/// A job to be made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order<'a> {
    pub(super) kind: u16,
    pub(super) from: SocketAddr,
    pub(super) job: Job,
    pub(super) data: Data<'a>,
    /// The socket whose later records must wait for it.
    pub(super) holds: Option<SocketId>,
    /// The first of those, which the verdict decides on.
    pub(super) record: Option<(Incoming, &'a [u8])>,
}

impl<'a> Order<'a> {
    pub(super) fn new(kind: u16, from: SocketAddr, descriptor: Descriptor, data: Data<'a>) -> Self {
        let mut job = Job::new_zeroed();
        job.descriptor = descriptor;
        Self { kind, from, job, data, holds: None, record: None }
    }
}

/// Stages a job, its gate and its record, or none of them if there is no room.
pub(super) fn queue(
    sockets: &mut Sockets,
    links: &mut Links,
    txn: &mut Txn,
    service: SocketId,
    Order { kind, from, mut job, data, holds, record }: Order<'_>,
) -> bool {
    let placed = matches!(data, Data::Placed(_)).then(|| sockets.placement_mut(service).take());
    placement::evict(sockets, links, service);
    let (tail, end) = (sockets.target_of(service).tail, sockets[service].receive.mark());
    let count = sockets.service(service).jobs.len();
    let is_full = match (kind, data.len()) {
        // It frees a place among the operations in flight, so there is room for one for each.
        (Incoming::ANSWER, 0) => count >= MAX_JOBS + MAX_OPERATIONS,
        _ => count >= MAX_JOBS || end.head.queued(tail) > MAX_BYTES,
    };
    if is_full {
        return false;
    }
    let len = size_of::<Job>() + data.len();
    // No job is empty, so the count of bytes tells each from the others.
    let serial = end.delivered.wrapping_add(len as u64);
    let (name, mut gate, mut queued) = ((sockets[service].number, serial), None, true);
    if let Some(held) = holds {
        placement::evict(sockets, links, held);
        let (at, tail) = (sockets.close_gate(held, txn, name, len), sockets.target_of(held).tail);
        (job.holds, job.has_record) = (sockets[held].number.into(), record.is_some().into());
        (job.head, job.delivered, gate) = (at.head.0.into(), at.delivered.into(), Some((held, at)));
        let socket = sockets.edit(held, txn);
        queued = record.is_none_or(|(prefix, payload)| {
            socket.receive.push(socket.page, tail, &prefix, payload)
        });
    }
    let prefix = Incoming { time: serial.into(), ..incoming(kind, from, SystemTime::UNIX_EPOCH) };
    let socket = sockets.edit(service, txn);
    let push = || match (data, placed.flatten()) {
        (Data::Bytes(data), _) => {
            socket.receive.push_parts(socket.page, tail, &prefix, [job.as_bytes(), data])
        }
        (_, Some(Placement { mut space, .. })) => {
            space.body()[..PREFIX].copy_from_slice(prefix.as_bytes());
            space.body()[PREFIX..][..size_of::<Job>()].copy_from_slice(job.as_bytes());
            socket.receive.publish(space.finish(PREFIX + len), len);
            true
        }
        (_, None) => false,
    };
    if queued && push() {
        let next = socket.receive.head().position();
        sockets.service_mut(service).jobs.push_back(Queued { serial, kind, from, job, len, next });
        return true;
    }
    if let Some((held, at)) = gate {
        sockets.edit(held, txn).receive.take_back(at);
        sockets.open_gate(held, txn, name, None);
    }
    false
}
