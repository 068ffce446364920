//! The wrapper itself: which links get TLS, and what becomes of the inner transport's events.

mod incoming;
mod review;

use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use rds_proto::transport::{
    Capabilities, Event, LinkId, LinkInfo, ListenError, TcpStats, Transport,
};
use rds_proto::{ConnKey, DropReason, Failure, Reason, Time};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Policy;
use crate::arrivals::Arrivals;
use crate::link::{Link, Phase, Stream};
use crate::session::{READ_BATCH, Session, SessionInfo, Wire};

/// Peers that are remembered to speak TLS. Beyond that all are forgotten, and learnt again.
const MAX_CAPABLE: usize = 1 << 16;

/// A stream transport with TLS around its links, as its [`Policy`] asks.
///
/// A plain link that was dialled, and any link while TLS is off, is the inner transport's alone.
pub struct TlsTransport<T: ?Sized> {
    policy: Policy,
    links: FxHashMap<LinkId, Link>,
    arrivals: Arrivals,
    /// Peers that are dialled with TLS even if they may be plain.
    capable: FxHashSet<IpAddr>,
    /// Addresses that have stopped listening since the last poll.
    unlistened: Vec<IpAddr>,
    /// When the peers' certificates are next checked for expiry.
    review_at: Option<Time>,
    /// Events that the next poll gives.
    queued: Vec<Event>,
    /// An empty list, kept so that a poll need not allocate.
    polled: Vec<Event>,
    /// What every session reads through. It is empty until TLS is first turned on.
    buffer: Vec<u8>,
    inner: T,
}

impl<T: Transport> TlsTransport<T> {
    /// Wraps a transport that has no links yet. TLS is off until [`set_policy`](Self::set_policy).
    pub fn new(inner: T) -> Self {
        Self {
            policy: Policy::default(),
            links: FxHashMap::default(),
            arrivals: Arrivals::default(),
            capable: FxHashSet::default(),
            unlistened: Vec::new(),
            review_at: None,
            queued: Vec::new(),
            polled: Vec::new(),
            buffer: Vec::new(),
            inner,
        }
    }
}

impl<T: Transport + ?Sized> TlsTransport<T> {
    /// Follows `policy` from now on.
    ///
    /// A link with TLS fails if its peer is no longer valid, or this host's certificate has changed.
    /// Plain links are left for the caller to end, as a kernel's needs an orderly close.
    pub fn set_policy(&mut self, policy: Policy) {
        let old = std::mem::replace(&mut self.policy, policy).credentials;
        if self.policy.credentials.is_some() {
            self.buffer.resize(READ_BATCH, 0);
        }
        old.inspect(|old| self.review_credentials(old));
    }

    /// Whether a link's bytes are, or will be, passed through as they are.
    pub fn is_plain(&self, id: LinkId) -> bool {
        self.links.get(&id).is_none_or(|link| matches!(link.stream, Stream::Plain { .. }))
    }

    /// What protects a link, if TLS does.
    pub fn session(&self, id: LinkId) -> Option<SessionInfo> {
        self.links.get(&id)?.session()?.info()
    }

    /// A peer has shown that it speaks TLS, so it is dialled with TLS even if it may be plain.
    /// That lasts until it answers a hello in plain. No other failure ends it.
    pub fn note_capable(&mut self, peer: IpAddr) {
        if self.capable.len() == MAX_CAPABLE {
            self.capable.clear();
        }
        self.capable.insert(peer);
    }

    /// A link, with what its methods need beside it.
    #[inline]
    fn find(&mut self, id: LinkId) -> Option<(&mut Link, Wire<'_, T>, &mut Vec<Event>)> {
        let link = self.links.get_mut(&id)?;
        let wire = Wire { transport: &mut self.inner, link: id, buffer: &mut self.buffer };
        Some((link, wire, &mut self.queued))
    }

    fn dialled(&mut self, id: LinkId, key: ConnKey) -> LinkId {
        let is_capable = self.policy.credentials.is_some() && self.capable.contains(&key.remote);
        if is_capable || !self.policy.allows_plain(key.remote) {
            self.links.insert(id, Link::new(id, key, Stream::Mute, Phase::Dialling));
        }
        id
    }

    fn handle(&mut self, event: Event, now: Time) {
        let id = match event {
            Event::Incoming { link, key } if self.policy.credentials.is_some() => {
                return self.receive(link, key, now);
            }
            _ => link_of(&event),
        };
        if let Some(arrival) = id.and_then(|id| self.arrivals.wake(id)) {
            if let Event::Failed { failure, .. } = event {
                arrival.failure = Some(failure);
            }
            return;
        }
        let Some((link, mut wire, events)) = id.and_then(|id| self.find(id)) else {
            return self.queued.push(event);
        };
        match event {
            _ if link.phase == Phase::Dialling => {
                let id = wire.link;
                self.continue_dialling(id, event, now);
            }
            Event::Readable(_) => link.announce_readable(events),
            Event::Writable(_) => link.resume_writing(&mut wire, events),
            Event::Failed { failure, .. } => _ = link.fail(failure, events),
            _ => {}
        }
    }

