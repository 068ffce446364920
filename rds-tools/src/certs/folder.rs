//! The CA's folder: what its files are called, and writing them without replacing any.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::NamedTempFile;

const CA: &str = "ca";
const SECRET: u32 = 0o600;
const PUBLIC: u32 = 0o644;

/// An absolute path that can be printed as it is.
pub(super) struct Folder(PathBuf);

/// Where a certificate and its key are.
pub(super) struct Pair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Whether a host's files of this name would pass for the CA's or for a revocation list.
pub(super) fn is_reserved(name: &str) -> bool {
    name == CA || list_number(name).is_some()
}

fn list_number(stem: &str) -> Option<u64> {
    let digits = stem.strip_prefix("crl-")?;
    digits.parse().ok().filter(|number: &u64| number.to_string() == digits)
}

impl Folder {
    pub fn new(path: &Path) -> Result<Self> {
        let path = path::absolute(path).context("cannot find the current folder")?;
        ensure!(
            path.to_str().is_some_and(|text| rds_text::escape(text) == text),
            "{} cannot be shown as a line of rdsd.toml: it is not printable UTF-8",
            path.display()
        );
        Ok(Self(path))
    }

    pub fn create(&self) -> Result<()> {
        fs::create_dir_all(&self.0)
            .with_context(|| format!("cannot make the folder {}", self.0.display()))
    }

    pub fn ca(&self) -> Pair {
        self.pair(CA)
    }

    pub fn pair(&self, name: &str) -> Pair {
        let file = |extension| self.0.join(format!("{name}.{extension}"));
        Pair { certificate: file("pem"), key: file("key") }
    }

    pub fn list(&self, number: u64) -> PathBuf {
        self.0.join(format!("crl-{number}.pem"))
    }

    /// The highest number of a revocation list here.
    pub fn last_list(&self) -> Result<Option<u64>> {
        let entries = fs::read_dir(&self.0).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.with_context(|| format!("cannot list {}", self.0.display()))?;
        let names = entries.iter().map(fs::DirEntry::file_name);
        Ok(names.filter_map(|name| list_number(name.to_str()?.strip_suffix(".pem")?)).max())
    }

    /// Writes a new file that anyone may read.
    pub fn write(&self, path: &Path, text: &str) -> Result<()> {
        publish(self.stage(text, PUBLIC)?, path)?;
        self.sync()
    }

    /// Writes both files or neither.
    pub fn write_pair(&self, pair: &Pair, certificate: &str, key: &str) -> Result<()> {
        let (certificate, key) = (self.stage(certificate, PUBLIC)?, self.stage(key, SECRET)?);
        publish(certificate, &pair.certificate)?;
        if let Err(error) = publish(key, &pair.key) {
            fs::remove_file(&pair.certificate).with_context(|| {
                format!("{error:#}; and cannot remove the new {}", pair.certificate.display())
            })?;
            return Err(error);
        }
        self.sync()
    }

    /// A file is written under a temporary name first, so that a full disk leaves no part of it.
    fn stage(&self, text: &str, mode: u32) -> Result<NamedTempFile> {
        let write = || {
            let permissions = Permissions::from_mode(mode);
            let mut file =
                tempfile::Builder::new().permissions(permissions).tempfile_in(&self.0)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all().map(|()| file)
        };
        write().with_context(|| format!("cannot write in {}", self.0.display()))
    }

    fn sync(&self) -> Result<()> {
        let synced = File::open(&self.0).and_then(|folder| folder.sync_all());
        synced.with_context(|| format!("cannot flush {} to disk", self.0.display()))
    }
}

/// Fails if anything has the name, a dangling symbolic link too.
fn publish(file: NamedTempFile, path: &Path) -> Result<()> {
    file.persist_noclobber(path).map(drop).map_err(|failure| match failure.error.kind() {
        io::ErrorKind::AlreadyExists => {
            anyhow!("{} exists, and nothing is overwritten; move it away first", path.display())
        }
        _ => anyhow!("cannot write {}: {}", path.display(), failure.error),
    })
}
