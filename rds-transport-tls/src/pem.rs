//! Reading PEM files.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use rustls::pki_types::pem::PemObject;

/// Room for a list of some 400,000 revoked certificates.
const MAX_LEN: u64 = 32 << 20;

/// One of the [`Files`](crate::Files). It is displayed as the name of its field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum FileKind {
    /// This host's certificate.
    Certificate,
    /// Its key.
    Key,
    /// The trusted CAs.
    Ca,
    /// The revocation lists.
    Crl,
}

/// Why a file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    /// Which file.
    pub kind: FileKind,
    /// Where it is.
    pub path: PathBuf,
    /// The cause.
    pub problem: String,
}

#[derive(Clone, Copy)]
pub(crate) struct PemFile<'a>(pub FileKind, pub &'a Path);

impl PemFile<'_> {
    pub(crate) fn error(self, problem: impl Display) -> FileError {
        FileError { kind: self.0, path: self.1.into(), problem: problem.to_string() }
    }

    /// Every section that holds a `T`, of which there is at least one. Others are skipped, so one
    /// file can have both a certificate and its key.
    pub(crate) fn read<T: PemObject>(self) -> Result<Vec<T>, FileError> {
        let text = self.text()?;
        // Its sections would be skipped, or taken for damaged ones.
        if self.0 == FileKind::Key && text.contains("ENCRYPTED") {
            return Err(self.error("the key has a passphrase; `openssl pkey` removes it"));
        }
        let sections: Vec<T> = T::pem_slice_iter(text.as_bytes())
            .collect::<Result<_, _>>()
            .map_err(|error| self.error(format_args!("it is cut short or damaged ({error})")))?;
        let (label, converter) = match self.0 {
            FileKind::Certificate | FileKind::Ca => ("CERTIFICATE", "x509"),
            FileKind::Key => ("PRIVATE KEY", "pkey"),
            FileKind::Crl => ("X509 CRL", "crl"),
        };
        if sections.is_empty() {
            return Err(self.error(format_args!(
                "it has no line -----BEGIN {label}-----; if it is DER, \
                 `openssl {converter} -inform der` makes PEM of it"
            )));
        }
        Ok(sections)
    }

    /// The text, without the indentation that pasting adds, and with the line break that `cat`
    /// leaves out between two files if the first does not end in one.
    fn text(self) -> Result<String, FileError> {
        // Opening a pipe would block.
        match self.1.metadata().map_err(|error| self.error(error))? {
            found if !found.is_file() => return Err(self.error("it is not a file")),
            found if found.len() > MAX_LEN => {
                return Err(self.error(format_args!("it is over {} MiB", MAX_LEN >> 20)));
            }
            _ => {}
        }
        let bytes = fs::read(self.1).map_err(|error| self.error(error))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let text = text.replace('\u{feff}', "").replace("-----BEGIN", "\n-----BEGIN");
        Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
    }
}
