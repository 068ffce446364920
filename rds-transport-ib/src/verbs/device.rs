//! Devices, as librdmacm opens them for the whole process.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use rds_proto::TransportKind;
use rds_rdma_sys::verbs::*;

use super::{Libraries, Result, check, check_event, check_pointer, set_nonblocking, text};

/// Tells contexts apart, and says nothing of whether one is still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextKey(usize);

impl ContextKey {
    pub(super) fn of(raw: NonNull<ibv_context>) -> Self {
        Self(raw.addr().get())
    }
}

/// Keeps librdmacm from closing the contexts that it lists.
struct List {
    lib: Libraries,
    raw: NonNull<*mut ibv_context>,
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list came from `rdma_get_devices`, and every user of it holds it.
        unsafe { self.lib.cm.rdma_free_devices(self.raw.as_ptr()) }
    }
}

/// One transport's hold on a context, shared by all that it has made on the device.
struct Claim {
    raw: NonNull<ibv_context>,
    node: PathBuf,
    inode: Option<u64>,
    /// The newest list that has it. An older one would also keep devices that have gone since.
    list: RefCell<Rc<List>>,
}

/// The process has one context for each device, so only its last claim may close it.
static CLAIMS: Mutex<Vec<ContextKey>> = Mutex::new(Vec::new());

impl Claim {
    fn new(raw: NonNull<ibv_context>, node: PathBuf, list: Rc<List>) -> Self {
        CLAIMS.lock().unwrap_or_else(PoisonError::into_inner).push(ContextKey::of(raw));
        Self { raw, inode: inode(&node), node, list: RefCell::new(list) }
    }

    fn is_gone(&self) -> bool {
        inode(&self.node) != self.inode
    }

    /// Closes the kernel's side of a device that is being removed.
    ///
    /// Drivers that cannot revoke a context, such as siw and Linux 6.12's rxe, hold up the removal
    /// until its files are closed. librdmacm closes them only once it sees some other device, so they
    /// are swapped for harmless ones, which it can close when it likes.
    fn close_descriptors(&self) {
        let Ok(null) = File::open("/dev/null") else { return };
        // SAFETY: the context is live. Both numbers stay open, and calls on them now just fail.
        unsafe {
            for fd in [self.raw.as_ref().cmd_fd, self.raw.as_ref().async_fd] {
                libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC);
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let key = ContextKey::of(self.raw);
        let mut claims = CLAIMS.lock().unwrap_or_else(PoisonError::into_inner);
        claims.iter().position(|&other| other == key).map(|index| claims.swap_remove(index));
        if !claims.contains(&key) && self.is_gone() {
            self.close_descriptors();
        }
    }
}

/// An open device.
#[derive(Clone)]
pub struct Context {
    lib: Libraries,
    claim: Rc<Claim>,
    pub name: String,
    /// `None` for a device that is neither InfiniBand, RoCE nor iWARP.
    pub kind: Option<TransportKind>,
}

/// What a device allows.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub work_requests: u32,
    pub completions: u32,
}

/// An event outside any work request.
pub enum AsyncEvent {
    /// The queue pair with this token is broken.
    QueuePair(u64, String),
    /// Data has arrived on the queue pair with this token before the handshake's end.
    DataArrived(u64),
    CompletionQueue(String),
    Port(String),
    Fatal,
    Other,
}

impl Context {
    /// Every device there is now. Those that are `known` keep their claims.
    pub fn all(lib: Libraries, known: &[Self]) -> Result<Vec<Self>> {
        let mut count: c_int = 0;
        // SAFETY: it only writes the count.
        let raw =
            check_pointer("rdma_get_devices", unsafe { lib.cm.rdma_get_devices(&mut count) })?;
        let list = Rc::new(List { lib, raw });
        // SAFETY: the list has `count` live contexts, whose devices' names end with a zero.
        let context = |index: usize| unsafe {
            let raw = NonNull::new(list.raw.add(index).read())?;
            if let Some(known) = known.iter().find(|known| known.claim.raw == raw) {
                known.claim.list.replace(list.clone());
                return Some(known.clone());
            }
            let device = &*raw.as_ref().device;
            let kind = match device.transport_type {
                IBV_TRANSPORT_IB => Some(TransportKind::Ib),
                IBV_TRANSPORT_IWARP => Some(TransportKind::Iwarp),
                _ => None,
            };
            let (name, node) = (text(device.name.as_ptr()), text(device.dev_path.as_ptr()).into());
            Some(Self { lib, claim: Rc::new(Claim::new(raw, node, list.clone())), name, kind })
        };
        Ok((0..count as usize).filter_map(context).collect())
    }

