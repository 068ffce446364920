//! A CA that is fit to sign, whether `certs ca` or another program made it.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{CertificateParams, CertificateRevocationListParams, Issuer, KeyIdMethod, KeyPair};
use rustls_pki_types::{CertificateDer, UnixTime};
use time::OffsetDateTime;
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage};
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Name};

use super::folder::Pair;
use super::pem_file::{self, CERTIFICATE};
use super::validity::timestamp;

pub(super) struct Authority {
    /// The certificate's file, for messages.
    path: PathBuf,
    issuer: Issuer<'static, KeyPair>,
    subject: Vec<u8>,
    key_id: KeyIdMethod,
    /// The first expiry in the chain.
    expiry: OffsetDateTime,
    /// This CA, unless it is a root, and those above it in the file that are not.
    intermediates: Vec<CertificateDer<'static>>,
    /// The highest CA of the chain that the file has.
    anchor: CertificateDer<'static>,
}

impl Authority {
    /// The certificate's file may hold several CAs, and the key picks one.
    pub fn load(files: &Pair) -> Result<Self> {
        let (path, shown) = (&files.certificate, files.certificate.display());
        ensure!(
            path.try_exists().unwrap_or(true),
            "there is no {shown}; make a CA with `rds-ctl certs ca`, or name its folder with --dir"
        );
        let blocks = pem_file::read(path, CERTIFICATE)?;
        let all = pem_file::certificates(path, &blocks)?;
        let key = pem_file::key(&files.key)?;
        let own = newest(&all, |one| public_key(one) == key.public_key_raw())
            .with_context(|| format!("{} is not the key of {shown}", files.key.display()))?;
        let chain = chain(own, &all);
        let cannot_sign = || format!("cannot sign with {shown}");
        chain.iter().try_for_each(|one| check_ca(one)).with_context(cannot_sign)?;
        check_subject(own.subject()).with_context(cannot_sign)?;

        let der = |one: &X509Certificate| CertificateDer::from(one.as_raw().to_vec());
        let expiry = |one: &X509Certificate| one.validity().not_after.to_datetime();
        Ok(Self {
            path: path.clone(),
            issuer: Issuer::from_ca_cert_der(&der(own), key).with_context(cannot_sign)?,
            subject: own.subject().as_raw().to_vec(),
            key_id: key_id(own),
            expiry: chain.iter().map(|one| expiry(one)).fold(expiry(own), Ord::min),
            intermediates: chain.iter().filter(|one| !is_root(one)).map(|one| der(one)).collect(),
            anchor: der(chain[chain.len() - 1]),
        })
    }

    pub fn expiry(&self) -> OffsetDateTime {
        self.expiry
    }

    pub fn key_id(&self) -> KeyIdMethod {
        self.key_id.clone()
    }

    /// Whether this CA signed `body`, the to-be-signed part of a certificate or a list.
    pub fn signed(&self, issuer: &X509Name, body: &[u8], signature: &[u8]) -> bool {
        issuer.as_raw() == self.subject
            && verifies(self.issuer.key().public_key_raw(), body, signature)
    }

    /// A host's certificate and then any intermediate CAs, as PEM.
    pub fn issue(&self, params: &CertificateParams, key: &KeyPair) -> Result<String> {
        let certificate = params.signed_by(key, &self.issuer)?;
        let (_, parsed) = X509Certificate::from_der(certificate.der())?;
        ensure!(
            !is_root(&parsed),
            "the CA itself is called {}; give another --name",
            parsed.subject()
        );
        self.verify(certificate.der()).map_err(|error| {
            let why = match error {
                webpki::Error::NameConstraintViolation => {
                    "its name constraints do not permit every one of these addresses".into()
                }
                other => other.to_string(),
            };
            anyhow!("peers would refuse this certificate from {}: {why}", self.path.display())
        })?;
        let chain = [certificate.der()].into_iter().chain(&self.intermediates);
        let blocks: Vec<_> = chain.map(|der| Pem::new(CERTIFICATE, der.to_vec())).collect();
        let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
        Ok(blocks.iter().map(|block| pem::encode_config(block, config)).collect())
    }

    /// A revocation list, as PEM.
    pub fn sign_list(&self, params: &CertificateRevocationListParams) -> Result<String> {
        let shown = self.path.display();
        match params.signed_by(&self.issuer) {
            Err(rcgen::Error::IssuerNotCrlSigner) => {
                Err(anyhow!("cannot sign a list with {shown}: its key usage lacks cRLSign"))
            }
            list => Ok(list?.pem()?),
        }
    }

