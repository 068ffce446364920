//! The files that a client may only read, behind types that offer only loads.
//!
//! The pages consist of atomics, and a plain reference to an atomic allows stores, which fault in a
//! read-only mapping. So no such reference leaves this module.

#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr;

use rds_proto::TransportKind;
use rustix::thread::futex;

use super::address::SharedAddr;
use super::atomic::{AtomicU32, AtomicU64, Ordering};
use super::mailbox::{AnswerSlot, Explanation};
use super::signal::{Doorbell, Progress, Settling, Tokens};
use super::{
    ClientPage, CongestionTable, Corrupt, DaemonPage, Head, MAX_DESTINATIONS, Mapping, Page,
    QueueFile, QueuePage, ReadCursor, Record, routes,
};

/// Shared memory that this process may load from, and not store to.
///
/// ```
/// # use std::sync::atomic::Ordering::Relaxed;
/// fn send_buffer(endpoint: &rds_ipc::Endpoint) -> u64 {
///     endpoint.daemon_page().send_buffer().load(Relaxed)
/// }
/// ```
///
/// ```compile_fail,E0599
/// # use std::sync::atomic::Ordering::Relaxed;
/// fn enlarge(endpoint: &rds_ipc::Endpoint) {
///     endpoint.daemon_page().send_buffer().store(1 << 30, Relaxed)
/// }
/// ```
///
/// ```compile_fail,E0308
/// fn unwrap(endpoint: &rds_ipc::Endpoint) -> &rds_ipc::shm::DaemonPage {
///     endpoint.daemon_page()
/// }
/// ```
#[derive(Debug)]
#[repr(transparent)]
pub struct ReadOnly<T>(T);

impl<T> ReadOnly<T> {
    #[inline(always)]
    fn of(value: &T) -> &Self {
        // SAFETY: `Self` is a transparent wrapper of `T`.
        unsafe { &*ptr::from_ref(value).cast() }
    }
}

impl ReadOnly<AtomicU32> {
    /// As [`AtomicU32::load`].
    #[inline(always)]
    pub fn load(&self, order: Ordering) -> u32 {
        self.0.load(order)
    }

    /// Its address, for system calls that only read it.
    #[inline]
    pub fn as_ptr(&self) -> *const u32 {
        self.0.as_ptr()
    }

    /// Sleeps on it as a shared futex, unless it differs from `seen`.
    pub fn wait(&self, seen: u32, timeout: Option<&futex::Timespec>) -> rustix::io::Result<()> {
        futex::wait(&self.0, futex::Flags::empty(), seen, timeout)
    }

    /// Wakes whoever sleeps on it, although it has not changed.
    pub(crate) fn wake(&self) {
        let _ = futex::wake(&self.0, futex::Flags::empty(), i32::MAX as u32);
    }
}

impl ReadOnly<AtomicU64> {
    /// As [`AtomicU64::load`].
    #[inline(always)]
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }
}

impl ReadOnly<SharedAddr> {
    /// As [`SharedAddr::get`].
    #[inline]
    pub fn get(&self) -> Option<SocketAddr> {
        self.0.get()
    }
}

impl ReadOnly<AnswerSlot> {
    /// The futex to sleep on.
    pub(crate) fn count(&self) -> &ReadOnly<AtomicU32> {
        ReadOnly::of(&self.0.count)
    }

    pub(crate) fn read<T>(&self, ticket: u64, read: impl FnOnce(u32) -> T) -> Option<T> {
        self.0.read(ticket, read)
    }
}

impl<T, const N: usize> ReadOnly<[T; N]> {
    /// An element, unless `index` is out of range.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&ReadOnly<T>> {
        self.0.get(index).map(ReadOnly::of)
    }
}

/// Gives a read-only page a method for each of these fields.
macro_rules! fields {
    ($page:ident { $($field:ident: $kind:ty,)* }) => {
        impl ReadOnly<$page> {$(
            #[doc = concat!("See [`", stringify!($page), "::", stringify!($field), "`].")]
            #[inline(always)]
            pub fn $field(&self) -> &ReadOnly<$kind> {
                ReadOnly::of(&self.0.$field)
            }
        )*}
    };
}

