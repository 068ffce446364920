//! A model of Linux's RDS as a peer, with one socket, written from `docs/wire.md`.
//!
//! It has the habits that rdsd must cope with. Over TCP it never acknowledges in RDS, and frees a
//! message as soon as TCP has delivered it. It has room for one link, and closes any other unread.
//! Only the lower address keeps a link that it dials. It drops a repeated message only if that is
//! flagged as retransmitted. Over RDMA it acknowledges only when asked.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use rds_proto::congestion;
use rds_proto::transport::{Event, LinkId};
use rds_proto::wire::{Extensions, HEADER_LEN, Header, PING_PORT, PROBE_PORT, flag};
use rds_proto::{ConnKey, Time};

use super::audit::Audit;
use super::net::Net;
use super::{MILLISECOND, SECOND, host_of, span};

/// How often it tests an idle link, and how long it lets an attempt hang. Linux tests only TCP. On
/// RDMA this stands for other traffic, without which it never finds out that a peer has vanished.
const KEEPALIVE: Duration = Duration::from_secs(5);

/// A numbered frame that has not been freed.
struct Queued {
    header: Header,
    payload: Vec<u8>,
    /// The link's byte count after it, once it has been given to the present link.
    ends_at: Option<usize>,
}

#[derive(Default)]
struct Link {
    is_up: bool,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    /// Bytes put in the outbox, ever.
    total: usize,
}

#[derive(Default)]
struct Conn {
    link: Option<(LinkId, Link)>,
    last_sent: u64,
    next_expected: u64,
    queue: VecDeque<Queued>,
    /// The peer's congestion map.
    map: Vec<u64>,
    owes_map: bool,
    owes_ack: bool,
    knows_paths: bool,
    /// It has been up or has been asked for, so it dials again.
    wanted: bool,
    /// When it next dials, gives up an attempt, or sends a keepalive.
    due: Time,
}

pub struct Linux {
    pub address: SocketAddr,
    /// `net.rds.ping_enable`.
    pub answers_pings: bool,
    /// The destination and length of each message that its application has yet to send.
    pub plan: VecDeque<(SocketAddr, usize)>,
    /// While this is above zero its port is congested. Messages are still taken.
    congestion: u32,
    conns: BTreeMap<ConnKey, Conn>,
    changed: bool,
}

impl Linux {
    pub fn new(address: SocketAddr) -> Self {
        let (plan, conns) = Default::default();
        Self { address, answers_pings: true, plan, congestion: 0, conns, changed: false }
    }

    pub fn send(&mut self, to: SocketAddr, len: usize) {
        self.plan.push_back((to, len));
        self.changed = true;
    }

    /// Adds a reason for its port to be congested, or takes one away.
    pub fn congest(&mut self, more: bool) {
        self.congestion = if more { self.congestion + 1 } else { self.congestion - 1 };
        self.conns.values_mut().for_each(|conn| conn.owes_map = true);
        self.changed = true;
    }

    pub fn is_finished(&self) -> bool {
        self.plan.is_empty()
    }

