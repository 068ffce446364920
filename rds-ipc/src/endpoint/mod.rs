//! The application's half of one socket.

#[cfg(feature = "tokio")]
mod asynchronous;
mod batch;
mod destinations;
mod fast_path;
mod features;
mod in_place;
mod item;
mod program;
mod proxy;
mod push;
pub mod rdma;
mod receive;
mod requests;
mod send;
mod status;
mod statuses;
mod wait;
mod zero_copy;

use std::ffi::OsStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicPtr;

#[cfg(feature = "tokio")]
pub use asynchronous::{AsyncEndpoint, watch};
pub use features::OptionError;
pub use item::{Item, Message, Received};
pub use proxy::{Blocked, Proxy};
use rds_proto::TransportKind;
pub use receive::RecvError;
use requests::call_with_retries;
use rustix::net::{AddressFamily, SocketAddrUnix};
pub use send::SendError;
use status::StatusView;
pub use wait::{Blocking, FutexWait, MonotonicClock, Sleep};
use wait::{Sleeper, host_clock};

use crate::control::{Channel, ControlError, Reply, Request};
use crate::shm::atomic::AtomicU64;
use crate::shm::atomic::Ordering::{Relaxed, SeqCst};
use crate::shm::{
    Access, ClientPage, CongestionTable, DaemonPage, LAYOUT, Mapping, ReadOnly, ReadOnlyMapping,
};
use crate::{Spinner, path};

/// One socket's shared memory, mapped into this process.
///
/// It does not own the socket's descriptor, which an application may duplicate and close as it
/// likes; the calls that need one take it as `fd`. Everything that must follow the socket across
/// `fork` and `exec` is in the shared memory. Sending and receiving messages never allocate.
#[derive(Debug)]
pub struct Endpoint {
    client: Mapping<ClientPage>,
    daemon: ReadOnlyMapping<DaemonPage>,
    table: ReadOnlyMapping<CongestionTable>,
    status: StatusView,
    /// The daemon's socket. `None` inside the daemon, which cannot wait for itself.
    control: Option<PathBuf>,
    send_spinner: Spinner,
    receive_spinner: Spinner,
    sleeper: Sleeper,
    clock: MonotonicClock,
    /// The doorbell of a daemon whose token was written off and may yet come, or zero.
    written_off: AtomicU64,
    /// Whether a receive that empties the queue waits for a token that is on its way, so that the
    /// descriptor does not turn readable afterwards.
    waits_for_tokens: bool,
    /// The monotonic clock's nanoseconds since which a token has been on its way, or zero.
    /// Guarded by the receive lock.
    token_awaited_since: AtomicU64,
    /// The monotonic clock's nanoseconds before which a send that may not wait asks the daemon
    /// nothing, because a question went unanswered.
    ask_again_at: AtomicU64,
    services: rdma::Services,
    /// About where the next message will go in the send ring. It is only for prefetching.
    next_record: AtomicPtr<u8>,
}

impl Endpoint {
    /// Makes a socket. Its descriptor is blocking and close-on-exec.
    pub fn open(mut channel: Channel) -> Result<(Self, OwnedFd), ControlError> {
        channel.call(&Request::Open { layout: LAYOUT }, None)?;
        let Ok([fd, files @ ..]) = <[OwnedFd; 4]>::try_from(channel.take_descriptors()) else {
            return Err(ControlError::Protocol("the socket's descriptors are missing".into()));
        };
        let endpoint = Self::from_new_files(&files, Some(channel.path().into()))?;
        program::record_name(&endpoint.client);
        Ok((endpoint, fd))
    }

    /// Maps the client, daemon and congestion files of a socket that nobody has used yet.
    pub fn from_new_files(files: &[OwnedFd; 3], control: Option<PathBuf>) -> io::Result<Self> {
        let endpoint = Self::from_files(files, control)?;
        for lock in [&endpoint.client.send_lock, &endpoint.client.receive_lock] {
            lock.init();
            if endpoint.control.is_some() && endpoint.supports(DaemonPage::BIASED_LOCKS) {
                lock.allow_bias();
            }
        }
        Ok(endpoint)
    }

    fn from_files(files: &[OwnedFd; 3], control: Option<PathBuf>) -> io::Result<Self> {
        let [client, daemon, table] = files;
        let client = Mapping::<ClientPage>::new(client.as_fd(), Access::Write)?;
        client.preamble().check::<ClientPage>().map_err(io::Error::other)?;
        Ok(Self {
            client,
            daemon: ReadOnlyMapping::new(daemon.as_fd())?,
            table: ReadOnlyMapping::new(table.as_fd())?,
            status: StatusView::new(daemon.as_fd())?,
            control,
            send_spinner: Spinner::default(),
            receive_spinner: Spinner::default(),
            sleeper: Sleeper::default(),
            clock: host_clock,
            written_off: 0.into(),
            waits_for_tokens: true,
            token_awaited_since: 0.into(),
            ask_again_at: 0.into(),
            services: rdma::Services::default(),
            next_record: AtomicPtr::default(),
        })
    }

