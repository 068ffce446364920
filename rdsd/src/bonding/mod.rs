//! Watches the host's addresses, and moves bonded ones off ports that fail.
//!
//! This has a thread of its own, because netlink can block for as long as any driver holds the
//! kernel's network lock, and traffic on the other ports must not wait for that.

mod announce;
mod group;
mod host;
mod netlink;
mod policy;
mod watcher;

use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rds_ipc::control::GroupReport;
use rds_proto::Failure;
use tokio::sync::{mpsc as notices, oneshot, watch};

use crate::config::{self, Config, HostAddresses};

/// What the engine is told. It concerns any address of the host, served or not.
#[derive(Debug)]
pub enum Notice {
    /// Bonding is about to move an address. [`Notice::Arrived`] follows.
    Leaving {
        /// The address.
        address: IpAddr,
        /// The reason for its connections' drop.
        failure: Failure,
        /// The move waits until this is dropped.
        done: oneshot::Sender<()>,
    },
    /// Something else took an address off its interface.
    Lost {
        /// The address.
        address: IpAddr,
        /// Where it was, and is.
        detail: String,
    },
    /// An address is ready for use in a new place.
    Arrived(IpAddr),
    /// A bonded port changed state, or took an address.
    Device {
        /// The interface.
        name: String,
        /// What happened.
        change: String,
    },
    /// The groups, whenever they look different.
    Groups(Vec<GroupReport>),
}

/// Sending fails only when the daemon is stopping.
struct Outbox(notices::Sender<Notice>);

impl Outbox {
    fn send(&self, notice: Notice) {
        let _ = self.0.blocking_send(notice);
    }

    fn send_and_wait(&self, notice: impl FnOnce(oneshot::Sender<()>) -> Notice) {
        let (done, wait) = oneshot::channel();
        self.send(notice(done));
        let _ = wait.blocking_recv();
    }
}

struct Settings {
    hold_down: Duration,
    /// Each with those of its addresses that are served over RDMA.
    groups: Vec<(config::Group, Vec<IpAddr>)>,
}

impl Settings {
    fn of(config: &Config) -> Self {
        let with_rdma = |group: &config::Group| {
            let bonded =
                group.ports.iter().flat_map(|port| &port.addresses).map(|network| network.addr());
            let is_rdma = |address: &IpAddr| {
                config.listeners().any(|(a, kind)| a == *address && kind.is_rdma())
            };
            (group.clone(), bonded.filter(is_rdma).collect())
        };
        Self {
            hold_down: config.bonding.hold_down,
            groups: config.bonding.groups.iter().map(with_rdma).collect(),
        }
    }
}

/// Reads the host's addresses on the caller's thread.
pub(crate) fn read_addresses() -> io::Result<HostAddresses> {
    /// A list that changes while it is read has to be read again.
    const TRIES: usize = 20;
    let mut host = host::Host::open()?;
    let mut tries = std::iter::repeat_with(|| host.snapshot(false)).take(TRIES);
    let whole = tries.find(|it| !matches!(it, Err(e) if e.kind() == io::ErrorKind::Interrupted));
    Ok(whole.ok_or(io::ErrorKind::Interrupted)??.host_addresses())
}

/// The running thread. Dropping this ends it, and leaves every address where it is.
pub struct Bonding {
    settings: mpsc::Sender<Settings>,
    wake: UnixStream,
    addresses: watch::Receiver<Option<HostAddresses>>,
}

impl Bonding {
    /// Starts watching, and bonding if there are groups.
    pub fn start(config: &Config) -> io::Result<(Self, notices::Receiver<Notice>)> {
        let (outbox, notices) = notices::channel(256);
        let (settings, changes) = mpsc::channel();
        let (wake, woken) = UnixStream::pair()?;
        wake.set_nonblocking(true)?;
        let mut watcher = watcher::Watcher::new(Outbox(outbox))?;
        watcher.configure(Settings::of(config));
        let addresses = watcher.addresses.subscribe();
        thread::Builder::new()
            .name("addresses".into())
            .spawn(move || watcher.run(&changes, woken))?;
        Ok((Self { settings, wake, addresses }, notices))
    }

    /// The host's addresses, once they have been read. They change before the notices of it come.
    pub(crate) fn addresses(&self) -> watch::Receiver<Option<HostAddresses>> {
        self.addresses.clone()
    }

    /// Applies a changed configuration.
    pub fn configure(&self, config: &Config) {
        let _ = self.settings.send(Settings::of(config));
        // If the socket is full, the thread already has a wake-up waiting.
        let _ = (&self.wake).write(&[0]);
    }
}
