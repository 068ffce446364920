//! The files of connections that have been forgotten.
//!
//! A peer that returns sends again whatever it has not seen acknowledged. Only the sequence numbers
//! in such a file tell those messages from new ones, so it is kept, though nothing maps it.

use std::collections::BTreeMap;

use rds_proto::PathKey;
use rds_proto::connection::Durable;

use crate::state::{FileId, Folder, Log, Note};

#[derive(Debug, Default)]
pub(crate) struct Retired {
    /// Each file, with its place in the order of retirement.
    files: BTreeMap<PathKey, (u64, FileId)>,
    count: u64,
}

impl Retired {
    /// Keeps an empty log's file. With more than `limit` of them, the oldest is deleted.
    pub(crate) fn keep(&mut self, key: PathKey, log: &Log, limit: usize, folder: &Folder) {
        log.set_note(Note::Retired, true);
        self.count += 1;
        self.files.insert(key, (self.count, log.id())).inspect(|&(_, file)| folder.remove(file));
        if self.files.len() > limit
            && let Some((&oldest, _)) = self.files.iter().min_by_key(|&(_, entry)| entry)
        {
            self.discard(oldest, folder);
        }
    }

    fn discard(&mut self, key: PathKey, folder: &Folder) {
        self.files.remove(&key).inspect(|&(_, file)| folder.remove(file));
    }

    /// The sequences that were kept for a connection. The file stays.
    pub(crate) fn peek(&self, key: PathKey, folder: &Folder) -> Option<Durable> {
        let &(_, file) = self.files.get(&key)?;
        Log::open(folder, file.number).ok().map(|(.., durable)| durable)
    }

    /// The log that a connection had, if it was kept. After an error it stays, to be tried again,
    /// unless it is damaged or gone.
    pub(crate) fn revive(
        &mut self,
        key: PathKey,
        folder: &Folder,
    ) -> std::io::Result<Option<(Log, Durable)>> {
        let Some(&(_, file)) = self.files.get(&key) else { return Ok(None) };
        let revived = match Log::open(folder, file.number) {
            Ok((log, _, durable)) => Some((log, durable)),
            Err(error) if crate::state::is_damage(&error) => None,
            Err(error) => return Err(error),
        };
        match &revived {
            Some((log, _)) => log.set_note(Note::Retired, false),
            None => folder.remove(file),
        }
        self.files.remove(&key);
        Ok(revived)
    }
}
