//! One connection's life: links come and go, and its sequence numbers carry on.

mod dial_requests;
mod flow;
mod greeting;
mod heartbeat;
mod history;
mod lanes;
mod lifecycle;
mod notices;
mod numbered_paths;
mod operations;
mod paths;
mod ping_ack;
mod receive;
mod reversed;
mod timers;
mod transmit;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use dial_requests::{Branch, DialRequests};
use flow::Flow;
use heartbeat::{Idleness, PausedLink};
pub use history::{Entry, History};
pub use lanes::Fanout;
pub use notices::Undelivered;
use numbered_paths::Barrier;
use paths::Paths;
pub use ping_ack::Flight;
use ping_ack::PingAck;
pub use receive::Verdict;
use reversed::Reversal;
use timers::{Timer, Timers};
pub use transmit::Stamp;

use crate::transport::LinkId;
use crate::wire::{Form, Header, Offer};
use crate::{ConnKey, Failure, PathKey, Time, TransportKind};

/// The sequence of the frame that opens a link. No message ever gets it, so a kernel can drop it
/// as a duplicate on later links.
const HELLO_SEQUENCE: u64 = 1;

/// The timers that an operator can set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Silence after which the peer is asked for a sign of life.
    pub heartbeat_interval: Duration,
    /// Silence after which it is given up.
    pub heartbeat_timeout: Duration,
    /// The first wait between attempts.
    pub min_delay: Duration,
    /// The longest.
    pub max_delay: Duration,
    /// How long each step of an attempt may go unanswered.
    pub attempt_timeout: Duration,
}

/// What is at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum Peer {
    /// It has never answered.
    Unknown = 0,
    /// Another rdsd, which acknowledges what it has stored.
    Rdsd = 1,
    /// Anything else.
    Kernel = 2,
}

/// What must outlive the daemon. The driver stores it together with the messages that it covers,
/// and before writing to any link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Durable {
    /// Names this end's sequence numbers. Never zero.
    pub generation: u32,
    /// The same for an rdsd peer, or zero until one has sent more than a greeting.
    pub peer_generation: u32,
    /// The next sequence to give out.
    pub next_tx: u64,
    /// The next sequence expected.
    pub next_rx: u64,
    /// What answered last.
    pub peer: Peer,
    /// The peer has forgotten whatever sequence it expected before this state existed.
    pub synchronised: bool,
    /// A kernel peer has only one path, or may be told so.
    pub single_path: bool,
}

impl Durable {
    /// For a connection with no past. `generation` should be random.
    pub fn new(generation: u32) -> Self {
        Self {
            generation: generation.max(1),
            peer_generation: 0,
            next_tx: HELLO_SEQUENCE + 1,
            next_rx: 0,
            peer: Peer::Unknown,
            synchronised: false,
            single_path: false,
        }
    }
}

/// What the peer has shown of itself, beyond [`Durable::peer`]. The driver stores it before it
/// writes to any link, and gives it to the connection's other lanes and paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerFeatures {
    /// It is an rdsd that reads a greeting which is hidden from kernels.
    pub reads_hidden: bool,
    /// It is a kernel that tells TCP paths apart by their source ports.
    pub numbers_paths: bool,
    /// How many paths such a kernel has been offered, if that is more than one. Otherwise zero.
    pub kernel_paths: u8,
}

/// What the driver must do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Connect, and pass the result to [`Connection::handle_dialled`].
    Dial,
    /// Accept an incoming link.
    Accept(LinkId),
    /// Write this header before anything else.
    Greet(LinkId, Header),
    /// The link now carries the connection. Send a congestion map, then the whole log.
    Up {
        /// The link.
        link: LinkId,
        /// How long the outage was, unless this is the first link.
        after: Option<Duration>,
    },
    /// Write nothing more, say so, and go on reading.
    HalfClose(LinkId),
    /// Seal the link, present the frames that have arrived, close it, and call
    /// [`Connection::handle_finished`].
    Finish(LinkId),
    /// Close the link unread.
    Close(LinkId),
    /// Tell [`Connection::handle_flight`] what the peer's TCP has acknowledged.
    Measure(LinkId),
    /// Tell the operator. It is already in the [`History`].
    Report {
        /// The cause.
        failure: Failure,
        /// Whether a working connection dropped, rather than an attempt failing.
        was_up: bool,
    },
    /// The connection was never up and has no messages: discard it.
    Forget,
}

