//! The RDMA connection manager: its event channel and ids.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::rc::Rc;

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rds_rdma_sys::cm::*;
use rds_rdma_sys::verbs::IBV_EVENT_COMM_EST;
use socket2::SockAddr;

use super::device::ContextKey;
use super::faults::Fault;
use super::path::PathData;
use super::{Libraries, Result, check, check_event, check_pointer, set_nonblocking, text};

/// The CM tells of an address or route that it cannot resolve only when this has passed. It is less
/// than the default `reconnect.timeout`, which would otherwise hide that cause.
const RESOLVE_TIMEOUT_MS: c_int = 2000;
const BACKLOG: c_int = 1024;
/// The most that the field holds. For receiver-not-ready it means "for ever".
pub(super) const RETRIES: u8 = 7;
/// No memory is open to remote access, but some iWARP adapters start with an empty READ.
pub(super) const READS: u8 = 1;

/// Where the events of all ids arrive.
pub struct EventChannel {
    lib: Libraries,
    raw: NonNull<rdma_event_channel>,
}

/// What happened to an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmEventKind {
    AddrResolved,
    AddrError,
    RouteResolved,
    RouteError,
    ConnectError,
    Rejected,
    /// The peer has accepted, on InfiniBand or RoCE. No `Established` follows at this end.
    Response,
    Established,
    Disconnected,
    DeviceRemoval,
    AddrChange,
    TimewaitExit,
    Other,
}

/// A copy of an event, which outlives its release.
pub struct CmEvent {
    /// The token of the id, or of the listener in the case of a request.
    pub token: u64,
    pub kind: CmEventKind,
    /// The library's name for it.
    pub name: String,
    /// A negative errno, or an InfiniBand reject reason.
    pub status: i32,
    pub private_data: Vec<u8>,
    /// The new id, if this is a connect request.
    pub request: Option<CmId>,
}

impl EventChannel {
    pub fn open(lib: Libraries) -> Result<Rc<Self>> {
        // SAFETY: it takes no arguments.
        let raw = check_pointer("rdma_create_event_channel", unsafe {
            lib.cm.rdma_create_event_channel()
        })?;
        let channel = Rc::new(Self { lib, raw });
        set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Makes an id whose events carry `token`.
    pub fn create_id(self: &Rc<Self>, token: u64) -> Result<CmId> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live, and the library never follows the context pointer.
        check("rdma_create_id", unsafe {
            self.lib.cm.rdma_create_id(self.raw.as_ptr(), &mut raw, token as _, RDMA_PS_TCP)
        })?;
        Ok(CmId { channel: self.clone(), raw: check_pointer("rdma_create_id", raw)? })
    }

    /// Takes, copies and releases the next event.
    pub fn next_event(self: &Rc<Self>) -> Result<Option<CmEvent>> {
        let cm = self.lib.cm;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live.
        if !check_event("rdma_get_cm_event", unsafe {
            cm.rdma_get_cm_event(self.raw.as_ptr(), &mut raw)
        })? {
            return Ok(None);
        }
        // SAFETY: the event, its id and its private data are valid until it is acknowledged, and
        // ids in the TCP port space use the `conn` member. A request's id becomes ours.
        unsafe {
            let event = &*raw;
            let id = check_pointer("rdma_get_cm_event", event.id)?;
            let parameters = event.param.conn.as_ref();
            let private_data = match NonNull::new(parameters.private_data.cast::<u8>().cast_mut()) {
                Some(data) => {
                    let len = parameters.private_data_len.into();
                    NonNull::slice_from_raw_parts(data, len).as_ref().to_vec()
                }
                None => Vec::new(),
            };
            let number = with_faults(event.event);
            let copy = CmEvent {
                token: id.as_ref().context as u64,
                kind: kind_of(number),
                name: text(cm.rdma_event_str(number)).replace("RDMA_CM_EVENT_", ""),
                status: event.status,
                private_data,
                request: (number == RDMA_CM_EVENT_CONNECT_REQUEST)
                    .then(|| CmId { channel: self.clone(), raw: id }),
            };
            cm.rdma_ack_cm_event(raw);
            Ok(Some(copy))
        }
    }
}

fn with_faults(event: rdma_cm_event_type) -> rdma_cm_event_type {
    const REWRITES: [(rdma_cm_event_type, Fault, rdma_cm_event_type); 7] = [
        (RDMA_CM_EVENT_ROUTE_RESOLVED, Fault::RouteError, RDMA_CM_EVENT_ROUTE_ERROR),
        (RDMA_CM_EVENT_ROUTE_RESOLVED, Fault::RouteHangs, RDMA_CM_EVENT_MULTICAST_JOIN),
        (RDMA_CM_EVENT_ROUTE_RESOLVED, Fault::Unreachable, RDMA_CM_EVENT_UNREACHABLE),
        (RDMA_CM_EVENT_DISCONNECTED, Fault::AddrChange, RDMA_CM_EVENT_ADDR_CHANGE),
        (RDMA_CM_EVENT_DISCONNECTED, Fault::TimewaitExit, RDMA_CM_EVENT_TIMEWAIT_EXIT),
        (RDMA_CM_EVENT_DISCONNECTED, Fault::EstablishedAgain, RDMA_CM_EVENT_ESTABLISHED),
        (RDMA_CM_EVENT_DISCONNECTED, Fault::RouteAgain, RDMA_CM_EVENT_ROUTE_RESOLVED),
    ];
    let rewrite = REWRITES.iter().find(|(from, fault, _)| *from == event && fault.fires());
    rewrite.map_or(event, |&(.., to)| to)
}