    /// Checks a new certificate as a peer will, since a company's CA may limit what it signs.
    fn verify(&self, certificate: &CertificateDer) -> Result<(), webpki::Error> {
        let anchors = [webpki::anchor_from_trusted_cert(&self.anchor)?];
        let certificate = EndEntityCert::try_from(certificate)?;
        for usage in [KeyUsage::server_auth(), KeyUsage::client_auth()] {
            let (algorithms, between) = (ALL_VERIFICATION_ALGS, &self.intermediates);
            let now = UnixTime::now();
            certificate.verify_for_usage(algorithms, &anchors, between, now, usage, None, None)?;
        }
        Ok(())
    }
}

/// A CA that was renewed may be in its file twice.
fn newest<'a, 'der>(
    all: &'a [X509Certificate<'der>],
    is_wanted: impl Fn(&X509Certificate) -> bool,
) -> Option<&'a X509Certificate<'der>> {
    all.iter().filter(|one| is_wanted(one)).max_by_key(|one| one.validity().not_after)
}

/// `own`, then its issuer and so on, as far as `all` has them.
fn chain<'a, 'der>(
    own: &'a X509Certificate<'der>,
    all: &'a [X509Certificate<'der>],
) -> Vec<&'a X509Certificate<'der>> {
    let (mut chain, mut last) = (vec![own], own);
    while !is_root(last)
        && let Some(above) = newest(all, |one| is_issuer(one, last))
        && !chain.contains(&above)
    {
        chain.push(above);
        last = above;
    }
    chain
}

fn is_issuer(ca: &X509Certificate, of: &X509Certificate) -> bool {
    ca.subject().as_raw() == of.issuer().as_raw()
        && verifies(public_key(ca), of.tbs_certificate.as_ref(), &of.signature_value.data)
}

/// Whether it names itself as its issuer.
pub(super) fn is_root(certificate: &X509Certificate) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

fn public_key<'a>(certificate: &'a X509Certificate) -> &'a [u8] {
    &certificate.public_key().subject_public_key.data
}

/// Tries the algorithms that rdsd accepts. x509-parser's own check lacks P-521.
fn verifies(public_key: &[u8], body: &[u8], signature: &[u8]) -> bool {
    let mut algorithms = ALL_VERIFICATION_ALGS.iter();
    algorithms.any(|algorithm| algorithm.verify_signature(public_key, body, signature).is_ok())
}

fn key_id(certificate: &X509Certificate) -> KeyIdMethod {
    let id = certificate.iter_extensions().find_map(|one| match one.parsed_extension() {
        ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
        _ => None,
    });
    id.map_or(KeyIdMethod::Sha256, KeyIdMethod::PreSpecified)
}

fn check_ca(certificate: &X509Certificate) -> Result<()> {
    let (name, validity) = (certificate.subject(), certificate.validity());
    ensure!(certificate.is_ca(), "{name} is not a CA: its basic constraints lack CA:TRUE");
    let usage = certificate.key_usage()?;
    ensure!(
        usage.is_none_or(|usage| usage.value.key_cert_sign()),
        "the key usage of {name} lacks keyCertSign"
    );
    let purposes = certificate.extended_key_usage()?;
    ensure!(
        purposes.is_none_or(|purposes| purposes.value.server_auth && purposes.value.client_auth),
        "the extended key usage of {name} lacks serverAuth or clientAuth"
    );
    let (from, until) = (validity.not_before.to_datetime(), validity.not_after.to_datetime());
    let now = OffsetDateTime::now_utc();
    ensure!(now < until, "{name} expired at {}; make a new CA", timestamp(until));
    ensure!(from <= now, "{name} is not valid before {}; check the clock", timestamp(from));
    Ok(())
}

/// The issuer's name must be copied exactly, and rcgen holds one value for each attribute.
fn check_subject(subject: &X509Name) -> Result<()> {
    let mut seen = HashSet::new();
    ensure!(
        subject.iter_rdn().all(|part| part.iter().count() == 1)
            && subject.iter_attributes().all(|attribute| seen.insert(attribute.attr_type())),
        "its subject, {subject}, repeats an attribute or joins two with +, which this command \
         cannot copy; sign with OpenSSL instead"
    );
    Ok(())
}
