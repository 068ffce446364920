//! A daemon's engine in this process, turned by hand, with two bystanders.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use rds_proto::DropReason;
use rds_proto::TransportKind::{self, Ib, Iwarp, Tcp};
use rds_proto::transport::{Greeting, Transport};
use rdsd::config::{Config, Listen};
use rdsd::engine::{Engine, Handle};
use rdsd::events::Hub;
use rdsd::state::Folder;
use tempfile::TempDir;

use crate::Counters;
use crate::client::Application;
use crate::network::{Network, Scripted};
use crate::observer::Observer;

const fn host(number: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, number))
}

pub const LOCAL: [(IpAddr, TransportKind); 3] =
    [(host(10), Tcp), (host(11), Ib), (host(12), Iwarp)];
/// One below the local addresses and one above, as that decides races.
pub const REMOTE: [IpAddr; 2] = [host(1), host(200)];
/// The reserved ports, and few enough others for messages to find sockets.
pub const PORTS: [u16; 6] = [2, 3, 2, 4, 0, 1];
/// The bystanders have an address to themselves, so they share no connection with the others.
const APART: IpAddr = host(99);
/// Far more turns than any backlog of a script needs.
pub const MAX_TURNS: usize = 5000;
/// The bytes of long messages in one script, so that every input is quick.
const LONG_BYTES: usize = 12 << 20;

pub struct Rig {
    pub applications: Vec<Application>,
    pub engine: Handle,
    pub hub: Hub,
    pub network: Rc<RefCell<Network>>,
    bystanders: Vec<Application>,
    /// The sockets of applications whose files may have been damaged by others.
    orphans: Vec<OwnedFd>,
    counters: Counters,
    long_bytes_left: usize,
    folder: TempDir,
}

fn config() -> Config {
    let served = LOCAL.into_iter().chain([(APART, Tcp)]);
    let listen = served.map(|(address, kind)| Listen { address, transport: Some(kind) }).collect();
    let mut config = Config { listen, ..Config::default() };
    // Small enough for a short script to reach.
    (config.socket.send_buffer, config.socket.receive_buffer) = (64 << 10, 16 << 10);
    (config.limits.receive_overrun, config.limits.memory_per_user) = (0, 8 << 20);
    config.limits.pending_handshakes = 16;
    config
}

pub fn scratch_folder() -> TempDir {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
    folder.expect("there is room for a folder")
}

fn socket_in(folder: &TempDir) -> PathBuf {
    folder.path().join("s")
}

impl Rig {
    pub fn new() -> Self {
        let mut rig = Self::start(scratch_folder(), Observer::default());
        rig.add_bystanders();
        rig
    }

    fn start(folder: TempDir, observer: Observer) -> Self {
        let (network, hub) = (Rc::<RefCell<Network>>::default(), Hub::default());
        network.borrow_mut().answer = Some(Greeting::Rdsd);
        network.borrow_mut().observer = observer;
        let scripted =
            |kind| (kind, Box::new(Scripted(kind, network.clone())) as Box<dyn Transport>);
        let state = Folder::take(&socket_in(&folder)).expect("the folder is free");
        let engine =
            Engine::start_with(config(), state, hub.clone(), [Tcp, Ib, Iwarp].map(scripted).into());
        Self {
            applications: Vec::new(),
            engine: Handle::new(engine.expect("no state keeps a daemon from starting")),
            hub,
            network,
            bystanders: Vec::new(),
            orphans: Vec::new(),
            counters: Counters::new(),
            long_bytes_left: LONG_BYTES,
            folder,
        }
    }

    /// Damage can make up any user but one that it cannot foresee.
    fn add_bystanders(&mut self) {
        let uid = fastrand::u32(1000..);
        let open =
            |_| self.engine.with(|engine| Application::open(engine, uid, Some((APART, 0).into())));
        self.bystanders = (0..2).map(open).collect::<Option<_>>().expect("a new user gets sockets");
    }

    pub fn socket(&self) -> PathBuf {
        socket_in(&self.folder)
    }

    /// The length for a long message: `len`, or a short one once the script has had its share.
    pub fn spend(&mut self, len: usize) -> usize {
        let len = if len <= self.long_bytes_left { len } else { len % 1024 };
        self.long_bytes_left = self.long_bytes_left.saturating_sub(len);
        len
    }

    /// Ends the checking of payloads, as the script is about to make up bytes of its own.
    pub fn garble(&self) {
        self.network.borrow_mut().observer.garbled = true;
    }