/// Whether a connection carries messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It does.
    Up,
    /// An attempt is under way.
    Connecting,
    /// It is between attempts.
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// Dialled or accepted, and not yet established.
    Opening,
    /// Dialled by the higher address over TCP and closed at once, to ask the lower one to dial
    /// back. A kernel keeps only links from the lower address.
    DialBackRequest,
    /// Established, and waiting for a first frame to show who is there.
    Greeting,
    /// It carries the connection.
    Primary,
    /// Only read: another path of a kernel, a probe link, or a dial-back request from the higher
    /// address.
    Extra,
    /// Half-closed, and read until it ends.
    Draining,
    /// Given to [`Action::Finish`].
    Closing,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    id: LinkId,
    role: Role,
    dialled: bool,
    /// When it took its role.
    since: Time,
    /// How this end has greeted on it, if it has.
    greeted: Option<Form>,
    /// The next sequence expected on it, once a frame has shown who is there.
    expected: Option<u64>,
    /// The new generation that its greeting named, until a second frame confirms that.
    unconfirmed_generation: Option<u32>,
    /// It sent bytes that cannot be parsed. Its last read finds them again, and must not report
    /// them twice.
    garbled: bool,
    /// A lower address made it and closed it, and no frame has been found on it.
    closed_empty: bool,
}

impl Link {
    /// A probe link is dialled beside the primary one. Whether a kernel takes or refuses it shows
    /// that it is alive, and whether it has more paths.
    fn is_probe_link(&self) -> bool {
        self.dialled && self.role == Role::Extra
    }
}

/// What belongs to the primary link, and ends with it.
#[derive(Clone, Debug)]
struct Session {
    link: LinkId,
    last_received: Time,
    last_sent: Time,
    /// When the first heartbeat went out since the peer was last heard.
    silence_pinged_at: Option<Time>,
    /// The peer answers heartbeats, so a long silence means that it is gone.
    answers_heartbeats: bool,
    ping_sent: Option<Time>,
    /// When a heartbeat's answer last gave the round trip.
    timed: Option<Time>,
    /// The frames that [`Connection::poll_control`] has yet to give.
    owe_ping: bool,
    owe_pong: bool,
    owe_ack: bool,
    dial_requests: BTreeSet<Branch>,
    /// The sequence to acknowledge, and the last one that was.
    ack: u64,
    ack_sent: u64,
    unacknowledged_bytes: usize,
    /// The last sequence written to this link in full.
    written: u64,
    /// Sequences below this were given out before the link came up.
    stale_below: u64,
    /// Something new was delivered or acknowledged.
    made_progress: bool,
    /// Writing is suspended until a ping has acknowledged all that was written.
    writes_held: bool,
    ping_ack: PingAck,
    barrier: Barrier,
    /// A kernel is being told that there is one path, while it still has more.
    merging: bool,
    idleness: Idleness,
    paused_link: PausedLink,
}

impl Session {
    /// Counts the peer's silence from `now`, as if no heartbeat had gone unanswered.
    #[inline]
    fn end_silence(&mut self, now: Time) {
        (self.last_received, self.silence_pinged_at) = (now, None);
    }
}

