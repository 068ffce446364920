//! A host's rdsd: the real engine on a real state folder, with what the runtime would do for it.

use rds_proto::Time;
use rustix::event::PollFlags;
use tempfile::TempDir;

use super::app::is_ready;
use super::environment::{self, SharedNet};
use super::{Host, Tally};
use crate::config::{Config, ExtendedConfig};
use crate::datapath::heuristics::Heuristic;
use crate::engine::Engine;
use crate::events::Hub;
use crate::state::Folder;
use crate::state::crash::simulated as crash;

/// Counters of things that no fault of the simulator's may cause.
const NEVER: [&str; 6] = [
    "state_set_aside",
    "sockets_cut_off",
    "recv_drop_unread",
    "send_drop_linger",
    "send_drop_unreachable",
    "limit_refusals",
];

/// The engine has been killed at a crash point.
#[derive(Debug)]
pub struct Killed;

pub struct Daemon {
    pub config: ExtendedConfig,
    pub without: Vec<Heuristic>,
    /// Crash points that it passes before it is killed.
    pub crash_after: u64,
    /// The same, for the daemon after that one.
    pub next_crash_after: u64,
    /// Shared by all of the host's engines, so its totals have every drop.
    pub hub: Hub,
    engine: Option<Engine>,
    /// When a sleeping engine's next turn is due. `None` while it is awake.
    asleep_until: Option<Time>,
    folder: TempDir,
}

fn new_folder() -> TempDir {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
    folder.expect("there is room for a folder")
}

impl Daemon {
    pub fn new(config: Config) -> Self {
        Self {
            config: config.into(),
            without: Vec::new(),
            crash_after: u64::MAX,
            next_crash_after: u64::MAX,
            hub: Hub::default(),
            engine: None,
            asleep_until: None,
            folder: new_folder(),
        }
    }

    pub fn engine(&self) -> Option<&Engine> {
        self.engine.as_ref()
    }

    pub fn start(&mut self, net: &SharedNet, host: Host) -> Result<(), Killed> {
        let folder = Folder::take(&self.folder.path().join("s")).expect("the folder is free");
        let environment = environment::make(net, host, self.without.clone());
        let start = || Engine::new(self.config.clone(), folder, self.hub.clone(), environment);
        let engine = crash::run(&mut self.crash_after, start).ok_or(Killed)?;
        (self.engine, self.asleep_until) = (Some(engine.expect("an engine starts")), None);
        Ok(())
    }

    /// Ends the engine wherever it is, and adds its counters to `tally`.
    pub fn exit(&mut self, tally: &mut Tally) {
        for (name, count) in self.engine.take().iter().flat_map(|engine| engine.counters().all()) {
            assert!(count == 0 || !NEVER.contains(&name), "{name} is {count}");
            *tally.entry(name).or_default() += count;
        }
    }

    /// The engine must have exited.
    pub fn lose_folder(&mut self) {
        self.folder = new_folder();
    }

    /// A request, as from the control socket. `None` if no engine runs.
    pub fn call<R>(&mut self, request: impl FnOnce(&mut Engine) -> R) -> Result<Option<R>, Killed> {
        let Some(engine) = &mut self.engine else { return Ok(None) };
        self.asleep_until = None;
        crash::run(&mut self.crash_after, || engine.call(request)).map(Some).ok_or(Killed)
    }

    /// One turn. Unless it `spins`, the engine then sleeps if it has nothing to do.
    pub fn turn(&mut self, spins: bool) -> Result<(), Killed> {
        let Some(engine) = &mut self.engine else { return Ok(()) };
        let turn = || if engine.turn() || spins { None } else { engine.prepare_to_sleep() };
        self.asleep_until = crash::run(&mut self.crash_after, turn).ok_or(Killed)?;
        self.listen_for_doorbells();
        Ok(())
    }

    /// Wakes the engine if an application has rung a doorbell.
    pub fn listen_for_doorbells(&mut self) {
        if let Some(engine) = &self.engine {
            self.asleep_until.take_if(|_| is_ready(&engine.epoll().0, PollFlags::IN));
        }
    }

    /// When it wants its next turn, if no packet comes first.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        self.engine.as_ref().map(|_| self.asleep_until.unwrap_or(now))
    }
}
