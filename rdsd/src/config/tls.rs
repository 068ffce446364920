//! What the `tls.*` keys stand for.

use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rds_proto::TransportKind;
use rds_transport_tls::{Credentials, FileKind, Files, Policy};

use super::{Error, ExtendedConfig, Tls};

/// How long before a certificate expires there is a warning.
const NOTICE: Duration = Duration::from_secs(14 * 24 * 60 * 60);

impl Tls {
    /// Takes relative paths to start at the folder of the configuration `file`.
    pub(super) fn resolve_paths(&mut self, file: &Path) {
        let Ok(file) = path::absolute(file) else { return };
        for path in [&mut self.certificate, &mut self.key, &mut self.ca, &mut self.crl] {
            *path = path.as_ref().map(|path| file.with_file_name(path));
        }
    }

    /// The files, unless TLS is off. Half a set is an error, as plain is not what was meant.
    pub(crate) fn files(&self) -> Result<Option<Files<'_>>, Error> {
        match (&self.certificate, &self.key, &self.ca) {
            (Some(certificate), Some(key), Some(ca)) => {
                Ok(Some(Files { certificate, key, ca, crl: self.crl.as_deref() }))
            }
            (None, None, None) if self.crl.is_none() => Ok(None),
            (certificate, key, ca) => {
                let needed = [("tls.certificate", certificate), ("tls.key", key), ("tls.ca", ca)];
                let missing =
                    needed.iter().filter(|(_, path)| path.is_none()).map(|&(name, _)| name);
                let missing = missing.collect::<Vec<_>>().join(" and ");
                Err(Error::new(format!("TLS also needs {missing}")))
            }
        }
    }

    /// Reads the files, unless TLS is off.
    pub(crate) fn load(&self) -> Result<Option<Arc<Credentials>>, Error> {
        let loaded = self.files()?.map(Credentials::load).transpose();
        let loaded = loaded.map_err(|error| Error::new(format!("tls.{} = {error}", error.kind)))?;
        Ok(loaded.map(Arc::new))
    }
}

impl ExtendedConfig {
    pub(crate) fn tls_policy(&self, credentials: Option<Arc<Credentials>>) -> Policy {
        let mut policy = Policy::default();
        policy.credentials = credentials;
        policy.plaintext_peers = self.added.tls.plaintext_peers.clone();
        policy.allowed_peers = Some(self.peers.allow.clone());
        policy.max_handshakes = self.limits.pending_handshakes as usize;
        policy.handshake_timeout = self.reconnect.timeout;
        policy
    }

    /// The addresses that a certificate should name.
    pub(crate) fn tcp_addresses(&self) -> Vec<IpAddr> {
        let over_tcp = self.listeners().filter(|&(_, kind)| kind == TransportKind::Tcp);
        over_tcp.map(|(ip, _)| ip).filter(|ip| !ip.is_unspecified()).collect()
    }

    /// What an operator should know of the files that were loaded as `credentials`.
    pub(crate) fn tls_warnings(&self, credentials: &Credentials, now: SystemTime) -> Vec<String> {
        let doubts = self.tcp_addresses().into_iter().filter_map(|ip| credentials.doubt(ip, now));
        let mut warnings: Vec<_> =
            doubts.map(|why| format!("peers may refuse this host: its {why}")).collect();
        warnings.dedup();
        let key = self.added.tls.key.as_ref().and_then(|path| path.metadata().ok());
        if key.is_some_and(|key| key.permissions().mode() & 0o004 != 0) {
            warnings.push(
                "any user can read tls.key, and pose as this host; run chmod o-r on it".into(),
            );
        }
        for (file, at) in credentials.expiries(now) {
            let date = humantime::format_rfc3339_seconds(at);
            warnings.extend(match (file, at.duration_since(now)) {
                (FileKind::Crl, Err(_)) => {
                    Some(format!("tls.crl expired at {date}; it is still applied"))
                }
                (_, Err(_)) => Some(format!("tls.{file} expired at {date}")),
                // A list is often made to last only days.
                (FileKind::Crl, Ok(_)) => None,
                (_, Ok(left)) => (left < NOTICE).then(|| format!("tls.{file} expires at {date}")),
            });
        }
        warnings
    }
}