fields!(DaemonPage {
    bound: SharedAddr,
    send_buffer: AtomicU64,
    receive_buffer: AtomicU64,
    doorbell: AtomicU64,
    cut_off: AtomicU64,
    closed_at: AtomicU64,
    cookie: AtomicU64,
    inode: AtomicU64,
    uid: AtomicU32,
    pid: AtomicU32,
    comm: [AtomicU64; 2],
    parked: AtomicU32,
    tokens_sent: AtomicU32,
    unplugged: AtomicU32,
    congested: AtomicU32,
    send_tail: AtomicU64,
    taken: AtomicU64,
    released: AtomicU64,
    send_progress: AtomicU32,
    receive_head: AtomicU64,
    delivered: AtomicU64,
    receive_progress: AtomicU32,
    features: AtomicU64,
    unconfirmed: AtomicU64,
    tag: AtomicU64,
    revoked: AtomicU64,
    exposed_key: AtomicU64,
    answer: AnswerSlot,
    released_by_slot: [AtomicU64; MAX_DESTINATIONS],
    explanation: Explanation,
});

fields!(CongestionTable {
    clearings: AtomicU64,
    spin: AtomicU64,
    used: AtomicU32,
    vet_routes: AtomicU32,
});

/// Gives a read-only page these methods of the page, each of which must only load.
macro_rules! methods {
    ($page:ident { $(fn $method:ident($($argument:ident: $kind:ty),*) -> $result:ty;)* }) => {
        impl ReadOnly<$page> {$(
            #[doc = concat!("As [`", stringify!($page), "::", stringify!($method), "`].")]
            #[inline(always)]
            pub fn $method(&self, $($argument: $kind),*) -> $result {
                self.0.$method($($argument),*)
            }
        )*}
    };
}

methods!(DaemonPage {
    fn transport() -> Option<TransportKind>;
    fn unread(read: ReadCursor) -> (u64, u64);
    fn space_limit() -> u64;
    fn is_overfull(read: ReadCursor) -> bool;
    fn is_relieved(read: ReadCursor) -> bool;
    fn has_room(client: &ClientPage, slot: usize) -> bool;
    fn room(client: &ClientPage, slot: usize) -> u64;
    fn outstanding(client: &ClientPage) -> u64;
    fn outstanding_to(client: &ClientPage, slot: usize) -> u64;
});

methods!(CongestionTable {
    fn is_congested(address: u128, port: u16) -> bool;
});

impl ReadOnly<CongestionTable> {
    /// Whether the daemon would send from `local` to `remote`. `None` unless its routes are published.
    pub(crate) fn reaches(&self, local: IpAddr, remote: IpAddr) -> Option<bool> {
        routes::reaches(&self.0, local, remote)
    }

    /// Whether the daemon has said that few connections are left.
    pub(crate) fn is_near_connection_limit(&self) -> bool {
        routes::is_near_connection_limit(&self.0)
    }
}

/// A file that is mapped for reading. It shows what the file's writer stores.
///
/// ```
/// use rds_ipc::shm::{DaemonPage, Head, ReadOnlyMapping};
///
/// fn first_size(file: &ReadOnlyMapping<DaemonPage>, head: Head) -> Option<usize> {
///     Some(file.peek(head, 0).ok()??.size())
/// }
/// ```
///
/// It has none of the ways in which a [`Mapping`] can be written:
///
/// ```compile_fail,E0599
/// # use rds_ipc::shm::{DaemonPage, QueueFile, ReadOnlyMapping};
/// fn produce(file: &ReadOnlyMapping<DaemonPage>) {
///     file.ring();
/// }
/// ```
///
/// ```compile_fail,E0599
/// # use rds_ipc::shm::{DaemonPage, ReadOnlyMapping};
/// fn store(file: &ReadOnlyMapping<DaemonPage>) {
///     file.word(0);
/// }
/// ```
///
/// ```compile_fail,E0599
/// # use rds_ipc::shm::{DaemonPage, ReadOnlyMapping};
/// fn seal(file: &ReadOnlyMapping<DaemonPage>) {
///     file.preamble();
/// }
/// ```
///
/// ```compile_fail,E0599
/// # use rds_ipc::shm::{DaemonPage, ReadOnlyMapping};
/// fn erase(file: &ReadOnlyMapping<DaemonPage>) {
///     file.discard_from(0);
/// }
/// ```
#[derive(Debug)]
pub struct ReadOnlyMapping<P: Page>(Mapping<P>);

