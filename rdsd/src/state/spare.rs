//! Room held back in the state folder's file system.
//!
//! A message frees its queue only by moving to the next one. If queues could fill the file system
//! to the brim, nothing would ever move again. So a queue that is empty, and still too small for
//! its next message, may take its pages from here.
//!
//! The room is in files with names, so it stays held back while no daemon runs. Applications grow
//! their own send rings, and take any page that is free, so whatever frees pages refills the spare
//! room at once.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// The smallest ring that holds the largest message, and the first pages of some new logs. The
/// fuzzers and the simulator start daemons all the time, and would spend half of it on that.
const SIZE: u64 = if cfg!(any(fuzzing, test)) {
    4096
} else {
    2 * rds_proto::wire::MAX_PAYLOAD as u64 + (256 << 10)
};
/// `fallocate` gives all or nothing, so room is taken in steps.
const STEP: u64 = 64 << 10;
/// The files, in the order of [`Share`].
const NAMES: [&str; 2] = ["logs.spare", "rings.spare"];

/// Whom a part of the room is for. A message may need one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Share {
    Logs,
    ReceiveRings,
}

/// All the room that is held back.
#[derive(Debug)]
pub(super) struct Spare {
    files: [SpareFile; 2],
}

impl Spare {
    /// Takes over what the last daemon held back, if anything.
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        let [logs, rings] = NAMES.map(|name| SpareFile::open(&folder.join(name)));
        Ok(Self { files: [logs?, rings?] })
    }

    /// Whether this is the name of one of its files.
    pub(super) fn owns(name: &OsStr) -> bool {
        NAMES.iter().any(|own| name == *own)
    }

    /// The file of this share, and the other.
    fn files(&self, share: Share) -> (&SpareFile, &SpareFile) {
        (&self.files[share as usize], &self.files[1 - share as usize])
    }

    /// Makes up for what was spent, as far as it can, beginning with one share. Returns `false` if
    /// the file system is too full for all of it.
    pub(super) fn refill(&self, first: Share) -> bool {
        let (own, other) = self.files(first);
        own.refill() && other.refill()
    }

    /// Calls `take`, which needs `len` bytes. If that fails, frees as many and calls it again.
    /// Returns how many were spent, which [`Self::give_back`] wants to know.
    ///
    /// A share that queues have spent will come back, so the other is left alone. One that
    /// applications have taken never may, and then the other makes up for it.
    pub(super) fn spend(
        &self,
        share: Share,
        len: usize,
        take: impl Fn() -> io::Result<()>,
    ) -> io::Result<u64> {
        let error = match take() {
            Err(error) if is_shortage(&error) => error,
            done => return done.map(|()| 0),
        };
        let ((own, other), len) = (self.files(share), len as u64);
        let lost = SIZE.saturating_sub(own.held.get() + own.spent.get());
        let mut freed = own.release(len);
        freed += other.release((len - freed).min(lost));
        if freed == 0 {
            return Err(error);
        }
        let taken = take().inspect(|()| own.spent.set(own.spent.get() + freed));
        self.refill(share);
        taken.map(|()| freed)
    }

    /// A queue that had spent this much has just freed its pages.
    pub(super) fn give_back(&self, share: Share, spent: u64) {
        let (own, _) = self.files(share);
        own.spent.set(own.spent.get().saturating_sub(spent));
        self.refill(share);
    }
}

/// Whether freeing pages could help.
fn is_shortage(error: &io::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | OutOfMemory)
}

/// A file that only holds pages.
#[derive(Debug)]
struct SpareFile {
    file: File,
    held: Cell<u64>,
    /// How much of what it lacks is in queues of this daemon.
    spent: Cell<u64>,
}

impl SpareFile {
    fn open(path: &Path) -> io::Result<Self> {
        if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
            fs::remove_file(path).or_else(|_| fs::remove_dir(path))?;
        }
        let file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let found = file.metadata()?;
        // A copy of the folder may have holes in place of the pages.
        let held = if found.blocks() * 512 < found.len() { 0 } else { found.len().min(SIZE) };
        file.set_len(held)?;
        Ok(Self { file, held: held.into(), spent: Cell::new(0) })
    }

    /// Returns `false` if the file system is too full. One that cannot hold room back is not.
    fn refill(&self) -> bool {
        while self.held.get() < SIZE {
            let (held, step) = (self.held.get(), STEP.min(SIZE - self.held.get()));
            match fallocate(&self.file, FallocateFlags::empty(), held, step) {
                Ok(()) => {
                    self.held.set(held + step);
                    self.spent.set(self.spent.get().min(SIZE - self.held.get()));
                }
                Err(Errno::INTR) => {}
                Err(errno) => return !matches!(errno, Errno::NOSPC | Errno::DQUOT),
            }
        }
        true
    }

    /// Frees up to `len` bytes, and returns how many.
    fn release(&self, len: u64) -> u64 {
        let freed = len.min(self.held.get());
        if freed == 0 || self.file.set_len(self.held.get() - freed).is_err() {
            return 0;
        }
        self.held.set(self.held.get() - freed);
        freed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(spare: &Spare) -> [u64; 2] {
        spare.files.each_ref().map(|file| file.held.get())
    }

    /// Whether a taker that needs `len` bytes of the spare room gets them.
    fn gets(spare: &Spare, len: u64) -> bool {
        let total = || held(spare).iter().sum::<u64>();
        let before = total();
        let take = || if before - total() < len { Err(Errno::NOSPC.into()) } else { Ok(()) };
        spare.spend(Share::Logs, len as usize, take).is_ok()
    }

    #[test]
    fn the_next_daemon_finds_the_room_but_does_not_count_holes() {
        let folder = tempfile::tempdir().unwrap();
        assert!(Spare::open(folder.path()).unwrap().refill(Share::Logs));
        assert_eq!(held(&Spare::open(folder.path()).unwrap()), [SIZE, SIZE]);
        File::create(folder.path().join(NAMES[0])).unwrap().set_len(SIZE).unwrap();
        assert_eq!(held(&Spare::open(folder.path()).unwrap()), [0, SIZE]);
    }

    #[test]
    fn the_other_share_makes_up_only_for_what_applications_took() {
        let folder = tempfile::tempdir().unwrap();
        let spare = Spare::open(folder.path()).unwrap();
        let logs = &spare.files[Share::Logs as usize];
        for (spent_by_queues, served) in [(SIZE, false), (0, true)] {
            assert!(spare.refill(Share::Logs));
            logs.release(SIZE);
            logs.spent.set(spent_by_queues);
            assert_eq!(gets(&spare, SIZE), served);
        }
    }
}
