//! A process's service socket, the thread that serves it, and its keys.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rds_proto::operation::{Cookie, Status};
use rustix::process::{Pid, getpid};

use super::error::RdmaError;
use super::in_flight::InFlight;
use super::kept::Kept;
use super::memory::{Buffer, Memory, lock};
use super::regions::{Region, Regions};
use crate::Endpoint;
use crate::control::mailbox::ServiceRequest;
use crate::control::{ControlError, RefusalCode};
use crate::endpoint::requests::pause;
use crate::shm::service::RegionTable;

/// Keys to try for one region. Each has at least an even chance.
const KEY_TRIES: usize = 64;
/// How often and how long to wait for a peer to show whether it is a kernel.
const PEER_TRIES: usize = 200;
const PEER_PERIOD: Duration = Duration::from_millis(10);
const STACK: usize = 256 << 10;

/// What one process has for the RDMA operations of one socket.
#[derive(Debug)]
pub struct Service {
    pub(super) endpoint: Endpoint,
    pub(super) descriptor: Kept,
    pub(super) client_file: Kept,
    pub(super) daemon_file: Kept,
    /// The thread holds this while it touches the program's memory, so whoever frees a region or
    /// ends the service knows that it has finished.
    pub(super) regions: Mutex<Regions>,
    pub(super) in_flight: Mutex<InFlight>,
    /// Held from asking the daemon about a bounce region until the table agrees with the answer.
    asking: Mutex<()>,
    pub(super) has_ended: AtomicBool,
    process: Pid,
}

// An endpoint has always been safe to use after a panic, and one that has a service stays so.
impl UnwindSafe for Service {}
impl RefUnwindSafe for Service {}

fn random() -> io::Result<u32> {
    let mut bytes = [0; 4];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags))?;
    Ok(u32::from_ne_bytes(bytes))
}

impl Service {
    /// From a new service socket. Nothing serves it until [`Service::turn`] is called.
    pub fn new(endpoint: Endpoint, descriptor: OwnedFd, files: [OwnedFd; 3]) -> io::Result<Self> {
        let ([client, daemon, _], tag) = (files, endpoint.daemon.tag().load(Relaxed) as u32);
        Ok(Self {
            endpoint,
            descriptor: Kept::new(descriptor)?,
            client_file: Kept::new(client)?,
            daemon_file: Kept::new(daemon)?,
            regions: Mutex::default(),
            in_flight: InFlight::new(tag, random()?).into(),
            asking: Mutex::default(),
            has_ended: false.into(),
            process: getpid(),
        })
    }

