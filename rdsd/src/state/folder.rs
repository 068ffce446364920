//! The state folder: its lock, and what its files have in common.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use rds_ipc::path;
use rds_ipc::shm::Access;
use rds_proto::Time;
use rustix::net::SocketAddrUnix;

use super::damaged;
use super::descriptors::DescriptorReserve;
use super::health::Health;
use super::inventory::{Identity, Inventory};
use super::names::{FileId, Kind};
use super::spare::{Share, Spare};

/// A daemon that was just killed takes a moment to let go of its lock.
const LOCK_TIMEOUT: Duration = Duration::from_millis(700);
/// The name of a file until it is whole.
pub(super) const DRAFT: &str = "draft";

/// The part of a [`Folder`] that each of its files refers to.
#[derive(Debug)]
pub(super) struct Common {
    pub(super) path: PathBuf,
    pub(super) spare: Spare,
    pub(super) descriptors: DescriptorReserve,
    pub(super) inventory: RefCell<Inventory>,
    pub(super) health: RefCell<Health>,
}

/// The folder, locked for this daemon.
#[derive(Debug)]
pub struct Folder {
    pub(super) common: Rc<Common>,
    lock: File,
    /// Where this run puts the files that it cannot use.
    aside: PathBuf,
    files_set_aside: Cell<u64>,
}

