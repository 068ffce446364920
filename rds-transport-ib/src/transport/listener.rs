//! Listening, across the loss and return of a device.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::rc::Rc;

use rds_proto::DropReason::{IbAddrChange, IbRdmaAcceptFail, IbUmmod};
use rds_proto::cm::{PrivateData, Reject};
use rds_proto::transport::{Event, LinkId, ListenError};
use rds_proto::wire::{RDMA_V4_PORT, TCP_PORT};
use rds_proto::{ConnKey, Failure, TransportKind};

use super::{IbTransport, next_token};
use crate::devices::Source;
use crate::link::{Link, Live, Stage};
use crate::reasons;
use crate::verbs::cm::{CmEvent, CmEventKind, CmId, EventChannel};
use crate::verbs::device::ContextKey;

/// An address that is served.
pub struct Listener {
    pub local: IpAddr,
    pub token: u64,
    /// `None` while its device is away.
    pub id: Option<CmId>,
}

impl Listener {
    pub fn place(&self) -> Option<(ContextKey, u8)> {
        self.id.as_ref().and_then(CmId::place)
    }
}

/// The CM port on which RDS listens.
pub fn service_port(address: IpAddr) -> u16 {
    if address.is_ipv4() { RDMA_V4_PORT } else { TCP_PORT }
}

/// `address` as seen from `local`, whose interface gives link-local addresses their scope.
pub fn scoped(address: IpAddr, port: u16, local: IpAddr) -> SocketAddr {
    match address {
        IpAddr::V6(address) if address.is_unicast_link_local() => {
            let mut interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
            let owner = interfaces.find(|interface| {
                let found = interface.address.as_ref().and_then(|found| found.as_sockaddr_in6());
                found.is_some_and(|found| found.ip() == local)
            });
            let index =
                owner.and_then(|owner| nix::net::if_::if_nametoindex(&*owner.interface_name).ok());
            SocketAddrV6::new(address, port, 0, index.unwrap_or(0)).into()
        }
        _ => SocketAddr::new(address, port),
    }
}

impl IbTransport {
    /// librdmacm makes no channel until there is a device.
    fn event_channel(&mut self) -> Result<Rc<EventChannel>, String> {
        if let Some(channel) = &self.cm {
            return Ok(channel.clone());
        }
        self.scan();
        if self.devices.open.is_empty() {
            return Err(self.devices.explain(None));
        }
        let channel = EventChannel::open(self.lib).map_err(|error| {
            format!("{error}; check the rdma_ucm module and access to /dev/infiniband/rdma_cm")
        })?;
        let watched = self.epoll.add(&channel, Source::Cm.interest());
        watched.map_err(|errno| format!("epoll_ctl: {errno}"))?;
        Ok(self.cm.insert(channel).clone())
    }

    /// The device of an id's place, if links can be made through it.
    fn device_of(&mut self, place: Option<(ContextKey, u8)>) -> Result<ContextKey, String> {
        let key = place.map(|(key, _)| key);
        if key.is_some_and(|key| !self.devices.knows(key)) {
            self.scan();
        }
        key.filter(|&key| self.devices.get(key).is_some()).ok_or_else(|| self.devices.explain(key))
    }

    /// An id bound to `local`, and so to its device.
    pub(super) fn bound(
        &mut self,
        token: u64,
        local: IpAddr,
        port: u16,
    ) -> Result<(CmId, ContextKey), ListenError> {
        let cannot = |why: String| format!("{local} cannot be used for RDMA: {why}");
        let absent = |why| ListenError::Absent(cannot(why));
        if local.is_loopback() {
            let why = "it is a loopback address; listen on that of an RDMA interface";
            return Err(ListenError::Fatal(cannot(why.to_owned())));
        }
        let channel = self.event_channel().map_err(absent)?;
        let id = channel.create_id(token).map_err(|error| absent(error.to_string()))?;
        match id.bind(scoped(local, port, local)) {
            Ok(()) => self.device_of(id.place()).map(|device| (id, device)).map_err(absent),
            Err(error) => Err(match error.errno() {
                libc::EADDRINUSE => ListenError::Fatal(cannot(taken(port))),
                // The CM also says this when a listener on the wildcard address has the port.
                libc::EADDRNOTAVAIL if port != 0 && self.bound(token, local, 0).is_ok() => {
                    ListenError::Fatal(cannot(taken(port)))
                }
                libc::ENODEV => absent(self.devices.explain(None)),
                libc::EADDRNOTAVAIL => absent("no interface of this host has it".to_owned()),
                _ => absent(error.to_string()),
            }),
        }
    }