    pub(super) fn lib(&self) -> Libraries {
        self.lib
    }

    pub(super) fn raw(&self) -> *mut ibv_context {
        self.claim.raw.as_ptr()
    }

    pub fn key(&self) -> ContextKey {
        ContextKey::of(self.claim.raw)
    }

    pub fn is_iwarp(&self) -> bool {
        self.kind == Some(TransportKind::Iwarp)
    }

    /// Whether the kernel has begun to remove it. No event need say so.
    pub fn is_gone(&self) -> bool {
        self.claim.is_gone()
    }

    pub fn limits(&self) -> Result<Limits> {
        let mut found = ibv_device_attr::default();
        // SAFETY: the context is live.
        check("ibv_query_device", unsafe {
            self.lib().verbs.ibv_query_device(self.raw(), &mut found)
        })?;
        Ok(Limits { work_requests: found.max_qp_wr as u32, completions: found.max_cqe as u32 })
    }

    /// Readable when [`Domain::next_event`] has something.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw(self.claim.raw.as_ref().async_fd) }
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let verbs = self.lib().verbs;
        let mut event = ibv_async_event::default();
        // SAFETY: the context is live.
        if !check_event("ibv_get_async_event", unsafe {
            verbs.ibv_get_async_event(self.raw(), &mut event)
        })? {
            return Ok(None);
        }
        // SAFETY: the type says which member is set, and a queue pair cannot be destroyed before
        // its event is acknowledged.
        unsafe {
            let name = text(verbs.ibv_event_type_str(event.event_type));
            let token = || (*event.element.qp).qp_context as u64;
            let port = |state| AsyncEvent::Port(format!("port {} {state}", event.element.port_num));
            let copy = match event.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    AsyncEvent::QueuePair(token(), name)
                }
                IBV_EVENT_COMM_EST => AsyncEvent::DataArrived(token()),
                IBV_EVENT_CQ_ERR => AsyncEvent::CompletionQueue(name),
                IBV_EVENT_PORT_ACTIVE => port("up"),
                IBV_EVENT_PORT_ERR => port("down"),
                IBV_EVENT_DEVICE_FATAL => AsyncEvent::Fatal,
                _ => AsyncEvent::Other,
            };
            verbs.ibv_ack_async_event(&mut event);
            Ok(Some(copy))
        }
    }
}

fn inode(path: &PathBuf) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.ino())
}

/// A protection domain and a completion channel, which all of a device's links share.
pub struct Domain {
    pub(super) pd: NonNull<ibv_pd>,
    pub(super) channel: NonNull<ibv_comp_channel>,
    pub context: Context,
    /// The queue pair for which a fatal event has been injected.
    pub(super) injected: Cell<Option<u64>>,
}

impl Domain {
    pub fn open(context: &Context) -> Result<Rc<Self>> {
        let verbs = context.lib().verbs;
        set_nonblocking(context.events())?;
        // SAFETY: the context is live, and a domain that is given back was never used.
        let domain = unsafe {
            let pd = check_pointer("ibv_alloc_pd", verbs.ibv_alloc_pd(context.raw()))?;
            let channel = check_pointer(
                "ibv_create_comp_channel",
                verbs.ibv_create_comp_channel(context.raw()),
            )
            .inspect_err(|_| _ = verbs.ibv_dealloc_pd(pd.as_ptr()))?;
            Rc::new(Self { pd, channel, context: context.clone(), injected: Cell::new(None) })
        };
        set_nonblocking(domain.notifications())?;
        Ok(domain)
    }

    /// Whether [`Domain::next_event`] has something although its descriptor is quiet.
    pub fn has_injected_event(&self) -> bool {
        self.injected.get().is_some()
    }

    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        match self.injected.take() {
            Some(token) => Ok(Some(AsyncEvent::QueuePair(token, "injected fatal event".into()))),
            None => self.context.next_event(),
        }
    }

    /// Readable when an armed completion queue has fired.
    pub fn notifications(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let verbs = self.context.lib().verbs;
        // SAFETY: queues and regions hold the domain, so none is left.
        unsafe {
            verbs.ibv_destroy_comp_channel(self.channel.as_ptr());
            verbs.ibv_dealloc_pd(self.pd.as_ptr());
        }
    }
}