    /// When it wants its next turn, if no packet comes first.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let waiting = self.conns.values().filter(|conn| conn.wanted || conn.link.is_some());
        self.changed.then_some(now).or(waiting.map(|conn| conn.due).min())
    }

    pub fn turn(&mut self, net: &mut Net, audit: &mut Audit) {
        self.changed = false;
        while let Some((id, event)) = net.events[host_of(self.address.ip())].pop_front() {
            self.handle(net, audit, id, event);
        }
        self.run_application(audit);
        let (word, bit) = congestion::locate(self.address.port());
        let map = || std::iter::repeat_n(0, word).chain([bit * u64::from(self.congestion > 0)]);
        for (&key, conn) in &mut self.conns {
            conn.run_timer(net, key);
            conn.transmit(net, map());
        }
    }

    /// Its application blocks while the destination port is congested.
    fn run_application(&mut self, audit: &mut Audit) {
        while let Some(&(to, len)) = self.plan.front() {
            let key = ConnKey { local: self.address.ip(), remote: to.ip(), tos: 0 };
            let (conn, (word, bit)) =
                (self.conns.entry(key).or_default(), congestion::locate(to.port()));
            conn.wanted = true;
            if conn.map.get(word).is_some_and(|word| word & bit != 0) {
                return audit.count("Linux waits for congestion");
            }
            let header = Header::new(self.address.port(), to.port(), len as u32);
            conn.enqueue(header, audit.compose((self.address, to), len));
            audit.accept((self.address, to), len);
            self.plan.pop_front();
        }
    }

    fn handle(&mut self, net: &mut Net, audit: &mut Audit, id: LinkId, event: Event) {
        if let Event::Incoming { key, .. } = event {
            return self.conns.entry(key).or_default().offer(net, audit, key, id);
        }
        let has_link = |conn: &Conn| conn.link.as_ref().is_some_and(|(own, _)| *own == id);
        let Some((&key, conn)) = self.conns.iter_mut().find(|(_, conn)| has_link(conn)) else {
            return;
        };
        if let Event::Established { .. } = event {
            conn.come_up(net, key);
        }
        for (header, payload) in conn.read_frames(net) {
            let from = SocketAddr::new(key.remote, header.source.get());
            if !conn.is_news(net, &header, &payload) {
                continue;
            }
            match header.destination.get() {
                PING_PORT if self.answers_pings => {
                    conn.enqueue(Header::new(PING_PORT, from.port(), 0), Vec::new());
                }
                port if port == self.address.port() => {
                    audit.receive((from, self.address), &payload)
                }
                _ => {}
            }
        }
        if let Event::Failed { .. } = event {
            conn.go_down(net);
        }
    }
}

impl Conn {
    fn enqueue(&mut self, header: Header, payload: Vec<u8>) {
        self.last_sent += 1;
        let header = Header { sequence: self.last_sent.into(), ..header };
        self.queue.push_back(Queued { header, payload, ends_at: None });
    }

    /// The peer has dialled.
    fn offer(&mut self, net: &mut Net, audit: &mut Audit, key: ConnKey, id: LinkId) {
        self.wanted = true;
        if net.is_tcp() && key.is_lower() {
            // It takes this as a request to dial back.
            net.close(id);
            self.due = if self.link.is_none() { net.now } else { self.due };
        } else if net.is_tcp() && self.link.as_ref().is_some_and(|(_, link)| !link.is_up) {
            // Its own attempt was only such a request.
            self.go_down(net);
            self.offer(net, audit, key, id);
        } else if let Some((_, link)) = &self.link {
            audit.count("Linux refuses a link");
            net.close(id);
            if link.is_up && !net.is_tcp() {
                self.go_down(net);
            }
        } else {
            (self.link, self.due) = (Some((id, Link::default())), net.now + KEEPALIVE);
            net.accept(id);
            if net.is_tcp() {
                self.start_session(net);
                self.probe();
            }
        }
    }

    fn come_up(&mut self, net: &mut Net, key: ConnKey) {
        let is_up = self.link.as_ref().is_some_and(|(_, link)| link.is_up);
        match is_up {
            true => {}
            false if net.is_tcp() && !key.is_lower() => {
                self.go_down(net);
                self.due = net.now + SECOND;
            }
            false => self.start_session(net),
        }
    }

    fn start_session(&mut self, net: &Net) {
        self.link.iter_mut().for_each(|(_, link)| link.is_up = true);
        (self.owes_map, self.due) = (true, net.now + KEEPALIVE);
    }

    /// Offers eight paths, unless it knows the peer's number.
    fn probe(&mut self) {
        if !self.knows_paths {
            let extensions = Extensions { paths: Some(8), ..Extensions::default() }.encode();
            self.enqueue(
                Header { extensions, ..Header::new(PROBE_PORT, PING_PORT, 0) },
                Vec::new(),
            );
        }
    }

    fn go_down(&mut self, net: &mut Net) {
        // Whatever TCP has delivered is never sent again, whether or not the peer has read it.
        if let Some((id, link)) = &self.link
            && let Some(in_flight) = net.in_flight(*id)
        {
            let delivered = link.total - link.outbox.len() - in_flight;
            self.queue.retain(|queued| queued.ends_at.is_none_or(|end| end > delivered));
        }
        self.link.take().inspect(|(id, _)| net.close(*id));
        for queued in &mut self.queue {
            queued.header.flags |= queued.ends_at.take().map_or(0, |_| flag::RETRANSMITTED);
        }
        self.due = net.now + span(&mut net.rng, MILLISECOND, SECOND);
    }

