//! Which descriptors are RDS sockets.
//!
//! Looking one up takes no lock, makes no system call and does no atomic read-modify-write.

mod entry;
mod hazard;
mod pool;
mod sleep;
mod start;
mod table;

use std::ops::{Deref, RangeInclusive};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;

use entry::Entry;
use hazard::Hazard;
use pool::Pooled;
use rds_client::ipc::Endpoint;
use rds_client::ipc::shm::fences;
use rds_client::{RecvError, SendError};
use rustix::io::Errno;
pub use start::{ensure_started, find_sockets};
use table::{Kind, Slot};

use crate::cause::{self, Cause};
use crate::errno::errno_of;
use crate::{Result, cancel, process};

/// An RDS socket, for the length of one call. It is one word, so that passing it on costs nothing.
#[derive(Clone, Copy)]
pub struct Socket<'call>(&'call Held<'call>);

impl<'call> Deref for Socket<'call> {
    type Target = Held<'call>;

    #[inline(always)]
    fn deref(&self) -> &Held<'call> {
        self.0
    }
}

/// What a [`Socket`] refers to.
pub struct Held<'call> {
    pub endpoint: &'call Endpoint,
    entry: &'static Pooled<Entry>,
    slot: &'static Slot,
    fd: RawFd,
}

/// If another thread closes the descriptor, its number may go to another file, which must not get
/// this socket's wake-ups.
impl AsFd for Socket<'_> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        borrow(if self.slot.is(Kind::Mapped(self.entry)) { self.fd } else { self.entry.spare() })
    }
}

impl Socket<'_> {
    /// Turns the endpoint's error into the program's.
    #[cold]
    pub fn send_failure(self, error: SendError) -> Errno {
        self.failure(error.errno(), Cause::Send(error))
    }

    /// The same for a receive.
    #[inline]
    pub(crate) fn receive_failure(self, error: RecvError) -> Errno {
        self.failure(error.errno(), Cause::Receive(error))
    }

    #[inline]
    fn failure(self, errno: i32, cause: Cause<'_>) -> Errno {
        cause::report(Errno::from_raw_os_error(errno), cause);
        // A signal handler has closed the descriptor, and the kernel's restarted call would say so.
        let closed = matches!(errno, libc::EAGAIN | libc::ENOBUFS)
            && self.as_fd().as_raw_fd() == entry::CLOSED;
        if closed { Errno::BADF } else { Errno::from_raw_os_error(errno) }
    }
}

#[inline]
fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: no caller has a negative one. The program owns it, and at worst it is closed.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// A descriptor that was an RDS socket when it was looked up.
#[derive(Clone, Copy)]
pub struct Descriptor {
    fd: RawFd,
    slot: &'static Slot,
}

/// Looks a descriptor up. This is the only cost added to calls on other kinds of descriptor.
#[inline]
pub fn find(fd: RawFd) -> Option<Descriptor> {
    ensure_started();
    known(fd)
}

/// As [`find`], for a caller that will [`examine`] a descriptor that is not known.
#[inline]
pub fn known(fd: RawFd) -> Option<Descriptor> {
    Slot::of(fd).filter(|slot| !slot.is(Kind::Other)).map(|slot| Descriptor { fd, slot })
}

impl Descriptor {
    /// Runs a call on the socket. `None` if it has turned out not to be one.
    #[inline(always)]
    pub fn with<R>(self, call: impl FnOnce(Socket<'_>) -> Result<R>) -> Option<Result<R>> {
        let hazard = Hazard::vacant();
        let entry = match self.hold(hazard) {
            Some(entry) if !entry.needs_verifying.load(Relaxed) => entry,
            _ => match self.hold_verified(hazard)? {
                Ok(entry) => entry,
                Err(errno) => return Some(Err(errno)),
            },
        };
        // SAFETY: `hold` saw it registered, and the hazard stands until the call has ended.
        let endpoint = unsafe { entry.endpoint() };
        let result = call(Socket(&Held { endpoint, entry, slot: self.slot, fd: self.fd }));
        hazard.release();
        Some(result)
    }

    /// Spends a system call to notice that the descriptor was closed by a raw system call, which
    /// the library does not see.
    pub fn verified(self) -> Option<Self> {
        let hazard = Hazard::vacant();
        let stale = self.hold(hazard).is_some_and(|entry| !self.verify(entry));
        hazard.release();
        (!stale).then_some(self)
    }

    /// The caller releases the hazard, whatever the result.
    #[inline]
    fn hold(self, hazard: &Hazard) -> Option<&'static Pooled<Entry>> {
        let Kind::Mapped(entry) = self.slot.get() else { return None };
        hazard.hold(entry);
        self.slot.is(Kind::Mapped(entry)).then_some(entry)
    }

