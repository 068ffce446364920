//! Setting rustls up for one link.
//!
//! Each link has a configuration of its own, since rustls does not tell a server's verifier which
//! address the client has.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use rds_proto::{Failure, Reason};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::StoresServerSessions;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    DistinguishedName, Error, PeerIncompatible, ServerConfig, ServerConnection, SignatureScheme,
};

use crate::Credentials;
use crate::trust::Vouched;

/// Judges the peer of one link, and keeps the verdict, which says more than rustls's error can.
#[derive(Debug)]
pub(crate) struct Verifier {
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) peer: IpAddr,
    pub(crate) verdict: OnceLock<Result<Vouched, Failure>>,
}

impl Verifier {
    pub(crate) fn new(credentials: Arc<Credentials>, peer: IpAddr) -> Arc<Self> {
        Arc::new(Self { credentials, peer, verdict: OnceLock::new() })
    }

    pub(crate) fn client(self: &Arc<Self>) -> Result<Connection, Error> {
        let mut config = ClientConfig::builder_with_provider(self.credentials.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_client_cert_resolver(self.identity());
        config.resumption = Resumption::disabled();
        Ok(ClientConnection::new(config.into(), self.peer.into())?.into())
    }

    pub(crate) fn server(self: &Arc<Self>) -> Result<Connection, Error> {
        let mut config = ServerConfig::builder_with_provider(self.credentials.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(self.clone())
            .with_cert_resolver(self.identity());
        (config.send_tls13_tickets, config.session_storage) = (1, Arc::new(NoResumption));
        Ok(ServerConnection::new(config.into())?.into())
    }

    fn identity(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.credentials.identity.clone().into())
    }

    fn algorithms(&self) -> &WebPkiSupportedAlgorithms {
        &self.credentials.provider.signature_verification_algorithms
    }

    /// The error chooses the alert that the peer gets.
    fn judge(&self, leaf: &CertificateDer<'_>, rest: &[CertificateDer<'_>]) -> Result<(), Error> {
        let verdict = self.credentials.trust.judge(leaf, rest, self.peer, SystemTime::now());
        let reason = verdict.as_ref().err().map(|failure| failure.cause().0);
        self.verdict.get_or_init(|| verdict);
        Err(Error::InvalidCertificate(match reason {
            None => return Ok(()),
            Some(Reason::TlsExpired) => CertificateError::Expired,
            Some(Reason::TlsNotYetValid) => CertificateError::NotValidYet,
            Some(Reason::TlsUnknownIssuer) => CertificateError::UnknownIssuer,
            Some(Reason::TlsWrongAddress) => CertificateError::NotValidForName,
            Some(Reason::TlsRevoked) => CertificateError::Revoked,
            Some(_) => CertificateError::InvalidPurpose,
        }))
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, self.algorithms())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms().supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.judge(leaf, intermediates).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.judge(leaf, intermediates).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}

/// Lets a ticket be issued, and honours none, so that every link has its certificates judged.
///
/// In TLS 1.3 a client finishes before the server has seen its certificate. The ticket is what
/// tells it that it has been accepted.
#[derive(Debug)]
struct NoResumption;

impl StoresServerSessions for NoResumption {
    fn put(&self, _: Vec<u8>, _: Vec<u8>) -> bool {
        true
    }

    fn get(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn take(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn can_cache(&self) -> bool {
        false
    }
}