    fn run_timer(&mut self, net: &mut Net, key: ConnKey) {
        if net.now < self.due {
            return;
        }
        self.due = net.now + KEEPALIVE;
        match &self.link {
            Some((id, link)) if link.is_up => net.keep_alive(*id),
            Some(_) => self.go_down(net),
            None if self.wanted => self.link = Some((net.connect(key), Link::default())),
            None => {}
        }
    }

    fn read_frames(&mut self, net: &mut Net) -> Vec<(Header, Vec<u8>)> {
        let Some((id, link)) = self.link.as_mut().filter(|(_, link)| link.is_up) else {
            return Vec::new();
        };
        let mut buffer = [0; 16 << 10];
        while let Ok(count @ 1..) = net.read(*id, &mut buffer) {
            link.inbox.extend(&buffer[..count]);
        }
        let (mut frames, mut rest) = (Vec::new(), &link.inbox[..]);
        while let Some(header) = Header::peek(rest)
            && let len = header.check().expect("rdsd sent a bad header")
            && let Some((payload, after)) = rest[HEADER_LEN..].split_at_checked(len)
        {
            frames.push((*header, payload.to_vec()));
            rest = after;
        }
        link.inbox.drain(..link.inbox.len() - rest.len());
        frames
    }

    /// Deals with the parts of a frame that are the connection's, and says if a message is left.
    fn is_news(&mut self, net: &Net, header: &Header, payload: &[u8]) -> bool {
        assert!(!header.has(flag::REPORT | flag::UNDELIVERED), "Linux was sent {header:?}");
        let ([5, _, _, first_unknown, ..] | [first_unknown, ..]) = header.extensions;
        assert_eq!(first_unknown, 0, "Linux was sent an extension that it lacks: {header:?}");
        if !net.is_tcp() {
            self.queue
                .retain(|queued| queued.ends_at.is_none() || queued.header.sequence > header.ack);
            self.owes_ack |= header.has(flag::ACK_REQUIRED);
        }
        if header.is_map() {
            self.map = congestion::decode(payload).collect();
            return false;
        }
        if header.is_bare() && !net.is_tcp() {
            return false;
        }
        // It would take this for a message, and start counting again.
        assert!(header.sequence != 0, "Linux was sent {header:?}");
        if header.has(flag::RETRANSMITTED) && header.sequence.get() < self.next_expected {
            return false;
        }
        self.next_expected = header.sequence.get() + 1;
        self.knows_paths |= [header.source, header.destination].contains(&PROBE_PORT.into());
        true
    }

    fn transmit(&mut self, net: &mut Net, map: impl Iterator<Item = u64>) {
        let Some((id, link)) = self.link.as_mut().filter(|(_, link)| link.is_up) else { return };
        let mut bytes = Vec::new();
        if std::mem::take(&mut self.owes_map) {
            congestion::encode(map, &mut bytes);
        }
        let (ack, asks) = match net.is_tcp() {
            true => (0, 0),
            false => (self.next_expected.saturating_sub(1), flag::ACK_REQUIRED),
        };
        for queued in self.queue.iter_mut().filter(|queued| queued.ends_at.is_none()) {
            let header =
                Header { ack: ack.into(), flags: queued.header.flags | asks, ..queued.header };
            bytes.extend([header.bytes(), &queued.payload].concat());
            queued.ends_at = Some(link.total + bytes.len());
        }
        if std::mem::take(&mut self.owes_ack) {
            bytes.extend(Header { ack: ack.into(), ..Header::new(0, 0, 0) }.bytes());
        }
        link.total += bytes.len();
        link.outbox.extend(bytes);
        if !link.outbox.is_empty() {
            // A failure is dealt with when its event comes.
            let written = net.write(*id, link.outbox.make_contiguous()).unwrap_or(0);
            link.outbox.drain(..written);
        }
    }
}
