//! Certificate revocation lists.
//!
//! webpki's own support takes only lists of version 2, and `openssl ca` makes version 1 unless its
//! configuration has a `crlnumber`.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, SignatureVerificationAlgorithm,
};
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate};

use crate::certificate::{shorten, significant, system_time};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Revocations {
    /// Serial numbers, by the public key of their CA. Two CAs may have the same name.
    serials: HashMap<Vec<u8>, HashSet<Vec<u8>>>,
    /// The keys of the issuers that are revoked themselves, as an intermediate in `tls.ca` can be.
    revoked_issuers: HashSet<Vec<u8>>,
    /// When the first of the lists is due to be replaced.
    pub(crate) next_update: Option<SystemTime>,
}

impl Revocations {
    /// Each of the `lists` must be signed by one of the `issuers`.
    pub(crate) fn new(
        lists: &[CertificateRevocationListDer<'_>],
        issuers: &[&CertificateDer<'_>],
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> Result<Self, String> {
        let parsed = issuers.iter().flat_map(|der| X509Certificate::from_der(der));
        let issuers: Vec<_> = parsed.map(|(_, issuer)| issuer).collect();
        let mut all = Self::default();
        for der in lists {
            let (_, list) = CertificateRevocationList::from_der(der)
                .map_err(|error| format!("a list cannot be parsed ({error})"))?;
            let (signed, signature) = (list.tbs_cert_list.as_ref(), &list.signature_value.data);
            let has_signed = |issuer: &&X509Certificate<'_>| {
                let key = &issuer.public_key().subject_public_key.data;
                issuer.subject() == list.issuer()
                    && algorithms.iter().any(|a| a.verify_signature(key, signed, signature).is_ok())
            };
            let Some(issuer) = issuers.iter().find(has_signed) else {
                return Err(format!(
                    "the list of \"{}\" is not signed by a trusted CA, nor by one in this host's chain",
                    shorten(list.issuer())
                ));
            };
            let revoked = list.iter_revoked_certificates();
            let serials = all.serials.entry(issuer.public_key().raw.to_vec()).or_default();
            serials.extend(revoked.map(|entry| significant(entry.raw_serial()).to_vec()));
            all.next_update =
                all.next_update.into_iter().chain(list.next_update().map(system_time)).min();
        }
        all.revoked_issuers = all.keys_revoked_among(&issuers);
        Ok(all)
    }

    /// A CA that was renewed with the same key stands while any of its certificates does.
    fn keys_revoked_among(&self, issuers: &[X509Certificate<'_>]) -> HashSet<Vec<u8>> {
        let is_revoked = |ca: &&X509Certificate<'_>| {
            let mut above = issuers.iter().filter(|above| above.subject() == ca.issuer());
            above.any(|above| self.contains(above.public_key().raw, ca.raw_serial()))
        };
        let key = |ca: &X509Certificate<'_>| ca.public_key().raw.to_vec();
        let standing: HashSet<_> = issuers.iter().filter(|ca| !is_revoked(ca)).map(key).collect();
        issuers.iter().map(key).filter(|key| !standing.contains(key)).collect()
    }

    /// Whether a certificate is revoked, or the CA that signed it is.
    pub(crate) fn covers(&self, issuer_key: &[u8], serial: &[u8]) -> bool {
        self.contains(issuer_key, serial) || self.revoked_issuers.contains(issuer_key)
    }

    fn contains(&self, issuer_key: &[u8], serial: &[u8]) -> bool {
        self.serials.get(issuer_key).is_some_and(|serials| serials.contains(significant(serial)))
    }
}
