//! RDS over TCP: a [`Transport`] on nonblocking sockets and one epoll descriptor.
//!
//! It keeps no bytes of its own. A read, a write or a poll is one system call and allocates
//! nothing. A zero-copy send on a broken link raises `SIGPIPE`, which Rust programs ignore by
//! default.

mod link;
mod listener;
mod reserve;
mod socket;
mod source_port;
mod stats;
mod zero_copy;

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use rds_proto::transport::{
    Capabilities, Event, LinkId, LinkInfo, ListenError, TcpStats, Transport,
};
use rds_proto::{ConnKey, DropReason, Failure, Time};
use slab::Slab;
use socket2::Socket;

use link::{Link, Phase, connect_failure};
use listener::{BACKLOG, Listener};
use reserve::DescriptorReserve;
use source_port::SourcePorts;
use zero_copy::SplicePipe;

const EVENTS_PER_POLL: usize = 1024;
const ACCEPTS_PER_POLL: usize = 32;
/// Ports that are tried for one link of a numbered path.
const PORTS_PER_DIAL: usize = 64;
/// A link's id is a serial number above its slot in the slab. It is also its epoll token.
const SLOT_BITS: u32 = 22;
/// A listener's epoll token is this bit and its descriptor.
const LISTENER: u64 = 1 << 63;

/// Every TCP listener and link of one daemon.
pub struct TcpTransport {
    port: u16,
    epoll: Epoll,
    ready: Box<[EpollEvent]>,
    /// The last poll filled `ready`, so epoll may hold more without signalling again.
    overflowed: bool,
    listeners: Vec<Listener>,
    links: Slab<Link>,
    pipe: Option<SplicePipe>,
    reserve: DescriptorReserve,
    source_ports: SourcePorts,
    serial: u64,
    /// Events that arose outside `poll`.
    queued: Vec<Event>,
}

impl TcpTransport {
    /// A transport that listens on, and dials, this TCP port.
    pub fn new(port: u16) -> io::Result<Self> {
        Ok(Self {
            port,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            ready: vec![EpollEvent::empty(); EVENTS_PER_POLL].into(),
            overflowed: false,
            listeners: Vec::new(),
            links: Slab::new(),
            pipe: SplicePipe::new().ok(),
            reserve: DescriptorReserve::new(),
            source_ports: SourcePorts::of_this_host(),
            serial: 0,
            queued: Vec::new(),
        })
    }

    fn insert(&mut self, socket: Socket, remote: SocketAddr, phase: Phase) -> LinkId {
        let entry = self.links.vacant_entry();
        self.serial += 1;
        let id = LinkId(self.serial << SLOT_BITS | entry.key() as u64);
        entry.insert(Link::new(id, socket, remote, phase));
        id
    }

    fn link(&self, id: LinkId) -> Option<&Link> {
        self.links.get(slot(id)).filter(|link| link.id == id)
    }

    /// Adding a socket also reports what is already waiting on it.
    fn watch(&self, id: LinkId) -> nix::Result<()> {
        let flags = EpollFlags::EPOLLIN
            | EpollFlags::EPOLLOUT
            | EpollFlags::EPOLLPRI
            | EpollFlags::EPOLLRDHUP
            | EpollFlags::EPOLLET;
        self.epoll.add(&self.links[slot(id)].socket, EpollEvent::new(flags, id.0))
    }

    /// With a `path`, the link comes from a port that names it.
    fn dial(&mut self, key: ConnKey, path: Option<u8>) -> Result<LinkId, Failure> {
        let remote = SocketAddr::new(key.remote, self.port);
        let mut tries_left = if path.is_some() { PORTS_PER_DIAL } else { 1 };
        let socket = loop {
            tries_left -= 1;
            let port = path.map_or(0, |path| self.source_ports.pick(path));
            match self.start_handshake(key, port, remote) {
                Err(DialError::PortTaken(_)) if tries_left > 0 => {}
                Err(DialError::PortTaken(failure) | DialError::Other(failure)) => {
                    return Err(failure);
                }
                Ok(socket) => break socket,
            }
        };
        let id = self.insert(socket, remote, Phase::Dialling);
        self.watch(id).map(|()| id).map_err(|errno| {
            self.close(id);
            connect_failure(remote, &errno.into())
        })
    }