    pub(super) fn listening(&mut self, token: u64, local: IpAddr) -> Result<CmId, ListenError> {
        let port = service_port(local);
        let (id, _) = self.bound(token, local, port)?;
        id.listen().map_err(|error| match error.errno() {
            libc::EADDRINUSE => {
                ListenError::Fatal(format!("cannot listen on {local}: {}", taken(port)))
            }
            _ => ListenError::Absent(format!("cannot listen on {local}: {error}")),
        })?;
        Ok(id)
    }

    /// Brings back listeners whose device has returned, or whose address is now on another port.
    pub(super) fn restore_listeners(&mut self) {
        for index in 0..self.listeners.len() {
            let Listener { local, token, .. } = self.listeners[index];
            // No event tells of an address that moves, but a new id is bound to where it is now.
            let Ok((probe, _)) = self.bound(next_token(), local, 0) else { continue };
            if probe.place() != self.listeners[index].place() {
                self.listeners[index].id = None;
                self.listeners[index].id = self.listening(token, local).ok();
            }
        }
    }

    pub(super) fn listeners_lost(&mut self, device: ContextKey, failure: &Failure) {
        for listener in &mut self.listeners {
            if listener.place().is_some_and(|(key, _)| key == device) {
                listener.id = None;
                let (local, failure) = (listener.local, failure.clone());
                self.events.push(Event::ListenerFailed { local, remote: None, failure });
            }
        }
    }

    pub(super) fn listener_event(&mut self, index: usize, mut event: CmEvent) {
        let local = self.listeners[index].local;
        if let Some(id) = event.request.take() {
            return self.request(local, id, &event.private_data);
        }
        let failure = reasons::of_cm_event(&event, "listening");
        match (failure.reason, self.listeners[index].place()) {
            (IbUmmod, Some((device, _))) => self.remove_device(device),
            (IbAddrChange, Some((device, _))) => {
                self.listeners_lost(device, &failure);
                self.restore_listeners();
            }
            _ if event.kind == CmEventKind::Other => {}
            _ => self.events.push(Event::ListenerFailed { local, remote: None, failure }),
        }
    }

    fn request(&mut self, local: IpAddr, mut id: CmId, private_data: &[u8]) {
        match self.validate_request(local, &id, private_data) {
            Ok((key, device, stage)) => {
                let link = LinkId(next_token());
                id.set_token(link.0);
                self.insert(Link::new(link, key, self.kind, Live::new(id, device, stage)));
                self.events.push(Event::Incoming { link, key });
            }
            Err(why) => {
                id.reject(&Reject::encode(&why));
                let failure = IbRdmaAcceptFail.with(format!("rejected a request: {why}"));
                self.events.push(Event::ListenerFailed {
                    local,
                    remote: id.addresses().map(|(_, remote)| remote),
                    failure: reasons::for_transport(self.kind, failure),
                });
            }
        }
    }

    fn validate_request(
        &mut self,
        local: IpAddr,
        id: &CmId,
        private_data: &[u8],
    ) -> Result<(ConnKey, ContextKey, Stage), String> {
        let device =
            self.device_of(id.arrived_on()).map_err(|why| format!("unsupported device: {why}"))?;
        if self.kind == TransportKind::Ib && !id.has_path() {
            return Err("it has no path record".to_owned());
        }
        let request =
            PrivateData::parse(private_data, local.is_ipv6()).map_err(|e| e.to_string())?;
        let version = request.newest_answer().ok_or_else(|| {
            format!("version {} is not supported; 3.1, 4.0 and 4.1 are", request.version)
        })?;
        // The peer chooses its private data freely, so that must not decide who it is.
        let (_, remote) = id.addresses().ok_or("it has no IP address")?;
        if (request.sender, request.receiver) != (remote, local) {
            let PrivateData { sender, receiver, .. } = request;
            return Err(format!("it claims to be from {sender} to {receiver}"));
        }
        let key = ConnKey { local, remote, tos: request.tos };
        Ok((key, device, Stage::Requested { request, version }))
    }
}

fn taken(port: u16) -> String {
    format!("port {port} is taken, by another rdsd or by kernel RDS (`rmmod rds_rdma` frees it)")
}
