//! A transport whose links the script controls.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::{IoSlice, Read};
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use rds_proto::transport::{
    Capabilities, Event, Greeting, LinkId, LinkInfo, ListenError, Transport,
};
use rds_proto::wire::{Extensions, HEADER_LEN, Header, PING_PORT, flag};
use rds_proto::{ConnKey, DropReason, Failure, Time, TransportKind};

use crate::bundles;
use crate::grants::Grants;
use crate::observer::Observer;
use crate::operation_frames::Frames;

#[derive(Default)]
pub struct Link {
    key: Option<ConnKey>,
    pub established: bool,
    pub failure: Option<Failure>,
    pub incoming: VecDeque<u8>,
    /// The last of those bytes that have yet to arrive.
    pub late: usize,
    /// Whether the script has sent anything, a greeting with grants, and a frame past the limit.
    spoken: bool,
    pub offers_grants: bool,
    pub sent_too_much: bool,
    pub grants: Grants,
    pub operations: Frames,
    bundle: bundles::Reader,
    /// Bytes that the daemon may still write.
    pub room: usize,
    /// The most that one read gives.
    pub stride: usize,
    pub in_flight: usize,
    /// The last sequence that the script gave a frame.
    pub sent: u64,
    /// What the daemon has written: its generation, last sequence and last ping's port.
    pub generation: u32,
    pub received: u64,
    pub ping: u16,
    /// The part of a header that it has written, and the payload still to come.
    header: Vec<u8>,
    payload: usize,
    /// The whole length of that payload, unless it is a map, an operation or a bundle.
    message_len: Option<usize>,
}

impl Link {
    /// Whatever happens, the daemon writes whole, valid frames.
    fn take(&mut self, mut bytes: &[u8], observer: &mut Observer) {
        while !bytes.is_empty() {
            let skipped = self.payload.min(bytes.len());
            let wanted = (HEADER_LEN - self.header.len()).min(bytes.len() - skipped);
            if let Some(len) = self.message_len.filter(|_| skipped > 0) {
                observer.check_part(&bytes[..skipped], len - self.payload, len);
                if skipped == self.payload {
                    observer.note_length("peer", len);
                }
            }
            self.operations.take(&bytes[..skipped], observer);
            if let Some(last) = self.bundle.take(&bytes[..skipped], observer) {
                self.received = self.received.max(last);
            }
            self.payload -= skipped;
            self.header.extend(&bytes[skipped..][..wanted]);
            bytes = &bytes[skipped + wanted..];
            if let Some(&header) = Header::peek(&self.header) {
                self.payload = header.check().expect("the daemon wrote a bad header");
                let is_message =
                    !(header.is_map() || header.has(flag::OPERATION) || header.is_bundle());
                self.message_len = Some(self.payload).filter(|_| is_message);
                self.operations.begin(header);
                self.bundle.begin(header);
                self.grants.read(&header, observer);
                self.received = self.received.max(header.sequence.get());
                if header.destination == PING_PORT {
                    let identity = Extensions::parse(&header.extensions).rdsd;
                    self.generation = identity.map_or(self.generation, |own| own.generation);
                    self.ping = header.source.get();
                }
                self.header.clear();
            }
        }
    }
}

#[derive(Default)]
pub struct Network {
    /// The open links, oldest first.
    pub links: BTreeMap<LinkId, (TransportKind, Link)>,
    pub events: Vec<(TransportKind, Event)>,
    /// What answers on RDMA. With `None`, attempts on every transport hang.
    pub answer: Option<Greeting>,
    pub observer: Observer,
    made: u64,
}

impl Network {
    fn open(&mut self, kind: TransportKind, key: ConnKey) -> LinkId {
        self.made += 1;
        let (key, room, stride) = (Some(key), usize::MAX, usize::MAX);
        let link = Link { key, room, stride, sent: 1, ..Link::default() };
        self.links.insert(LinkId(self.made), (kind, link));
        LinkId(self.made)
    }

    pub fn knock(&mut self, kind: TransportKind, key: ConnKey) {
        let link = self.open(kind, key);
        self.events.push((kind, Event::Incoming { link, key }));
    }

    fn establish(&mut self, id: LinkId) {
        let Some(((kind, link), answer)) = self.links.get_mut(&id).zip(self.answer) else { return };
        let greeting = if kind.is_rdma() { answer } else { Greeting::Unknown };
        link.established = true;
        self.events.push((*kind, Event::Established { link: id, greeting }));
    }

    pub fn link(&mut self, id: LinkId) -> &mut Link {
        &mut self.links.get_mut(&id).expect("the link is open").1
    }

    /// The links that work, newest first.
    fn working(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        let all = self.links.iter().rev().map(|(&id, (_, link))| (id, link));
        all.filter(|(_, link)| link.established && link.failure.is_none())
    }