    fn continue_dialling(&mut self, id: LinkId, event: Event, now: Time) {
        let credentials = self.policy.credentials.clone();
        let Some((link, mut wire, events)) = self.find(id).filter(|(link, ..)| !link.has_failed())
        else {
            return;
        };
        let peer = link.key.remote;
        let result = match (&mut link.stream, &event, credentials) {
            // An alert that came before a close says more than the close, so it is read first.
            (Stream::Tls(session), ..) => session.shake_hands(&mut wire),
            (_, Event::Established { .. }, Some(credentials)) => Session::client(credentials, peer)
                .and_then(|mut session| {
                    let result = session.shake_hands(&mut wire);
                    link.stream = Stream::Tls(session);
                    result
                }),
            _ => Ok(false),
        };
        if result == Ok(true) {
            link.open(events);
            link.resume_writing(&mut wire, events);
        }
        match (result, event) {
            (Err(failure), _) => self.abandon_dial(id, peer, failure),
            (Ok(true), Event::Failed { failure, .. }) => _ = link.fail(failure, events),
            (Ok(false), Event::Failed { failure, .. }) => link.cut(failure, events),
            (Ok(true), _) => self.note_authenticated(peer, now),
            (Ok(false), _) => {}
        }
    }

    fn abandon_dial(&mut self, id: LinkId, peer: IpAddr, mut failure: Failure) {
        if failure.cause().0 == Reason::TlsPlainRefused && self.policy.allows_plain(peer) {
            self.capable.remove(&peer);
            failure = DropReason::Reconfigured.with("the peer has stopped using TLS, as it may");
        }
        if let Some((link, _, events)) = self.find(id) {
            link.cut(failure, events);
        }
    }

    fn note_authenticated(&mut self, peer: IpAddr, now: Time) {
        self.note_capable(peer);
        self.review_at.get_or_insert(now);
    }
}

fn link_of(event: &Event) -> Option<LinkId> {
    match *event {
        Event::Incoming { link, .. }
        | Event::Established { link, .. }
        | Event::Readable(link)
        | Event::Writable(link)
        | Event::Failed { link, .. } => Some(link),
        Event::ListenerFailed { .. } | Event::Device { .. } => None,
    }
}

impl<T: Transport + ?Sized> Transport for TlsTransport<T> {
    /// Those of a link that [is plain](Self::is_plain). Any other copies what it is lent.
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn listen(&mut self, local: IpAddr) -> Result<(), ListenError> {
        self.inner.listen(local)
    }

    fn unlisten(&mut self, local: IpAddr) {
        self.inner.unlisten(local);
        self.unlistened.push(local);
    }

    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        self.inner.connect(key).map(|id| self.dialled(id, key))
    }

    fn connect_path(&mut self, key: ConnKey, path: u8) -> Result<LinkId, Failure> {
        self.inner.connect_path(key, path).map(|id| self.dialled(id, key))
    }

    fn path_of(&self, id: LinkId) -> u8 {
        self.inner.path_of(id)
    }

    fn accept(&mut self, id: LinkId) -> Result<(), Failure> {
        match self.find(id) {
            Some((link, mut wire, events)) if link.phase == Phase::Offered => {
                link.open(events);
                link.resume_writing(&mut wire, events);
                Ok(())
            }
            Some(_) => Ok(()),
            None => self.inner.accept(id),
        }
    }

    #[inline]
    fn write(&mut self, id: LinkId, slices: &[IoSlice<'_>]) -> Result<usize, Failure> {
        match self.find(id) {
            Some((link, mut wire, events)) => link.write(&mut wire, slices, events),
            None => self.inner.write(id, slices),
        }
    }

    fn lend(&mut self, id: LinkId, slices: &[IoSlice<'_>]) -> Result<usize, Failure> {
        if self.is_plain(id) { self.inner.lend(id, slices) } else { self.write(id, slices) }
    }

    #[inline]
    fn read(&mut self, id: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        match self.find(id) {
            Some((link, mut wire, events)) => link.read(&mut wire, into, events),
            None => self.inner.read(id, into),
        }
    }

    /// Under TLS it counts encrypted bytes, which are a few more than were written.
    fn in_flight(&self, id: LinkId) -> Option<usize> {
        let unsent =
            self.links.get(&id).and_then(Link::session).map_or(0, |session| session.unsent);
        Some(self.inner.in_flight(id)? + unsent)
    }

    /// Under TLS they count encrypted bytes, and those of the handshake.
    fn tcp_stats(&self, id: LinkId) -> Option<TcpStats> {
        self.inner.tcp_stats(id)
    }

    fn set_tos(&mut self, id: LinkId, tos: u8) {
        self.inner.set_tos(id, tos);
    }

    fn half_close(&mut self, id: LinkId) {
        match self.find(id) {
            Some((Link { stream: Stream::Tls(session), .. }, mut wire, _)) => {
                session.half_close(&mut wire)
            }
            _ => self.inner.half_close(id),
        }
    }

    fn seal(&mut self, id: LinkId) {
        self.inner.seal(id);
    }

    fn close(&mut self, id: LinkId) {
        if let Some((Link { stream: Stream::Tls(session), .. }, mut wire, _)) = self.find(id) {
            session.half_close(&mut wire);
        }
        self.links.remove(&id);
        self.inner.close(id);
        self.queued.retain(|event| link_of(event) != Some(id));
    }

    fn info(&self, id: LinkId) -> Option<LinkInfo> {
        self.inner
            .info(id)
            .filter(|_| self.links.get(&id).is_none_or(|link| link.phase == Phase::Open))
    }

    fn poll(&mut self, now: Time, events: &mut Vec<Event>) {
        let mut polled = std::mem::take(&mut self.polled);
        self.inner.poll(now, &mut polled);
        polled.drain(..).for_each(|event| self.handle(event, now));
        self.polled = polled;
        self.serve_arrivals(now);
        if self.review_at.is_some_and(|due| due <= now) {
            self.review_expiry(now);
        }
        events.append(&mut self.queued);
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.queued.is_empty() && self.unlistened.is_empty() && self.inner.prepare_to_sleep()
    }

    fn deadline(&self) -> Option<Time> {
        [self.inner.deadline(), self.arrivals.deadline(), self.review_at]
            .into_iter()
            .flatten()
            .min()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.inner.descriptor()
    }
}
