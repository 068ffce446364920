//! `rds-ctl certs`: a small certificate authority in a folder. It needs no daemon.

mod authority;
mod folder;
mod pem_file;
mod profile;
mod revocation;
mod validity;

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand, ValueHint};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};

use self::authority::Authority;
use self::folder::Folder;
use self::revocation::List;
use self::validity::{Validity, timestamp};
use crate::{args, output, text};

/// RFC 5280's `ub-common-name`.
const LONGEST_NAME: usize = 64;
const MOST_DAYS: u16 = 36_500;

#[derive(Debug, Args)]
pub(crate) struct Certs {
    #[command(subcommand)]
    action: Action,
    /// The folder that holds ca.pem and ca.key, and gets the new files
    #[arg(long, global = true, default_value = ".", value_hint = ValueHint::DirPath)]
    dir: PathBuf,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Make a CA: ca.pem and ca.key
    Ca {
        /// The CA's common name [default: "rdsd CA" and a random number]
        #[arg(long, value_parser = common_name)]
        name: Option<String>,
        /// How long it is valid
        #[arg(long, value_name = "N", default_value = "3650", value_parser = days)]
        days: u16,
    },
    /// Make a host's NAME.pem and NAME.key, and print its lines for rdsd.toml
    Host {
        /// Every IP address that the host's rdsd serves
        #[arg(required = true, value_name = "ADDRESS", value_parser = address)]
        addresses: Vec<IpAddr>,
        /// The files' name, and the common name [default: the first address]
        #[arg(long, value_parser = host_name)]
        name: Option<String>,
        /// How long it is valid, if the CA lasts that long
        #[arg(long, value_name = "N", default_value = "365", value_parser = days)]
        days: u16,
    },
    /// Make the next revocation list, crl-N.pem: all that the last one had, and these certificates
    Revoke {
        /// A host's certificate, such as 10.0.0.2.pem
        #[arg(required_unless_present = "renew", value_name = "CERT")]
        #[arg(value_hint = ValueHint::FilePath)]
        certificates: Vec<PathBuf>,
        /// Revoke nothing more: renew the list, or make an empty first one
        #[arg(long, conflicts_with = "certificates")]
        renew: bool,
        /// Also take in this list of the same CA, such as one that OpenSSL made
        #[arg(long, value_name = "CRL", value_hint = ValueHint::FilePath)]
        previous: Option<PathBuf>,
        /// How long the list is valid [default: as long as the CA]
        #[arg(long, value_name = "N", value_parser = days)]
        days: Option<u16>,
    },
}

fn days(text: &str) -> Result<u16, String> {
    args::number(text, 1..=MOST_DAYS.into())
}

fn common_name(text: &str) -> Result<String, String> {
    if text.trim().is_empty() || text.chars().count() > LONGEST_NAME {
        Err(format!("expected 1 to {LONGEST_NAME} characters"))
    } else if rds_text::escape(text) != text {
        Err("it has a character that does not print".into())
    } else {
        Ok(text.into())
    }
}

fn host_name(text: &str) -> Result<String, String> {
    if text.contains('/') {
        Err("a name cannot have a slash; --dir chooses the folder".into())
    } else if folder::is_reserved(text) {
        Err("that name is kept for the CA's own files".into())
    } else {
        common_name(text)
    }
}

/// Names are not resolved: what a name server says should not decide what a CA vouches for.
fn address(text: &str) -> Result<IpAddr, &'static str> {
    match text.parse().map(|address: IpAddr| address.to_canonical()) {
        Err(_) => Err("expected an IP address, such as 10.0.0.1 or fd00::1, with no port, prefix \
                       or zone; peers check a certificate against the address, never a host name"),
        Ok(address) if address.is_unspecified() => {
            Err("a certificate cannot name a wildcard address; list each of the host's addresses")
        }
        Ok(address) if address.is_multicast() || address == IpAddr::from([255; 4]) => {
            Err("a multicast or broadcast address is not a host's")
        }
        Ok(address) => Ok(address),
    }
}

