//! What goes into each kind of certificate.

use std::net::IpAddr;

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::KeyUsagePurpose::{CrlSign, DigitalSignature, KeyCertSign};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, SanType};

use super::validity::Validity;

/// A root that signs hosts' certificates and revocation lists, and no other CA.
pub(super) fn ca(name: &str, validity: Validity) -> CertificateParams {
    let mut params = common(name, validity);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyCertSign, CrlSign];
    params
}

/// Either host of a pair may dial, so each is both a TLS client and a server.
pub(super) fn host(name: &str, addresses: &[IpAddr], validity: Validity) -> CertificateParams {
    let mut params = common(name, validity);
    params.is_ca = IsCa::ExplicitNoCa;
    params.subject_alt_names = addresses.iter().copied().map(SanType::IpAddress).collect();
    params.key_usages = vec![DigitalSignature];
    params.extended_key_usages = vec![ServerAuth, ClientAuth];
    params
}

/// rcgen makes the serial number from a hash of the public key. Every certificate here has a new
/// key, so that gives 159 random bits.
fn common(name: &str, validity: Validity) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (validity.from, validity.until);
    params.use_authority_key_identifier_extension = true;
    params
}
