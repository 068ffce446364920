//! Virtual time, and links that behave like TCP connections or queue pairs.
//!
//! Packets arrive in order. One that meets a partition is sent again later, each time after a
//! longer wait, so an old link can speak up long after its successor has.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use rds_proto::DropReason::{
    ConnConnectFail, IbDisconnectedEvent, IbQpEvent, IbRejectedEvent, IbSendCompErr, TcpStateClose,
};
use rds_proto::transport::LinkId;
use rds_proto::wire::Header;
use rds_proto::{Failure, Time, TransportKind};

use crate::audit::Message;
use crate::{Host, MAX_HOSTS, MILLISECOND, SECOND, span};

/// The least that is written or read.
#[derive(Clone, Copy, Debug)]
pub enum Chunk {
    /// Bytes from the middle of a long message.
    Part,
    /// The bytes that complete a frame.
    Frame(Header, Option<Message>),
}

/// What a daemon hears from its transport.
#[derive(Clone, Debug)]
pub enum Notice {
    Incoming(Host),
    Established,
    Readable,
    Writable,
    Failed(Failure),
}

/// Something that is due at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Packet(usize),
    Turn(Host),
    Recovery(usize),
}

#[derive(Clone, Copy, Debug)]
enum Packet {
    Request,
    Reply,
    Ready,
    Data(Chunk),
    Fin,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Unborn,
    Dialling,
    /// TCP has answered by itself, and the daemon has not heard of the link yet.
    Embryo,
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
    phase: Phase,
    /// Each with its time of arrival.
    sent: VecDeque<(Time, Packet)>,
    received: VecDeque<Chunk>,
    failure: Option<Failure>,
    /// When the first packet was first lost.
    stuck: Option<Time>,
    scheduled: bool,
    blocked: bool,
    sealed: bool,
}

/// What the network is like.
#[derive(Clone, Copy, Debug)]
pub struct Wiring {
    pub kind: TransportKind,
    pub latency: Duration,
    /// How long each chunk occupies a link.
    pub pace: Duration,
    /// Chunks that can be written and not yet read.
    pub window: usize,
    /// How long a queue pair tries to send before it fails.
    pub retry_limit: Duration,
}

pub struct Net {
    pub now: Time,
    pub rng: Rng,
    pub wiring: Wiring,
    /// How many faults stop packets from one host to another.
    pub cuts: [[u32; MAX_HOSTS]; MAX_HOSTS],
    pub listening: [bool; MAX_HOSTS],
    pub notices: [VecDeque<(LinkId, Notice)>; MAX_HOSTS],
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
            notices: Default::default(),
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

