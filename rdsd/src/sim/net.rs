//! Virtual time, and links that behave like TCP connections or queue pairs.
//!
//! Packets arrive in order. One that meets a partition is sent again later, each time after a
//! longer wait, so an old link can speak up long after its successor has. A link holds a bounded
//! number of bytes, so an end that does not read stops the other from writing.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use rds_proto::DropReason::{
    ConnConnectFail, IbDisconnectedEvent, IbQpEvent, IbRejectedEvent, IbSendCompErr, TcpStateClose,
};
use rds_proto::transport::{Event, Greeting, LinkId};
use rds_proto::{ConnKey, Failure, Time, TransportKind};

use super::{Host, MAX_HOSTS, MILLISECOND, SECOND, host_of, in_network, span, untranslated};

/// Something that is due at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Packet(usize),
    Turn(Host),
    App(usize),
    Deferred(usize),
}

#[derive(Debug)]
enum Packet {
    Request,
    Reply,
    Ready,
    Data(Vec<u8>),
    Fin,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Unborn,
    Dialling,
    /// TCP has answered by itself, and the daemon has not heard of the link yet.
    SynReceived,
    Offered,
    Accepting,
    Open,
    /// Closed in good order. TCP still sends what was written.
    Orphan,
    Gone,
}

/// One end of a link. The other end's index differs in its lowest bit.
struct End {
    host: Host,
    key: ConnKey,
    phase: Phase,
    /// Each with its time of arrival.
    sent: VecDeque<(Time, Packet)>,
    received: VecDeque<u8>,
    /// Bytes written that have not arrived at the other end.
    in_flight: usize,
    failure: Option<Failure>,
    /// When the first packet was first lost.
    stuck: Option<Time>,
    scheduled: bool,
    /// `Readable` was given, and no read has come up short since.
    readable: bool,
    /// A write came up short, and `Writable` is owed.
    blocked: bool,
    half_closed: bool,
    sealed: bool,
}

/// What the network is like.
#[derive(Clone, Copy, Debug)]
pub struct Wiring {
    pub kind: TransportKind,
    pub latency: Duration,
    /// How long each packet occupies a link.
    pub pace: Duration,
    /// The most bytes in a packet.
    pub packet: usize,
    /// Bytes that can be written and not yet read.
    pub window: usize,
    /// How long a queue pair tries to send before it fails.
    pub retry_limit: Duration,
}

/// What stands between a host and all others: NAT, a firewall, or both.
#[derive(Clone, Copy, Debug)]
pub struct Gateway {
    /// The first byte of the host's addresses, as others see them. Its own is 10.
    pub network: u8,
    pub inbound: Inbound,
}

/// What becomes of a request for a link to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inbound {
    Dropped,
    Refused,
    Forwarded,
}

impl Gateway {
    pub fn translate(self, address: IpAddr) -> IpAddr {
        in_network(address, self.network)
    }
}

pub struct Net {
    pub now: Time,
    pub rng: Rng,
    pub wiring: Wiring,
    /// How many faults stop packets from one host to another.
    pub cuts: [[u32; MAX_HOSTS]; MAX_HOSTS],
    pub listening: [bool; MAX_HOSTS],
    pub gateways: [Option<Gateway>; MAX_HOSTS],
    /// The hosts that run Linux's RDS, which shows when a queue pair is set up.
    pub is_linux: [bool; MAX_HOSTS],
    pub events: [VecDeque<(LinkId, Event)>; MAX_HOSTS],
    agenda: BinaryHeap<Reverse<(Time, Due)>>,
    ends: Vec<End>,
}

impl Net {
    pub fn new(wiring: Wiring, rng: Rng) -> Self {
        Self {
            now: Time::default(),
            rng,
            wiring,
            cuts: Default::default(),
            listening: Default::default(),
            gateways: Default::default(),
            is_linux: Default::default(),
            events: Default::default(),
            agenda: BinaryHeap::new(),
            ends: Vec::new(),
        }
    }

    pub fn schedule(&mut self, at: Time, due: Due) {
        self.agenda.push(Reverse((at.max(self.now), due)));
    }

    /// Moves the clock to the next thing due by `limit`, or else to `limit`.
    pub fn advance(&mut self, limit: Time) -> Option<Due> {
        let next = self.agenda.peek().map(|next| next.0).filter(|(at, _)| *at <= limit);
        self.now = next.map_or(limit, |(at, _)| at);
        next.and_then(|_| self.agenda.pop()).map(|Reverse((_, due))| due)
    }

