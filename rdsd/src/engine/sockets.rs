//! A socket's life: made, bound, closed, lingering, gone.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollFlags};
use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::{DaemonPage, QueuePage, address};
use rds_proto::TransportKind;
use rds_proto::wire::PROBE_PORT;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::discard::Why;
use super::{Engine, Socket};
use crate::state::{Kind, StateFile};

/// Linux's floor for `SO_RCVBUF`, halved as every size here is.
const MIN_BUFFER: u32 = 1152;
/// Ports below this are left for well-known services, and for the daemon's own pings.
pub(super) const FIRST_EPHEMERAL: u16 = 1024;

/// Who is at the other end of a control connection.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its user.
    pub uid: u32,
    /// Its process, or 0 if that is in another namespace.
    pub pid: u32,
}

/// Names a socket for as long as the state folder lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketNumber(pub(super) u64);

/// What a descriptor that a client has shown was. Holding a socket's descriptor is owning it.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint(Option<(u64, u64)>);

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

/// What one user's sockets hold.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct User {
    pub(super) sockets: u32,
    /// Unacknowledged bytes, and the pages of receive rings. It can dip below zero during a drain,
    /// which credits what it discards before it charges what it took.
    pub(super) memory: i64,
}

/// Seconds on a clock that every daemon of this boot shares.
pub(super) fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

impl Engine {
    /// Makes an unbound socket.
    pub fn open_socket(&mut self, owner: Credentials) -> Result<Opened, Refusal> {
        if self.check_user(owner.uid).is_err() {
            self.reap_closed();
            self.check_user(owner.uid).inspect_err(|refusal| self.note_refusal(refusal))?;
        }
        let number = self.journal.take_number();
        self.create_socket(number, owner).map_err(|error| {
            self.remove_socket_files(number);
            self.out_of_resources("make a socket", &error)
        })
    }

    fn check_user(&self, uid: u32) -> Result<(), Refusal> {
        let (user, limit) = (self.user(uid), self.config.limits.sockets_per_user);
        if user.sockets >= limit {
            let why = format!("user {uid} has reached limits.sockets_per_user ({limit})");
            return Err(RefusalCode::Limit.because(why));
        }
        self.check_memory(uid)
    }

    fn check_memory(&self, uid: u32) -> Result<(), Refusal> {
        if self.is_over_memory(uid) {
            let limit = bytesize::ByteSize(self.config.limits.memory_per_user);
            let why = format!("user {uid} has reached limits.memory_per_user ({limit})");
            return Err(RefusalCode::Limit.because(why));
        }
        Ok(())
    }

    #[inline]
    fn user(&self, uid: u32) -> User {
        self.users.get(&uid).copied().unwrap_or_default()
    }

    #[inline]
    pub(super) fn is_over_memory(&self, uid: u32) -> bool {
        self.user(uid).memory >= self.config.limits.memory_per_user as i64
    }

    /// Moves a user's memory from `before` to `after`.
    #[inline]
    pub(super) fn account(&mut self, uid: u32, before: u64, after: u64) {
        if let Some(user) = self.users.get_mut(&uid) {
            user.memory = user.memory.wrapping_add(after.wrapping_sub(before) as i64);
        }
    }

    /// Counts and logs a request that a limit has refused.
    pub fn note_refusal(&mut self, refusal: &Refusal) {
        self.counters.limit_refusals += 1;
        if let Some(suppressed) = self.throttle.admit(self.now) {
            tracing::warn!(suppressed, "refused: {refusal}");
        }
    }

    pub(super) fn out_of_resources(&mut self, what: &str, error: &io::Error) -> Refusal {
        let refusal = RefusalCode::Resources.because(format_args!("rdsd cannot {what}: {error}"));
        self.note_refusal(&refusal);
        refusal
    }

