//! From rustls's errors to drop reasons.

use std::net::IpAddr;
use std::time::SystemTime;

use rds_proto::{Failure, Reason};
use rustls::{AlertDescription, Error};

use crate::Credentials;
use crate::certificate::date;
use crate::verifier::Verifier;

/// Why a handshake failed. Every detail names the peer, as a listener's failure has no field for it.
pub(crate) fn of_handshake(error: &Error, verifier: &Verifier) -> Failure {
    let peer = verifier.peer;
    match (verifier.verdict.get(), error) {
        (Some(Err(verdict)), _) => of_peer(peer, verdict),
        (_, Error::AlertReceived(alert)) => of_alert(*alert, peer, &verifier.credentials),
        (_, Error::NoCertificatesPresented) => {
            Reason::TlsBadCertificate.with(format_args!("{peer} showed no certificate"))
        }
        _ => Reason::TlsHandshake.with(format_args!("with {peer}: {error}")),
    }
}

/// Says whose certificate a verdict is about.
pub(crate) fn of_peer(peer: IpAddr, verdict: &Failure) -> Failure {
    let (reason, detail) = verdict.cause();
    reason.with(format_args!("{peer}'s {detail}"))
}

fn of_alert(alert: AlertDescription, peer: IpAddr, credentials: &Credentials) -> Failure {
    let (reason, complaint) = match alert {
        AlertDescription::CertificateExpired => of_dates(credentials),
        AlertDescription::CertificateRevoked => (Reason::TlsRevoked, "it is revoked".into()),
        AlertDescription::UnknownCA => {
            let issuer = &credentials.certificate().issuer;
            (Reason::TlsUnknownIssuer, format!("it does not trust \"{issuer}\""))
        }
        AlertDescription::BadCertificate => {
            (Reason::TlsWrongAddress, "it is not for the address that the peer sees".into())
        }
        AlertDescription::UnsupportedCertificate | AlertDescription::CertificateUnknown => {
            (Reason::TlsBadCertificate, "its log says why".into())
        }
        _ => return Reason::TlsHandshake.with(format_args!("{peer} sent the alert {alert:?}")),
    };
    let own = credentials.certificate();
    reason.with(format_args!("{peer} refused this host's {own}: {complaint}"))
}

/// TLS has one alert for too early and too late. The peer's clock is taken to be roughly right, so
/// it means the nearer end of the span.
fn of_dates(credentials: &Credentials) -> (Reason, String) {
    let (from, until) = credentials.validity();
    let middle = from + until.duration_since(from).unwrap_or_default() / 2;
    let reason =
        if SystemTime::now() < middle { Reason::TlsNotYetValid } else { Reason::TlsExpired };
    (reason, format!("it is valid from {} to {}", date(from), date(until)))
}
