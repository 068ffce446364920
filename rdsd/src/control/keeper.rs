//! Keeping the daemon reachable when its socket's file is cleaned away.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::os::unix::net;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

use super::listener::{Listener, identity};
use super::{ClientCounts, Services, accept_clients};
use crate::config;

const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// Serves clients until it is dropped.
pub(crate) struct Keeper {
    path: PathBuf,
    settings: config::Socket,
    services: Services,
    counts: ClientCounts,
    current: Listening,
}

/// One socket, and the task that accepts its clients.
struct Listening {
    /// `None` if the service manager made it.
    file: Option<Listener>,
    identity: (u64, u64),
    task: JoinHandle<Infallible>,
}

impl Listening {
    fn start(
        path: &std::path::Path,
        (file, listener): (Option<Listener>, net::UnixListener),
        services: &Services,
        counts: &ClientCounts,
    ) -> anyhow::Result<Self> {
        let identity = identity(path).with_context(|| path.display().to_string())?;
        listener.set_nonblocking(true)?;
        let accept =
            accept_clients(UnixListener::from_std(listener)?, services.clone(), counts.clone());
        Ok(Self { file, identity, task: tokio::task::spawn_local(accept) })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Keeper {
    /// Listens on the socket that the service manager has `passed`, or else on a new one.
    pub(crate) fn start(
        path: PathBuf,
        passed: Option<net::UnixListener>,
        settings: config::Socket,
        services: Services,
    ) -> anyhow::Result<Self> {
        let socket = match passed {
            Some(listener) => (None, listener),
            None => Listener::bind(&path, &settings).map(|(file, new)| (Some(file), new))?,
        };
        let counts = ClientCounts::default();
        let current = Listening::start(&path, socket, &services, &counts)?;
        Ok(Self { path, settings, services, counts, current })
    }

    /// Makes the file again whenever it has been deleted, or logs once why it cannot.
    pub(crate) async fn watch(&mut self) -> Infallible {
        let mut reported = false;
        loop {
            tokio::time::sleep(CHECK_PERIOD).await;
            let outcome = self.repair();
            if let (Err(error), false) = (&outcome, reported) {
                let path = self.path.display();
                tracing::error!("new clients cannot reach rdsd, as {path} is gone: {error:#}");
            }
            reported = outcome.is_err();
        }
    }

    fn repair(&mut self) -> anyhow::Result<()> {
        match identity(&self.path) {
            Ok(found) if found != self.current.identity => bail!("another file has its name"),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // Other errors say nothing about the file.
            _ => return Ok(()),
        }
        if self.current.file.is_none() {
            bail!("systemd made it, so run `systemctl restart rdsd.socket`");
        }
        let (file, listener) = Listener::bind(&self.path, &self.settings)?;
        self.current =
            Listening::start(&self.path, (Some(file), listener), &self.services, &self.counts)?;
        tracing::warn!("{} was deleted, and has been made again", self.path.display());
        Ok(())
    }
}
