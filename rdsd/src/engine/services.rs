//! A service socket's verdicts, and what happens when none come: its process is stopped, or gone.

use super::choice;
use super::operations;
use super::routes::Limit;
use crate::datapath::operations::bounce::{self, Which};
use crate::datapath::operations::started;
use crate::datapath::operations::verdicts::{self, Route, Taken};
use crate::datapath::{Context, Tables, commit, commit_if_full};
use crate::sockets::{Fault, Queued};
use crate::state::Txn;
use crate::table::SocketId;

/// Bytes of verdicts that one service has taken in one turn. Each counts for a little by itself.
const BUDGET: usize = 256 << 10;
const PER_VERDICT: usize = 256;

const LOG_FULL: &str = "what it has read for a peer waits for room in that peer's log";

/// Where the answer to a job goes, if it needs one: the way that the served socket's own messages
/// go, so that a reply to the operation's message cannot overtake it.
fn route(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    job: &Queued,
) -> Option<Route> {
    let socket =
        tables.sockets.served_by(id).filter(|_| tables.sockets.service(id).owes_answer(job))?;
    let port = tables.sockets[socket].address?.port();
    let choice =
        choice::for_socket(tables, txn, cx, socket, job.from.ip(), Limit::Stretched).ok()?;
    Some((choice.conn, port))
}

/// Takes some of the verdicts in a service's ring, and commits.
pub(super) fn drain(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
) -> Result<(), Fault> {
    let socket = &tables.sockets[id];
    if !socket.is_open() {
        // Nothing waits for them any more.
        let head = socket.send_head();
        tables.sockets.edit(id, txn).send.tail = head.position();
        commit(tables, txn, cx);
        return Ok(());
    }
    let waits = take_verdicts(tables, txn, cx, id, Some(BUDGET));
    commit(tables, txn, cx);
    tables.sockets.set_stalled(id, waits?.then_some(LOG_FULL), cx.now);
    Ok(())
}

/// Without a budget it takes all, and waits for nothing. Returns whether the next must wait.
fn take_verdicts(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    budget: Option<usize>,
) -> Result<bool, Fault> {
    let (head, mut taken) = (tables.sockets[id].send_head(), 0);
    while head.queued(tables.sockets[id].send.tail) != 0 && budget.is_none_or(|most| taken < most) {
        let job = *tables.sockets.service(id).jobs.front().ok_or(verdicts::SENSELESS)?;
        let route = route(tables, txn, cx, id, &job);
        match verdicts::take(tables, txn, cx, (id, head), job, route, budget.is_some())? {
            Taken::Done(len) => taken += PER_VERDICT + len,
            Taken::NoRoom => return Ok(true),
        }
        commit_if_full(tables, txn, cx);
    }
    Ok(false)
}

/// Answers the requests that wait for a stopped thread.
fn expire_requests(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) {
    let (begun, service) = (verdicts::revoke(&tables.sockets, id), tables.sockets.service(id));
    let jobs: Vec<_> =
        service.jobs.iter().filter(|job| service.owes_answer(job)).copied().collect();
    for job in &jobs {
        let route = route(tables, txn, cx, id, job);
        verdicts::give_up(tables, txn, cx, (id, begun), *job, route);
        commit_if_full(tables, txn, cx);
    }
    cx.counters.rdma_timeouts += u64::from(!jobs.is_empty());
    if !jobs.is_empty()
        && let Some(suppressed) = cx.throttle.admit(cx.now)
    {
        let (pid, requests) = (tables.sockets[id].pid(), jobs.len());
        tracing::warn!(
            pid,
            requests,
            suppressed,
            "refused RDMA operations: the process that owns the memory does not answer"
        );
    }
}

/// For each sweep: refuses the requests that a stopped process has left waiting, so that their
/// initiators and its socket's other messages can go on.
pub(super) fn sweep(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    for id in tables.sockets.services() {
        let service = tables.sockets.service_mut(id);
        service.note_sweep();
        if service.is_unresponsive() {
            // If it is the log that has not moved, the reads fail instead.
            let _ = take_verdicts(tables, txn, cx, id, None);
        }
        if tables.sockets.service(id).is_unresponsive() {
            expire_requests(tables, txn, cx, id);
        }
        operations::time_answers(tables, txn, cx, id);
        bounce::withdraw(&mut tables.sockets, &mut tables.links, id, Which::Stale);
        commit(tables, txn, cx);
    }
}

/// Before a service is closed: finishes its jobs, its operations and its bounce regions.
pub(super) fn wind_up(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) {
    // What a damaged ring still has is in doubt, like whatever else the thread has begun.
    let _ = take_verdicts(tables, txn, cx, id, None);
    let begun = verdicts::revoke(&tables.sockets, id);
    while let Some(&job) = tables.sockets.service(id).jobs.front() {
        let route = route(tables, txn, cx, id, &job);
        verdicts::give_up(tables, txn, cx, (id, begun), job, route);
        tables.sockets.edit_service(id, txn).retire();
        commit_if_full(tables, txn, cx);
    }
    for operation in tables.sockets.service(id).in_flight.iter().copied().collect::<Vec<_>>() {
        started::abandon(&mut tables.sockets, &mut tables.links, txn, cx, (id, operation));
        commit_if_full(tables, txn, cx);
    }
    bounce::withdraw(&mut tables.sockets, &mut tables.links, id, Which::All);
}