/// The state machine of one (local address, peer address, ToS, path).
///
/// The driver owns the links and the log of unacknowledged messages. It calls the `handle_*`
/// methods as things happen, and after each:
///
/// 1. takes every [`poll_action`](Self::poll_action) and [`poll_grant_event`](Self::poll_grant_event);
/// 2. stores [`durable`](Self::durable), and frees the log up to [`acknowledged`](Self::acknowledged);
/// 3. writes [`poll_control`](Self::poll_control) and the log to the [`primary`](Self::primary) link;
/// 4. arranges to call [`handle_timeout`](Self::handle_timeout) at [`deadline`](Self::deadline).
#[derive(Debug)]
pub struct Connection {
    key: ConnKey,
    path: u8,
    /// How many TCP paths this end wants.
    wanted_paths: u8,
    offers_tls: bool,
    transport: TransportKind,
    settings: Settings,
    durable: Durable,
    features: PeerFeatures,
    /// A probe from a kernel has shown whether it numbers its paths.
    numbering_known: bool,
    peer_has_new_state: bool,
    /// See [`Connection::take_path_news`].
    path_news: bool,
    /// See [`Connection::holds_input`].
    holds_input: bool,
    links: Vec<Link>,
    session: Option<Session>,
    actions: VecDeque<Action>,
    timers: Timers,
    history: History,
    /// It has been up or has messages, so it is worth redialling.
    wanted: bool,
    /// Nothing needs it at present, so it does not redial after all.
    dormant: bool,
    /// It is a [branch](Connection::is_branch), and may not dial until the peer is known to take it.
    awaits_base_lane: bool,
    /// What the peer's last greeting offered.
    offer: Offer,
    flow: Flow,
    /// It will never have a link again.
    stopped: bool,
    /// Its address is between ports, so it does not dial.
    suspended: bool,
    paused: bool,
    /// The peer has everything up to this sequence.
    acknowledged: u64,
    /// Sequences below this may have reached the peer.
    transmitted: u64,
    /// Doublings of the delay between attempts.
    backoff: u32,
    attempts: u32,
    dialled_at: Option<Time>,
    /// The peer has asked to be dialled back, and no attempt has ended since.
    was_asked_to_dial: bool,
    reversal: Reversal,
    dial_requests: DialRequests,
    connected_at: Option<Time>,
    round_trip: Option<Duration>,
    paths: Paths,
    /// Whether a kernel peer answered pings when last tried.
    answers_pings: Option<bool>,
    random: u64,
}

impl Connection {
    /// A connection that does nothing until it is wanted or a link comes in. All of its jitter
    /// follows from `seed`.
    pub fn new(
        key: ConnKey,
        transport: TransportKind,
        settings: Settings,
        durable: Durable,
        seed: u64,
    ) -> Self {
        Self {
            key,
            path: 0,
            wanted_paths: 1,
            offers_tls: false,
            transport,
            settings,
            durable,
            features: PeerFeatures::default(),
            numbering_known: false,
            peer_has_new_state: false,
            path_news: false,
            holds_input: false,
            links: Vec::new(),
            session: None,
            actions: VecDeque::new(),
            timers: Timers::default(),
            history: History::default(),
            wanted: false,
            dormant: false,
            awaits_base_lane: transport == TransportKind::Tcp && key.tos != 0,
            offer: Offer::default(),
            flow: Flow::default(),
            stopped: false,
            suspended: false,
            paused: false,
            acknowledged: HELLO_SEQUENCE,
            transmitted: if durable.synchronised { durable.next_tx } else { HELLO_SEQUENCE + 1 },
            backoff: 0,
            attempts: 0,
            dialled_at: None,
            was_asked_to_dial: false,
            reversal: Reversal::default(),
            dial_requests: DialRequests::default(),
            connected_at: None,
            round_trip: None,
            paths: Paths::One,
            answers_pings: None,
            random: seed,
        }
    }

    /// Makes a new connection stand for another path than 0.
    pub fn on_path(self, path: u8) -> Self {
        Self { path, awaits_base_lane: self.awaits_base_lane || path != 0, ..self }
    }