pub(crate) fn run(certs: Certs) -> Result<()> {
    let folder = Folder::new(&certs.dir)?;
    match certs.action {
        Action::Ca { name, days } => make_ca(&folder, name, days),
        Action::Host { addresses, name, days } => make_host(&folder, addresses, name, days),
        Action::Revoke { certificates, previous, days, renew: _ } => {
            revoke(&folder, &certificates, previous, days)
        }
    }
}

fn make_ca(folder: &Folder, name: Option<String>, days: u16) -> Result<()> {
    // Issuers are looked up by name, so an old and a new CA in one file should differ in it.
    let name = name.unwrap_or_else(|| format!("rdsd CA {:012x}", fastrand::u64(..1 << 48)));
    let (key, validity, files) = (new_key()?, Validity::days(days), folder.ca());
    let certificate = profile::ca(&name, validity).self_signed(&key)?;
    folder.create()?;
    folder.write_pair(&files, &certificate.pem(), &key.serialize_pem())?;
    output::line(&format!("made the CA \"{name}\", valid until {}", timestamp(validity.until)))?;
    output::line(&format!("{} goes to every host", files.certificate.display()))?;
    output::line(&format!("{} signs certificates: keep it secret", files.key.display()))
}

fn make_host(
    folder: &Folder,
    mut addresses: Vec<IpAddr>,
    name: Option<String>,
    days: u16,
) -> Result<()> {
    let mut seen = HashSet::new();
    addresses.retain(|&address| seen.insert(address));
    let name = name.unwrap_or_else(|| addresses[0].to_string());
    let authority = Authority::load(&folder.ca())?;
    let (key, wanted, files) = (new_key()?, Validity::days(days), folder.pair(&name));
    let validity = wanted.ending_by(authority.expiry());
    let chain = authority.issue(&profile::host(&name, &addresses, validity), &key)?;
    let list = folder.last_list()?;
    folder.write_pair(&files, &chain, &key.serialize_pem())?;

    note_if_shortened(wanted, validity);
    let addresses: Vec<_> = addresses.iter().map(IpAddr::to_string).collect();
    let until = timestamp(validity.until);
    output::line(&format!("# For {}, valid until {until}", addresses.join(", ")))?;
    output::line("[tls]")?;
    print_key("certificate", files.certificate)?;
    print_key("key", files.key)?;
    print_key("ca", folder.ca().certificate)?;
    list.map_or(Ok(()), |number| print_key("crl", folder.list(number)))?;
    output::line("# plaintext_peers = []  # kernels, RDMA peers and hosts with no certificate yet")
}

fn revoke(
    folder: &Folder,
    certificates: &[PathBuf],
    previous: Option<PathBuf>,
    days: Option<u16>,
) -> Result<()> {
    let authority = Authority::load(&folder.ca())?;
    let mut list = List::new(&authority);
    let last = folder.last_list()?;
    for path in last.map(|number| folder.list(number)).into_iter().chain(previous) {
        list.take_in(&path)?;
    }
    let mut revoked = Vec::new();
    for path in certificates {
        revoked.extend(list.revoke(path)?);
    }
    let wanted = Validity::days(days.unwrap_or(MOST_DAYS));
    let validity = wanted.ending_by(authority.expiry());
    let path = folder.list(last.map_or(1, |number| number.saturating_add(1)));
    folder.write(&path, &list.sign(validity)?)?;

    if days.is_some() {
        note_if_shortened(wanted, validity);
    }
    for one in revoked {
        let verb = if one.is_new { "Revoked" } else { "Already revoked" };
        output::line(&format!("# {verb}: {}, serial {:X}", one.subject, one.serial))?;
    }
    let (count, until) = (text::counted(list.len(), "certificate"), timestamp(validity.until));
    output::line(&format!("# Lists {count}, valid until {until}. For [tls] on every host:"))?;
    print_key("crl", path)
}

fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

fn note_if_shortened(wanted: Validity, given: Validity) {
    if given.until < wanted.until {
        output::note(&format!("valid only until {}, when the CA expires", timestamp(given.until)));
    }
}

/// Prints a line of TOML. The path needs no further escapes, since its parts have been checked.
fn print_key(key: &str, path: PathBuf) -> Result<()> {
    output::line(&format!("{key} = {}", toml::Value::from(path.display().to_string())))
}