    /// Replaces the futex call of a blocked send or receive. Those ask for their descriptor again
    /// after each sleep, in case another thread has closed the first.
    pub fn set_futex_wait(&mut self, wait: FutexWait) {
        self.sleeper = Sleeper::Futex(wait);
    }

    /// Replaces the clock from which the deadlines of messages are counted. It must be the daemon's.
    pub fn set_clock(&mut self, clock: MonotonicClock) {
        self.clock = clock;
    }

    /// As [`Endpoint::set_futex_wait`], for a function that could store to the futex. It gets a
    /// copy of that word, which nobody wakes, and a timeout of at most a millisecond.
    #[deprecated(note = "use `set_futex_wait`, with which the daemon wakes the sleeper")]
    pub fn sleep_with(&mut self, sleep: Sleep) {
        self.sleeper = Sleeper::Polling(sleep);
    }

    /// The name that `fd` is bound to, if it looks like a socket of some rdsd. One system call.
    pub fn recognise(fd: BorrowedFd<'_>) -> Option<PathBuf> {
        let name = rustix::net::getsockname(fd).ok()?;
        if name.address_family() != AddressFamily::UNIX {
            return None;
        }
        let name = SocketAddrUnix::try_from(name).ok()?;
        let bytes = name.path_bytes()?;
        let stem = bytes.strip_suffix(path::DESCRIPTOR_SUFFIX.as_bytes())?;
        let id = stem.rsplit(|&byte| byte == b'/').next()?;
        (!id.is_empty() && id.iter().all(u8::is_ascii_digit))
            .then(|| OsStr::from_bytes(bytes).into())
    }

    /// Maps the socket behind a descriptor that came through `exec` or from another process.
    pub fn adopt(fd: BorrowedFd<'_>) -> Result<Self, ControlError> {
        let named = Self::recognise(fd).and_then(|name| path::socket_of_descriptor(&name));
        let named = named.filter(|socket| path::state_folder(socket).exists());
        let connect = || named.as_deref().map_or_else(Channel::find, Channel::connect);
        let (_, mut channel) = call_with_retries(connect, &Request::Attach { layout: LAYOUT }, fd)?;
        let Ok(files) = channel.take_descriptors().try_into() else {
            return Err(ControlError::Protocol("the socket's files are missing".into()));
        };
        Ok(Self::from_files(&files, Some(channel.path().into()))?)
    }

    /// The socket of the daemon that serves it.
    pub fn daemon_socket(&self) -> Option<&Path> {
        self.control.as_deref()
    }

    /// Binds, and returns the address with its port filled in.
    pub fn bind(
        &self,
        fd: BorrowedFd<'_>,
        address: SocketAddr,
        transport: Option<TransportKind>,
    ) -> Result<SocketAddr, ControlError> {
        let was_unbound = self.local_addr().is_none();
        let reply = self.call(fd, &Request::Bind { address, transport });
        // A daemon that died after binding leaves the repeated request to be refused.
        let bound = self.local_addr().filter(|bound| {
            let port_fits = address.port() == 0 || address.port() == bound.port();
            was_unbound && bound.ip() == address.ip().to_canonical() && port_fits
        });
        match (reply, bound) {
            (_, Some(address)) | (Ok(Reply::Bound { address }), _) => Ok(address),
            (Ok(other), None) => Err(ControlError::unexpected(&other)),
            (Err(error), None) => Err(error),
        }
    }

    /// The bound address.
    #[inline]
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.daemon.bound().get()
    }

    /// The default destination.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        let _guard = self.lock_sender();
        self.client.peer.get()
    }

    /// Sets the default destination. It does not filter what arrives.
    pub fn set_peer_addr(&self, peer: Option<SocketAddr>) {
        let _guard = self.lock_sender();
        self.client.peer.set(peer);
    }

    /// The application's page, for its timeouts, lane and other options.
    pub fn options(&self) -> &ClientPage {
        &self.client
    }

    /// The daemon's page, for the buffer sizes and the transport.
    #[inline]
    pub fn daemon_page(&self) -> &ReadOnly<DaemonPage> {
        &self.daemon
    }

    /// The same page, in a type that allows stores. Loads follow the daemon. A store goes to a
    /// private copy, which stops following it until the next call of this function.
    #[deprecated(note = "use `daemon_page`, which is read-only and makes no system call")]
    pub fn status(&self) -> &DaemonPage {
        self.status.page()
    }

    /// Whether a message has ever been accepted, after which the lane is fixed.
    pub fn has_sent(&self) -> bool {
        self.client.sent.load(Relaxed) != 0
    }

    /// Call just before closing a descriptor, so that the daemon need not find out by itself.
    pub fn announce_close(&self, fd: BorrowedFd<'_>) {
        self.client.attention.fetch_or(ClientPage::CLOSING, SeqCst);
        self.notify(fd);
    }

    #[inline]
    fn is_cut_off(&self) -> bool {
        self.daemon.cut_off().load(Relaxed) != 0
    }
}
