//! Making a socket's descriptor and files, and taking over those of an earlier daemon.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rds_ipc::shm::service::RegionTable;
use rds_ipc::shm::{ClientPage, DaemonPage, Head, MAX_DESTINATIONS, QueuePage, Ring, address};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::in_flight::InFlight;
use super::polled::NAMESPACE;
use super::send::Charge;
use super::socket::{DAMAGED, Fault, Socket};
use crate::config;
use crate::state::{Advance, Folder, Kind, StateFile, damaged, is_damage};

const FEATURES: u64 = DaemonPage::EXPIRY
    | DaemonPage::PEER_NOTICES
    | DaemonPage::COMPLETIONS
    | DaemonPage::OPERATIONS
    | DaemonPage::BIASED_LOCKS
    | DaemonPage::PINS
    | DaemonPage::MAILBOX;

/// Who is at the other end of a control connection.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its user.
    pub uid: u32,
    /// Its process, or 0 if that is in another namespace.
    pub pid: u32,
}

impl Credentials {
    /// The name of its process, or nothing if the daemon cannot see that.
    pub(crate) fn command(self) -> Vec<u8> {
        let mut line = std::fs::read(format!("/proc/{}/comm", self.pid)).unwrap_or_default();
        line.pop();
        line
    }
}

/// Names a socket for as long as the state folder lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketNumber(pub(crate) u64);

/// What a descriptor that a client has shown was. Holding a socket's descriptor is owning it.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint(pub(super) Option<(u64, u64)>);

impl Fingerprint {
    /// The cookie and inode, if it is a Unix socket.
    pub fn of(descriptor: BorrowedFd<'_>) -> Self {
        let is_unix = sockopt::socket_domain(descriptor) == Ok(AddressFamily::UNIX);
        let cookie = sockopt::socket_cookie(descriptor).ok().filter(|_| is_unix);
        Self(cookie.and_then(|cookie| Some((cookie, rustix::fs::fstat(descriptor).ok()?.st_ino))))
    }
}

/// What the application of a new socket gets.
#[derive(Debug)]
pub struct Opened {
    /// The socket.
    pub number: SocketNumber,
    /// Its one descriptor.
    pub descriptor: OwnedFd,
    /// The files to map.
    pub files: [OwnedFd; 3],
}