impl Folder {
    /// Makes or takes over the folder beside `socket`.
    pub fn take(socket: &Path) -> anyhow::Result<Self> {
        let path = std::path::absolute(path::state_folder(socket))?;
        let shown = path.display();
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(error).with_context(|| format!("cannot make the state folder {shown}"));
            }
            _ => {}
        }
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let lock = OpenOptions::new().read(true).custom_flags(flags).open(&path);
        let lock = lock.with_context(|| format!("cannot open the state folder {shown}"))?;
        let start = Instant::now();
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock if start.elapsed() < LOCK_TIMEOUT => {}
                TryLockError::WouldBlock => {
                    bail!("another rdsd is already running on {}", socket.display())
                }
                TryLockError::Error(error) => bail!("cannot lock {shown}: {error}"),
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let (owner, us) = (lock.metadata()?.uid(), rustix::process::geteuid().as_raw());
        ensure!(
            owner == us,
            "the state folder {shown} belongs to user {owner}, and rdsd runs as {us}"
        );
        lock.set_permissions(fs::Permissions::from_mode(0o700))?;

        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mut aside = path.clone().into_os_string();
        aside.push(format!(".aside-{}", now.as_millis()));
        // A draft that a crash left holds pages.
        let _ = fs::remove_file(path.join(DRAFT));
        let common = Rc::new(Common {
            spare: Spare::open(&path).with_context(|| format!("cannot write to {shown}"))?,
            descriptors: DescriptorReserve::default(),
            inventory: Inventory::new(Identity::of(&lock.metadata()?)).into(),
            health: RefCell::default(),
            path,
        });
        common.descriptors.refill();
        let longest = common.path.join(Kind::Descriptor.of(u32::MAX.into()).name());
        ensure!(
            SocketAddrUnix::new(longest).is_ok() || Path::new("/proc/self/fd").exists(),
            "without /proc, {} is too long a path for the sockets in it; choose a shorter --socket",
            common.path.display()
        );
        Ok(Self { common, lock, aside: aside.into(), files_set_aside: Cell::new(0) })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.common.path
    }

    /// Whether it is in memory, where writing to it causes no disk traffic.
    pub fn is_in_memory(&self) -> bool {
        use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
        fstatfs(&self.lock).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
    }

    /// Holds room back for queues that could otherwise never move. `false` if there is too little.
    pub fn refill_spares(&self) -> bool {
        let whole = self.common.spare.refill(Share::ReceiveRings);
        self.common.health.borrow_mut().full = !whole;
        whole
    }

    /// Looks for files that were deleted or replaced, and logs what is wrong. To be called about
    /// twice a second.
    pub(crate) fn check(&self, now: Time) {
        let Common { path, descriptors, inventory, health, .. } = &*self.common;
        descriptors.refill();
        inventory.borrow_mut().check(path);
        health.borrow_mut().review(path, inventory.borrow().loss(), now);
    }

    /// What is wrong with it, in a sentence for an operator: it or a file in it is gone, a queue
    /// cannot grow, or its file system is full.
    pub fn problem(&self) -> Option<String> {
        self.common.health.borrow().problem(self.path())
    }

    /// Where a file is.
    pub fn path_of(&self, id: FileId) -> PathBuf {
        self.path().join(id.name())
    }

    /// The address for a socket's descriptor, even if the folder's path is too long for one.
    pub fn descriptor_address(&self, number: u64) -> rustix::io::Result<SocketAddrUnix> {
        let id = Kind::Descriptor.of(number);
        SocketAddrUnix::new(self.path_of(id)).or_else(|_| {
            SocketAddrUnix::new(format!("/proc/self/fd/{}/{}", self.lock.as_raw_fd(), id.name()))
        })
    }

    /// Its files in order, and whether it has any others, apart from the spare room.
    pub fn list(&self) -> io::Result<(Vec<FileId>, bool)> {
        let (mut files, mut others) = (Vec::new(), false);
        for name in self.names()? {
            match name.to_str().and_then(FileId::parse) {
                Some(id) => files.push(id),
                None => others = true,
            }
        }
        files.sort_unstable();
        Ok((files, others))
    }

    /// Everything in it but the spare room, which holds no state.
    fn names(&self) -> io::Result<Vec<OsString>> {
        let names = fs::read_dir(self.path())?.map(|entry| Ok(entry?.file_name()));
        names.filter(|name| !name.as_ref().is_ok_and(|name| Spare::owns(name))).collect()
    }

    /// Opens a file. `InvalidData` means that something else has its name.
    pub fn open(&self, id: FileId, access: Access) -> io::Result<File> {
        let file =
            OpenOptions::new().read(true).write(access == Access::Write).open(self.path_of(id));
        file.map_err(|error| match error.raw_os_error() {
            Some(libc::ENXIO | libc::EISDIR | libc::ELOOP) => damaged("it is not a regular file"),
            _ => error,
        })
    }

    /// Opens the files that a socket's application maps.
    pub fn open_for_client(&self, number: u64) -> io::Result<[OwnedFd; 3]> {
        Ok([
            self.open(Kind::Client.of(number), Access::Write)?.into(),
            self.open(Kind::Daemon.of(number), Access::Read)?.into(),
            self.open(Kind::Congestion.of(0), Access::Read)?.into(),
        ])
    }

    /// Deletes a file, if it is there.
    pub fn remove(&self, id: FileId) {
        let mut inventory = self.common.inventory.borrow_mut();
        if id.kind == Kind::Descriptor {
            // With another file in this one's place, a socket looks closed before any check.
            inventory.check_file(self.path(), id);
        }
        inventory.remove(id);
        let _ = fs::remove_file(self.path_of(id));
    }

    /// Moves a file, or with `None` everything, to a folder beside this one, and returns that.
    pub fn set_aside(&self, only: Option<FileId>) -> io::Result<&Path> {
        DirBuilder::new().mode(0o700).recursive(true).create(&self.aside)?;
        let names = match only {
            Some(id) => vec![id.name().into()],
            None => self.names()?,
        };
        for name in names {
            if let Some(id) = name.to_str().and_then(FileId::parse) {
                self.common.inventory.borrow_mut().remove(id);
            }
            match fs::rename(self.path().join(&name), self.aside.join(&name)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.files_set_aside.set(self.files_set_aside.get() + 1),
            }
        }
        Ok(&self.aside)
    }

    /// How many files this run has set aside.
    pub fn files_set_aside(&self) -> u64 {
        self.files_set_aside.get()
    }
}

pub(super) fn create_draft(folder: &Path) -> io::Result<File> {
    let draft = folder.join(DRAFT);
    let _ = fs::remove_file(&draft);
    OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(draft)
}