    fn start_handshake(
        &mut self,
        key: ConnKey,
        port: u16,
        remote: SocketAddr,
    ) -> Result<Socket, DialError> {
        let local = key.local;
        let bind = || -> io::Result<Socket> {
            let socket = socket::open(remote)?;
            socket::set_tos(&socket, remote, key.tos)?;
            // Either way the port can be shared between peers. `connect` chooses one for 0.
            match port {
                0 => setsockopt(&socket, IpBindAddressNoPort, &true)?,
                _ => socket.set_reuse_address(true)?,
            }
            socket.bind(&SocketAddr::new(local, port).into())?;
            Ok(socket)
        };
        let socket = self.reserve.open(bind).map_err(|error| {
            let detail = format_args!("open a socket on {local}: {error}");
            let failure = DropReason::ConnConnectFail.with(detail);
            DialError::new(failure, error.kind() == io::ErrorKind::AddrInUse)
        })?;
        match socket.connect(&remote.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                self.reserve.close(socket);
                let taken = error.kind() == io::ErrorKind::AddrNotAvailable;
                Err(DialError::new(connect_failure(remote, &error), taken))
            }
            _ => Ok(socket),
        }
    }

    /// Turns up to `limit` of a listener's waiting requests into links.
    fn offer(&mut self, index: usize, limit: usize) -> io::Result<()> {
        for _ in 0..limit {
            if let Some((socket, key, port)) = self.listeners[index].take(&mut self.reserve)? {
                let link = self.insert(socket, SocketAddr::new(key.remote, port), Phase::Offered);
                self.queued.push(Event::Incoming { link, key });
            } else if !self.listeners[index].ready {
                break;
            }
        }
        Ok(())
    }

    fn poll_listeners(&mut self, now: Time) {
        for index in 0..self.listeners.len() {
            if self.listeners[index].is_due(now)
                && let Err(error) = self.offer(index, ACCEPTS_PER_POLL)
                && self.listeners[index].back_off(now)
            {
                self.queued.push(Event::ListenerFailed {
                    local: self.listeners[index].local,
                    remote: None,
                    failure: DropReason::ConnConnectFail.with(format_args!("accept: {error}")),
                });
            }
        }
    }
}

enum DialError {
    /// Another source port may work.
    PortTaken(Failure),
    Other(Failure),
}

impl DialError {
    fn new(failure: Failure, port_taken: bool) -> Self {
        if port_taken { Self::PortTaken(failure) } else { Self::Other(failure) }
    }
}

fn slot(id: LinkId) -> usize {
    (id.0 & ((1 << SLOT_BITS) - 1)) as usize
}

fn find(links: &mut Slab<Link>, id: LinkId) -> Option<&mut Link> {
    links.get_mut(slot(id)).filter(|link| link.id == id)
}

fn token(listener: &Listener) -> u64 {
    LISTENER | listener.socket.as_raw_fd() as u64
}

fn concerns(event: &Event, id: LinkId) -> bool {
    matches!(event,
        Event::Incoming { link, .. }
        | Event::Established { link, .. }
        | Event::Readable(link)
        | Event::Writable(link)
        | Event::Failed { link, .. } if *link == id)
}

