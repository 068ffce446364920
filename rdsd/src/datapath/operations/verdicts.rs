//! Finishing a service's jobs: by its thread's verdict, or without one.
//!
//! A verdict is taken in the same commit that stores the answer, opens the gate and frees the job.
//! The thread does each job once, whatever becomes of the daemon, so an atomic never runs twice and
//! its result is not lost.

use std::sync::atomic::Ordering::SeqCst;

use rds_ipc::shm::record::{Incoming, Report};
use rds_ipc::shm::service::Verdict;
use rds_ipc::shm::{Head, QueueFile};
use rds_proto::operation::{Descriptor, Status};
use zerocopy::{FromZeros, IntoBytes};

use super::started;
use crate::datapath::{Context, Tables};
use crate::peers::Peers;
use crate::sockets::{DAMAGED, Fault, Queued, Sockets};
use crate::state::Txn;
use crate::table::{ConnId, SocketId};

/// The connection for an answer, and the port that it comes from.
pub(crate) type Route = (ConnId, u16);

pub(crate) const SENSELESS: Fault = "its verdict on an operation makes no sense";

/// What came of [`take`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Taken {
    /// With this many bytes of data.
    Done(usize),
    /// The data that was read must wait for room in the log.
    NoRoom,
}

/// Stages the end of the oldest job, whose verdict is the next record before `head`. Data that finds
/// no room waits if it `may_wait` and the connection is up. Otherwise the read fails.
pub(crate) fn take(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    (id, head): (SocketId, Head),
    job: Queued,
    route: Option<Route>,
    may_wait: bool,
) -> Result<Taken, Fault> {
    let Tables { sockets, peers, .. } = tables;
    let socket = &sockets[id];
    let record = socket.client.ring().peek(head, socket.send.tail).map_err(|corrupt| corrupt.0)?;
    let (record, mut verdict) = (record.ok_or(SENSELESS)?, Verdict::new_zeroed());
    let len = record.size().checked_sub(size_of::<Verdict>()).ok_or(SENSELESS)?;
    record.copy_to(0, verdict.as_mut_bytes());
    let mut status = Status::from_number(verdict.status);
    let has_result = job.kind == Incoming::REQUEST && status == Status::Success;
    if verdict.serial != job.serial
        || len != if has_result { job.job.descriptor.result_len() } else { 0 }
    {
        return Err(SENSELESS);
    }
    if let Some(route) = route {
        let fill = |data: &mut [u8]| {
            record.copy_to(size_of::<Verdict>(), data);
            socket.client.is_intact()
        };
        if !answer(peers, txn, route, &job, status, fill) && len > 0 {
            if !socket.client.is_intact() {
                return Err(DAMAGED);
            } else if may_wait && peers[route.0].protocol().has_operations() {
                return Ok(Taken::NoRoom);
            }
            // An atomic has run, and only its old value is lost.
            let is_read = job.job.descriptor.kind() == Some(rds_proto::operation::Kind::Read);
            status = if is_read { Status::OtherError } else { status };
            answer(peers, txn, route, &job, if is_read { status } else { Status::Dropped }, |_| {
                true
            });
        }
    }
    let next = record.next;
    let send = sockets.edit(id, txn).send;
    (send.tail, send.made_room) = (next, true);
    settle(tables, txn, cx, id, job, status);
    tables.sockets.edit_service(id, txn).retire();
    Ok(Taken::Done(len))
}

fn answer(
    peers: &mut Peers,
    txn: &mut Txn,
    (conn, port): Route,
    Queued { job, from, .. }: &Queued,
    status: Status,
    fill: impl FnOnce(&mut [u8]) -> bool,
) -> bool {
    let len = if status == Status::Success { job.descriptor.result_len() } else { 0 };
    let answer = Descriptor::answer(job.descriptor.id.get(), status, len);
    peers.pending.add(conn);
    peers.edit(conn, txn).append_result(&answer, (port, from.port()), fill)
}

/// Stages what a job's end means for the socket that it holds up.
fn settle(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    queued: Queued,
    status: Status,
) {
    let (Tables { sockets, links, .. }, Queued { job, serial, from, .. }) = (tables, queued);
    if !sockets.service(id).holds_gate(&queued) {
        return;
    }
    let (held, succeeded) = (sockets.numbered(job.holds.get()), status == Status::Success);
    let kind = match queued.kind {
        Incoming::ANSWER => Incoming::kind_for(status),
        _ if succeeded => Incoming::MESSAGE,
        _ => Incoming::VOID,
    };
    if let Some(held) = held {
        let name = (sockets[id].number, serial);
        sockets.open_gate(held, txn, name, (job.has_record != 0).then_some(kind));
    }
    if queued.kind == Incoming::ANSWER {
        if let Some(held) = held {
            started::count(cx, status);
            let report = Report::from_repr(job.report).filter(|_| job.has_record == 0);
            let status = report.and_then(|report| report.of(status));
            started::tell(sockets, links, txn, cx, held, (from, job.token.get()), status);
        }
        // A sender may be waiting for the operation's place.
        if let Some(served) = sockets.served_by(id) {
            sockets.edit(served, txn).send.made_room = true;
        }
    } else if succeeded {
        cx.counters.rdma_served += 1;
    } else {
        cx.counters.rdma_refused += 1;
    }
}

/// Forbids the thread to begin any of the requests that it has now. Returns the serial number of the
/// last job that it may have begun.
pub(crate) fn revoke(sockets: &Sockets, id: SocketId) -> u64 {
    let socket = &sockets[id];
    socket.page.revoked.store(socket.receive.mark().delivered, SeqCst);
    socket.client.started.load(SeqCst)
}

/// Stages the end of a job that has no verdict, after [`revoke`] has returned `begun`. The job stays
/// in the ring, where the thread may yet read it.
pub(crate) fn give_up(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    (id, begun): (SocketId, u64),
    job: Queued,
    route: Option<Route>,
) {
    let may_have_run = job.kind != Incoming::REQUEST || job.serial <= begun;
    let status = if may_have_run { Status::Dropped } else { Status::RemoteError };
    route
        .into_iter()
        .for_each(|route| _ = answer(&mut tables.peers, txn, route, &job, status, |_| true));
    settle(tables, txn, cx, id, job, status);
    let service = tables.sockets.edit_service(id, txn);
    service.expired = service.expired.max(job.serial);
}
