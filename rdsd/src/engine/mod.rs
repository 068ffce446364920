//! The coordinator: it owns the tables, calls the stages in order, and commits between them.
//!
//! One thread runs all of it, and after start-up nothing here waits. Each turn does a bounded amount
//! of whatever there is to do. The clock, the randomness and the transports are passed in, so the
//! simulator runs this same code.

mod actions;
mod addresses;
mod api;
mod black_hole;
mod choice;
mod closing;
mod connections;
mod discard;
mod drops;
mod exposing;
mod handle;
mod idle;
mod inbound;
mod kernel_paths;
mod lanes;
mod mailbox;
mod opening;
mod operations;
mod outbound;
mod reconfigure;
mod recovery;
mod report;
mod reserved;
mod routes;
mod sending;
mod services;
mod startup;
mod sweep;
mod teardown;
mod tending;
mod tls;

use std::rc::Rc;
use std::time::SystemTime;

pub(crate) use addresses::Change as AddressChange;
use anyhow::Context as _;
pub use handle::Handle;
use nix::sys::epoll::Epoll;
use rds_ipc::control::GroupReport;
use rds_proto::Time;
use rds_proto::ports::PingPorts;
use sweep::Sweep;

use crate::clock::Clock;
use crate::config::{Config, ExtendedConfig};
use crate::counters::Counters;
use crate::datapath::heuristics::{Heuristic, Heuristics};
use crate::datapath::{Context, Tables, commit, pause};
use crate::events::Hub;
use crate::links::{Links, Transports};
use crate::logging::audit::Audit;
use crate::peers::Peers;
use crate::sockets::Sockets;
pub use crate::sockets::{Credentials, Fingerprint, Opened, SocketNumber};
use crate::state::{Folder, Txn};
use crate::throttle::Throttle;

/// Connection timers that one turn runs.
const TIMERS_PER_TURN: usize = 256;

/// What an engine takes from whoever runs it.
pub(crate) struct Environment {
    pub(crate) clock: Box<dyn Clock>,
    pub(crate) random: fastrand::Rng,
    pub(crate) transports: Transports,
    /// The sockets' doorbells are added to this.
    pub(crate) epoll: Rc<Epoll>,
    /// The heuristics to turn off.
    pub(crate) without: Vec<Heuristic>,
}

/// Told of each new configuration.
type Follower = Box<dyn Fn(&Config)>;

/// Everything that the daemon does with messages.
pub struct Engine {
    tables: Tables,
    txn: Txn,
    cx: Context,
    sweep: Sweep,
    /// When it started, on both clocks.
    started: (Time, SystemTime),
    /// The groups, as bonding last reported them.
    groups: Vec<GroupReport>,
    follower: Option<Follower>,
}

impl Engine {
    /// Takes over whatever the last daemon left in `folder`, and starts to listen.
    pub(crate) fn new(
        config: ExtendedConfig,
        folder: Folder,
        hub: Hub,
        environment: Environment,
    ) -> anyhow::Result<Self> {
        let Environment { clock, mut random, transports, epoll, without } = environment;
        let (journal, maps) = recovery::open_shared_files(&folder)
            .with_context(|| format!("cannot use the state folder {}", folder.path().display()))?;
        let mut tables = Tables {
            sockets: Sockets::new(maps, epoll, &config.limits),
            peers: Peers::new(PingPorts::new(random.u16(..))),
            links: Links::new(transports),
        };
        let (mut txn, started) = (Txn::new(journal), (clock.now(), clock.wall()));
        let mut cx = Context {
            now: started.0,
            clock,
            random,
            config,
            folder,
            heuristics: Heuristics::without(&without),
            counters: Counters::default(),
            hub,
            throttle: Throttle::default(),
            audit: Audit::default(),
            stopping: false,
        };
        tls::start(&mut tables.links, &cx)?;
        startup::listen(&mut tables.links, &cx)?;
        recovery::take_over(&mut tables, &mut txn, &mut cx)?;
        startup::require_a_listener(&tables.sockets, &tables.links, &cx.config)?;
        reserved::review_holders(&mut tables, &mut txn, &mut cx);
        connections::publish_settings(&tables, &cx.config);
        let sweep = Sweep::default();
        Ok(Self { tables, txn, cx, sweep, started, groups: Vec::new(), follower: None })
    }

