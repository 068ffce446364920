//! Starting, serving and stopping.

use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::{self, Cli};
use crate::config::{self, ExtendedConfig};
use crate::control::{self, Listener, Services};
use crate::engine::{Engine, Handle};
use crate::events::Hub;
use crate::live::Live;
use crate::state::Folder;
use crate::{logging, systemd};

/// Links that have not ended by then are cut. Each gives up by itself well before.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// The exit status for a mistake in the configuration, after which systemd does not try again.
const MISCONFIGURED: u8 = 2;

/// The whole program.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let config = match cli.load_extended() {
        Ok(config) => config,
        Err(error) => {
            eprintln!("rdsd: {error}");
            return MISCONFIGURED.into();
        }
    };
    if cli.check_config {
        return cli::print_extended_config(&config)
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let activated = systemd::Activated::take();
    let _logging = logging::init(&config.log);
    match activated.and_then(|activated| run(cli, config, activated)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            if error.is::<config::Error>() { MISCONFIGURED.into() } else { ExitCode::FAILURE }
        }
    }
}

fn run(
    cli: Cli,
    config: ExtendedConfig,
    activated: Option<systemd::Activated>,
) -> anyhow::Result<()> {
    // Each socket and each link takes a descriptor.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("cannot raise the descriptor limit")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, serve(cli, config, activated))
}

async fn serve(
    cli: Cli,
    config: ExtendedConfig,
    activated: Option<systemd::Activated>,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let path = match &activated {
        Some(activated) => activated.check(&config.socket).map(|()| activated.path.clone())?,
        None => config.socket.path.clone().unwrap_or_else(control::default_path),
    };
    control::prepare_folder(&path)?;
    let folder = Folder::take(&path)?;
    if activated.is_none() {
        Listener::check_free(&path)?;
    }
    if !folder.is_in_memory() {
        tracing::info!(
            "{} is on a disk; a socket under /run or /dev/shm is faster",
            folder.path().display()
        );
    }
    let (hub, settings) = (Hub::default(), config.socket.clone());
    let engine = Handle::new(Engine::start_extended(config, folder, hub.clone(), Vec::new())?);
    let live = Rc::new(Live::start(cli, engine.clone(), hub.clone())?);
    engine.follow_addresses();
    let (file, listener) = match activated {
        Some(activated) => (None, activated.listener),
        None => Listener::bind(&path, &settings).map(|(file, listener)| (Some(file), listener))?,
    };
    listener.set_nonblocking(true)?;
    let services = Services { engine: engine.clone(), hub, live: live.clone() };
    let clients =
        tokio::task::spawn_local(control::serve(UnixListener::from_std(listener)?, services));
    tokio::task::spawn_local(systemd::watchdog());

    let status = live.status();
    tracing::info!(socket = %path.display(), version = env!("CARGO_PKG_VERSION"), "{status}");
    systemd::ready(&status);
    let stopped = async {
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => live.hang_up(),
            }
        }
        systemd::stopping();
        clients.abort();
        drop(file);
        stop(&engine).await;
    };
    tokio::select! {
        failed = engine.drive() => failed.map(|never| match never {}).context("the event loop failed"),
        () = stopped => Ok(()),
    }
}

/// Closes the links in good order. Sockets and messages stay in the state folder.
async fn stop(engine: &Handle) {
    engine.with(Engine::begin_stop);
    let ended = async {
        while engine.with(|engine| engine.has_links()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let _ = tokio::time::timeout(STOP_TIMEOUT, ended).await;
    tracing::info!("stopped");
}
