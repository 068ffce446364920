//! Taking over what an earlier daemon left. What cannot be trusted is set aside, never guessed at.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context as _;
use rds_proto::connection::{Durable, Peer};
use rds_proto::{DropReason, PathKey, TransportKind};
use rustc_hash::FxHashMap;

use super::{addresses, closing, connections, discard};
use crate::datapath::release::Why;
use crate::datapath::{Context, Tables, backlog, backpressure, commit, commit_if_full};
use crate::sockets::{self, Charge, CongestionMaps, Fault, Socket};
use crate::state::{FileId, Folder, Journal, Kind, Log, Note, Txn, damaged, is_damage};
use crate::table::{ConnId, SocketId};

/// What the logs say that is needed later in the take-over.
#[derive(Debug, Default)]
struct Found {
    /// By socket number, the charge of each segment that it has in logs and backlogs.
    charges: FxHashMap<u64, Vec<Charge>>,
    backlogs: Vec<(PathKey, Log)>,
    /// The service sockets, and why each must be cut off if it must.
    services: Vec<(SocketId, Option<Fault>)>,
    /// The host has booted since the folder was last used.
    rebooted: bool,
}

impl Found {
    fn note_charges(&mut self, log: &Log) {
        for (_, segment) in log.segments() {
            if let Some(origin) = segment.origin() {
                let charge = Charge {
                    slot: origin.slot,
                    bytes: segment.charge(),
                    advance: segment.terms().advance,
                };
                self.charges.entry(origin.socket).or_default().push(charge);
            }
        }
    }
}

/// Opens the journal and the congestion maps, or starts afresh if they cannot be used.
pub(super) fn open_shared_files(folder: &Folder) -> io::Result<(Journal, CongestionMaps)> {
    let (files, others) = folder.list()?;
    if !files.is_empty() || others {
        let named = |kind: Kind| move |error: io::Error| (kind.of(0), error);
        let found = Journal::recover(folder).map_err(named(Kind::Journal)).and_then(|journal| {
            // A daemon can die between making its first two files.
            let open =
                if files.len() == 1 { CongestionMaps::create } else { CongestionMaps::recover };
            Ok((journal, open(folder).map_err(named(Kind::Congestion))?))
        });
        match found {
            Ok(found) => return Ok(found),
            Err((id, error)) if is_damage(&error) => set_all_aside(folder, &files, id, &error)?,
            Err((_, error)) => return Err(error),
        }
    }
    Ok((Journal::create(folder)?, CongestionMaps::create(folder)?))
}

fn set_all_aside(
    folder: &Folder,
    files: &[FileId],
    culprit: FileId,
    error: &io::Error,
) -> io::Result<()> {
    files.iter().for_each(|&id| abort_application(folder, id));
    let aside = folder.set_aside(None)?.display();
    let (folder, culprit) = (folder.path().display(), culprit.name());
    tracing::error!(
        "the state in {folder} cannot be used ({culprit}: {error}); it is set aside in {aside}, and rdsd starts afresh"
    );
    Ok(())
}

fn set_aside(folder: &Folder, id: FileId, error: &io::Error) -> io::Result<()> {
    abort_application(folder, id);
    let (path, aside) = (folder.path_of(id), folder.set_aside(Some(id))?.display());
    tracing::error!("{} cannot be used ({error}); it is set aside in {aside}", path.display());
    Ok(())
}

fn abort_application(folder: &Folder, id: FileId) {
    if id.kind == Kind::Daemon {
        sockets::abort_application(folder, id.number);
    }
}

