//! What a certificate says, for people and for the checks that webpki does not make.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, X509Certificate, X509Error};

/// How much of a name is kept. A peer chooses its length.
const MAX_NAME: usize = 200;

/// The fields of a certificate. It is displayed as its subject and serial number.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Certificate {
    /// Whose it is. Any text may be in it.
    pub subject: String,
    /// Who signed it. Any text may be in it.
    pub issuer: String,
    /// Its serial number, in hexadecimal as OpenSSL prints it.
    pub serial: String,
    /// When it becomes valid.
    pub not_before: SystemTime,
    /// When it expires.
    pub not_after: SystemTime,
    /// The IP addresses among its alternative names.
    pub addresses: Vec<IpAddr>,
    pub(crate) is_ca: bool,
    /// The whole `SubjectPublicKeyInfo`.
    pub(crate) public_key: Vec<u8>,
}

impl Certificate {
    pub(crate) fn parse(der: &[u8]) -> Result<Self, X509Error> {
        let (_, parsed) = X509Certificate::from_der(der)?;
        let names = parsed.subject_alternative_name()?;
        let names = names.iter().flat_map(|extension| &extension.value.general_names);
        let addresses = names.filter_map(|name| match *name {
            GeneralName::IPAddress(&[a, b, c, d]) => Some(IpAddr::from([a, b, c, d])),
            GeneralName::IPAddress(bytes) => <[u8; 16]>::try_from(bytes).ok().map(IpAddr::from),
            _ => None,
        });
        let serial = significant(parsed.raw_serial()).iter().take(MAX_NAME / 2);
        Ok(Self {
            subject: shorten(parsed.subject()),
            issuer: shorten(parsed.issuer()),
            serial: serial.map(|byte| format!("{byte:02X}")).collect(),
            not_before: system_time(parsed.validity().not_before),
            not_after: system_time(parsed.validity().not_after),
            addresses: addresses.collect(),
            is_ca: parsed.is_ca(),
            public_key: parsed.public_key().raw.to_vec(),
        })
    }

    /// Says that it lacks `address`, and what it has instead.
    pub(crate) fn lacks(&self, address: IpAddr) -> String {
        let named: Vec<_> = self.addresses.iter().map(IpAddr::to_string).collect();
        match named.is_empty() {
            true => format!("{self} is not for {address}: it has no IP subjectAltName"),
            false => format!("{self} is not for {address} but for {}", shorten(named.join(", "))),
        }
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "certificate \"{}\" (serial {})", self.subject, self.serial)
    }
}

pub(crate) fn shorten(name: impl fmt::Display) -> String {
    name.to_string().chars().take(MAX_NAME).collect()
}

/// A serial number without its leading zeros.
pub(crate) fn significant(serial: &[u8]) -> &[u8] {
    let zeros = serial.iter().take_while(|&&byte| byte == 0).count();
    &serial[zeros.min(serial.len().saturating_sub(1))..]
}

/// Within the years that [`date`] can print.
pub(crate) fn system_time(time: ASN1Time) -> SystemTime {
    const END_OF_9999: i64 = 253_402_300_799;
    UNIX_EPOCH + Duration::from_secs(time.timestamp().clamp(0, END_OF_9999) as u64)
}

pub(crate) fn date(time: SystemTime) -> impl fmt::Display {
    humantime::format_rfc3339_seconds(time)
}