    /// An application reads, and checks, up to `most` messages.
    pub fn receive(&self, index: usize, most: usize) {
        let application = &self.applications[index];
        let next = || if application.rogue { None } else { application.receive() };
        for (_, payload) in std::iter::from_fn(next).take(most) {
            self.network.borrow_mut().observer.check("application", &payload);
        }
    }

    /// Kills the daemon, calls `meanwhile` with its state folder, and starts another.
    pub fn restart(mut self, meanwhile: impl FnOnce(&Path)) -> Self {
        self.count();
        let observer = std::mem::take(&mut self.network.borrow_mut().observer);
        let Self { applications, engine, bystanders, orphans, counters, folder, .. } = self;
        drop(engine);
        meanwhile(&rds_ipc::path::state_folder(&socket_in(&folder)));
        Self { applications, bystanders, orphans, counters, ..Self::start(folder, observer) }
    }

    /// The same, where `damage` makes the applications' mappings unsafe to use.
    pub fn replace(mut self, damage: impl FnOnce(&Path)) -> Self {
        self.check_bystanders();
        self.garble();
        let all = self.applications.drain(..).chain(self.bystanders.drain(..));
        self.orphans = all.map(Application::into_descriptor).collect();
        let mut rig = self.restart(damage);
        rig.add_bystanders();
        rig
    }

    /// What time and operators do.
    pub fn act(&mut self, script: &mut Unstructured<'_>) -> Result<()> {
        match script.int_in_range(0..=7)? {
            0 => {
                let reset = |_, _| Some(DropReason::UserReset.with("by the script"));
                self.engine.with(|engine| engine.reset_connections(reset));
            }
            1 => {
                let report = self.engine.with(|engine| engine.report(true));
                serde_json::to_vec(&report).expect("a report is JSON");
            }
            2 => {
                let mut config = self.engine.with(|engine| engine.config().clone());
                config.socket.linger = Duration::ZERO;
                let _ = self.engine.with(|engine| engine.reconfigure(config));
            }
            _ => {
                self.pass(Duration::from_millis(*script.choose(&[2, 60, 600, 1100, 3100, 61_000])?))
            }
        }
        self.maybe_settle(script)
    }

    pub fn pass(&self, time: Duration) {
        self.engine.with(|engine| engine.step(time));
    }

    /// Sometimes the next move comes before the engine has finished with this one.
    pub fn maybe_settle(&self, script: &mut Unstructured<'_>) -> Result<()> {
        match script.int_in_range(0..=7)? {
            6 => self.pass(Duration::ZERO),
            7 => {}
            _ => self.settle(),
        }
        Ok(())
    }

    pub fn settle(&self) {
        let rests = (0..MAX_TURNS).any(|_| self.engine.with(|engine| engine.step(Duration::ZERO)));
        assert!(rests, "the engine never comes to rest");
    }

    fn check_bystanders(&self) {
        let [from, to] = &self.bystanders[..] else { unreachable!("there are two") };
        let source = from.endpoint.local_addr();
        let next = || std::iter::from_fn(|| to.receive()).find(|(from, _)| Some(*from) == source);
        assert_eq!(next(), None, "someone sent in a bystander's name");
        self.settle();
        assert!(from.send(to.endpoint.local_addr(), b"unharmed"), "a bystander cannot send");
        self.settle();
        assert_eq!(next().map(|(_, payload)| payload), Some(b"unharmed".to_vec()));
        assert!(from.endpoint.is_flushed(), "a bystander's message was not acknowledged");
    }

    fn count(&mut self) {
        for (name, count) in self.engine.with(|engine| engine.report(true)).counters {
            *self.counters.entry(name).or_default() += count;
        }
    }

    /// Undoes what a script has set, which may rightly have shut others out.
    pub fn restore_limits(&self) {
        self.engine.with(|engine| {
            let listen = engine.config().listen.clone();
            engine.reconfigure(Config { listen, ..config() }).expect("the first limits still fit");
        });
    }

    /// Checks the bystanders, and that the next daemon can use all that this one leaves.
    pub fn finish(mut self) -> Counters {
        self.orphans.clear();
        self.sweep_and_check();
        (0..self.applications.len()).for_each(|index| self.receive(index, 16));
        let mut rig = self.restart(|_| ());
        let set_aside = rig.engine.with(|engine| engine.report(false)).counters["state_set_aside"];
        assert_eq!(set_aside, 0, "a daemon wrote what the next cannot read");
        rig.sweep_and_check();
        rig.count();
        rig.counters.append(&mut rig.network.borrow_mut().observer.seen);
        rig.counters
    }

    fn sweep_and_check(&self) {
        self.pass(Duration::from_secs(1));
        self.settle();
        self.check_bystanders();
    }
}