    pub fn connect(&mut self, from: Host, to: Host) -> LinkId {
        for (host, phase) in [(from, Phase::Dialling), (to, Phase::Unborn)] {
            self.ends.push(End {
                host,
                phase,
                sent: VecDeque::new(),
                received: VecDeque::new(),
                failure: None,
                stuck: None,
                scheduled: false,
                blocked: false,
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
            self.establish(end);
        } else if self.ends[end].failure.is_none() {
            self.ends[end].phase = Phase::Accepting;
            self.send(end, Packet::Reply);
        }
    }

    /// Returns whether there was room.
    pub fn write(&mut self, link: LinkId, chunk: Chunk) -> Result<bool, Failure> {
        let end = link.0 as usize;
        self.ends[end].failure.clone().map_or(Ok(()), Err)?;
        assert_eq!(self.ends[end].phase, Phase::Open, "wrote to {link:?}");
        let room = self.has_room(end);
        if room {
            self.send(end, Packet::Data(chunk));
        }
        self.ends[end].blocked = !room;
        Ok(room)
    }

    /// A link's failure comes after all that it has received.
    pub fn read(&mut self, link: LinkId, most: usize) -> Result<Vec<Chunk>, Failure> {
        let End { received, failure, .. } = &mut self.ends[link.0 as usize];
        let chunks: Vec<_> = received.drain(..most.min(received.len())).collect();
        failure.clone().filter(|_| chunks.is_empty()).map_or(Ok(()), Err)?;
        self.offer_room(link.0 as usize ^ 1);
        Ok(chunks)
    }

    pub fn seal(&mut self, link: LinkId) {
        self.ends[link.0 as usize].sealed = true;
    }

    pub fn close(&mut self, link: LinkId) {
        let end = link.0 as usize;
        let End { host, phase, ref received, sealed, .. } = self.ends[end];
        let orderly = self.is_tcp() && phase == Phase::Open && received.is_empty() && !sealed;
        self.notices[host].retain(|&(id, _)| id != link);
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
        self.notices[host].clear();
    }

    /// Delivers the packets of one end that are due.
    pub fn carry(&mut self, from: usize) {
        let (source, target) = (self.ends[from].host, self.ends[from ^ 1].host);
        let mut next = None;
        while let Some(&(at, packet)) = self.ends[from].sent.front() {
            if at > self.now {
                next = Some(at);
                break;
            }
            if self.cuts[source][target] > 0 || self.ignores(from ^ 1, packet) {
                next = self.lose(from, packet);
                break;
            }
            self.ends[from].sent.pop_front();
            self.ends[from].stuck = None;
            self.arrive(from ^ 1, packet);
        }
        self.ends[from].scheduled = next.is_some();
        next.inspect(|&at| self.schedule(at, Due::Packet(from)));
        self.offer_room(from);
    }

    /// A dead queue pair is silent, where TCP answers with a reset.
    fn ignores(&self, end: usize, packet: Packet) -> bool {
        let End { phase, sealed, ref failure, .. } = self.ends[end];
        let dead = phase == Phase::Gone || failure.is_some();
        if self.is_tcp() { sealed && !dead } else { dead && matches!(packet, Packet::Data(_)) }
    }

    /// Returns when a lost packet is sent again, if ever.
    fn lose(&mut self, from: usize, packet: Packet) -> Option<Time> {
        let (tcp, end) = (self.is_tcp(), &mut self.ends[from]);
        let waited = self.now - *end.stuck.get_or_insert(self.now);
        let forsaken = end.phase == Phase::Gone || end.failure.is_some();
        let unowned = matches!(end.phase, Phase::Orphan | Phase::Embryo);
        if forsaken || (unowned && waited > 30 * SECOND) || matches!(packet, Packet::Reset) {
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
        let End { host, phase, ref failure, .. } = self.ends[end];
        let (tcp, listening, peer) = (self.is_tcp(), self.listening[host], self.ends[end ^ 1].host);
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
                self.ends[end].phase = Phase::Embryo;
                self.send(end, Packet::Reply);
            }
            (Packet::Request, Phase::Unborn) | (Packet::Ready, Phase::Embryo) if listening => {
                self.ends[end].phase = Phase::Offered;
                self.notify(end, Notice::Incoming(peer));
            }
            (Packet::Reply, Phase::Dialling) if alive => {
                self.send(end, Packet::Ready);
                self.establish(end);
            }
            (Packet::Ready, Phase::Accepting) if alive => self.establish(end),
            (Packet::Data(chunk), Phase::Offered | Phase::Open) if alive => {
                self.ends[end].received.push_back(chunk);
                if phase == Phase::Open && self.ends[end].received.len() == 1 {
                    self.notify(end, Notice::Readable);
                }
            }
            (Packet::Fin, _) => self.fail(end, TcpStateClose.with("closed by the peer")),
            _ => {
                if matches!(phase, Phase::Unborn | Phase::Embryo | Phase::Orphan) {
                    self.ends[end].phase = Phase::Gone;
                }
                self.abort(end);
            }
        }
    }

    fn establish(&mut self, end: usize) {
        self.ends[end].phase = Phase::Open;
        self.notify(end, Notice::Established);
        if let Some(failure) = self.ends[end].failure.clone() {
            self.notify(end, Notice::Failed(failure));
        }
    }

    fn fail(&mut self, end: usize, failure: Failure) {
        match self.ends[end].phase {
            Phase::Unborn | Phase::Embryo | Phase::Orphan | Phase::Gone => {
                self.ends[end].phase = Phase::Gone
            }
            _ if self.ends[end].failure.is_some() => {}
            phase => {
                self.ends[end].failure = Some(failure.clone());
                // A TCP link is not watched until it is accepted.
                if !(phase == Phase::Offered && self.is_tcp()) {
                    self.notify(end, Notice::Failed(failure));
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

    fn has_room(&self, end: usize) -> bool {
        self.ends[end].sent.len() + self.ends[end ^ 1].received.len() < self.wiring.window
    }

    fn offer_room(&mut self, end: usize) {
        if self.ends[end].blocked && self.ends[end].phase == Phase::Open && self.has_room(end) {
            self.ends[end].blocked = false;
            self.notify(end, Notice::Writable);
        }
    }

    fn notify(&mut self, end: usize, notice: Notice) {
        self.notices[self.ends[end].host].push_back((LinkId(end as u64), notice));
    }

    fn is_tcp(&self) -> bool {
        self.wiring.kind == TransportKind::Tcp
    }
}