fn kind_of(event: rdma_cm_event_type) -> CmEventKind {
    match event {
        RDMA_CM_EVENT_ADDR_RESOLVED => CmEventKind::AddrResolved,
        RDMA_CM_EVENT_ADDR_ERROR => CmEventKind::AddrError,
        RDMA_CM_EVENT_ROUTE_RESOLVED => CmEventKind::RouteResolved,
        RDMA_CM_EVENT_ROUTE_ERROR => CmEventKind::RouteError,
        RDMA_CM_EVENT_CONNECT_ERROR | RDMA_CM_EVENT_UNREACHABLE => CmEventKind::ConnectError,
        RDMA_CM_EVENT_REJECTED => CmEventKind::Rejected,
        RDMA_CM_EVENT_CONNECT_RESPONSE => CmEventKind::Response,
        RDMA_CM_EVENT_ESTABLISHED => CmEventKind::Established,
        RDMA_CM_EVENT_DISCONNECTED => CmEventKind::Disconnected,
        RDMA_CM_EVENT_DEVICE_REMOVAL => CmEventKind::DeviceRemoval,
        RDMA_CM_EVENT_ADDR_CHANGE => CmEventKind::AddrChange,
        RDMA_CM_EVENT_TIMEWAIT_EXIT => CmEventKind::TimewaitExit,
        _ => CmEventKind::Other,
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel lives.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every id holds the channel, so none is left.
        unsafe { self.lib.cm.rdma_destroy_event_channel(self.raw.as_ptr()) }
    }
}

/// The CM's counterpart of a socket. Dropping it discards its pending events.
pub struct CmId {
    channel: Rc<EventChannel>,
    raw: NonNull<rdma_cm_id>,
}

/// An id for a call on another thread.
pub(super) struct SharedId(pub *mut rdma_cm_id);

// SAFETY: librdmacm lets one thread resolve or connect an id while another takes its events.
unsafe impl Send for SharedId {}

/// The path that an id resolved to.
pub struct Route {
    pub local_gid: Ipv6Addr,
    pub remote_gid: Ipv6Addr,
    pub service_level: u8,
}

impl CmId {
    pub(super) fn lib(&self) -> Libraries {
        self.channel.lib
    }

    pub(super) fn raw(&self) -> *mut rdma_cm_id {
        self.raw.as_ptr()
    }

