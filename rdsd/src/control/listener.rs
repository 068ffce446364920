//! Making the socket's file, and removing it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use nix::unistd::{AccessFlags, Group, access, geteuid};
use rds_ipc::path;
use socket2::{Domain, SockAddr, Type};

use crate::config;

/// Where the socket goes when the configuration does not say.
pub fn default_path() -> PathBuf {
    let system = Path::new(path::SYSTEM);
    let nearest = system.ancestors().skip(1).find(|folder| folder.exists());
    let writable = nearest.is_some_and(|folder| access(folder, AccessFlags::W_OK).is_ok());
    path::from_env().unwrap_or_else(|| if writable { system.into() } else { path::per_user() })
}

/// Makes the socket's folder, and checks that the path can be used.
pub fn prepare_folder(socket: &Path) -> anyhow::Result<()> {
    let shown = socket.display();
    SockAddr::unix(socket)
        .with_context(|| format!("{shown} is too long for a socket; the limit is 107 bytes"))?;
    if let Ok(found) = fs::symlink_metadata(socket) {
        ensure!(found.file_type().is_socket(), "{shown} exists and is not a socket");
    }
    let Some(folder) = socket.parent().filter(|folder| !folder.as_os_str().is_empty()) else {
        return Ok(());
    };
    let made = DirBuilder::new().recursive(true).mode(0o755).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))?;
    if socket == path::per_user() {
        let owner = fs::symlink_metadata(folder)?.uid();
        ensure!(owner == geteuid().as_raw(), "{} belongs to user {owner}", folder.display());
    }
    Ok(())
}

/// The device and inode of the file at `path`. They are not reused while a socket is bound to it.
pub(super) fn identity(path: &Path) -> std::io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}

/// The socket's file, which is removed when this is dropped, unless another has taken its place.
#[derive(Debug)]
pub struct Listener {
    path: PathBuf,
    identity: (u64, u64),
}

impl Listener {
    /// Fails if something answers at `path`. Call it with the state folder locked.
    pub fn check_free(path: &Path) -> anyhow::Result<()> {
        if UnixStream::connect(path).is_ok() {
            bail!("another daemon is already running on {}", path.display());
        }
        Ok(())
    }

    /// Replaces whatever a dead daemon left at `path`.
    pub fn bind(path: &Path, settings: &config::Socket) -> anyhow::Result<(Self, UnixListener)> {
        let group = settings.group.as_deref().map(group_id).transpose()?;
        let bind = || {
            fs::remove_file(path).or_else(|error| {
                if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
            })?;
            let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.bind(&SockAddr::unix(path)?)?;
            let file = Self { path: path.into(), identity: identity(path)? };
            // Nobody can connect until `listen`, by when the permissions are right.
            std::os::unix::fs::chown(path, None, group)?;
            fs::set_permissions(path, Permissions::from_mode(settings.mode))?;
            socket.listen(4096)?;
            std::io::Result::Ok((file, socket.into()))
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }
}

fn group_id(name: &str) -> anyhow::Result<u32> {
    let by_name = || Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    name.parse()
        .ok()
        .or_else(by_name)
        .with_context(|| format!("socket.group = {name}: there is no such group"))
}

impl Drop for Listener {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|found| found == self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
