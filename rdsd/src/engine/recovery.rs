//! Taking over what an earlier daemon left. What cannot be trusted is set aside, never guessed at.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::Context;
use rds_ipc::shm::{ClientPage, DaemonPage, Head, MAX_DESTINATIONS, QueuePage, Ring, address};
use rds_proto::connection::Peer;
use rds_proto::{DropReason, TransportKind};
use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::{Congestion, Engine, Socket};
use crate::state::{FileId, Folder, Journal, Kind, Log, StateFile};

fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

/// Opens the journal and the congestion table, or starts afresh if they cannot be used.
pub(super) fn open_shared_files(folder: &Folder) -> io::Result<(Journal, Congestion)> {
    let (files, others) = folder.list()?;
    if !files.is_empty() || others {
        let named = |kind: Kind| move |error: io::Error| (kind.of(0), error);
        let found = Journal::recover(folder).map_err(named(Kind::Journal)).and_then(|journal| {
            // A daemon can die between making its first two files.
            let congestion = if files.len() == 1 {
                Congestion::create(folder)
            } else {
                Congestion::recover(folder)
            };
            Ok((journal, congestion.map_err(named(Kind::Congestion))?))
        });
        match found {
            Ok(found) => return Ok(found),
            Err((id, error)) if is_damage(&error) => abandon(folder, &files, id, &error)?,
            Err((_, error)) => return Err(error),
        }
    }
    Ok((Journal::create(folder)?, Congestion::create(folder)?))
}

/// Sets the whole folder aside.
fn abandon(
    folder: &Folder,
    files: &[FileId],
    culprit: FileId,
    error: &io::Error,
) -> io::Result<()> {
    files.iter().for_each(|&id| warn_application(folder, id));
    let aside = folder.set_aside(None)?.display();
    let (folder, culprit) = (folder.path().display(), culprit.name());
    tracing::error!(
        "the state in {folder} cannot be used ({culprit}: {error}); it is set aside in {aside}, and rdsd starts afresh"
    );
    Ok(())
}

/// If a file that is about to be set aside is a socket's, and of this layout, makes the
/// application's calls fail rather than wait for ever.
fn warn_application(folder: &Folder, id: FileId) {
    if id.kind == Kind::Daemon
        && let Ok(page) = StateFile::open(folder, id, DaemonPage::IDLE_LEN)
        && let Ok(client) = open_client_file(folder, id.number)
    {
        let mut socket = Socket::new(client, page);
        let _ = folder.descriptor_address(id.number).and_then(|name| socket.connect_bell(&name));
        socket.abort();
    }
}

fn open_client_file(folder: &Folder, number: u64) -> io::Result<StateFile<ClientPage>> {
    StateFile::open(folder, Kind::Client.of(number), ClientPage::FILE_LEN)
}

fn open_daemon_file(folder: &Folder, number: u64) -> io::Result<StateFile<DaemonPage>> {
    let page =
        StateFile::<DaemonPage>::open(folder, Kind::Daemon.of(number), DaemonPage::IDLE_LEN)?;
    let order = Head(page.receive_head.load(Relaxed)).order();
    let sized = |size: &std::sync::atomic::AtomicU64| (1..=1 << 30).contains(&size.load(Relaxed));
    let fault = if order > DaemonPage::MAX_ORDER
        || page.size() < DaemonPage::RING_OFFSET + Ring::span(order).end
    {
        "it is shorter than its queue"
    } else if !(sized(&page.send_buffer) && sized(&page.receive_buffer)) {
        "its buffer sizes make no sense"
    } else if page
        .bound
        .get()
        .is_some_and(|bound| !address::is_unicast(bound.ip()) || bound.port() < 2)
    {
        "its address makes no sense"
    } else {
        return Ok(page);
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, fault))
}

fn boot_id() -> u128 {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0)
}

/// By socket number, the charges that each slot has in logs.
type Charges = FxHashMap<u64, Vec<(u16, u64)>>;

impl Engine {
    pub(super) fn recover(&mut self) -> anyhow::Result<()> {
        let (files, _) = self.folder.list()?;
        files.last().inspect(|id| self.journal.skip_past(id.number));
        let rebooted = ![0, boot_id()].contains(&self.journal.boot()) && boot_id() != 0;
        let mut charges = Charges::default();
        for kind in [Kind::Log, Kind::Daemon] {
            for &id in files.iter().filter(|id| id.kind == kind) {
                let result = match kind {
                    Kind::Log => self.recover_connection(id.number, rebooted, &mut charges),
                    _ => self.recover_socket(id.number, &charges),
                };
                match result {
                    Err(error) if is_damage(&error) => self.set_aside(id, &error)?,
                    result => result.with_context(|| {
                        format!("cannot take over {}", self.folder.path_of(id).display())
                    })?,
                }
            }
        }
        let of_socket = |id: &&FileId| matches!(id.kind, Kind::Client | Kind::Descriptor);
        files
            .iter()
            .filter(of_socket)
            .filter(|id| !self.by_number.contains_key(&id.number))
            .for_each(|&id| self.folder.remove(id));
        self.counters.state_set_aside = self.folder.files_set_aside();
        self.commit();
        self.journal.set_boot(boot_id());
        if !(self.sockets.is_empty() && self.conns.is_empty()) {
            let queued_bytes: usize = self.conns.iter().map(|(_, conn)| conn.log.queued()).sum();
            tracing::info!(
                sockets = self.sockets.len(),
                connections = self.conns.len(),
                queued_bytes,
                "took over the state"
            );
        }
        Ok(())
    }