/// Fills the tables from the folder: first the logs, as they say what each socket is owed.
pub(super) fn take_over(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
) -> anyhow::Result<()> {
    let (files, _) = cx.folder.list()?;
    files.last().inspect(|id| txn.journal().skip_past(id.number));
    let (last_boot, boot) = (txn.journal().boot(), cx.clock.boot_id());
    let rebooted = last_boot != 0 && boot != 0 && last_boot != boot;
    let mut found = Found { rebooted, ..Found::default() };
    for kind in [Kind::Log, Kind::Daemon] {
        if kind == Kind::Daemon {
            take_backlogs(tables, txn, cx, &mut found)?;
        }
        for &id in files.iter().filter(|id| id.kind == kind) {
            let result = match kind {
                Kind::Log => take_log(tables, txn, cx, id.number, &mut found),
                _ => take_socket(tables, txn, cx, id.number, &mut found),
            };
            match result {
                Err(error) if is_damage(&error) => set_aside(&cx.folder, id, &error)?,
                result => result.with_context(|| {
                    format!("cannot take over {}", cx.folder.path_of(id).display())
                })?,
            }
        }
    }
    resume_services(tables, txn, cx, &found);
    addresses::served::recall(tables, txn, cx);
    for id in tables.peers.select(|_| true) {
        resume_connection(tables, txn, cx, id, rebooted);
    }
    let is_leftover = |id: &&FileId| {
        matches!(id.kind, Kind::Client | Kind::Descriptor)
            && tables.sockets.numbered(id.number).is_none()
    };
    files.iter().filter(is_leftover).for_each(|&id| cx.folder.remove(id));
    cx.counters.state_set_aside = cx.folder.files_set_aside();
    commit(tables, txn, cx);
    txn.journal().set_boot(boot);
    let (sockets, connections) = (tables.sockets.len(), tables.peers.len());
    if sockets + connections > 0 {
        let queued_bytes: usize = tables
            .peers
            .iter()
            .map(|(_, conn)| conn.log().queued() + conn.backlogs().queued())
            .sum();
        tracing::info!(sockets, connections, queued_bytes, "took over the state");
    }
    Ok(())
}

fn take_log(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    number: u64,
    found: &mut Found,
) -> io::Result<()> {
    let (log, conn, durable) = Log::open(&cx.folder, number)?;
    let key = PathKey { conn, path: log.path() };
    if log.has_note(Note::Backlog) {
        found.backlogs.push((key, log));
    } else if log.has_note(Note::Retired) && log.is_empty() && found.rebooted {
        cx.folder.remove(log.id());
    } else if log.has_note(Note::Retired) && log.is_empty() {
        tables.peers.retired.keep(key, &log, cx.config.limits.connections as usize, &cx.folder);
    } else if tables.peers.find(key).is_some() {
        return Err(damaged("another file has the same connection"));
    } else if log.is_empty()
        && !log.has_note(Note::ReportedDown)
        && (durable.peer == Peer::Unknown || carrier(tables, cx, key) == Some(TransportKind::Loop))
    {
        if durable.peer == Peer::Unknown || found.rebooted {
            cx.folder.remove(log.id());
        } else {
            // The peer's address has come to this host, and may go back.
            tables.peers.retired.keep(key, &log, cx.config.limits.connections as usize, &cx.folder);
        }
    } else {
        let id = take_connection(tables, txn, cx, (log, key, durable), found.rebooted)?;
        found.note_charges(tables.peers[id].log());
    }
    Ok(())
}

/// Gives each backlog to its connection, which is made afresh if it had nothing else to keep.
fn take_backlogs(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    found: &mut Found,
) -> io::Result<()> {
    for (key, file) in std::mem::take(&mut found.backlogs) {
        let Some(origin) = file.segments().find_map(|(_, segment)| segment.origin()) else {
            cx.folder.remove(file.id());
            continue;
        };
        let id = match tables.peers.find(key) {
            Some(id) => id,
            None => {
                let durable = Durable::new(cx.random.u32(..));
                let log =
                    Log::create_for_path(&cx.folder, txn.journal().take_number(), key, &durable)?;
                take_connection(tables, txn, cx, (log, key, durable), false)?
            }
        };
        found.note_charges(&file);
        let conn = tables.peers.edit(id, txn);
        file.segments().for_each(|(_, segment)| conn.expiry.note(segment.terms()));
        conn.protocol.recall_no_room(origin.port);
        conn.backlogs.recover(origin.port, file);
        commit_if_full(tables, txn, cx);
    }
    // Before any sender is woken.
    for id in tables.peers.select(|conn| !conn.backlogs().is_empty()) {
        backlog::recall_pins(tables, txn, id);
        commit_if_full(tables, txn, cx);
    }
    Ok(())
}

fn carrier(tables: &Tables, cx: &Context, key: PathKey) -> Option<TransportKind> {
    tables.links.listeners.transport_between(key.conn.local, key.conn.remote, &cx.config.peers).ok()
}

