//! Starting, serving and stopping.

use std::panic;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use super::limits;
use crate::cli::{self, Cli};
use crate::config::{self, ExtendedConfig};
use crate::control::{self, Keeper, Listener, Services};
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
    limits::survive_large_files();
    let cli = Cli::parse();
    let config = match load(&cli) {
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
    let Some(_logging) = start_logging(&config.log) else {
        eprintln!("rdsd: cannot start the thread that writes the log; {}", limits::THREAD_ADVICE);
        return ExitCode::FAILURE;
    };
    match activated.and_then(|activated| run(cli, config, activated)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            if error.is::<config::Error>() { MISCONFIGURED.into() } else { ExitCode::FAILURE }
        }
    }
}

/// The configuration. `--check-config` also reads the files that the engine would.
fn load(cli: &Cli) -> Result<ExtendedConfig, config::Error> {
    let config = cli.load_extended()?;
    if cli.check_config
        && let Some(credentials) = config.added.tls.load()?
    {
        for warning in config.tls_warnings(&credentials, SystemTime::now()) {
            eprintln!("rdsd: warning: {}", rds_text::escape(&warning));
        }
    }
    Ok(config)
}

/// `None` if there is no thread for it, which `tracing-appender` reports only by panicking.
fn start_logging(settings: &config::Log) -> Option<logging::Guard> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let guard = panic::catch_unwind(|| logging::init(settings));
    panic::set_hook(hook);
    guard.ok()
}

fn run(
    cli: Cli,
    config: ExtendedConfig,
    activated: Option<systemd::Activated>,
) -> anyhow::Result<()> {
    limits::review();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot start the event loop")?;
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
    let services = Services { engine: engine.clone(), hub, live: live.clone() };
    let passed = activated.map(|activated| activated.listener);
    let mut clients = Keeper::start(path.clone(), passed, settings, services)?;
    tokio::task::spawn_local(systemd::watchdog());

    let status = live.status();
    tracing::info!(socket = %path.display(), version = env!("CARGO_PKG_VERSION"), "{status}");
    systemd::ready(&status);
    let stopped = async {
        let signalled = async {
            loop {
                tokio::select! {
                    _ = terminate.recv() => break,
                    _ = interrupt.recv() => break,
                    _ = hangup.recv() => live.hang_up(),
                }
            }
        };
        tokio::select! {
            () = signalled => {}
            never = clients.watch() => match never {},
        }
        systemd::stopping();
        drop(clients);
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
    engine.with(Engine::finish_audit);
    logging::report_gap();
    tracing::info!("stopped");
}