    fn create_socket(&mut self, number: u64, owner: Credentials) -> io::Result<Opened> {
        let descriptor =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        // With the smallest buffer, one plug makes it unwritable.
        sockopt::set_socket_send_buffer_size(&descriptor, 0)?;
        let name = self.folder.descriptor_address(number)?;
        net::bind(&descriptor, &name)?;
        let (cookie, inode) =
            (sockopt::socket_cookie(&descriptor)?, rustix::fs::fstat(&descriptor)?.st_ino);
        let mut comm = std::fs::read(format!("/proc/{}/comm", owner.pid)).unwrap_or_default();
        comm.pop();
        comm.resize(16, 0);

        let fill = |page: &DaemonPage| {
            page.send_buffer.store(self.config.socket.send_buffer.into(), Relaxed);
            page.receive_buffer.store(self.config.socket.receive_buffer.into(), Relaxed);
            page.cookie.store(cookie, Relaxed);
            page.inode.store(inode, Relaxed);
            page.uid.store(owner.uid, Relaxed);
            page.pid.store(owner.pid, Relaxed);
            for (word, bytes) in page.comm.iter().zip(comm.as_chunks().0) {
                word.store(u64::from_ne_bytes(*bytes), Relaxed);
            }
        };
        let client = Socket::create_client_file(&self.folder, number)?;
        let (id, idle) = (Kind::Daemon.of(number), StateFile::<DaemonPage>::IDLE);
        let page = StateFile::create(&self.folder, id, DaemonPage::IDLE_LEN, &idle, fill)?;
        let mut socket = Socket::new(client, page);
        socket.connect_bell(&name)?;
        let files = self.folder.open_for_client(number)?;
        self.insert_socket(socket)?;
        self.counters.sockets_opened += 1;
        Ok(Opened { number: SocketNumber(number), descriptor, files })
    }