    /// The service socket.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Starts the thread. It takes no signal, as the program does not expect it to be there.
    #[allow(unsafe_code)]
    pub(super) fn spawn(self: &Arc<Self>) -> io::Result<()> {
        let service = Arc::clone(self);
        let builder = std::thread::Builder::new().name("rds-service".into()).stack_size(STACK);
        let (mut all, mut before) =
            (std::mem::MaybeUninit::uninit(), std::mem::MaybeUninit::uninit());
        // SAFETY: each set is filled before it is read, and this thread's mask is put back.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let spawned = builder.spawn(move || while service.turn() {});
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
            spawned.map(drop)
        }
    }

    /// False after its end, and in a forked child, which has no thread.
    pub(super) fn is_usable(&self) -> bool {
        self.process == getpid() && !self.has_ended.load(SeqCst)
    }

    pub(super) fn has_descriptors(&self) -> bool {
        [&self.descriptor, &self.client_file, &self.daemon_file].iter().all(|it| it.get().is_some())
    }

    /// Frees every region and gives up every operation. No memory of the program's is touched once
    /// this has returned.
    pub(super) fn end(&self) {
        if !self.is_usable() {
            return;
        }
        let mut regions = lock(&self.regions);
        regions.clear(self.table());
        let sinks = lock(&self.in_flight).abandon();
        self.has_ended.store(true, SeqCst);
        drop(regions);
        sinks.iter().for_each(|sink| sink.finish(Err(Status::Cancelled)));
        self.endpoint.daemon.receive_progress().wake();
        self.endpoint.daemon.send_progress().wake();
        self.descriptor.get().inspect(|&fd| self.endpoint.announce_close(fd));
    }

    pub(super) fn table(&self) -> RegionTable<'_> {
        RegionTable(&self.endpoint.client)
    }

    /// Returns the cookie, and whether a bounce region stands in for the memory. `kernel` is given
    /// if a kernel might use it, and then has the peer if that is known.
    pub(super) fn register(
        &self,
        memory: Memory,
        use_once: bool,
        kernel: Option<Option<IpAddr>>,
    ) -> Result<(Cookie, bool), RdmaError> {
        let _asking = kernel.map(|_| lock(&self.asking));
        let mut kernel = kernel;
        for _ in 0..KEY_TRIES {
            if lock(&self.regions).is_full() {
                break;
            }
            let device_key = kernel.map_or(Ok(None), |peer| self.expose(&memory, peer))?;
            kernel = kernel.filter(|_| device_key.is_some());
            let key = device_key.map_or_else(random, Ok).map_err(ControlError::Io)?;
            let region = Region::new(memory.clone(), use_once, device_key.is_some());
            if let Some(cookie) = lock(&self.regions).add(self.table(), key, region) {
                return Ok((cookie, device_key.is_some()));
            }
        }
        Err(RdmaError::TooManyRegions)
    }

    /// The key of a new bounce region, unless no kernel needs one.
    fn expose(&self, memory: &Memory, peer: Option<IpAddr>) -> Result<Option<u32>, ControlError> {
        let addresses = memory.addresses();
        let (offset, len) = (addresses.start as u16, addresses.len() as u32);
        let mut tries = 1..PEER_TRIES;
        loop {
            match self.ask(ServiceRequest::Expose { peer, offset, len }) {
                Err(ControlError::Refused(refusal))
                    if refusal.code == RefusalCode::WouldBlock && tries.next().is_some() =>
                {
                    pause(PEER_PERIOD);
                }
                outcome => break outcome?,
            }
        }
        let key = self.endpoint.daemon.exposed_key().load(SeqCst).checked_sub(1);
        Ok(key.map(|key| key as u32))
    }

    fn ask(&self, request: ServiceRequest) -> Result<(), ControlError> {
        let fd = self.descriptor.get().ok_or(io::Error::from_raw_os_error(libc::EBADF))?;
        self.endpoint.call_by_mailbox(fd, request.encode())
    }

    /// Whether this is the key of one of its regions.
    pub fn has_key(&self, cookie: Cookie) -> bool {
        self.table().get(cookie.key()).is_some()
    }

    /// Frees a region. No operation touches its memory once this has returned.
    pub fn free(&self, cookie: Cookie) -> Result<(), RdmaError> {
        let found = self.is_usable() && lock(&self.regions).remove(self.table(), cookie.key());
        if found { self.flush_keys() } else { Err(RdmaError::UnknownKey) }
    }

    /// Frees the region of a buffer, unless its key has been used up, and may be another's by now.
    pub fn free_buffer(&self, cookie: Cookie, buffer: &Buffer) {
        let is_its =
            |region: &mut Region| matches!(&region.memory, Memory::Buffer(its) if its.is(buffer));
        if self.is_usable() && lock(&self.regions).get_mut(cookie.key()).is_some_and(is_its) {
            // A daemon that cannot be asked has no bounce regions left, or will sweep them.
            let _ = self.free(cookie);
        }
    }

    /// Makes the keys that have been freed or used up dead for kernels too.
    pub fn flush_keys(&self) -> Result<(), RdmaError> {
        let _asking = lock(&self.asking);
        if std::mem::take(&mut lock(&self.regions).needs_flush) {
            self.ask(ServiceRequest::FlushKeys)?;
        }
        Ok(())
    }
}
