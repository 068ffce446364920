//! Loading the TLS files, and following changes to them and to `tls.plaintext_peers`.

use std::sync::Arc;
use std::time::Duration;

use rds_proto::connection::Peer;
use rds_proto::{DropReason, Reason, Time};
use rds_transport_tls::{Credentials, FileKind};

use super::actions;
use crate::config::{Error, ExtendedConfig};
use crate::datapath::{Context, Tables};
use crate::links::Links;
use crate::state::Txn;

/// How often the warnings are looked for.
const REVIEW_PERIOD: Duration = Duration::from_secs(60);
/// How often they are repeated.
const REMINDER_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

/// A certificate that peers will refuse does not stop a start, as the host's sockets and its plain
/// peers need a daemon all the same.
pub(super) fn start(links: &mut Links, cx: &Context) -> Result<(), Error> {
    links.set_policy(cx.config.tls_policy(cx.config.added.tls.load()?));
    Ok(())
}

/// The credentials to go with a `new` configuration.
pub(super) fn prepare(
    links: &Links,
    cx: &Context,
    new: &ExtendedConfig,
    reread: bool,
) -> Result<Option<Arc<Credentials>>, Error> {
    let (old, files) = (&links.policy().credentials, new.added.tls.files()?);
    if !reread && files == cx.config.added.tls.files()? {
        return Ok(old.clone());
    }
    let Some((loaded, files)) = new.added.tls.load()?.zip(files) else { return Ok(None) };
    let checked = loaded.check_replacement(old.as_deref(), &new.tcp_addresses(), cx.clock.wall());
    let path = files.certificate.display();
    checked.map_err(|why| Error::new(format!("tls.certificate = {path}: {why}")))?;
    Ok(Some(loaded))
}

/// Follows the configuration that `cx` now has. Returns the files whose contents have changed.
pub(super) fn adopt(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    credentials: Option<Arc<Credentials>>,
) -> Vec<FileKind> {
    let (old, new) = (tables.links.policy().clone(), cx.config.tls_policy(credentials));
    tables.links.set_policy(new.clone());
    let is_on = new.credentials.is_some();
    let is_turned_on = is_on && old.credentials.is_none();
    for id in tables.peers.select(|_| is_on || old.credentials.is_some()) {
        if !tables.peers.contains(id) {
            continue;
        }
        let protocol = tables.peers[id].protocol();
        let (peer, kind) = (protocol.key().remote, protocol.transport());
        let has_plain_link = protocol.links().any(|link| tables.links.is_plain(kind, link));
        let may_have_tls = !kind.is_rdma() && protocol.durable().peer != Peer::Kernel;
        let is_listed = new.allows_plain(peer);
        let failure = if !has_plain_link {
            None
        } else if is_turned_on && may_have_tls {
            // Only a new link shows whether the peer has it too.
            Some(DropReason::Reconfigured.with("TLS was turned on"))
        } else {
            let detail = format_args!("{peer} has no TLS, and is not in tls.plaintext_peers");
            (!is_listed).then(|| Reason::TlsPlainRefused.with(detail))
        };
        actions::tell(tables, txn, cx, id, |protocol, now| {
            protocol.set_offers_tls(is_on);
            if let Some(failure) = failure {
                protocol.reset(failure, now);
            }
        });
    }
    new.credentials.zip(old.credentials).map_or(Vec::new(), |(new, old)| new.changes_since(&old))
}

/// Logs what is wrong with the TLS files, or soon will be: when it is new, and then once a day.
#[derive(Debug, Default)]
pub(super) struct ExpiryWarning {
    /// What was last looked at, and when.
    reviewed: Option<(Arc<Credentials>, Time)>,
    /// What was last logged, and when.
    logged: (Vec<String>, Time),
}

impl ExpiryWarning {
    pub(super) fn review(&mut self, links: &Links, cx: &Context) {
        let Some(credentials) = &links.policy().credentials else { return };
        let reviewed = self.reviewed.as_ref().filter(|(last, _)| Arc::ptr_eq(last, credentials));
        let is_reloaded = match reviewed {
            Some(&(_, at)) if cx.now - at < REVIEW_PERIOD => return,
            _ => reviewed.is_none(),
        };
        self.reviewed = Some((credentials.clone(), cx.now));
        let warnings = cx.config.tls_warnings(credentials, cx.clock.wall());
        if is_reloaded || warnings != self.logged.0 || cx.now - self.logged.1 >= REMINDER_PERIOD {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            self.logged = (warnings, cx.now);
        }
    }
}
