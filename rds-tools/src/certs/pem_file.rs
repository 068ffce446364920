//! Reading PEM files as OpenSSL and editors leave them. Each error names the file.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pem::Pem;
use rcgen::KeyPair;
use x509_parser::prelude::{FromDer, X509Certificate};

pub(super) const CERTIFICATE: &str = "CERTIFICATE";
pub(super) const REVOCATION_LIST: &str = "X509 CRL";

/// Room for a list of about 300,000 certificates.
const MOST_MIB: u64 = 16;

/// The contents of each block with this label. There is at least one.
pub(super) fn read(path: &Path, label: &str) -> Result<Vec<Vec<u8>>> {
    let wanted = blocks(path)?.into_iter().filter(|block| block.tag() == label);
    let wanted: Vec<_> = wanted.map(Pem::into_contents).collect();
    ensure!(!wanted.is_empty(), "{} is not PEM with a BEGIN {label} line", path.display());
    Ok(wanted)
}

/// Parses what [`read`] found in `path`.
pub(super) fn certificates<'a>(
    path: &Path,
    blocks: &'a [Vec<u8>],
) -> Result<Vec<X509Certificate<'a>>> {
    let parsed = blocks.iter().map(|der| Ok(X509Certificate::from_der(der)?.1));
    let parsed: Result<_> = parsed.collect();
    parsed.with_context(|| format!("{} has a damaged certificate", path.display()))
}

/// The file's private key, in PKCS#8, PKCS#1 or SEC1.
pub(super) fn key(path: &Path) -> Result<KeyPair> {
    let (blocks, shown) = (blocks(path)?, path.display());
    let Some(key) = blocks.iter().find(|block| block.tag().ends_with("PRIVATE KEY")) else {
        bail!("{shown} is not PEM with a BEGIN PRIVATE KEY line");
    };
    ensure!(
        !key.tag().starts_with("ENCRYPTED") && key.headers().get("DEK-Info").is_none(),
        "{shown} has a passphrase, which is not supported; `openssl pkey` makes a copy without"
    );
    KeyPair::try_from(key.contents()).map_err(|_| {
        anyhow!(
            "{shown} is damaged, or is none of these: RSA of 2048 to 8192 bits, P-256, P-384, \
             P-521, Ed25519"
        )
    })
}

fn blocks(path: &Path) -> Result<Vec<Pem>> {
    let bytes = contents(path).with_context(|| format!("cannot read {}", path.display()))?;
    let blocks = pem::parse_many(&bytes)
        .map_err(|error| anyhow!("{} is damaged PEM: {error}", path.display()))?;
    // The parser passes over a block that does not end.
    let begun = String::from_utf8_lossy(&bytes).matches("-----BEGIN ").count();
    ensure!(begun == blocks.len(), "{} is cut short: a BEGIN line has no END", path.display());
    Ok(blocks)
}

fn contents(path: &Path) -> Result<Vec<u8>> {
    // Opening a named pipe would wait for a writer.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let (mut bytes, most) = (Vec::new(), MOST_MIB << 20);
    let length = File::open(path)?.take(most + 1).read_to_end(&mut bytes)?;
    ensure!(length as u64 <= most, "it is larger than {MOST_MIB} MiB");
    Ok(bytes)
}