    pub fn connect(&mut self, key: ConnKey) -> LinkId {
        // TCP's handshake does not name a lane.
        let tos = if self.is_tcp() { 0 } else { key.tos };
        let seen =
            self.gateways[host_of(key.local)].map_or(key.local, |it| it.translate(key.local));
        let theirs = ConnKey { local: untranslated(key.remote), remote: seen, tos };
        for (key, phase) in [(key, Phase::Dialling), (theirs, Phase::Unborn)] {
            self.ends.push(End {
                host: host_of(key.local),
                key,
                phase,
                sent: VecDeque::new(),
                received: VecDeque::new(),
                failure: None,
                stuck: None,
                scheduled: false,
                in_flight: 0,
                readable: false,
                blocked: false,
                half_closed: false,
                sealed: false,
            });
        }
        let end = self.ends.len() - 2;
        self.send(end, Packet::Request);
        LinkId(end as u64)
    }

    pub fn accept(&mut self, link: LinkId) {
        let end = link.0 as usize;
        if self.is_tcp() {
            if self.ends[end].phase != Phase::Open {
                self.establish(end);
            }
        } else if self.ends[end].failure.is_none() {
            self.ends[end].phase = Phase::Accepting;
            self.send(end, Packet::Reply);
        }
    }

    /// Returns how many bytes there was room for.
    pub fn write(&mut self, link: LinkId, bytes: &[u8]) -> Result<usize, Failure> {
        let end = link.0 as usize;
        self.ends[end].failure.clone().map_or(Ok(()), Err)?;
        assert_eq!(self.ends[end].phase, Phase::Open, "wrote to {link:?}");
        let count = if self.ends[end].half_closed { 0 } else { self.room(end).min(bytes.len()) };
        for packet in bytes[..count].chunks(self.wiring.packet) {
            self.send(end, Packet::Data(packet.to_vec()));
        }
        self.ends[end].in_flight += count;
        self.ends[end].blocked |= count < bytes.len();
        Ok(count)
    }

    /// A link's failure comes after all that it has received.
    pub fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Failure> {
        let end = link.0 as usize;
        let End { received, failure, readable, .. } = &mut self.ends[end];
        let count = received.len().min(into.len());
        failure.clone().filter(|_| count == 0).map_or(Ok(()), Err)?;
        received.read_exact(&mut into[..count]).expect("the bytes are there");
        *readable &= count == into.len();
        if failure.is_some() {
            self.offer_bytes(end);
        }
        self.offer_room(end ^ 1);
        Ok(count)
    }

    /// Bytes written that the other end's TCP has not acknowledged.
    pub fn in_flight(&self, link: LinkId) -> Option<usize> {
        self.is_tcp().then_some(self.ends[link.0 as usize].in_flight)
    }

    /// An empty packet, which fails the link if its other end has gone.
    pub fn keep_alive(&mut self, link: LinkId) {
        let End { phase, ref sent, ref failure, .. } = self.ends[link.0 as usize];
        if phase == Phase::Open && sent.is_empty() && failure.is_none() {
            self.send(link.0 as usize, Packet::Data(Vec::new()));
        }
    }

    pub fn half_close(&mut self, link: LinkId) {
        let end = link.0 as usize;
        if self.ends[end].phase == Phase::Open && self.ends[end].failure.is_none() {
            self.ends[end].half_closed = true;
            self.send(end, Packet::Fin);
        }
    }

    pub fn seal(&mut self, link: LinkId) {
        self.ends[link.0 as usize].sealed = true;
    }

    pub fn close(&mut self, link: LinkId) {
        let end = link.0 as usize;
        let End { host, phase, ref received, sealed, .. } = self.ends[end];
        let orderly = self.is_tcp() && phase == Phase::Open && received.is_empty() && !sealed;
        self.events[host].retain(|&(id, _)| id != link);
        if orderly {
            self.ends[end].phase = Phase::Orphan;
            self.send(end, Packet::Fin);
        } else {
            self.ends[end].phase = Phase::Gone;
            self.abort(end);
        }
    }

    /// The links that a host's daemon holds, or has been offered.
    pub fn links_of(&self, host: Host) -> Vec<LinkId> {
        use Phase::*;
        let held = |end: &End| matches!(end.phase, Dialling | Offered | Accepting | Open);
        let ends = (0..).zip(&self.ends).filter(|(_, end)| end.host == host && held(end));
        ends.map(|(index, _)| LinkId(index)).collect()
    }

