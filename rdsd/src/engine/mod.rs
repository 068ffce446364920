//! The daemon's sockets and connections, and the loop that moves messages between them.
//!
//! One thread owns all of it. Each [`Engine::turn`] does a bounded amount of work:
//!
//! ```text
//! send rings --outbound--> logs --transmit--> links --inbound--> deliver --> receive rings
//! ```
//!
//! Changes to the state folder are staged in memory and made by [`Engine::commit`], which runs
//! before anything that depends on them leaves the process.

mod actions;
mod addresses;
mod commit;
mod congestion;
mod connections;
mod counters;
mod deliver;
mod discard;
mod driver;
mod favourite;
mod gather;
mod inbound;
mod inbox;
mod landing;
mod lanes;
mod listeners;
mod outbound;
mod reconfigure;
mod recovery;
mod report;
mod signals;
mod socket;
mod sockets;
mod sort;
mod sweep;
mod throttle;
mod transmit;
mod transports;
mod worklist;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
pub use driver::Handle;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use rds_ipc::control::GroupReport;
use rds_proto::transport::{Event, LinkId, Transport};
use rds_proto::{ConnKey, Time, TransportKind};
use rustc_hash::FxHashMap;
use slab::Slab;
pub use sockets::{Credentials, Fingerprint, Opened, SocketNumber};

use crate::bonding::Bonding;
use crate::config::Config;
use crate::events::Hub;
use crate::state::{Folder, Journal};
use commit::Batch;
use congestion::Congestion;
use connections::Conn;
use counters::Counters;
use favourite::Favourite;
use gather::Gather;
use inbox::{Inbox, Pool};
use listeners::Listener;
use socket::Socket;
use sockets::User;
use sort::Sorter;
use sweep::Sweep;
use throttle::Throttle;
use transports::Transports;
use worklist::Worklist;

/// While busy, doorbells are looked at this often rather than on every turn.
const DOORBELL_PERIOD: Duration = Duration::from_micros(100);
/// How soon work that found no room is tried again.
const RETRY: Duration = Duration::from_millis(10);

/// One link of a transport.
#[derive(Debug)]
struct Link {
    kind: TransportKind,
    id: LinkId,
    conn: usize,
    inbox: Inbox,
    /// The socket whose ring has the rest of the inbox's frame.
    lands_at: Option<usize>,
    /// The sequence of the last message that had to leave a ring.
    evicted: u64,
    /// Frames of the connection's own that are not written yet.
    outbox: Vec<u8>,
    /// A write came up short, and the transport has not offered room since.
    blocked: bool,
    /// It came in, and has not sent a whole frame yet.
    unproven: bool,
    written: u64,
    /// `written` at the last sweep.
    swept: u64,
}

/// Everything that the daemon does with messages.
pub struct Engine {
    config: Config,
    hub: Hub,
    counters: Counters,
    throttle: Throttle,
    origin: Instant,
    started_at: SystemTime,
    now: Time,

    folder: Folder,
    journal: Journal,
    batch: Batch,
    congestion: Congestion,

    sockets: Slab<Socket>,
    by_number: FxHashMap<u64, usize>,
    by_cookie: FxHashMap<u64, usize>,
    by_address: FxHashMap<SocketAddr, usize>,
    users: FxHashMap<u32, User>,
    /// Sockets whose rings are looked at on every turn.
    watched: Worklist,
    /// Sockets with unread datagrams at their doorbell.
    rung: Worklist,
    /// Sockets that get a token unless their reader takes the message first.
    deferred_tokens: Worklist,
    /// Sockets whose next message found no room in a log.
    stalled: Worklist,
    /// Sockets that wait for some port's congestion to end.
    congestion_waiters: Worklist,
    sorter: Sorter,

    transports: Transports,
    listeners: BTreeMap<IpAddr, Listener>,
    bonding: Option<Bonding>,
    /// The groups, as bonding last reported them.
    groups: Vec<GroupReport>,
    conns: Slab<Conn>,
    by_key: HashMap<ConnKey, usize>,
    timers: BTreeSet<(Time, usize)>,
    /// Connections that may have something to write.
    pending: Worklist,
    gather: Gather,
    /// Connections whose next message found no room at its socket.
    paused: Worklist,
    links: Slab<Link>,
    by_link: FxHashMap<(TransportKind, LinkId), usize>,
    readable: Worklist,
    favourite: Favourite,
    handshakes: u32,
    pool: Pool,
    fence_port: u16,

    /// Holds the doorbells and the transports' descriptors. This is what tokio watches.
    epoll: Epoll,
    doorbells_due: Time,
    events: Vec<Event>,
    retry_at: Option<Time>,
    sweep: Sweep,
    stopping: bool,
}

impl Engine {
    /// Takes over whatever the last daemon left in `folder`, and starts to listen.
    pub fn start(config: Config, folder: Folder, hub: Hub) -> anyhow::Result<Self> {
        Self::start_with(config, folder, hub, Vec::new())
    }