    pub(super) fn insert_socket(&mut self, socket: Socket) -> io::Result<usize> {
        let index = self.sockets.vacant_key();
        if let Some(bell) = &socket.bell {
            let interest =
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, socket.number);
            self.epoll.add(bell, interest)?;
            self.by_cookie.insert(socket.cookie, index);
            self.by_address.extend(socket.address.map(|address| (address, index)));
        }
        self.users.entry(socket.uid).or_default().sockets += 1;
        self.account(socket.uid, 0, socket.outstanding() + socket.receive_memory());
        self.by_number.insert(socket.number, index);
        self.sockets.insert(socket);
        self.watch(index);
        Ok(index)
    }

    /// The socket that a descriptor belongs to.
    pub fn identify(&self, shown: Fingerprint) -> Result<SocketNumber, Refusal> {
        let (cookie, inode) = shown.0.ok_or_else(unknown)?;
        // Older kernels count cookies in each network namespace separately.
        let socket = self.by_cookie.get(&cookie).map(|&index| &self.sockets[index]);
        let socket = socket.filter(|socket| socket.page.inode.load(Relaxed) == inode);
        Ok(SocketNumber(socket.ok_or_else(unknown)?.number))
    }

    pub(super) fn open_index(&self, number: SocketNumber) -> Result<usize, Refusal> {
        let index = self.by_number.get(&number.0).copied();
        index.filter(|&index| self.sockets[index].is_open()).ok_or_else(unknown)
    }

    /// The files that a socket's application maps.
    pub fn socket_files(&mut self, number: SocketNumber) -> Result<[OwnedFd; 3], Refusal> {
        let files = self.folder.open_for_client(number.0);
        files.map_err(|error| self.out_of_resources("open a socket's files", &error))
    }

    /// Binds, and returns the address with its port.
    pub fn bind(
        &mut self,
        number: SocketNumber,
        wanted: SocketAddr,
        transport: Option<TransportKind>,
    ) -> Result<SocketAddr, Refusal> {
        let index = self.open_index(number)?;
        let ip = wanted.ip().to_canonical();
        if let Some(bound) = self.sockets[index].address {
            return Err(RefusalCode::Invalid
                .because(format_args!("the socket is bound to {bound} already")));
        }
        if !address::is_unicast(ip) {
            return Err(RefusalCode::Invalid
                .because(format_args!("RDS binds to one local address, and {ip} is none")));
        }
        let serving = self.serving(ip).ok_or_else(|| self.not_served(ip))?;
        if let Some(asked) = transport.filter(|&asked| !satisfies(serving, asked)) {
            let why = format!("rdsd serves {ip} over {serving}, not {asked}");
            return Err(RefusalCode::AddressNotServed.because(why));
        }
        let address = SocketAddr::new(ip, self.choose_port(ip, wanted.port())?);
        let socket = &mut self.sockets[index];
        socket.page.set_transport(serving);
        socket.page.bound.set(Some(address));
        socket.address = Some(address);
        self.by_address.insert(address, index);
        Ok(address)
    }

    fn choose_port(&mut self, ip: IpAddr, wanted: u16) -> Result<u16, Refusal> {
        if wanted == PROBE_PORT {
            return Err(RefusalCode::Invalid.because("port 1 is reserved for probes"));
        }
        if wanted == 0 {
            let start = fastrand::u16(FIRST_EPHEMERAL..);
            let mut ports = (start..=u16::MAX).chain(FIRST_EPHEMERAL..start);
            let free = ports.find(|&port| !self.by_address.contains_key(&(ip, port).into()));
            return free.ok_or_else(|| {
                RefusalCode::AddressInUse.because(format_args!("{ip} has no free port"))
            });
        }
        let address = SocketAddr::new(ip, wanted);
        match self.by_address.get(&address).copied() {
            Some(holder) if !self.close_if_gone(holder) => {
                let pid = self.sockets[holder].page.pid.load(Relaxed);
                Err(RefusalCode::AddressInUse
                    .because(format_args!("{address} is in use by process {pid}")))
            }
            _ => Ok(wanted),
        }
    }

    /// Sizes the buffers, within the limits.
    pub fn set_buffers(
        &mut self,
        number: SocketNumber,
        send: Option<u32>,
        receive: Option<u32>,
    ) -> Result<(), Refusal> {
        let index = self.open_index(number)?;
        let (socket, most) = (&self.sockets[index], self.config.limits.max_buffer);
        let clamp = |size: u32| u64::from(size.min(most).max(MIN_BUFFER));
        let changes = [
            (&socket.page.send_buffer, send.map(clamp)),
            (&socket.page.receive_buffer, receive.map(clamp)),
        ];
        if changes.iter().any(|(word, size)| size.is_some_and(|size| size > word.load(Relaxed)))
            && let Err(refusal) = self.check_memory(socket.uid)
        {
            self.note_refusal(&refusal);
            return Err(refusal);
        }
        for (word, size) in changes {
            size.inspect(|&size| word.store(size, SeqCst));
        }
        self.review_congestion(index);
        self.wake_senders(index);
        Ok(())
    }

    /// Closes the socket if its application holds no descriptor any more. Returns whether it did.
    pub(super) fn close_if_gone(&mut self, index: usize) -> bool {
        let socket = &self.sockets[index];
        let Some(bell) = &socket.bell else { return false };
        let found = self
            .folder
            .descriptor_address(socket.number)
            .and_then(|name| net::connect(bell, &name));
        let gone = found == Err(Errno::CONNREFUSED);
        if gone {
            self.close_socket(index);
        }
        gone
    }

    pub(super) fn reap_closed(&mut self) {
        for index in 0..self.sockets.capacity() {
            if self.sockets.contains(index) {
                self.close_if_gone(index);
            }
        }
    }

    /// Gives up on a client that has damaged its shared memory. What it sent before still goes.
    pub(super) fn cut_off(&mut self, index: usize, why: &str) {
        let socket = &self.sockets[index];
        if socket.is_cut_off() {
            return;
        }
        self.counters.sockets_cut_off += 1;
        if let Some(suppressed) = self.throttle.admit(self.now) {
            let (bound, pid) =
                (socket.address.map(tracing::field::display), socket.page.pid.load(Relaxed));
            tracing::warn!(bound, pid, uid = socket.uid, suppressed, "cut a socket off: {why}");
        }
        socket.abort();
        self.close_socket(index);
    }

    /// Frees the port and the receive ring. What the socket has sent lingers.
    pub(super) fn close_socket(&mut self, index: usize) {
        self.commit();
        self.evict_landing(index);
        // Nothing may mark the port again: it is about to be somebody else's.
        self.sockets[index].awaited = false;
        self.set_congested(index, false);
        let socket = &mut self.sockets[index];
        if socket.bell.take().is_some() {
            self.by_cookie.remove(&socket.cookie);
            socket.address.and_then(|address| self.by_address.remove(&address));
        }
        if socket.page.closed_at.load(Relaxed) == 0 {
            self.counters.recv_drop_unread += socket.unread().count() as u64;
            socket.page.closed_at.store(uptime().as_nanos() as u64 + 1, SeqCst);
        }
        let (uid, held) = (socket.uid, socket.receive_memory());
        // A client that was cut off may still be reading, and must not lose the pages under it.
        if !socket.is_cut_off() {
            socket.trim_receive_ring();
        }
        let left = socket.receive_memory();
        self.folder.remove(Kind::Descriptor.of(socket.number));
        self.account(uid, held, left);
        self.sweep.lingering.add(index);
        // A drain that stops at its budget or for want of room carries on like any other.
        self.watch(index);
        self.drain(index, None);
        self.resume_paused();
        self.finish_lingering(index);
    }

    /// Removes a closed socket once its messages are acknowledged, or its time is up.
    pub(super) fn finish_lingering(&mut self, index: usize) {
        let Some(socket) = self.sockets.get(index).filter(|socket| !socket.is_open()) else {
            return;
        };
        if socket.outstanding() != 0 || socket.has_unsent() {
            let since = Duration::from_nanos(socket.page.closed_at.load(Relaxed));
            if uptime().abs_diff(since) < self.config.socket.linger {
                return;
            }
            let (bound, before) = (socket.address, self.counters.send_drop_linger);
            self.discard_sent(index, None, Why::Linger);
            let messages = self.counters.send_drop_linger - before;
            if let Some(suppressed) = self.throttle.admit(self.now) {
                let bound = bound.map(tracing::field::display);
                tracing::warn!(
                    bound,
                    messages,
                    suppressed,
                    "socket.linger ran out: discarded the messages of a closed socket"
                );
            }
        }
        self.commit();
        let Some(socket) = self.sockets.try_remove(index) else { return };
        self.by_number.remove(&socket.number);
        self.account(socket.uid, socket.outstanding() + socket.receive_memory(), 0);
        if let Some(user) = self.users.get_mut(&socket.uid) {
            user.sockets -= 1;
        }
        self.users.retain(|_, user| user.sockets > 0);
        let Self { watched, rung, deferred_tokens, stalled, congestion_waiters, sweep, .. } = self;
        for list in
            [watched, rung, deferred_tokens, stalled, congestion_waiters, &mut sweep.lingering]
        {
            list.remove(index);
        }
        self.remove_socket_files(socket.number);
    }

    /// The daemon's file goes first: without it, the others are only litter.
    pub(super) fn remove_socket_files(&self, number: u64) {
        for kind in [Kind::Daemon, Kind::Client, Kind::Descriptor] {
            self.folder.remove(kind.of(number));
        }
    }
}

fn unknown() -> Refusal {
    RefusalCode::UnknownSocket.because("that is not an open socket of this rdsd")
}

/// Linux has one transport for all RDMA, and runs any of them over loopback.
fn satisfies(serving: TransportKind, asked: TransportKind) -> bool {
    serving == asked
        || asked == TransportKind::Loop
        || (serving.is_rdma() && asked.is_rdma())
        || (serving == TransportKind::Loop && asked == TransportKind::Tcp)
}