fn take_connection(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    (log, key, mut durable): (Log, PathKey, Durable),
    rebooted: bool,
) -> io::Result<ConnId> {
    let (listeners, carrier) = (&tables.links.listeners, carrier(tables, cx, key));
    let same_host = carrier == Some(TransportKind::Loop);
    if rebooted {
        // A disk may have missed the last changes, so no peer may trust these sequences.
        (durable.generation, durable.synchronised) = (cx.random.u32(1..), false);
    }
    // A connection that this configuration rules out keeps its messages, and its dialling says why
    // it cannot connect.
    let served = listeners.serving(key.conn.local).filter(|&kind| kind != TransportKind::Loop);
    let kind = carrier.or(served).unwrap_or(cx.config.transport);
    connections::fit_sequences(tables, txn, cx, (key, kind), &mut durable);
    if same_host && durable.next_rx > durable.next_tx {
        return Err(damaged("it has delivered more than it has sent"));
    }
    let id = connections::insert(tables, cx, (key, kind), durable, log);
    let protocol = tables.peers.edit(id, txn).protocol;
    if durable.peer != Peer::Unknown {
        let failure = DropReason::DaemonRestart.with("a new rdsd took over the state");
        protocol.recall_drop(failure, cx.now);
    }
    protocol.want(cx.now);
    commit_if_full(tables, txn, cx);
    Ok(id)
}

/// What had to wait for the sockets.
fn resume_connection(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: ConnId,
    rebooted: bool,
) {
    let key = tables.peers[id].key();
    if tables.peers[id].log().has_note(Note::ReportedDown) {
        let watchers = &mut tables.sockets.watchers;
        for (socket, _) in watchers.of(key).collect::<Vec<_>>() {
            watchers.set_told_down(key, socket, true);
        }
    }
    if rebooted {
        // Deadlines count from the boot that they were set in.
        commit(tables, txn, cx);
        let dated = tables.peers[id].segments().filter(|(_, s)| s.terms().deadline.is_some());
        let places = dated.map(|(place, _)| place).collect();
        discard::places(tables, txn, cx, id, Why::Expired, places);
    }
}

fn take_socket(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    number: u64,
    found: &mut Found,
) -> io::Result<()> {
    let charges = found.charges.get(&number).map_or(&[][..], Vec::as_slice);
    let (mut socket, mut fault) = Socket::recover(&cx.folder, number, charges)?;
    socket.from_earlier_boot = found.rebooted;
    let port_taken = socket.address.is_some_and(|bound| tables.sockets.bound_to(bound).is_some());
    if socket.closed_at().is_none() && !port_taken {
        fault = socket.reconnect(&cx.folder)?.or(fault);
    }
    let id = tables.sockets.insert(socket, cx.now)?;
    if tables.sockets[id].service.is_some() {
        found.services.push((id, fault));
    } else {
        cx.counters.sockets_recovered += 1;
        resume_or_close(tables, txn, cx, id, fault);
    }
    Ok(())
}

/// A service's jobs can hold up any socket, so they wait until all have been found.
fn resume_services(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, found: &Found) {
    tables.sockets.recover_gates();
    for id in tables.sockets.iter().map(|(id, _)| id).collect::<Vec<_>>() {
        tables.sockets.release_unheld(id, txn);
        commit_if_full(tables, txn, cx);
    }
    for &(id, fault) in &found.services {
        let sockets = &tables.sockets;
        if sockets.get(id).is_none() {
            continue;
        }
        match sockets.served_by(id).is_some_and(|served| sockets[served].is_open()) {
            true => resume_or_close(tables, txn, cx, id, fault),
            false => closing::close(tables, txn, cx, id),
        }
    }
}

fn resume_or_close(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    fault: Option<Fault>,
) {
    let socket = &tables.sockets[id];
    match fault.filter(|_| !socket.is_cut_off()) {
        Some(fault) => closing::cut_off(tables, txn, cx, id, fault),
        None if socket.is_open() && !(socket.service.is_some() && socket.is_cut_off()) => {
            resume_socket(tables, txn, cx, id)
        }
        None => closing::close(tables, txn, cx, id),
    }
}

/// Finishes whatever the last daemon may have died in the middle of.
fn resume_socket(tables: &mut Tables, txn: &mut Txn, cx: &mut Context, id: SocketId) {
    let committed = commit(tables, txn, cx);
    let Tables { sockets, peers, .. } = tables;
    if sockets[id].send_head().is_trimming() {
        sockets.trim(&committed, id);
    }
    sockets.review_watcher(id);
    let was_congested = sockets[id].page.congested.swap(0, SeqCst) != 0;
    sockets.wake_after_restart(&committed, id);
    if sockets[id].service.is_some() {
        return;
    }
    if was_congested && !sockets.is_relieved(id) {
        backpressure::set_congested(&committed, sockets, peers, cx, id, true);
    }
    backpressure::review_port(&committed, tables, cx, id);
    // The peers' maps have been forgotten, so any port may have cleared.
    tables.sockets.tell_cleared(&committed, id, u64::MAX, cx.now);
}