    /// The reference must not be held across a call into the library.
    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: the id is live, and only calls from this thread write to it.
        unsafe { self.raw.as_ref() }
    }

    pub fn set_token(&mut self, token: u64) {
        // SAFETY: the id is live, and the field is the application's.
        unsafe { self.raw.as_mut().context = token as _ }
    }

    /// The device and port that it is bound to, if any.
    pub fn place(&self) -> Option<(ContextKey, u8)> {
        NonNull::new(self.fields().verbs).map(|raw| (ContextKey::of(raw), self.fields().port_num))
    }

    /// The same for a request that has just come in.
    pub fn arrived_on(&self) -> Option<(ContextKey, u8)> {
        self.place().filter(|_| !Fault::NoDevice.fires())
    }

    /// This end's address and the peer's.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        let read = |storage: &[u64; 16]| {
            // SAFETY: the field is a whole `sockaddr_storage`.
            let address = unsafe { SockaddrStorage::from_raw(storage.as_ptr().cast(), None) }?;
            let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
            v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
        };
        let addresses = &self.fields().route.addr;
        let local = read(&addresses.__bindgen_anon_1.bindgen_union_field)?;
        Some((local, read(&addresses.__bindgen_anon_2.bindgen_union_field)?))
    }

    /// iWARP has no path records.
    pub fn has_path(&self) -> bool {
        !self.fields().route.path_rec.is_null() && !Fault::NoPath.fires()
    }

    pub fn route(&self) -> Route {
        let route = &self.fields().route;
        // SAFETY: both unions are plain bytes, and a path record lives as long as its id.
        unsafe {
            let gids = route.addr.addr.ibaddr.as_ref();
            Route {
                local_gid: gids.sgid.raw.into(),
                remote_gid: gids.dgid.raw.into(),
                service_level: route.path_rec.as_ref().map_or(0, |path| path.sl),
            }
        }
    }

    /// The path that it resolved to, on another service level. `None` if it has that level already,
    /// or no path.
    pub fn path_on(&self, service_level: u8) -> Option<PathData> {
        // SAFETY: a path record lives as long as its id.
        let record = unsafe { self.fields().route.path_rec.as_ref() }?;
        (record.sl != service_level).then(|| PathData::new(record, service_level))
    }

    fn set_option<T>(&self, level: u32, option: u32, mut value: T) -> Result<()> {
        let (level, value) = (level as c_int, (&raw mut value).cast());
        // SAFETY: the id is live, and the length is the value's.
        check("rdma_set_option", unsafe {
            self.lib().cm.rdma_set_option(self.raw(), level, option as c_int, value, size_of::<T>())
        })
    }

    pub fn set_tos(&self, tos: u8) -> Result<()> {
        Fault::SetTos.before("rdma_set_option")?;
        self.set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, tos)
    }

    /// Takes the place of resolving the route, and ends in the same event.
    pub fn set_path(&self, path: PathData) -> Result<()> {
        self.set_option(RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path)
    }

    pub fn bind(&self, local: SocketAddr) -> Result<()> {
        let local = SockAddr::from(local);
        // SAFETY: the id is live, and the address is only read.
        check("rdma_bind_addr", unsafe {
            self.lib().cm.rdma_bind_addr(self.raw(), local.as_ptr().cast_mut().cast())
        })
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: the id is live.
        check("rdma_listen", unsafe { self.lib().cm.rdma_listen(self.raw(), BACKLOG) })
    }

    /// Starts to resolve the peer of an id that is bound already.
    pub fn resolve_address(&self, remote: SocketAddr) -> Result<()> {
        let remote = SockAddr::from(remote);
        let (local, remote) = (ptr::null_mut(), remote.as_ptr().cast_mut().cast());
        // SAFETY: the id is live, and the address is only read.
        check("rdma_resolve_addr", unsafe {
            self.lib().cm.rdma_resolve_addr(self.raw(), local, remote, RESOLVE_TIMEOUT_MS)
        })
    }

    /// Sends a request for the queue pair with this number.
    pub fn connect(&self, queue_pair: u32, private_data: &[u8]) -> Result<()> {
        // SAFETY: the id is live.
        unsafe { connect(self.lib(), self.raw(), queue_pair, private_data) }
    }

    /// Answers a request with the queue pair that has this number.
    pub fn accept(&self, queue_pair: u32, private_data: &[u8]) -> Result<()> {
        Fault::Accept.before("rdma_accept")?;
        let mut parameters = parameters(queue_pair, private_data);
        // SAFETY: the id is live, and the private data is copied during the call.
        check("rdma_accept", unsafe { self.lib().cm.rdma_accept(self.raw(), &mut parameters) })
    }

    /// Answers a [`CmEventKind::Response`], once the queue pair is ready.
    pub fn establish(&self) -> Result<()> {
        // SAFETY: the id is live.
        check("rdma_establish", unsafe { self.lib().cm.rdma_establish(self.raw()) })
    }

    /// A failure means that the peer has given up already.
    pub fn reject(&self, private_data: &[u8]) {
        let (data, len) = (private_data.as_ptr().cast(), private_data.len() as u8);
        // SAFETY: as in `accept`.
        unsafe { self.lib().cm.rdma_reject(self.raw(), data, len) };
    }

    /// Tells the CM that data has overtaken the handshake's last message, which may be lost.
    pub fn notify_established(&self) {
        // SAFETY: the id is live.
        unsafe { self.lib().cm.rdma_notify(self.raw(), IBV_EVENT_COMM_EST) };
    }

    /// A failure means that there was no connection left to end.
    pub fn disconnect(&self) {
        if self.place().is_some() {
            // SAFETY: the id is live and has the device that the call looks at.
            unsafe { self.lib().cm.rdma_disconnect(self.raw()) };
        }
    }
}

/// This may wait for ibacm.
///
/// # Safety
/// `id` stays live during the call.
pub(super) unsafe fn resolve_route(lib: Libraries, id: *mut rdma_cm_id) -> Result<()> {
    Fault::ResolveRoute.before("rdma_resolve_route")?;
    // SAFETY: the caller's promise.
    check("rdma_resolve_route", unsafe { lib.cm.rdma_resolve_route(id, RESOLVE_TIMEOUT_MS) })
}

/// The number of the queue pair is ignored if the id has one of its own, as on iWARP.
///
/// # Safety
/// `id` stays live during the call.
pub(super) unsafe fn connect(
    lib: Libraries,
    id: *mut rdma_cm_id,
    queue_pair: u32,
    private_data: &[u8],
) -> Result<()> {
    Fault::Connect.before("rdma_connect")?;
    // SAFETY: the private data is copied during the call; the rest is the caller's promise.
    check("rdma_connect", unsafe {
        lib.cm.rdma_connect(id, &mut parameters(queue_pair, private_data))
    })
}

fn parameters(queue_pair: u32, private_data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        qp_num: queue_pair,
        responder_resources: READS,
        initiator_depth: READS,
        retry_count: RETRIES,
        rnr_retry_count: RETRIES,
        ..Default::default()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: its queue pair holds the id and so is gone; every event has been acknowledged.
        unsafe { self.lib().cm.rdma_destroy_id(self.raw()) };
    }
}