    /// A link on which the peer has yet to say what it is.
    pub fn silent_link(&self, key: ConnKey) -> Option<LinkId> {
        self.working().find(|(_, link)| link.key == Some(key) && !link.spoken).map(|(id, _)| id)
    }

    pub fn links_with_grants(&self) -> Vec<(LinkId, ConnKey)> {
        let offering = self.working().filter(|(_, link)| link.offers_grants);
        offering.filter_map(|(id, link)| Some((id, link.key?))).collect()
    }

    pub fn raise(&mut self, id: LinkId, event: Event) {
        self.events.extend(self.links.get(&id).map(|(kind, _)| (*kind, event)));
    }

    /// Lets all but the last `late` bytes arrive.
    pub fn delay(&mut self, id: LinkId, late: usize) {
        let link = self.link(id);
        link.late = late.min(link.incoming.len());
        self.raise(id, Event::Readable(id));
    }

    /// The bytes arrive at once, behind any that were late.
    pub fn feed(&mut self, id: LinkId, bytes: &[u8]) {
        let usable = |(_, link): &&mut (_, Link)| link.established && link.failure.is_none();
        if let Some((kind, link)) = self.links.get_mut(&id).filter(usable) {
            link.incoming.extend(bytes);
            (link.late, link.spoken) = (0, true);
            self.events.push((*kind, Event::Readable(id)));
        }
    }

    pub fn fail(&mut self, id: LinkId) {
        let Some((kind, link)) = self.links.get_mut(&id) else { return };
        link.incoming.truncate(link.incoming.len() - std::mem::take(&mut link.late));
        let reason = if kind.is_rdma() {
            DropReason::IbDisconnectedEvent
        } else {
            DropReason::TcpStateClose
        };
        let failure = reason.with("by the script");
        if link.failure.replace(failure.clone()).is_none() {
            self.events.push((*kind, Event::Failed { link: id, failure }));
        }
    }
}

/// One transport's view of the network.
pub struct Scripted(pub TransportKind, pub Rc<RefCell<Network>>);

impl Transport for Scripted {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.zero_copy = !self.0.is_rdma();
        capabilities
    }

    fn listen(&mut self, _: IpAddr) -> Result<(), ListenError> {
        Ok(())
    }

    fn unlisten(&mut self, _: IpAddr) {}

    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure> {
        let mut network = self.1.borrow_mut();
        let link = network.open(self.0, key);
        network.establish(link);
        Ok(link)
    }

    fn accept(&mut self, link: LinkId) -> Result<(), Failure> {
        self.1.borrow_mut().establish(link);
        Ok(())
    }

    fn write(&mut self, id: LinkId, slices: &[IoSlice<'_>]) -> Result<usize, Failure> {
        let Network { links, observer, .. } = &mut *self.1.borrow_mut();
        let Some((_, link)) = links.get_mut(&id) else { return Ok(0) };
        link.failure.clone().map_or(Ok(()), Err)?;
        let before = link.room;
        for slice in slices {
            let taken = &slice[..slice.len().min(link.room)];
            link.room -= taken.len();
            link.take(taken, observer);
        }
        Ok(before - link.room)
    }

    fn read(&mut self, id: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        let Network { links, events, observer, .. } = &mut *self.1.borrow_mut();
        let Some((_, link)) = links.get_mut(&id) else { return Ok(0) };
        link.failure.clone().filter(|_| link.incoming.is_empty()).map_or(Ok(()), Err)?;
        let arrived = link.incoming.len() - link.late;
        // A long message in tiny pieces would only take time.
        let most = into.len().min(arrived).min(link.stride.max(arrived / 4));
        let count = link.incoming.read(&mut into[..most]).expect("memory can be read");
        if count < arrived || link.failure.is_some() {
            events.push((self.0, Event::Readable(id)));
        } else if count > 0 && link.late > 0 {
            observer.note("read_ended_inside_a_long_frame");
        }
        Ok(count)
    }

    fn in_flight(&self, id: LinkId) -> Option<usize> {
        Some(self.1.borrow().links.get(&id)?.1.in_flight).filter(|_| !self.0.is_rdma())
    }

    fn close(&mut self, link: LinkId) {
        let Network { links, observer, .. } = &mut *self.1.borrow_mut();
        if let Some((_, link)) = links.remove(&link)
            && link.sent_too_much
            && link.incoming.is_empty()
        {
            observer.note("closed_after_a_frame_past_the_limit");
        }
    }

    fn info(&self, _: LinkId) -> Option<LinkInfo> {
        None
    }

    fn poll(&mut self, _: Time, events: &mut Vec<Event>) {
        let mut network = self.1.borrow_mut();
        events.extend(network.events.extract_if(.., |(kind, _)| *kind == self.0).map(|(_, e)| e));
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.1.borrow().events.is_empty()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        unreachable!("an engine that is stepped watches no transport")
    }
}
