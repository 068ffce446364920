//! What is wrong with the state folder, for the log and for `rds-info`.

use std::io;
use std::path::Path;
use std::time::Duration;

use rds_proto::Time;

use super::inventory::Loss;

/// A problem that lasts is logged again after this long, and never sooner.
const REMINDER: Duration = Duration::from_secs(60);
/// A queue that waits for room tries again well within this time.
const FAILURE_LASTS: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub(super) struct Health {
    /// Whether the spare room was incomplete at the last attempt to refill it.
    pub(super) full: bool,
    loss: Option<String>,
    failure: Option<Failure>,
    loss_reminder: Reminder,
    failure_reminder: Reminder,
}

/// The last time that a file could not be made or could not grow.
#[derive(Debug)]
struct Failure {
    text: String,
    /// Files have no clock, so this is set by the first review after it.
    seen_at: Option<Time>,
}

impl Health {
    /// Keeps the cause of a failure to `action` the file at `path`.
    pub(super) fn note_failure(&mut self, action: &str, path: &Path, error: &io::Error) {
        let advice = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "; messages wait until queues drain or the file system is given more room"
            }
            io::ErrorKind::FileTooLarge => "; messages wait until the queue drains",
            _ => "",
        };
        let text = format!("cannot {action} {}: {error}{advice}", path.display());
        self.failure = Some(Failure { text, seen_at: None });
    }

    /// Brings the problems up to date, and logs those that are due.
    pub(super) fn review(&mut self, folder: &Path, loss: Option<Loss>, now: Time) {
        self.loss = loss.map(|loss| describe(folder, loss));
        self.failure.take_if(|failure| now - *failure.seen_at.get_or_insert(now) > FAILURE_LASTS);
        if let Some(text) = &self.loss
            && self.loss_reminder.is_due(now)
        {
            tracing::error!("{text}");
        }
        if let Some(Failure { text, .. }) = &self.failure
            && self.failure_reminder.is_due(now)
        {
            tracing::warn!("{text}");
        }
    }

    /// The gravest problem.
    pub(super) fn problem(&self, folder: &Path) -> Option<String> {
        let failure = || self.failure.as_ref().map(|failure| failure.text.clone());
        let full = || format!("the file system of {} is full", folder.display());
        self.loss.clone().or_else(failure).or_else(|| self.full.then(full))
    }
}

fn describe(folder: &Path, loss: Loss) -> String {
    let file = match loss {
        Loss::Folder => String::new(),
        Loss::File(id) => format!("{} in ", id.name()),
    };
    format!(
        "{file}the state folder {} was deleted or replaced: queues that were there cannot grow, \
         and will not survive a restart. Stop the applications, restart rdsd, and keep cleaners \
         away from the folder. A logout removes $XDG_RUNTIME_DIR and the user's files in /dev/shm, \
         unless `loginctl enable-linger` has been run",
        folder.display()
    )
}

#[derive(Debug, Default)]
struct Reminder {
    next: Time,
}

impl Reminder {
    fn is_due(&mut self, now: Time) -> bool {
        let due = self.next <= now;
        if due {
            self.next = now + REMINDER;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(number: u64) -> Time {
        Time::default() + Duration::from_secs(number)
    }

    #[test]
    fn a_lasting_problem_is_logged_each_minute() {
        let mut reminder = Reminder::default();
        let logged: Vec<_> = (5..130).filter(|&at| reminder.is_due(second(at))).collect();
        assert_eq!(logged, [5, 65, 125]);
    }

    #[test]
    fn a_failure_is_named_until_it_stops_happening() {
        let (mut health, folder) = (Health::default(), Path::new("/s.state"));
        let error = io::Error::from_raw_os_error(libc::EIO);
        health.note_failure("grow", &folder.join("7.log"), &error);
        health.review(folder, None, second(100));
        assert_eq!(health.problem(folder), Some(format!("cannot grow /s.state/7.log: {error}")));
        health.review(folder, None, second(104));
        assert_eq!(health.problem(folder), None);
    }
}