    /// The next thing to do.
    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes new timer settings.
    pub fn reconfigure(&mut self, settings: Settings, now: Time) {
        self.settings = settings;
        if let Some(session) = &mut self.session {
            session.end_silence(now);
            self.timers.set(Timer::Heartbeat, now);
        }
        if self.timers.is_set(Timer::Redial) {
            self.timers.set_by(Timer::Redial, now + settings.max_delay);
        }
    }

    /// Whose it is.
    pub fn key(&self) -> ConnKey {
        self.key
    }

    /// Whose it is, and which path.
    #[inline]
    pub fn path_key(&self) -> PathKey {
        PathKey { conn: self.key, path: self.path }
    }

    /// What carries it.
    #[inline]
    pub fn transport(&self) -> TransportKind {
        self.transport
    }

    /// What must be stored.
    #[inline]
    pub fn durable(&self) -> &Durable {
        &self.durable
    }

    /// What must be stored besides.
    pub fn features(&self) -> PeerFeatures {
        self.features
    }

    /// Takes what was stored, or what lane 0 has learnt. It must have no primary link.
    pub fn set_features(&mut self, features: PeerFeatures, now: Time) {
        if features.numbers_paths && self.key.tos == 0 && self.path > 0 {
            self.meet_kernel(now);
        }
        // They are stored apart, so a crash can leave those of the peer before.
        let fits = !features.numbers_paths || self.durable.peer == Peer::Kernel;
        self.features = if fits { features } else { PeerFeatures::default() };
    }

    /// Whether it carries messages.
    pub fn state(&self) -> State {
        let opening = |link: &Link| {
            matches!(link.role, Role::Opening | Role::DialBackRequest | Role::Greeting)
        };
        if self.session.is_some() || self.transport == TransportKind::Loop {
            State::Up
        } else if self.links.iter().any(opening) || self.timers.is_set(Timer::DialBack) {
            State::Connecting
        } else {
            State::Down
        }
    }

    /// Whether it has ever been up or had a message.
    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    /// Whether it is down and not redialling: see [`Connection::let_rest`].
    #[inline]
    pub fn is_dormant(&self) -> bool {
        self.dormant
    }

    /// The link that carries it.
    #[inline]
    pub fn primary(&self) -> Option<LinkId> {
        self.session.as_ref().map(|session| session.link)
    }

    /// Every link that it has, whatever for.
    pub fn links(&self) -> impl Iterator<Item = LinkId> + '_ {
        self.links.iter().map(|link| link.id)
    }

    /// The peer has every message up to this sequence.
    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Its drops.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Attempts in the present outage, or in the last one.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// When it last dialled.
    pub fn dialled_at(&self) -> Option<Time> {
        self.dialled_at
    }

    /// When it last came up.
    pub fn connected_at(&self) -> Option<Time> {
        self.connected_at
    }

    /// The latest heartbeat's round trip.
    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    #[inline]
    fn index(&self, id: LinkId) -> Option<usize> {
        self.links.iter().position(|link| link.id == id)
    }

    /// Whether it is over TCP, and on another lane or path than the base: path 0 of lane 0.
    #[inline]
    pub fn is_branch(&self) -> bool {
        self.transport == TransportKind::Tcp && (self.key.tos != 0 || self.path != 0)
    }

    /// Whether it is a branch that its greeting names, which only another rdsd takes.
    #[inline]
    pub fn is_tcp_lane(&self) -> bool {
        self.is_branch() && !self.may_meet_tcp_kernel()
    }

    #[inline]
    fn may_meet_tcp_kernel(&self) -> bool {
        self.transport == TransportKind::Tcp
            && self.key.tos == 0
            && (self.path == 0 || self.features.numbers_paths)
    }

    /// A kernel over TCP frees a message once TCP acknowledges it, and never acknowledges in RDS.
    #[inline]
    fn is_kernel_over_tcp(&self) -> bool {
        self.transport == TransportKind::Tcp && self.durable.peer != Peer::Rdsd
    }
}
