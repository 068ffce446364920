//! Changes to a running daemon: `get`, `set`, `reload` and SIGHUP.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::ErrorKind::AddrInUse;
use std::rc::Rc;

use rds_ipc::control::EventKind;

use crate::cli::Cli;
use crate::config::{Applies, Config, Error, ExtendedConfig, KEYS, Key};
use crate::engine::Handle;
use crate::events::Hub;
use crate::logging::audit::{Action, Outcome, Record};
use crate::metrics::http::{Port, Server};
use crate::{logging, metrics, systemd};

/// Keys with their values.
pub type Values = BTreeMap<String, String>;

/// The running configuration, and everything outside the engine that follows it.
pub struct Live {
    cli: Cli,
    engine: Handle,
    hub: Hub,
    metrics: RefCell<Option<Server>>,
}

fn values<'a>(keys: impl IntoIterator<Item = &'a Key>, config: &ExtendedConfig) -> Values {
    keys.into_iter().map(|key| (key.name.to_owned(), key.text_in(config))).collect()
}

fn names_tls_file(assignment: &str) -> bool {
    let key = assignment.split_once('=').and_then(|(name, _)| Key::find(name).ok());
    key.is_some_and(|key| matches!(key.name, "tls.certificate" | "tls.key" | "tls.ca" | "tls.crl"))
}

/// What a `set` or a reload has changed, for the audit log.
pub(crate) fn describe_changes(changed: &Values) -> String {
    let each: Vec<_> = changed.iter().map(|(key, value)| format!("{key}={value}")).collect();
    if each.is_empty() { "nothing changed".into() } else { each.join("; ") }
}

impl Live {
    /// Starts what the engine's configuration asks for. A reload reads what `cli` names.
    pub fn start(cli: Cli, engine: Handle, hub: Hub) -> anyhow::Result<Self> {
        let live = Self { cli, engine, hub, metrics: RefCell::default() };
        // A port that is taken may be free at the next start, unlike a mistake in the file.
        let port =
            bind_metrics(&live.config(), None).map_err(|error| anyhow::anyhow!("{error}"))?;
        live.serve_metrics(port);
        Ok(live)
    }

    fn config(&self) -> ExtendedConfig {
        self.engine.with(|engine| engine.extended_config().clone())
    }

    /// One key, the keys of one section, or all.
    pub fn get(&self, name: Option<&str>) -> Result<Values, Error> {
        let keys = name.map_or(Ok(KEYS.iter().collect()), Key::select)?;
        Ok(self.engine.with(|engine| values(keys, engine.extended_config())))
    }

    /// Applies every `KEY=VALUE` or none, and returns what changed. `by` is for the log.
    /// Naming a TLS file has the files read again, even at the same path.
    pub fn set(&self, assignments: &[String], by: &str) -> Result<Values, Error> {
        let mut new = self.config();
        let parsed = assignments.iter().try_for_each(|assignment| new.assign(assignment));
        let reread = assignments.iter().any(|assignment| names_tls_file(assignment));
        self.change(parsed.and_then(|()| new.check()).map(|()| new), by, reread)
    }

    /// Runs on what a restart would read, and returns what changed. The key of a TLS file is among
    /// that if the file's contents have.
    pub fn reload(&self, by: &str) -> Result<Values, Error> {
        let Some(path) = &self.cli.config else {
            if self.config().added.tls.certificate.is_some() {
                return self.change(Ok(self.config()), by, true);
            }
            tracing::info!(by, "nothing to reload, as rdsd was started without --config");
            return Ok(Values::new());
        };
        // A pipe would block the daemon, or be empty and so reset every key.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            let problem = format!("{} is not a file, so it cannot be read again", path.display());
            return self.change(Err(Error::new(problem)), by, true);
        }
        self.change(self.cli.load_extended(), by, true)
    }

    /// A reload that systemd did not ask for, and so must be told of.
    pub fn hang_up(&self) {
        systemd::reloading();
        let (outcome, detail) = match self.reload("SIGHUP") {
            Ok(changed) => (Outcome::Allowed, describe_changes(&changed)),
            Err(error) => (Outcome::Failed, error.to_string()),
        };
        let (action, request) = (Action::Reload, "SIGHUP".into());
        let record = Record { action, outcome, actor: None, request, detail };
        self.engine.with(|engine| engine.audit(&record));
        systemd::ready(&self.status());
    }

    /// What `systemctl status` shows.
    pub fn status(&self) -> String {
        format!("serving {}", self.engine.with(|engine| engine.served()))
    }

    fn change(
        &self,
        new: Result<ExtendedConfig, Error>,
        by: &str,
        reread: bool,
    ) -> Result<Values, Error> {
        let changed = new.and_then(|new| self.apply(new, reread)).inspect_err(|error| {
            tracing::error!(by, "configuration unchanged: {error}");
        })?;
        for (key, value) in &changed {
            tracing::info!(by, "configuration changed: {key} = {value}");
        }
        if !changed.is_empty() {
            self.hub.publish(EventKind::Config { keys: changed.keys().cloned().collect() });
            systemd::status(&self.status());
        }
        Ok(changed)
    }

    fn apply(&self, new: ExtendedConfig, reread: bool) -> Result<Values, Error> {
        let old = self.config();
        let changed = old.differences(&new);
        if let Some(key) = changed.iter().find(|key| key.applies == Applies::Restart) {
            let problem = format!("changing it from {} needs a restart", key.text_in(&old));
            return Err(Error::refused(&new, key.name, problem));
        }
        let moved = new.metrics != old.metrics;
        let port = moved.then(|| bind_metrics(&new, Some(&old))).transpose()?;
        let files = self.engine.with(|engine| engine.take_up(new.clone(), reread))?;
        // Nothing below can fail.
        if let Some(port) = port {
            self.serve_metrics(port);
        }
        logging::apply(&new.log);
        let files = files.into_iter().flat_map(|file| Key::find(&format!("tls.{file}")));
        Ok(values(changed.into_iter().chain(files), &new))
    }

    fn serve_metrics(&self, port: Option<Port>) {
        if let Some(Ok(address)) = port.as_ref().map(Port::address) {
            tracing::info!("metrics are at http://{address}/metrics");
        }
        let (engine, hub) = (self.engine.clone(), self.hub.clone());
        let render = move || {
            metrics::render_detailed(
                engine.with(|engine| engine.detailed_report(false)),
                hub.failures(),
            )
        };
        self.metrics.replace(port.map(|port| port.serve(Rc::new(render))));
    }
}

fn bind_metrics(new: &Config, old: Option<&Config>) -> Result<Option<Port>, Error> {
    let Some(address) = new.metrics.listen else { return Ok(None) };
    Port::bind(address).map(Some).map_err(|error| {
        let held = old.and_then(|old| old.metrics.listen).map(|held| held.port());
        let own = error.kind() == AddrInUse && held == Some(address.port());
        let hint = if own { "; rdsd has that port now, so set it to off first" } else { "" };
        Error::refused(new, "metrics.listen", format_args!("{error}{hint}"))
    })
}
