//! Slow housekeeping: sockets whose process died, queues to shrink, linger times.

use std::time::Duration;

use rds_proto::Time;

use super::idle::IdleConnections;
use super::tls::ExpiryWarning;
use super::{addresses, closing, services};
use crate::datapath::heuristics::placement;
use crate::datapath::{Context, Tables, backpressure, commit};
use crate::logging;
use crate::state::Txn;
use crate::table::SocketId;

const PERIOD: Duration = Duration::from_millis(500);
/// Idle sockets that are asked each period whether they are still open.
const PROBES: usize = 128;

#[derive(Debug, Default)]
pub(super) struct Sweep {
    due: Time,
    /// Where among the sockets the next period's probes begin.
    next_probe: usize,
    /// The sockets to look at. It is kept between sweeps only for its memory.
    chosen: Vec<SocketId>,
    idle: IdleConnections,
    short_of_space: bool,
    expiry: ExpiryWarning,
}

impl Sweep {
    pub(super) fn deadline(&self) -> Time {
        self.due
    }

    #[inline]
    pub(super) fn run_if_due(&mut self, tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
        let full = self.due <= cx.now;
        if full || tables.sockets.reaper.deadline().is_some_and(|due| due <= cx.now) {
            reap(tables, txn, cx, full);
        }
        if (tables.links.listeners.retry.take_due(cx.now) || full) && !cx.stopping {
            tables.links.retry_listeners(&cx.config);
        }
        if full {
            self.due = cx.now + PERIOD;
            tables.sockets.review_waits(cx.now);
            self.sweep_sockets(tables, txn, cx);
            services::sweep(tables, txn, cx);
            self.idle.review(tables, txn, cx);
            addresses::served::sweep(tables, txn, cx);
            tables.links.trim();
            cx.heuristics.sorter.trim();
            self.check_space(cx);
            self.expiry.review(&tables.links, cx);
            cx.folder.check(cx.now);
            cx.audit.sweep(cx.now);
            logging::report_gap();
        }
    }

    fn sweep_sockets(&mut self, tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
        let count = tables.sockets.len().max(1);
        let first = self.next_probe % count;
        self.next_probe = first + PROBES;
        // Other sockets, which have done nothing since they were last trimmed, are left untouched.
        let chosen = tables.sockets.iter().enumerate().filter(|(place, (_, socket))| {
            let holds_back = socket.congested || socket.awaited;
            (place + count - first) % count < PROBES || holds_back || socket.needs_sweep
        });
        self.chosen.extend(chosen.map(|(_, (id, _))| id));
        for id in self.chosen.drain(..) {
            if check_socket(tables, txn, cx, id) {
                trim_socket(tables, txn, cx, id);
            }
        }
    }

    fn check_space(&mut self, cx: &mut Context) {
        let short = !cx.folder.refill_spares();
        if std::mem::replace(&mut self.short_of_space, short) != short
            && let Some(suppressed) = cx.throttle.admit(cx.now)
        {
            let folder = cx.folder.path().display();
            if short {
                tracing::warn!(
                    suppressed,
                    "the file system of {folder} is full; queues cannot grow"
                );
            } else {
                tracing::info!(suppressed, "the file system of {folder} has room again");
            }
        }
    }
}

/// Probes the sockets that are expected to close, and removes the closed ones that are finished.
fn reap(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, full: bool) {
    for _ in 0..PROBES {
        let Some(probe) = tables.sockets.reaper.next_probe(cx.now) else { break };
        let open = check_socket(tables, txn, cx, probe.socket);
        tables.sockets.reaper.finish_probe(probe, open, cx.now);
    }
    if tables.sockets.reaper.removal.take_due(cx.now) || full {
        for id in tables.sockets.reaper.lingering.iter().collect::<Vec<_>>() {
            closing::remove_if_finished(tables, txn, cx, id);
        }
    }
}

/// Closes a socket that is abandoned or damaged. Returns whether it is still open.
fn check_socket(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) -> bool {
    let open = tables.sockets.get(id).is_some_and(|socket| socket.is_open());
    if !open || closing::close_if_abandoned(tables, txn, cx, id) {
        return false;
    }
    let fault = tables.sockets[id].fault();
    fault.inspect(|fault| closing::cut_off(tables, txn, cx, id, fault)).is_none()
}

fn trim_socket(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) {
    let committed = commit(tables, txn, cx);
    let Tables { sockets, links, .. } = tables;
    placement::evict(sockets, links, id);
    sockets.review_watcher(id);
    sockets.trim(&committed, id);
    sockets.repair_token(&committed, id);
    // A sender may have found no page to grow its ring by, which nothing else would announce.
    sockets.wake_senders(&committed, id, cx.now);
    // Nor would anything announce that its user is within the memory limit again.
    if cx.heuristics.grace.is_running(id) || sockets[id].awaited {
        backpressure::review_port(&committed, tables, cx, id);
    }
    // A client may have died between publishing a message and ringing.
    if tables.sockets.has_work(id) || tables.sockets[id].congested {
        tables.sockets.watch(id, cx.now);
    }
}
