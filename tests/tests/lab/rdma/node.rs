//! A daemon on RDMA, with a way to inject faults beneath its transport.

use std::fmt::Display;
use std::fs::File;
use std::net::IpAddr;
use std::ops::{Deref, DerefMut};

use rds_client::control::{ConnectionReport, ConnectionState, Report};
use rds_proto::DropReason;
use rds_proto::transport::{LinkInfo, RdmaInfo};
use rds_tests::{Daemon, DaemonBuilder, shell, wait_for};
use rds_transport_ib::FAULTS_VARIABLE;
use tempfile::TempDir;

use super::Device;

pub struct Node {
    daemon: Daemon,
    faults: Option<TempDir>,
}

/// An emulated guest on a loaded machine can stall for longer than the default timeouts.
pub fn builder(device: Device, address: IpAddr) -> DaemonBuilder {
    let builder = Daemon::builder().listen(address).transport(device.kind.into());
    builder.set("heartbeat.timeout", "30s")
}

/// For the higher address: it leaves redialling to the lower, so that each drop is one reconnect.
pub fn passive(builder: DaemonBuilder) -> DaemonBuilder {
    builder.set("reconnect.min_delay", "1h").set("reconnect.max_delay", "1h")
}

impl Node {
    pub fn start(builder: DaemonBuilder) -> Self {
        builder.start().into()
    }

    pub fn with_faults(builder: DaemonBuilder) -> Self {
        let faults = TempDir::new_in("/dev/shm").unwrap();
        Self { daemon: builder.env(FAULTS_VARIABLE, faults.path()).start(), faults: Some(faults) }
    }

    /// Takes a `Fault` or a `Quirk`.
    pub fn inject(&self, fault: impl Display) {
        File::create(self.faults.as_ref().unwrap().path().join(fault.to_string())).unwrap();
    }

    pub fn is_pending(&self, fault: impl Display) -> bool {
        self.faults.as_ref().unwrap().path().join(fault.to_string()).exists()
    }

    pub fn report(&self) -> Report {
        self.control().report().unwrap()
    }

    #[track_caller]
    pub fn set(&self, assignments: &[&str]) {
        self.try_set(assignments).unwrap();
    }

    pub fn try_set(&self, assignments: &[&str]) -> Result<(), String> {
        let assignments: Vec<_> = assignments.iter().map(|&text| text.to_owned()).collect();
        self.control().set(&assignments).map(drop).map_err(|error| error.to_string())
    }

    /// Messages from the network since it started.
    pub fn received(&self) -> u64 {
        self.report().connections.iter().map(|lane| lane.received_messages).sum()
    }

    /// Leaves a message for a lane, which makes it dial.
    pub fn dial(&self, to: IpAddr, tos: u8) {
        let socket = self.bind(0);
        socket.set_tos(tos).unwrap();
        socket.send_to(b"", (to, 9)).unwrap();
    }

    /// Resets one lane of every connection from its first address.
    pub fn reset_lane(&self, tos: u8) {
        self.control().reset(self.address(), None, Some(tos)).unwrap();
    }

    pub fn reset_all(&self, local: IpAddr) {
        self.control().reset(local, None, None).unwrap();
    }

    pub fn lane(&self, remote: IpAddr, tos: u8) -> Option<ConnectionReport> {
        self.report().connections.into_iter().find(|c| (c.remote, c.tos) == (remote, tos))
    }

    /// Waits until a lane is up, and describes its link.
    #[track_caller]
    pub fn link(&self, remote: IpAddr, tos: u8) -> RdmaInfo {
        wait_for(&format!("lane {tos} to {remote}"), || {
            match self.lane(remote, tos).filter(|lane| lane.state == ConnectionState::Up)?.link? {
                LinkInfo::Rdma(info) => Some(info),
                other => panic!("{other:?}"),
            }
        })
    }

    /// How often its connections have recorded a reason.
    pub fn drops(&self, reason: DropReason) -> u64 {
        self.report().connections.iter().filter_map(|c| c.drops.get(reason.name())).sum()
    }

    /// Does something, and waits until that has been recorded as `reason`.
    #[track_caller]
    pub fn expect(&self, reason: DropReason, cause: impl FnOnce()) {
        let before = self.drops(reason);
        cause();
        wait_for(reason.name(), || (self.drops(reason) > before).then_some(()));
    }
}

impl From<Daemon> for Node {
    fn from(daemon: Daemon) -> Self {
        Self { daemon, faults: None }
    }
}

impl Drop for Node {
    /// A daemon that waits in a driver, or holds on to a device, logs nothing of it.
    fn drop(&mut self) {
        if std::thread::panicking() && self.is_running() {
            let show = "head task/*/stack; ls -l fd | grep infiniband; grep -c infiniband maps";
            _ = shell(&format!("set +e; cd /proc/{}; {show}", self.id())).status();
        }
    }
}

impl Deref for Node {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}
