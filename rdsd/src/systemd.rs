//! What the daemon tells systemd and takes from it. Without systemd, all of it does nothing.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use listenfd::ListenFd;
use nix::unistd::Group;
use rds_text::escape;
use sd_notify::NotifyState;

use crate::config::{self, Socket};

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}

/// Says that the daemon serves. `status` is shown by `systemctl status`.
pub fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(&escape(status))]);
}

/// Changes what `systemctl status` shows.
pub fn status(status: &str) {
    notify(&[NotifyState::Status(&escape(status))]);
}

/// Says that a reload has begun. [`ready`] must follow, whether or not it succeeds.
pub fn reloading() {
    let mut states = vec![NotifyState::Reloading];
    states.extend(NotifyState::monotonic_usec_now());
    notify(&states);
}

/// Says that the daemon is about to exit.
pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Feeds the watchdog for ever, if there is one. It must run on the engine's thread, so that it
/// stops when the engine hangs.
pub async fn watchdog() {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 3).await;
    }
}

/// A listening socket that the service manager made. Its file is not the daemon's to remove.
pub struct Activated {
    /// The socket.
    pub listener: UnixListener,
    /// Where it is bound.
    pub path: PathBuf,
}

impl Activated {
    /// Takes the socket, if one was passed. This edits the environment, so call it before any
    /// thread is started.
    pub fn take() -> anyhow::Result<Option<Self>> {
        let mut passed = ListenFd::from_env();
        ensure!(passed.len() <= 1, "{} sockets were passed; rdsd takes one", passed.len());
        let listener =
            passed.take_unix_listener(0).context("rdsd.socket needs ListenStream=PATH")?;
        let Some(listener) = listener else { return Ok(None) };
        let address = listener.local_addr()?;
        let path = address.as_pathname().context("the socket that was passed has no path")?;
        Ok(Some(Self { path: path.to_owned(), listener }))
    }

    /// Refuses `socket.*` settings that this socket does not have. Clients could connect before
    /// the daemon started, so it is too late to apply them.
    pub fn check(&self, wanted: &Socket) -> anyhow::Result<()> {
        let mismatch = |key: &str, value: &str, setting: &str| {
            Err(config::Error::new(format!(
                "socket.{key} = {value}, but systemd made {} otherwise; \
                 set {setting}={value} with `systemctl edit rdsd.socket`",
                self.path.display()
            ))
            .into())
        };
        let file = self.path.metadata().with_context(|| self.path.display().to_string())?;
        let is_this = |path: &Path| {
            path.metadata()
                .is_ok_and(|other| (other.dev(), other.ino()) == (file.dev(), file.ino()))
        };
        if let Some(path) = wanted.path.as_ref().filter(|path| !is_this(path)) {
            return mismatch("path", &path.to_string_lossy(), "ListenStream");
        }
        if wanted.mode != Socket::default().mode && wanted.mode != file.mode() & 0o777 {
            return mismatch("mode", &format!("{:04o}", wanted.mode), "SocketMode");
        }
        let gid = |name: &str| {
            name.parse().ok().or_else(|| Some(Group::from_name(name).ok()??.gid.as_raw()))
        };
        match &wanted.group {
            Some(group) if gid(group) != Some(file.gid()) => {
                mismatch("group", group, "SocketGroup")
            }
            _ => Ok(()),
        }
    }
}