impl Transport for TcpTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        (capabilities.zero_copy, capabilities.busy_poll) = (true, true);
        capabilities
    }

    fn listen(&mut self, local: IpAddr) -> Result<(), ListenError> {
        if self.listeners.iter().any(|listener| listener.local == local) {
            return Ok(());
        }
        let listener = Listener::bind(SocketAddr::new(local, self.port))?;
        let interest = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, token(&listener));
        self.epoll
            .add(&listener.socket, interest)
            .map_err(|error| ListenError::Fatal(format!("cannot watch {local}: {error}")))?;
        self.listeners.push(listener);
        Ok(())
    }

    /// Requests that TCP has completed may hold acknowledged bytes, so the next poll offers them.
    fn unlisten(&mut self, local: IpAddr) {
        let Some(index) = self.listeners.iter().position(|l| l.local == local) else { return };
        // If either step fails, closing resets the requests, and there is nothing else to try.
        let _ = socket::drop_all_packets(&self.listeners[index].socket);
        let _ = self.offer(index, BACKLOG + 1);
        self.listeners.swap_remove(index);
    }

    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        self.dial(key, None)
    }

    fn connect_path(&mut self, key: ConnKey, path: u8) -> Result<LinkId, Failure> {
        self.dial(key, Some(path))
    }

    fn path_of(&self, id: LinkId) -> u8 {
        self.link(id).map_or(0, |link| source_port::path_of(link.remote.port()))
    }

    fn accept(&mut self, id: LinkId) -> Result<(), Failure> {
        if self.link(id).is_some_and(|link| link.phase == Phase::Offered) {
            self.watch(id).map_err(|errno| {
                DropReason::ConnConnectFail.with(format_args!("accept: {errno}"))
            })?;
            self.links[slot(id)].establish(&mut self.queued);
        }
        Ok(())
    }

    fn write(&mut self, id: LinkId, bytes: &[IoSlice<'_>]) -> Result<usize, Failure> {
        find(&mut self.links, id).map_or(Ok(0), |link| link.write(bytes, None, &mut self.queued))
    }

    fn lend(&mut self, id: LinkId, bytes: &[IoSlice<'_>]) -> Result<usize, Failure> {
        let usable =
            |pipe: &&mut SplicePipe| pipe.is_empty() && bytes.len() <= zero_copy::MAX_SLICES;
        let pipe = self.pipe.as_mut().filter(usable);
        find(&mut self.links, id).map_or(Ok(0), |link| link.write(bytes, pipe, &mut self.queued))
    }

    fn read(&mut self, id: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        find(&mut self.links, id).map_or(Ok(0), |link| link.read(into, &mut self.queued))
    }

    fn in_flight(&self, id: LinkId) -> Option<usize> {
        self.link(id)?.in_flight()
    }

    fn tcp_stats(&self, id: LinkId) -> Option<TcpStats> {
        stats::read(&self.link(id).filter(|link| link.phase == Phase::Open)?.socket)
    }

    fn set_tos(&mut self, id: LinkId, tos: u8) {
        if let Some(link) = self.link(id) {
            link.set_tos(tos);
        }
    }

    fn half_close(&mut self, id: LinkId) {
        if let Some(link) = find(&mut self.links, id) {
            link.half_close();
        }
    }

    fn seal(&mut self, id: LinkId) {
        if let Some(link) = find(&mut self.links, id) {
            link.seal();
        }
    }

    fn close(&mut self, id: LinkId) {
        if self.link(id).is_some() {
            self.reserve.close(self.links.remove(slot(id)));
            self.queued.retain(|event| !concerns(event, id));
        }
    }

    fn info(&self, id: LinkId) -> Option<LinkInfo> {
        self.link(id)?.info()
    }

    fn poll(&mut self, now: Time, events: &mut Vec<Event>) {
        // With no timeout and a descriptor of our own, it has no way to fail.
        let count = self.epoll.wait(&mut self.ready, EpollTimeout::ZERO).unwrap_or(0);
        self.overflowed = count == self.ready.len();
        for ready in &self.ready[..count] {
            if let Some(link) = find(&mut self.links, LinkId(ready.data())) {
                link.handle(ready.events(), &mut self.queued);
            } else if let Some(listener) =
                self.listeners.iter_mut().find(|listener| token(listener) == ready.data())
            {
                listener.ready = true;
            }
        }
        self.poll_listeners(now);
        events.append(&mut self.queued);
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let accepting = self.listeners.iter().any(|l| l.ready && l.retry_at.is_none());
        self.queued.is_empty() && !self.overflowed && !accepting
    }

    fn deadline(&self) -> Option<Time> {
        self.listeners.iter().filter_map(|listener| listener.retry_at).min()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
