//! Questions and commands for the daemon itself.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rds_ipc::control::{
    Channel, ControlError, DetailedReport, Event, ExtendedRequest, Reply, Report, Request,
    TraceRecord,
};

/// A control connection to the daemon.
#[derive(Debug)]
pub struct Daemon {
    channel: Channel,
}

impl Daemon {
    /// Connects to the daemon that `RDSD_SOCKET` or the usual paths lead to.
    pub fn find() -> Result<Self, ControlError> {
        Ok(Self { channel: Channel::find()? })
    }

    /// Connects to the daemon whose socket is at `path`.
    pub fn at(path: impl AsRef<Path>) -> Result<Self, ControlError> {
        Ok(Self { channel: Channel::connect(path.as_ref())? })
    }

    /// The socket that answered.
    pub fn path(&self) -> &Path {
        self.channel.path()
    }

    /// Counters, sockets and connections.
    pub fn report(&mut self) -> Result<Report, ControlError> {
        self.info(false)
    }

    /// The same, with the queued messages listed.
    pub fn report_with_queues(&mut self) -> Result<Report, ControlError> {
        self.info(true)
    }

    /// The report with the fields that later releases have added, such as what a connection waits
    /// for. It lists the queued messages too if `queues` is set.
    pub fn detailed_report(&mut self, queues: bool) -> Result<DetailedReport, ControlError> {
        let mut report = self.channel.detailed_report(queues)?;
        rds_ipc::control::name_processes(&mut report);
        Ok(report)
    }

    fn info(&mut self, queues: bool) -> Result<Report, ControlError> {
        match self.channel.call(&Request::Info { queues }, None)? {
            Reply::Info(report) => Ok(*report),
            other => Err(ControlError::unexpected(&other)),
        }
    }

    /// Drops the matching connections with `user_reset`, and returns how many there were.
    /// `None` matches every peer, or every lane. Nothing is lost.
    pub fn reset(
        &mut self,
        local: IpAddr,
        remote: Option<IpAddr>,
        tos: Option<u8>,
    ) -> Result<u32, ControlError> {
        match self.channel.call(&Request::Reset { local, remote, tos }, None)? {
            Reply::Reset { connections } => Ok(connections),
            other => Err(ControlError::unexpected(&other)),
        }
    }

    /// One key of the running configuration, or all.
    pub fn get(&mut self, key: Option<&str>) -> Result<BTreeMap<String, String>, ControlError> {
        self.values(&Request::Get { key: key.map(str::to_owned) })
    }

    /// Applies every `KEY=VALUE` or none, and returns the keys that changed.
    pub fn set(
        &mut self,
        assignments: &[String],
    ) -> Result<BTreeMap<String, String>, ControlError> {
        self.values(&Request::Set { assignments: assignments.to_vec() })
    }

    /// Has the configuration file read again, and returns the keys that changed.
    pub fn reload(&mut self) -> Result<BTreeMap<String, String>, ControlError> {
        self.values(&Request::Reload)
    }

    fn values(&mut self, request: &Request) -> Result<BTreeMap<String, String>, ControlError> {
        match self.channel.call(request, None)? {
            Reply::Values { values } => Ok(values),
            other => Err(ControlError::unexpected(&other)),
        }
    }

    /// Follows the daemon's events from now on.
    pub fn subscribe(mut self) -> Result<Events, ControlError> {
        self.channel.call(&Request::Subscribe, None)?;
        Ok(Events { channel: self.channel })
    }

    /// Follows the headers of the frames to and from `peers`, on one lane or all. It needs root or
    /// the daemon's own user.
    pub fn trace(mut self, peers: &[IpAddr], tos: Option<u8>) -> Result<Trace, ControlError> {
        self.channel.call_extended(&ExtendedRequest::Trace { peers: peers.to_vec(), tos })?;
        Ok(Trace { channel: self.channel })
    }
}

/// A running trace. One that falls behind is told how many frames it has missed.
#[derive(Debug)]
pub struct Trace {
    channel: Channel,
}

impl Trace {
    /// The next record, or `None` if `timeout` passes first. An error means that the daemon is gone.
    pub fn recv(&mut self, timeout: Option<Duration>) -> Result<Option<TraceRecord>, ControlError> {
        self.channel.read_within(timeout)
    }
}

/// A subscription. One that falls behind gets an `overflow` event in place of those it missed.
#[derive(Debug)]
pub struct Events {
    channel: Channel,
}

impl Events {
    /// The next event, or `None` if `timeout` passes first. An error means that the daemon is gone.
    pub fn recv(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, ControlError> {
        self.channel.read_within(timeout)
    }

    /// Waits until there are `count` events or `timeout` has passed, and returns what came.
    pub fn wait(&mut self, count: usize, timeout: Duration) -> Result<Vec<Event>, ControlError> {
        let (start, mut events) = (Instant::now(), Vec::new());
        while events.len() < count {
            match self.recv(Some(timeout.saturating_sub(start.elapsed()))) {
                Ok(Some(event)) => events.push(event),
                Err(error) if events.is_empty() => return Err(error),
                Ok(None) | Err(_) => break,
            }
        }
        Ok(events)
    }
}

/// Call [`Events::recv`] with a zero timeout until it gives `None` before waiting on this.
impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