    /// The same, with stand-ins for some transports. Nothing watches their descriptors, so the
    /// caller must [`step`](Self::step) the engine.
    pub fn start_with(
        config: Config,
        folder: Folder,
        hub: Hub,
        given: Vec<(TransportKind, Box<dyn Transport>)>,
    ) -> anyhow::Result<Self> {
        let (journal, congestion) = recovery::open_shared_files(&folder)
            .with_context(|| format!("cannot use the state folder {}", folder.path().display()))?;
        let mut engine = Self {
            config,
            hub,
            counters: Counters::default(),
            throttle: Throttle::default(),
            origin: Instant::now(),
            started_at: SystemTime::now(),
            now: Time::default(),
            folder,
            journal,
            batch: Batch::default(),
            congestion,
            sockets: Slab::new(),
            by_number: FxHashMap::default(),
            by_cookie: FxHashMap::default(),
            by_address: FxHashMap::default(),
            users: FxHashMap::default(),
            watched: Worklist::default(),
            rung: Worklist::default(),
            deferred_tokens: Worklist::default(),
            stalled: Worklist::default(),
            congestion_waiters: Worklist::default(),
            sorter: Sorter::default(),
            transports: Transports::given(given),
            listeners: BTreeMap::new(),
            bonding: None,
            groups: Vec::new(),
            conns: Slab::new(),
            by_key: HashMap::new(),
            timers: BTreeSet::new(),
            pending: Worklist::default(),
            gather: Gather::default(),
            paused: Worklist::default(),
            links: Slab::new(),
            by_link: FxHashMap::default(),
            readable: Worklist::default(),
            favourite: Favourite::default(),
            handshakes: 0,
            pool: Pool::default(),
            fence_port: fastrand::u16(..),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            doorbells_due: Time::default(),
            events: Vec::new(),
            retry_at: None,
            sweep: Sweep::default(),
            stopping: false,
        };
        engine.listen_at_start()?;
        engine.recover()?;
        engine.require_a_listener()?;
        engine.publish_settings();
        Ok(engine)
    }

    /// The running configuration.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Moves the clock on by `skip` and takes one turn, in place of [`Handle::drive`]. Returns
    /// whether the engine would then sleep.
    pub fn step(&mut self, skip: Duration) -> bool {
        (self.origin, self.doorbells_due) = (self.origin - skip, Time::default());
        !self.turn() && self.prepare_to_sleep().is_some()
    }

    fn tick(&mut self) -> Time {
        self.now = Time::from_nanos(self.origin.elapsed().as_nanos() as u64);
        self.now
    }

    /// Does a bounded amount of whatever there is to do. Returns whether any message moved, which
    /// is what makes it worth spinning for more.
    fn turn(&mut self) -> bool {
        let (before, writes) = (self.counters.movements(), self.counters.link_writes);
        self.tick();
        if self.now >= self.doorbells_due {
            self.poll_doorbells();
        }
        self.serve_sockets();
        // What the sockets brought goes out before the network is looked at, for latency's sake.
        self.serve_connections();
        self.look_for_input(self.counters.link_writes != writes);
        self.serve_links();
        self.run_timers();
        self.serve_connections();
        self.serve_signals();
        self.counters.movements() != before
    }

    fn poll_doorbells(&mut self) {
        let mut ready = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        self.doorbells_due =
            if count < ready.len() { self.now + DOORBELL_PERIOD } else { self.now };
        for event in &ready[..count] {
            // The transports' descriptors have a token that names no socket.
            if let Some(&index) = self.by_number.get(&event.data()) {
                self.watch(index);
                self.rung.add(index);
            }
        }
    }

    fn run_timers(&mut self) {
        for _ in 0..256 {
            let Some(&(_, index)) = self.timers.first().filter(|(at, _)| *at <= self.now) else {
                break;
            };
            self.timers.pop_first();
            let conn = &mut self.conns[index];
            conn.scheduled = None;
            conn.protocol.handle_timeout(self.now);
            self.settle(index);
        }
        if self.retry_at.take_if(|at| *at <= self.now).is_some() {
            self.retry_stalled();
            self.resume_paused();
        }
        self.gather_if_due();
        self.sweep_if_due();
    }

    fn retry_soon(&mut self) {
        self.retry_at.get_or_insert(self.now + RETRY);
    }

    /// Whether the next turn has work that no descriptor will announce.
    fn has_backlog(&self) -> bool {
        !(self.pending.is_empty() && self.readable.is_empty() && self.rung.is_empty())
    }

    /// Arranges for every source of work to signal the descriptor, and returns when the next turn
    /// is due regardless. `None` means that there is work now.
    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        if self.has_backlog() || self.doorbells_due <= self.now || !self.park_all() {
            return None;
        }
        let tokens_due = self.flush_deferred_tokens();
        if !self.transports.iter_mut().all(|transport| transport.prepare_to_sleep()) {
            return None;
        }
        self.doorbells_due = Time::default();
        self.favourite.before_sleep();
        let own = [
            self.timers.first().map(|&(at, _)| at),
            self.retry_at,
            tokens_due,
            self.gather.deadline(),
        ];
        let theirs = self.transports.iter_mut().map(|transport| transport.deadline());
        let next = own.into_iter().chain(theirs).flatten().fold(self.sweep.deadline(), Time::min);
        Some(self.origin + (next - Time::default()))
    }

    /// Tells the clients what they need to know of the configuration.
    fn publish_settings(&self) {
        let Config { spin, peers, limits, .. } = &self.config;
        let open =
            |v4| peers.allow.iter().any(|net| net.prefix_len() == 0 && net.addr().is_ipv4() == v4);
        // Many sockets can add a destination before the engine has seen any of them.
        let crowded = 2 * self.conns.len() + 64 >= limits.connections as usize;
        let choosy = self.listeners.is_empty() || !(open(true) && open(false)) || crowded;
        self.congestion.publish_settings(spin.max, choosy);
    }
}