impl<P: Page> ReadOnlyMapping<P> {
    /// Maps a file, which must be a `P` of this layout. The descriptor is not kept.
    pub fn new(file: BorrowedFd<'_>) -> io::Result<Self> {
        let mapping = Mapping::<P>::write_protected(file)?;
        mapping.preamble().check::<P>().map_err(io::Error::other)?;
        Ok(Self(mapping))
    }

    /// Where some bytes of the mapping are in the file.
    pub(crate) fn position_of(&self, bytes: &[u8]) -> usize {
        bytes.as_ptr().addr() - self.0.span().start
    }

    /// As [`Mapping::populate_to_read`], for something inside the page.
    pub(crate) fn populate<T>(&self, field: &ReadOnly<T>) -> bool {
        self.0.populate_to_read(self.0.range_of(field))
    }
}

impl<P: QueuePage> ReadOnlyMapping<P> {
    /// As [`Ring::peek`](super::Ring::peek), on the file's ring.
    #[inline(always)]
    pub fn peek(&self, head: Head, tail: u32) -> Result<Option<Record<'_>>, Corrupt> {
        self.0.ring().peek(head, tail)
    }
}

impl<P: Page> Deref for ReadOnlyMapping<P> {
    type Target = ReadOnly<P>;

    #[inline(always)]
    fn deref(&self) -> &ReadOnly<P> {
        ReadOnly::of(&self.0)
    }
}

/// The client's half of a [`Doorbell`], which never stores to the daemon's word.
#[derive(Clone, Copy)]
pub(crate) struct ClientDoorbell<'a>(Doorbell<'a>);

impl<'a> ClientDoorbell<'a> {
    #[inline(always)]
    pub(crate) fn new(parked: &'a ReadOnly<AtomicU32>, rung: &'a AtomicU32) -> Self {
        Self(Doorbell { parked: &parked.0, rung })
    }

    #[inline(always)]
    pub(crate) fn notify(self, ring: impl FnOnce() -> bool) {
        self.0.notify(ring);
    }

    #[inline(always)]
    pub(crate) fn notify_after_exchange(self, ring: impl FnOnce() -> bool) {
        self.0.notify_after_exchange(ring);
    }
}

/// The client's half of a [`Progress`].
#[derive(Clone, Copy)]
pub(crate) struct ClientProgress<'a>(Progress<'a>);

impl<'a> ClientProgress<'a> {
    #[inline(always)]
    pub(crate) fn new(count: &'a ReadOnly<AtomicU32>, sleeper: &'a AtomicU32) -> Self {
        Self(Progress { count: &count.0, sleeper })
    }

    /// The futex to sleep on.
    #[inline]
    pub(crate) fn count(self) -> &'a ReadOnly<AtomicU32> {
        ReadOnly::of(self.0.count)
    }

    #[inline(always)]
    pub(crate) fn observe(self) -> u32 {
        self.0.observe()
    }

    pub(crate) fn announce_sleep(self) {
        self.0.announce_sleep();
    }
}

/// The client's half of [`Tokens`].
#[derive(Clone, Copy)]
pub(crate) struct ClientTokens<'a>(Tokens<'a>);

impl<'a> ClientTokens<'a> {
    #[inline(always)]
    pub(crate) fn new(sent: &'a ReadOnly<AtomicU32>, taken: &'a AtomicU32) -> Self {
        Self(Tokens { sent: &sent.0, taken })
    }

    #[inline(always)]
    pub(crate) fn settle(
        self,
        is_readable: impl Fn() -> bool,
        drain: impl FnOnce(u32) -> u32,
    ) -> Settling {
        self.0.settle(is_readable, drain)
    }

    pub(crate) fn write_off(self) {
        self.0.write_off();
    }

    pub(crate) fn reinstate(self) -> bool {
        self.0.reinstate()
    }
}
