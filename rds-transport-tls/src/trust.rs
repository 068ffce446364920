//! Judging a peer's certificates.

use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rds_proto::{Failure, Reason};
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, Error, KeyUsage, VerifiedPath};

use crate::certificate::{Certificate, date};
use crate::revocation::Revocations;

/// The CAs, and what they have revoked.
#[derive(Debug)]
pub(crate) struct Trust {
    anchors: Vec<TrustAnchor<'static>>,
    pub(crate) authorities: Vec<Certificate>,
    pub(crate) revocations: Revocations,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

/// A certificate that has passed.
#[derive(Clone, Debug)]
pub(crate) struct Vouched {
    pub(crate) certificate: Certificate,
    /// When it, or a CA above it, expires.
    pub(crate) until: SystemTime,
}

impl Trust {
    pub(crate) fn new(
        authorities: &[CertificateDer<'_>],
        revocations: Revocations,
        algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
    ) -> anyhow::Result<Self> {
        let anchor = |der| webpki::anchor_from_trusted_cert(der).map(|anchor| anchor.to_owned());
        Ok(Self {
            anchors: authorities.iter().map(anchor).collect::<Result<_, _>>()?,
            authorities: authorities
                .iter()
                .map(|der| Certificate::parse(der))
                .collect::<Result<_, _>>()?,
            revocations,
            algorithms,
        })
    }

    /// Whether `leaf` is for `address`, and a trusted CA stands behind it. The failure's detail
    /// starts with the certificate's name.
    pub(crate) fn judge(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        address: IpAddr,
        now: SystemTime,
    ) -> Result<Vouched, Failure> {
        let certificate = Certificate::parse(leaf).map_err(|error| {
            Reason::TlsBadCertificate.with(format_args!("certificate cannot be parsed ({error})"))
        })?;
        let until = self
            .verify(leaf, intermediates, now)
            .map_err(|error| explain(&certificate, error, now))?;
        if !certificate.addresses.contains(&address) {
            return Err(Reason::TlsWrongAddress.with(certificate.lacks(address)));
        }
        Ok(Vouched { until: until.min(certificate.not_after), certificate })
    }

    /// Returns when the first of the CAs above `leaf` expires.
    pub(crate) fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: SystemTime,
    ) -> Result<SystemTime, Error> {
        let leaf = EndEntityCert::try_from(leaf)?;
        let time = unix_time(now);
        let check = |path: &VerifiedPath<'_>| match self.expiry_of_authorities(path) {
            _ if self.has_revoked(path) => Err(Error::CertRevoked),
            // webpki does not look at an anchor's dates.
            until if until < now => Err(Error::CertExpired { time, not_after: unix_time(until) }),
            _ => Ok(()),
        };
        let (algorithms, anchors) = (self.algorithms, &self.anchors);
        let verify = |usage: KeyUsage| {
            leaf.verify_for_usage(
                algorithms,
                anchors,
                intermediates,
                time,
                usage,
                None,
                Some(&check),
            )
        };
        // A host both dials and is dialled with one certificate, and many CAs give only one usage.
        let path = match verify(KeyUsage::server_auth()) {
            Err(Error::RequiredEkuNotFoundContext(_)) => verify(KeyUsage::client_auth()),
            result => result,
        };
        path.map(|path| self.expiry_of_authorities(&path))
    }

    fn has_revoked(&self, path: &VerifiedPath<'_>) -> bool {
        let above = || path.intermediate_certificates();
        let serials = [path.end_entity().serial()].into_iter().chain(above().map(|ca| ca.serial()));
        let keys = above().map(|ca| ca.subject_public_key_info());
        let mut signed = serials.zip(keys.chain([webpki::spki_for_anchor(path.anchor())]));
        signed.any(|(serial, key)| self.revocations.covers(&key, serial))
    }

    fn expiry_of_authorities(&self, path: &VerifiedPath<'_>) -> SystemTime {
        // A CA that was renewed with the same key may be in the file twice.
        let key = webpki::spki_for_anchor(path.anchor());
        let versions = self.authorities.iter().filter(|ca| ca.public_key == *key);
        let anchor = versions.map(|ca| ca.not_after).max().unwrap_or(UNIX_EPOCH);
        let intermediates =
            path.intermediate_certificates().flat_map(|ca| Certificate::parse(&ca.der()));
        intermediates.map(|ca| ca.not_after).fold(anchor, SystemTime::min)
    }
}

fn unix_time(time: SystemTime) -> UnixTime {
    UnixTime::since_unix_epoch(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

fn explain(certificate: &Certificate, error: Error, now: SystemTime) -> Failure {
    let at = |time: UnixTime| UNIX_EPOCH + Duration::from_secs(time.as_secs());
    let subject = |time, own| match time == own {
        true => certificate.to_string(),
        false => format!("{certificate} has a CA that"),
    };
    match error {
        Error::CertExpired { not_after, .. } => {
            let subject = subject(at(not_after), certificate.not_after);
            Reason::TlsExpired.with(format_args!("{subject} expired at {}", date(at(not_after))))
        }
        Error::CertNotValidYet { not_before, .. } => Reason::TlsNotYetValid.with(format_args!(
            "{} is valid from {}, and it is {} here",
            subject(at(not_before), certificate.not_before),
            date(at(not_before)),
            date(now)
        )),
        Error::CertRevoked => {
            Reason::TlsRevoked.with(format_args!("{certificate}, or a CA above it, is revoked"))
        }
        // The others come of a CA that has a trusted one's name, but another key.
        Error::UnknownIssuer
        | Error::InvalidSignatureForPublicKey
        | Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => Reason::TlsUnknownIssuer
            .with(format_args!(
                "{certificate} is from \"{}\", which is not trusted here",
                certificate.issuer
            )),
        other => Reason::TlsBadCertificate.with(format_args!("{certificate} {}", flaw(&other))),
    }
}

/// What is wrong with a certificate that no CA could make good.
pub(crate) fn flaw(error: &Error) -> String {
    match error {
        Error::CaUsedAsEndEntity => "is a CA's; a host's needs basicConstraints = CA:FALSE".into(),
        Error::UnsupportedCertVersion => "is of version 1, so it has no IP subjectAltName".into(),
        Error::RequiredEkuNotFoundContext(_) => "is for neither serverAuth nor clientAuth".into(),
        Error::UnsupportedSignatureAlgorithmContext(_) => {
            "is signed with an algorithm that rdsd does not take, such as SHA-1".into()
        }
        other => format!("cannot be used ({other})"),
    }
}