    /// Kills one end and some of what it has sent, as `ss -K` does. The other end may not hear.
    pub fn sever(&mut self, link: LinkId, silently: bool) {
        let end = link.0 as usize;
        self.fail(end, if self.is_tcp() { TcpStateClose } else { IbQpEvent }.with("severed"));
        let kept = self.rng.usize(..=self.ends[end].sent.len());
        self.ends[end].sent.truncate(kept);
        if !silently {
            self.abort(end);
        }
    }

    /// Ends a host's links with not a word to their peers.
    pub fn forget_links(&mut self, host: Host) {
        for end in self.ends.iter_mut().filter(|end| end.host == host) {
            if end.phase != Phase::Unborn {
                (end.phase, end.sealed) = (Phase::Gone, false);
                end.sent.clear();
            }
        }
        self.events[host].clear();
    }

    /// Delivers the packets of one end that are due.
    pub fn carry(&mut self, from: usize) {
        let (source, target) = (self.ends[from].host, self.ends[from ^ 1].host);
        let mut next = None;
        while let Some((at, packet)) = self.ends[from].sent.front() {
            if *at > self.now {
                next = Some(*at);
                break;
            }
            if self.cuts[source][target] > 0 || self.ignores(from ^ 1, packet) {
                next = self.lose(from);
                break;
            }
            let (_, packet) = self.ends[from].sent.pop_front().expect("it was just there");
            self.ends[from].stuck = None;
            self.arrive(from ^ 1, packet);
        }
        self.ends[from].scheduled = next.is_some();
        next.inspect(|&at| self.schedule(at, Due::Packet(from)));
        self.offer_room(from);
    }

    /// A dead queue pair is silent, where TCP answers with a reset. If that cannot get through, the
    /// sender hears nothing either, and tries again.
    fn ignores(&self, end: usize, packet: &Packet) -> bool {
        let End { host, phase, sealed, ref failure, .. } = self.ends[end];
        if matches!(packet, Packet::Request) && self.inbound(host) == Inbound::Dropped {
            return true;
        }
        let dead = phase == Phase::Gone || failure.is_some();
        let unheard = !self.is_tcp() || self.cuts[host][self.ends[end ^ 1].host] > 0;
        if dead { unheard && matches!(packet, Packet::Data(_)) } else { sealed && self.is_tcp() }
    }

    fn inbound(&self, host: Host) -> Inbound {
        self.gateways[host].map_or(Inbound::Forwarded, |gateway| gateway.inbound)
    }

    /// An end's first packet is lost. Returns when it is sent again, if ever.
    fn lose(&mut self, from: usize) -> Option<Time> {
        let (tcp, end) = (self.is_tcp(), &mut self.ends[from]);
        let (_, packet) = end.sent.front()?;
        let waited = self.now - *end.stuck.get_or_insert(self.now);
        let dead = end.phase == Phase::Gone || end.failure.is_some();
        let unowned = matches!(end.phase, Phase::Orphan | Phase::SynReceived);
        if dead || (unowned && waited > 30 * SECOND) || matches!(packet, Packet::Reset) {
            end.sent.clear();
            return None;
        }
        let delay = match packet {
            // Linux's first waits, which double. Its RDMA CM waits 2^20 times 4.096 µs.
            Packet::Request | Packet::Reply if tcp => waited + SECOND,
            _ if tcp => waited + 200 * MILLISECOND,
            Packet::Request | Packet::Reply => 4295 * MILLISECOND,
            _ if waited < self.wiring.retry_limit => self.wiring.retry_limit / 7,
            _ => {
                end.sent.clear();
                self.fail(from, IbSendCompErr.with("retries exceeded"));
                return None;
            }
        };
        Some(self.now + delay)
    }