    /// The slow path, which maps an inherited socket and checks the descriptor. The hazard is
    /// released unless it returns an entry.
    #[cold]
    fn hold_verified(self, hazard: &Hazard) -> Option<Result<&'static Pooled<Entry>>> {
        loop {
            hazard.release();
            match self.slot.get() {
                Kind::Other => return None,
                Kind::Inherited => match cancel::uncancellable(|| self.adopt())? {
                    Ok(()) => {}
                    Err(errno) => return Some(Err(errno)),
                },
                Kind::Mapped(_) => match self.hold(hazard) {
                    Some(entry) if self.verify(entry) => return Some(Ok(entry)),
                    Some(_) => {
                        hazard.release();
                        return None;
                    }
                    None => {}
                },
            }
        }
    }

    fn verify(self, entry: &'static Pooled<Entry>) -> bool {
        let genuine = entry.is_behind(self.fd);
        if (!genuine || entry.needs_verifying.load(Relaxed)) && process::owns_memory() {
            entry.needs_verifying.store(false, Relaxed);
            if !genuine && self.slot.change(Kind::Mapped(entry), Kind::Other) {
                remove_descriptor(entry);
            }
        }
        genuine
    }

    fn adopt(self) -> Option<Result<()>> {
        let fd = borrow(self.fd);
        if Endpoint::recognise(fd).is_none() {
            if process::owns_memory() {
                self.slot.change(Kind::Inherited, Kind::Other);
            }
            return None;
        }
        let entry = match Endpoint::adopt(fd) {
            Ok(endpoint) => create_entry(endpoint),
            Err(error) => return Some(Err(errno_of(&error))),
        };
        if !self.slot.change(Kind::Inherited, Kind::Mapped(entry)) {
            remove_descriptor(entry);
        }
        Some(Ok(()))
    }

    /// Call just before the descriptor is closed or replaced.
    #[cold]
    pub fn closing(self) {
        let (hazard, owner) = (Hazard::vacant(), process::owns_memory());
        match self.hold(hazard) {
            Some(entry) if !owner => entry.needs_verifying.store(true, Relaxed),
            Some(entry)
                if self.verify(entry) && self.slot.change(Kind::Mapped(entry), Kind::Other) =>
            {
                if hazard::held_elsewhere(entry) {
                    entry.keep_open(borrow(self.fd));
                }
                // SAFETY: `hold` saw it registered, and the hazard stands.
                unsafe { entry.endpoint() }.announce_close(borrow(self.fd));
                remove_descriptor(entry);
                sleep::interrupt_sleep();
            }
            None if owner => drop(self.slot.change(Kind::Inherited, Kind::Other)),
            _ => {}
        }
        hazard.release();
    }

    /// Call once `copy` has become a duplicate of this.
    #[cold]
    pub fn duplicated(self, copy: RawFd) {
        if !process::owns_memory() {
            return;
        }
        let hazard = Hazard::vacant();
        match self.hold(hazard) {
            Some(entry) if entry.is_behind(copy) && entry.add_descriptor() => {
                assign(copy, Kind::Mapped(entry));
            }
            _ => examine(copy),
        }
        hazard.release();
    }
}

/// Call just before these descriptors are closed. Returns whether any is an RDS socket.
pub fn closing(range: RangeInclusive<u32>) -> bool {
    ensure_started();
    table::within(range).filter_map(find).map(Descriptor::closing).count() > 0
}

/// Registers a new socket.
pub fn register(fd: RawFd, endpoint: Endpoint) -> Result<()> {
    ensure_started();
    let entry = create_entry(endpoint);
    // In a `vfork` child, the number may mean something else to the parent.
    entry.needs_verifying.store(!process::owns_memory(), Relaxed);
    assign(fd, Kind::Mapped(entry)).then_some(()).ok_or(Errno::NOMEM)
}

/// Registers a descriptor of unknown origin, if it is an RDS socket.
pub fn examine(fd: RawFd) {
    if fd >= 0 && !process::is_secure_execution() && Endpoint::recognise(borrow(fd)).is_some() {
        let known = Slot::of(fd).and_then(|slot| Descriptor { fd, slot }.verified());
        if known.is_none_or(|known| known.slot.is(Kind::Other)) {
            assign(fd, Kind::Inherited);
        }
    }
}

fn create_entry(mut endpoint: Endpoint) -> &'static Pooled<Entry> {
    fences::prepare();
    endpoint.set_futex_wait(sleep::sleep);
    Entry::create(endpoint)
}

fn remove_descriptor(entry: &Pooled<Entry>) {
    if entry.remove_descriptor() {
        hazard::free_if_retired(entry);
    }
}

/// Sets what a descriptor number is. A socket that had the number must have been closed by a raw
/// system call, and is released.
fn assign(fd: RawFd, kind: Kind) -> bool {
    let slot = Slot::create(fd);
    if let Kind::Mapped(unreachable) = slot.map_or(kind, |slot| slot.swap(kind)) {
        remove_descriptor(unreachable);
    }
    slot.is_some()
}
