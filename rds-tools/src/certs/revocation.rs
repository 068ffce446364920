//! Building a CA's next certificate revocation list (CRL).

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rcgen::{CertificateRevocationListParams, RevocationReason, RevokedCertParams, SerialNumber};
use time::OffsetDateTime;
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{CertificateRevocationList, FromDer, RevokedCertificate};

use super::authority::{self, Authority};
use super::pem_file::{self, CERTIFICATE, REVOCATION_LIST};
use super::validity::Validity;

pub(super) struct List<'a> {
    authority: &'a Authority,
    /// The highest CRL number among the lists taken in.
    last_number: BigUint,
    /// By serial number.
    entries: BTreeMap<BigUint, RevokedCertParams>,
}

/// A certificate that [`List::revoke`] was given.
pub(super) struct Revoked {
    pub subject: String,
    pub serial: BigUint,
    /// Whether the list did not have it yet.
    pub is_new: bool,
}

impl<'a> List<'a> {
    pub fn new(authority: &'a Authority) -> Self {
        Self { authority, last_number: BigUint::ZERO, entries: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds the entries of this CA's lists in a file, which may have other CAs' lists too.
    pub fn take_in(&mut self, path: &Path) -> Result<()> {
        let (mut found, shown) = (false, path.display());
        for der in pem_file::read(path, REVOCATION_LIST)? {
            let (_, list) = CertificateRevocationList::from_der(&der)
                .with_context(|| format!("{shown} has a damaged list"))?;
            let (body, signature) = (list.tbs_cert_list.as_ref(), &list.signature_value.data);
            if !self.authority.signed(list.issuer(), body, signature) {
                continue;
            }
            found = true;
            if let Some(number) = list.crl_number().filter(|&number| *number > self.last_number) {
                self.last_number = number.clone();
            }
            // An entry with this reason says that the certificate is not revoked.
            let lifted = Some(RevocationReason::RemoveFromCrl as u8);
            for old in list.iter_revoked_certificates().filter(|old| reason_code(old) != lifted) {
                let entry = copy(old).with_context(|| format!("cannot take in {shown}"))?;
                self.entries.entry(old.serial().clone()).or_insert(entry);
            }
        }
        ensure!(found, "{shown} has no list that this CA signed");
        Ok(())
    }

    /// Adds the certificates in a file, but not the CAs that follow the first as its chain.
    pub fn revoke(&mut self, path: &Path) -> Result<Vec<Revoked>> {
        let blocks = pem_file::read(path, CERTIFICATE)?;
        let certificates = pem_file::certificates(path, &blocks)?;
        let hosts = certificates[1..].iter().filter(|one| !one.is_ca());
        let mut revoked = Vec::new();
        for one in [&certificates[0]].into_iter().chain(hosts) {
            let cannot = format!("cannot revoke {} in {}", one.subject(), path.display());
            let (body, signature) = (one.tbs_certificate.as_ref(), &one.signature_value.data);
            ensure!(
                self.authority.signed(one.issuer(), body, signature),
                "{cannot}: this CA did not sign it (its issuer is {})",
                one.issuer()
            );
            ensure!(!authority::is_root(one), "{cannot}: it is the CA; take it out of tls.ca");
            let entry = RevokedCertParams {
                serial_number: serial_number(one.raw_serial()).context(cannot)?,
                revocation_time: OffsetDateTime::now_utc(),
                reason_code: None,
                invalidity_date: None,
            };
            let (subject, serial) = (one.subject().to_string(), one.serial.clone());
            let is_new = !self.entries.contains_key(&serial);
            self.entries.entry(serial.clone()).or_insert(entry);
            revoked.push(Revoked { subject, serial, is_new });
        }
        Ok(revoked)
    }

    /// The list as PEM.
    pub fn sign(&self, validity: Validity) -> Result<String> {
        self.authority.sign_list(&CertificateRevocationListParams {
            this_update: validity.from,
            next_update: validity.until,
            crl_number: (&self.last_number + 1u8).to_bytes_be().into(),
            issuing_distribution_point: None,
            revoked_certs: self.entries.values().cloned().collect(),
            key_identifier_method: self.authority.key_id(),
        })
    }
}

/// rcgen would write a negative number as a positive one, which is another certificate's.
fn serial_number(der: &[u8]) -> Result<SerialNumber> {
    let is_negative = der.first().is_some_and(|&byte| byte >= 0x80);
    ensure!(!is_negative, "a serial number is negative, which RFC 5280 forbids");
    Ok(SerialNumber::from_slice(der))
}

fn reason_code(entry: &RevokedCertificate) -> Option<u8> {
    entry.reason_code().map(|(_, code)| code.0)
}

fn copy(old: &RevokedCertificate) -> Result<RevokedCertParams> {
    use RevocationReason::*;
    const REASONS: [RevocationReason; 8] = [
        KeyCompromise,
        CaCompromise,
        AffiliationChanged,
        Superseded,
        CessationOfOperation,
        CertificateHold,
        PrivilegeWithdrawn,
        AaCompromise,
    ];
    Ok(RevokedCertParams {
        serial_number: serial_number(old.raw_serial())?,
        revocation_time: old.revocation_date.to_datetime(),
        reason_code: REASONS.into_iter().find(|&reason| Some(reason as u8) == reason_code(old)),
        invalidity_date: old.invalidity_date().map(|(_, date)| date.to_datetime()),
    })
}