impl Socket {
    /// Makes an unbound socket, or the service socket that `serves` the one with that number.
    /// After an error, call [`remove_files`].
    pub(crate) fn create(
        folder: &Folder,
        number: u64,
        owner: Credentials,
        groups: &[u32],
        defaults: &config::Socket,
        serves: Option<u64>,
    ) -> io::Result<(Self, Opened)> {
        let descriptor =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        // With the smallest buffer, one write blocker makes it unwritable.
        sockopt::set_socket_send_buffer_size(&descriptor, 0)?;
        net::bind(&descriptor, &folder.descriptor_address(number)?)?;
        let (cookie, inode) =
            (sockopt::socket_cookie(&descriptor)?, rustix::fs::fstat(&descriptor)?.st_ino);
        let mut comm = owner.command();
        comm.resize(16, 0);

        let fill = |page: &DaemonPage| {
            page.send_buffer.store(defaults.send_buffer.into(), Relaxed);
            page.receive_buffer.store(defaults.receive_buffer.into(), Relaxed);
            page.features.store(FEATURES, Relaxed);
            page.cookie.store(cookie, Relaxed);
            page.inode.store(inode, Relaxed);
            page.namespace.store(*NAMESPACE, Relaxed);
            page.uid.store(owner.uid, Relaxed);
            page.pid.store(owner.pid, Relaxed);
            page.set_groups(groups);
            page.serves.store(serves.unwrap_or(0), Relaxed);
            page.tag.store(serves.map_or(0, |_| (number as u32).into()), Relaxed);
            for (word, bytes) in page.comm.iter().zip(comm.as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
        };
        let client = create_client_file(folder, number)?;
        let (id, mut reserved) = (Kind::Daemon.of(number), StateFile::<DaemonPage>::IDLE.to_vec());
        reserved.extend(DaemonPage::extra_room_for_groups(groups.len()));
        if serves.is_some() {
            client.reserve(RegionTable::RANGE).then_some(()).ok_or(io::ErrorKind::StorageFull)?;
            reserved.push(InFlight::RANGE);
        }
        let page = StateFile::create(folder, id, DaemonPage::IDLE_LEN, &reserved, fill)?;
        let mut socket = Self::new(client, page);
        socket.connect_bell(folder)?;
        let files = folder.open_for_client(number)?;
        Ok((socket, Opened { number: SocketNumber(number), descriptor, files }))
    }

    /// Takes over a socket, which is not open until [`Self::reconnect`]. `charges` has that of
    /// each of its segments in logs and backlogs. A fault means that it must be cut off.
    pub(crate) fn recover(
        folder: &Folder,
        number: u64,
        charges: &[Charge],
    ) -> io::Result<(Self, Option<Fault>)> {
        let page = open_daemon_file(folder, number)?;
        page.features.store(FEATURES, Relaxed);
        // The client can damage its own file at will, which must cost nobody else anything.
        let (client, mut fault) = match open_client_file(folder, number) {
            Err(error) if is_damage(&error) => {
                (create_client_file(folder, number).map_err(|_| error)?, Some(DAMAGED))
            }
            client => (client?, None),
        };
        let mut socket = Self::new(client, page);
        for &Charge { slot, bytes, advance } in charges {
            let slot = socket.send.open_slot(&socket.page, slot % MAX_DESTINATIONS as u16);
            slot.ok_or(io::ErrorKind::StorageFull)?.outstanding +=
                if advance == Advance::None { bytes } else { 0 };
        }
        if !socket.send.reconcile(charges) {
            fault = Some("messages that it sent were in a file that was set aside");
        }
        Ok((socket, fault))
    }

    /// Opens a socket that was taken over, if its application is still there.
    pub(crate) fn reconnect(&mut self, folder: &Folder) -> io::Result<Option<Fault>> {
        match self.connect_bell(folder) {
            Ok(()) | Err(Errno::CONNREFUSED) => Ok(None),
            Err(Errno::NOENT) => Ok(Some("the name of its descriptor is missing")),
            Err(Errno::PERM) => Ok(Some("its descriptor was connected to another socket")),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// The daemon's file goes first: without it, the next daemon deletes the others.
pub(crate) fn remove_files(folder: &Folder, number: u64) {
    for kind in [Kind::Daemon, Kind::Client, Kind::Descriptor] {
        folder.remove(kind.of(number));
    }
}

/// For a socket whose files are about to be set aside: if they are of this layout, makes the
/// application's calls fail rather than wait for ever.
pub(crate) fn abort_application(folder: &Folder, number: u64) {
    if let Ok(page) = StateFile::open(folder, Kind::Daemon.of(number), DaemonPage::IDLE_LEN)
        && let Ok(client) = open_client_file(folder, number)
    {
        let mut socket = Socket::new(client, page);
        let _ = socket.connect_bell(folder);
        socket.abort();
    }
}

/// A client file is sparse and has its full length, so that the client can grow its own ring.
fn create_client_file(folder: &Folder, number: u64) -> io::Result<StateFile<ClientPage>> {
    let idle = StateFile::<ClientPage>::IDLE;
    StateFile::create(folder, Kind::Client.of(number), ClientPage::FILE_LEN, &idle, |_| ())
}

fn open_client_file(folder: &Folder, number: u64) -> io::Result<StateFile<ClientPage>> {
    StateFile::open(folder, Kind::Client.of(number), ClientPage::FILE_LEN)
}

fn open_daemon_file(folder: &Folder, number: u64) -> io::Result<StateFile<DaemonPage>> {
    let page =
        StateFile::<DaemonPage>::open(folder, Kind::Daemon.of(number), DaemonPage::IDLE_LEN)?;
    let held = Some(&page.held_head).filter(|_| page.held_delivered.load(Relaxed) != 0);
    let order_of = |head: &AtomicU64| Head(head.load(Relaxed)).order();
    let order = order_of(&page.receive_head).max(held.map_or(0, order_of));
    let sized = |size: &AtomicU64| (1..=1 << 30).contains(&size.load(Relaxed));
    if order > DaemonPage::MAX_ORDER
        || page.size() < DaemonPage::RING_OFFSET + Ring::span(order).end
    {
        Err(damaged("it is shorter than its queue"))
    } else if !(sized(&page.send_buffer) && sized(&page.receive_buffer)) {
        Err(damaged("its buffer sizes make no sense"))
    } else if page.bound.get().is_some_and(|at| !address::is_unicast(at.ip()) || at.port() < 2) {
        Err(damaged("its address makes no sense"))
    } else {
        Ok(page)
    }
}
