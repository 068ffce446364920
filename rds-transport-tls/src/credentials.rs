//! What a host shows to its peers, and whom it believes.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use webpki::EndEntityCert;

use crate::certificate::{Certificate, date};
use crate::pem::{FileError, FileKind, PemFile};
use crate::revocation::Revocations;
use crate::trust::{Trust, flaw};

/// Where the PEM files are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Files<'a> {
    /// This host's certificate, and any intermediate CAs.
    pub certificate: &'a Path,
    /// Its private key.
    pub key: &'a Path,
    /// The CAs whose certificates peers may show.
    pub ca: &'a Path,
    /// Revocation lists.
    pub crl: Option<&'a Path>,
}

/// The contents of the [`Files`], as they were at one moment.
#[derive(Debug)]
pub struct Credentials {
    pub(crate) provider: Arc<CryptoProvider>,
    pub(crate) identity: Arc<CertifiedKey>,
    pub(crate) trust: Trust,
    /// The certificates of `identity`. This host's own is the first.
    chain: Vec<Certificate>,
}

impl Credentials {
    /// Reads the files, and checks that they fit together. Dates and addresses are left to
    /// [`Self::doubt`], as they can be right later.
    pub fn load(files: Files<'_>) -> Result<Self, FileError> {
        let provider = provider();
        let algorithms = provider.signature_verification_algorithms.all;
        let (identity, chain) = load_identity(files, &provider)?;
        let ca_file = PemFile(FileKind::Ca, files.ca);
        let authorities: Vec<CertificateDer<'_>> = ca_file.read()?;
        let revocations = match files.crl.map(|path| PemFile(FileKind::Crl, path)) {
            Some(file) => {
                let issuers: Vec<_> = authorities.iter().chain(&identity.cert[1..]).collect();
                Revocations::new(&file.read()?, &issuers, algorithms)
                    .map_err(|why| file.error(why))?
            }
            None => Revocations::default(),
        };
        let trust = Trust::new(&authorities, revocations, algorithms).map_err(|error| {
            ca_file.error(format_args!("a certificate cannot be parsed ({error})"))
        })?;
        // A version 1 root has no way to say that it is a CA.
        if !trust.authorities.iter().any(|ca| ca.is_ca || ca.subject == ca.issuer) {
            return Err(ca_file.error(format_args!("{} is not a CA's", trust.authorities[0])));
        }
        Ok(Self { provider: provider.into(), identity: identity.into(), trust, chain })
    }

    /// This host's certificate.
    pub fn certificate(&self) -> &Certificate {
        &self.chain[0]
    }

    /// The files whose contents are not those that `old` had.
    pub fn changes_since(&self, old: &Self) -> Vec<FileKind> {
        let changes = [
            (FileKind::Certificate, self.identity.cert != old.identity.cert),
            (FileKind::Key, self.certificate().public_key != old.certificate().public_key),
            (FileKind::Ca, self.trust.authorities != old.trust.authorities),
            (FileKind::Crl, self.trust.revocations != old.trust.revocations),
        ];
        changes.into_iter().filter_map(|(file, changed)| changed.then_some(file)).collect()
    }

    /// When each file has to be replaced by. For the CAs, it is the one that stands behind this
    /// host that counts, or if none does, the last to expire.
    pub fn expiries(&self, now: SystemTime) -> Vec<(FileKind, SystemTime)> {
        let (leaf, intermediates) = (self.certificate(), &self.identity.cert[1..]);
        let own = self.trust.verify(&self.identity.cert[0], intermediates, now).ok();
        let last = self.trust.authorities.iter().map(|ca| ca.not_after).max();
        let expiries = [
            (FileKind::Certificate, Some(leaf.not_after)),
            (FileKind::Ca, own.or(last)),
            (FileKind::Crl, self.trust.revocations.next_update),
        ];
        expiries.into_iter().filter_map(|(file, at)| Some((file, at?))).collect()
    }

    /// Why a peer with the same CAs and lists would refuse this host at `address`, if it would.
    pub fn doubt(&self, address: IpAddr, now: SystemTime) -> Option<String> {
        let (leaf, intermediates) = (&self.identity.cert[0], &self.identity.cert[1..]);
        let failure = self.trust.judge(leaf, intermediates, address, now).err()?;
        Some(failure.cause().1.into())
    }

    /// Refuses a new certificate that every peer would refuse, whatever its CAs. It must name one
    /// of the `addresses` that are served, and each that the `old` one named.
    pub fn check_replacement(
        &self,
        old: Option<&Self>,
        addresses: &[IpAddr],
        now: SystemTime,
    ) -> Result<(), String> {
        let new = self.certificate();
        if old.is_some_and(|old| old.certificate() == new) {
            return Ok(());
        }
        if now > new.not_after {
            return Err(format!("{new} expired at {}", date(new.not_after)));
        }
        if now < new.not_before {
            return Err(format!("{new} is not valid before {}", date(new.not_before)));
        }
        let names_any = addresses.iter().any(|address| new.addresses.contains(address));
        let was_named =
            |address| old.is_some_and(|old| old.certificate().addresses.contains(address));
        let mut needed = addresses.iter().filter(|address| !names_any || was_named(*address));
        needed
            .find(|address| !new.addresses.contains(address))
            .map_or(Ok(()), |&lost| Err(new.lacks(lost)))
    }

    /// The span in which all of this host's chain is valid.
    pub(crate) fn validity(&self) -> (SystemTime, SystemTime) {
        let own = self.certificate();
        self.chain.iter().fold((own.not_before, own.not_after), |(from, until), each| {
            (from.max(each.not_before), until.min(each.not_after))
        })
    }
}

/// AES-128 comes first, as it is the fastest where the processor has AES instructions.
fn provider() -> CryptoProvider {
    use aws_lc_rs::cipher_suite as suite;
    let cipher_suites = vec![
        suite::TLS13_AES_128_GCM_SHA256,
        suite::TLS13_AES_256_GCM_SHA384,
        suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() }
}

fn load_identity(
    files: Files<'_>,
    provider: &CryptoProvider,
) -> Result<(CertifiedKey, Vec<Certificate>), FileError> {
    let (file, key_file) =
        (PemFile(FileKind::Certificate, files.certificate), PemFile(FileKind::Key, files.key));
    let mut encoded: Vec<CertificateDer<'static>> = file.read()?;
    let chain: Result<Vec<_>, _> = encoded.iter().map(|der| Certificate::parse(der)).collect();
    let mut chain = chain
        .map_err(|error| file.error(format_args!("a certificate cannot be parsed ({error})")))?;
    let Ok([key]) = <[PrivateKeyDer<'static>; 1]>::try_from(key_file.read()?) else {
        return Err(key_file.error("it has several keys"));
    };
    let key = provider.key_provider.load_private_key(key).map_err(|_| {
        key_file
            .error("the key is none of RSA (2048 to 8192 bits), P-256, P-384, P-521 and Ed25519")
    })?;
    // A chain is sometimes put together from the root down.
    let public = key.public_key();
    let is_own = |each: &Certificate| public.as_deref() == Some(&each.public_key);
    let Some(own) = chain.iter().position(is_own) else {
        return Err(key_file.error(format_args!("it is not the key of {}", chain[0])));
    };
    encoded.swap(0, own);
    chain.swap(0, own);
    let error = EndEntityCert::try_from(&encoded[0]).err();
    match error.or(chain[0].is_ca.then_some(webpki::Error::CaUsedAsEndEntity)) {
        Some(error) => Err(file.error(format_args!("{} {}", chain[0], flaw(&error)))),
        None => Ok((CertifiedKey::new(encoded, key), chain)),
    }
}