    fn arrive(&mut self, end: usize, packet: Packet) {
        let End { host, key, phase, ref failure, .. } = self.ends[end];
        let listening = self.listening[host] && self.inbound(host) == Inbound::Forwarded;
        let tcp = self.is_tcp();
        let alive = failure.is_none();
        match (packet, phase) {
            (Packet::Reset, _) => {
                self.ends[end].sent.clear();
                let reason = match (phase, tcp) {
                    (Phase::Dialling, true) => ConnConnectFail,
                    (Phase::Dialling, false) => IbRejectedEvent,
                    (_, true) => TcpStateClose,
                    (_, false) => IbDisconnectedEvent,
                };
                self.fail(end, reason.with("reset by the peer"));
            }
            (Packet::Request, Phase::Unborn) if listening && tcp => {
                self.ends[end].phase = Phase::SynReceived;
                self.send(end, Packet::Reply);
            }
            (Packet::Request, Phase::Unborn) | (Packet::Ready, Phase::SynReceived) if listening => {
                self.ends[end].phase = Phase::Offered;
                self.notify(end, |link| Event::Incoming { link, key });
            }
            (Packet::Reply, Phase::Dialling) if alive => {
                self.send(end, Packet::Ready);
                self.establish(end);
            }
            (Packet::Ready, Phase::Accepting) if alive => self.establish(end),
            (Packet::Data(bytes), Phase::Offered | Phase::Open) if alive => {
                self.ends[end ^ 1].in_flight -= bytes.len();
                self.ends[end].received.extend(&bytes);
                if !bytes.is_empty() {
                    self.offer_bytes(end);
                }
            }
            (Packet::Fin, _) => self.fail(end, TcpStateClose.with("closed by the peer")),
            _ => {
                if matches!(phase, Phase::Unborn | Phase::SynReceived | Phase::Orphan) {
                    self.ends[end].phase = Phase::Gone;
                }
                self.abort(end);
            }
        }
    }

    fn establish(&mut self, end: usize) {
        self.ends[end].phase = Phase::Open;
        let greeting = match self.is_linux[self.ends[end ^ 1].host] {
            _ if self.is_tcp() => Greeting::Unknown,
            true => Greeting::Kernel { ack: 0 },
            false => Greeting::Rdsd,
        };
        self.notify(end, |link| Event::Established { link, greeting });
        if let Some(failure) = self.ends[end].failure.clone() {
            self.notify(end, |link| Event::Failed { link, failure });
        }
    }

    fn fail(&mut self, end: usize, failure: Failure) {
        match self.ends[end].phase {
            Phase::Unborn | Phase::SynReceived | Phase::Orphan | Phase::Gone => {
                self.ends[end].phase = Phase::Gone
            }
            _ if self.ends[end].failure.is_some() => {}
            phase => {
                self.ends[end].failure = Some(failure.clone());
                // A TCP link is not watched until it is accepted.
                if !(phase == Phase::Offered && self.is_tcp()) {
                    self.offer_bytes(end);
                    self.notify(end, |link| Event::Failed { link, failure });
                }
            }
        }
    }

    /// What is on the wire goes on, followed by a reset. Nothing is sent again.
    fn abort(&mut self, end: usize) {
        if self.ends[end].stuck.take().is_some() {
            self.ends[end].sent.clear();
        }
        self.send(end, Packet::Reset);
    }

    fn send(&mut self, from: usize, packet: Packet) {
        let Wiring { latency, pace, .. } = self.wiring;
        let (flight, end) = (span(&mut self.rng, latency, 4 * latency), &mut self.ends[from]);
        let at = end.sent.back().map_or(self.now, |&(last, _)| last + pace).max(self.now + flight);
        end.sent.push_back((at, packet));
        if !std::mem::replace(&mut end.scheduled, true) {
            self.schedule(at, Due::Packet(from));
        }
    }

    fn room(&self, end: usize) -> usize {
        self.wiring
            .window
            .saturating_sub(self.ends[end].in_flight + self.ends[end ^ 1].received.len())
    }

    fn offer_room(&mut self, end: usize) {
        if self.ends[end].blocked && self.ends[end].phase == Phase::Open && self.room(end) > 0 {
            self.ends[end].blocked = false;
            self.notify(end, Event::Writable);
        }
    }

    fn offer_bytes(&mut self, end: usize) {
        let End { phase, readable, .. } = &mut self.ends[end];
        if *phase == Phase::Open && !std::mem::replace(readable, true) {
            self.notify(end, Event::Readable);
        }
    }

    fn notify(&mut self, end: usize, event: impl FnOnce(LinkId) -> Event) {
        let link = LinkId(end as u64);
        self.events[self.ends[end].host].push_back((link, event(link)));
    }

    pub fn is_tcp(&self) -> bool {
        self.wiring.kind == TransportKind::Tcp
    }
}