    fn set_aside(&mut self, id: FileId, error: &io::Error) -> io::Result<()> {
        warn_application(&self.folder, id);
        let (path, aside) = (self.folder.path_of(id), self.folder.set_aside(Some(id))?);
        tracing::error!(
            "{} cannot be used ({error}); it is set aside in {}",
            path.display(),
            aside.display()
        );
        Ok(())
    }

    fn recover_connection(
        &mut self,
        number: u64,
        rebooted: bool,
        charges: &mut Charges,
    ) -> io::Result<()> {
        let (log, key, mut durable) = Log::open(&self.folder, number)?;
        if self.by_key.contains_key(&key) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "another file has the same connection",
            ));
        }
        let carrier = self.transport_between(key.local, key.remote);
        let same_host = carrier == Ok(TransportKind::Loop);
        if log.queued() == 0 && (same_host || durable.peer == Peer::Unknown) {
            self.folder.remove(log.id());
            return Ok(());
        }
        for (_, run) in log.runs() {
            run.origin().inspect(|origin| {
                charges.entry(origin.socket).or_default().push((origin.slot, run.charge()))
            });
        }
        if same_host && durable.peer != Peer::Unknown {
            // The peer's address has come to this host, and its old count means nothing here.
            (durable.peer, durable.next_rx) = (Peer::Unknown, 0);
        }
        if same_host && durable.next_rx > durable.next_tx {
            let why = "it has delivered more than it has sent";
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        if rebooted {
            // A disk may have missed the last changes, so no peer may trust these sequences.
            (durable.generation, durable.synchronised) = (fastrand::u32(1..), false);
        }
        let kind = carrier
            .ok()
            .or(self.serving(key.local))
            .filter(|&kind| same_host || kind != TransportKind::Loop);
        let index =
            self.insert_connection(key, kind.unwrap_or(self.config.transport), durable, log);
        let protocol = &mut self.conns[index].protocol;
        if durable.peer != Peer::Unknown {
            protocol.recall_drop(
                DropReason::DaemonRestart.with("a new rdsd took over the state"),
                self.now,
            );
        }
        protocol.want(self.now);
        self.batch.conns.add(index);
        self.commit_if_full();
        Ok(())
    }

    fn recover_socket(&mut self, number: u64, charges: &Charges) -> io::Result<()> {
        let page = open_daemon_file(&self.folder, number)?;
        // The client can damage its own file at will, which must cost nobody else anything.
        let (client, mut fault) = match open_client_file(&self.folder, number) {
            Err(error) if is_damage(&error) => {
                let blank = Socket::create_client_file(&self.folder, number).map_err(|_| error)?;
                (blank, Some(super::socket::DAMAGED))
            }
            client => (client?, None),
        };
        let mut socket = Socket::new(client, page);
        let mut queued = 0;
        for &(slot, charge) in charges.get(&number).into_iter().flatten() {
            socket
                .slot(usize::from(slot) % MAX_DESTINATIONS)
                .ok_or(io::ErrorKind::StorageFull)?
                .outstanding += charge;
            queued += charge;
        }
        if queued != socket.outstanding() {
            fault = Some("messages that it sent were in a file that was set aside");
            socket.released = socket.taken.wrapping_sub(queued);
        }
        let taken = socket.address.is_some_and(|address| self.by_address.contains_key(&address));
        if socket.page.closed_at.load(Relaxed) == 0 && !taken {
            match self.folder.descriptor_address(number).and_then(|name| socket.connect_bell(&name))
            {
                Ok(()) | Err(Errno::CONNREFUSED) => {}
                Err(Errno::NOENT) => fault = Some("the name of its descriptor is missing"),
                Err(Errno::PERM) => fault = Some("its descriptor was connected to another socket"),
                Err(errno) => return Err(errno.into()),
            }
        }
        let index = self.insert_socket(socket)?;
        self.counters.sockets_recovered += 1;
        let socket = &self.sockets[index];
        match fault.filter(|_| !socket.is_cut_off()) {
            Some(fault) => self.cut_off(index, fault),
            None if socket.is_open() => self.rouse(index),
            None => self.close_socket(index),
        }
        Ok(())
    }

    /// The last daemon may have died between any change and the signal for it.
    fn rouse(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        if socket.send_head().is_trimming() {
            socket.trim();
        }
        // Plugs went with the old doorbell.
        socket.page.unplugged.store(socket.client.plug.load(SeqCst), SeqCst);
        let was_congested = socket.page.congested.swap(0, SeqCst) != 0;
        socket.wake_readers(true);
        socket.wake_senders(true);
        socket.send_token(false);
        if was_congested && !self.is_relieved(index) {
            self.set_congested(index, true);
        }
        self.review_congestion(index);
        self.tell_cleared(index, u64::MAX);
    }
}
