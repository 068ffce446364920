//! CAs, and the files that a host needs for TLS.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, SerialNumber,
};
use time::{Duration, OffsetDateTime};

use crate::{Daemon, DaemonBuilder};

const YEAR: i64 = 365 * 24 * 60 * 60;

/// The `[tls]` section for the files that [`Identity::install`] writes beside a configuration file.
pub const TLS_SECTION: &str = "[tls]\ncertificate = 'host.pem'\nkey = 'host.key'\nca = 'ca.pem'\n";

/// A root CA.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// What one host has, as PEM.
#[derive(Clone)]
pub struct Identity {
    /// Its certificate.
    pub certificate: String,
    /// Its key.
    pub key: String,
    /// The CAs that it trusts. At first that is the one that issued it.
    pub trusted: String,
    serial: SerialNumber,
}

fn from_now(seconds: i64) -> OffsetDateTime {
    OffsetDateTime::now_utc() + Duration::seconds(seconds)
}

impl Authority {
    /// A new one with this common name.
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Its certificate.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate that is valid now and for a year.
    pub fn issue(&self, addresses: &[IpAddr]) -> Identity {
        self.issue_for(addresses, -3600, YEAR)
    }

    /// A certificate that is valid between these numbers of seconds from now.
    pub fn issue_for(&self, addresses: &[IpAddr], from: i64, until: i64) -> Identity {
        let names: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
        let mut params = CertificateParams::new(names.clone()).unwrap();
        let (key, serial) = (KeyPair::generate().unwrap(), SerialNumber::from(fastrand::u64(..)));
        params.distinguished_name.push(DnType::CommonName, names.join(" "));
        (params.not_before, params.not_after) = (from_now(from), from_now(until));
        params.serial_number = Some(serial.clone());
        let certificate = params.signed_by(&key, &self.0).unwrap().pem();
        Identity { certificate, key: key.serialize_pem(), trusted: self.pem(), serial }
    }

    /// A list that revokes these.
    pub fn revoke(&self, identities: &[&Identity]) -> String {
        let entry = |identity: &&Identity| RevokedCertParams {
            serial_number: identity.serial.clone(),
            revocation_time: from_now(-60),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: from_now(-60),
            next_update: from_now(YEAR),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: identities.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&self.0).unwrap().pem().unwrap()
    }

    /// Starts a daemon at `address`, with TLS on and a certificate from this CA.
    #[track_caller]
    pub fn start(&self, builder: DaemonBuilder, address: IpAddr) -> Daemon {
        self.issue(&[address]).start(builder.listen(address))
    }
}

impl Identity {
    /// The same, trusting these instead.
    pub fn trusting(self, authorities: &[&Authority]) -> Self {
        Self { trusted: authorities.iter().map(|authority| authority.pem()).collect(), ..self }
    }

    /// Writes the files that [`TLS_SECTION`] names.
    pub fn install(&self, folder: &Path) {
        for (name, text) in
            [("host.pem", &self.certificate), ("host.key", &self.key), ("ca.pem", &self.trusted)]
        {
            fs::write(folder.join(name), text).unwrap();
        }
        fs::set_permissions(folder.join("host.key"), Permissions::from_mode(0o600)).unwrap();
    }

    /// Starts a daemon whose configuration file is [`TLS_SECTION`].
    #[track_caller]
    pub fn start(&self, builder: DaemonBuilder) -> Daemon {
        let mut daemon = builder.config(TLS_SECTION).stopped();
        self.install(daemon.folder());
        daemon.launch();
        daemon
    }
}