    /// Reads the clock.
    pub(crate) fn tick(&mut self) -> Time {
        self.cx.now = self.cx.clock.now();
        self.cx.now
    }

    /// Runs a request from outside the loop, and commits what it has changed.
    pub(crate) fn call<R>(&mut self, request: impl FnOnce(&mut Self) -> R) -> R {
        self.tick();
        let result = request(self);
        commit(&mut self.tables, &mut self.txn, &mut self.cx);
        result
    }

    /// Does a bounded amount of whatever there is to do. Returns whether any message moved, which
    /// is what makes it worth spinning for more.
    pub(crate) fn turn(&mut self) -> bool {
        let now = self.tick();
        let Self { tables, txn, cx, .. } = self;
        let (movements, writes) = (cx.counters.movements(), cx.counters.link_writes);
        cx.heuristics.grace.begin_turn();
        tables.sockets.poll_doorbells(now);
        outbound::serve_sockets(tables, txn, cx);
        // What the sockets brought goes out before the network is looked at, for latency's sake.
        outbound::serve_connections(tables, txn, cx);
        inbound::find_input(tables, txn, cx, cx.counters.link_writes != writes);
        inbound::serve_links(tables, txn, cx);
        mailbox::serve(self);
        self.run_timers();
        let Self { tables, txn, cx, .. } = self;
        outbound::serve_connections(tables, txn, cx);
        let committed = commit(tables, txn, cx);
        tables.sockets.serve_doorbells(&committed, cx.now);
        cx.counters.movements() != movements
    }

    /// Whether the last turn found a reader falling behind, which may be waiting for this core.
    #[inline]
    pub(crate) fn gives_way(&self) -> bool {
        self.cx.heuristics.grace.gives_way()
    }

    /// Whether sockets in plain mode have had work just now. Their proxies share this thread, and
    /// then need a turn after each of the engine's.
    #[inline]
    pub(crate) fn has_active_proxies(&self) -> bool {
        self.tables.sockets.has_active_proxies(self.cx.now)
    }

    fn run_timers(&mut self) {
        let Self { tables, txn, cx, sweep, .. } = self;
        for _ in 0..TIMERS_PER_TURN {
            let Some(id) = tables.peers.pop_due(cx.now) else { break };
            actions::tell(tables, txn, cx, id, |protocol, now| protocol.handle_timeout(now));
        }
        let Tables { sockets, peers, links } = tables;
        sockets.retry_stalled(cx.now);
        peers.retry_stalled(cx.now);
        if peers.paused.timer.take_due(cx.now) {
            pause::resume_all(peers, links, cx.now);
        }
        cx.heuristics.coalescer.tick_if_due(sockets, peers, cx.now);
        sweep.run_if_due(tables, txn, cx);
    }

    /// Arranges for every source of work to signal its descriptor, and returns when the next turn
    /// is due regardless. `None` means that there is work now.
    pub(crate) fn prepare_to_sleep(&mut self) -> Option<Time> {
        let Self { tables, txn, cx, sweep, .. } = self;
        let committed = commit(tables, txn, cx);
        let (Tables { sockets, peers, links }, coalescer) = (tables, &cx.heuristics.coalescer);
        let idle = peers.pending.is_empty() && links.readable.is_empty();
        if !idle || sockets.has_backlog(cx.now) || !sockets.park_all(|id| coalescer.is_resting(id))
        {
            return None;
        }
        sockets.flush_deferred_tokens(&committed, cx.now);
        if !links.prepare_to_sleep() {
            return None;
        }
        peers.postpone_needless(cx.now);
        let deadlines =
            [sockets.deadline(), peers.deadline(), links.deadline(), coalescer.deadline()];
        sockets.expect_doorbells();
        cx.heuristics.busy_poll.before_sleep();
        cx.counters.sleeps += 1;
        Some(deadlines.into_iter().flatten().fold(sweep.deadline(), Time::min))
    }

    /// Holds the doorbells and the transports' descriptors, so it is readable when there is work.
    pub(crate) fn epoll(&self) -> &Epoll {
        self.tables.sockets.epoll()
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.cx.counters
    }
}
