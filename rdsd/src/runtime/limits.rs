//! The resource limits that the daemon inherits.

use bytesize::ByteSize;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use rds_ipc::shm::{ClientPage, DaemonPage, Page, QueuePage};

use crate::state::LogPage;

/// Makes a file that would pass `ulimit -f` an error, where it would end the process. Call it before
/// any thread is started or anything is written, since standard error may be a file too.
pub(super) fn survive_large_files() {
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}

/// Takes all the descriptors that it may, and logs the limits that will be felt.
pub(super) fn review() {
    // Each socket and each link takes a descriptor.
    if let Ok((now, most)) = getrlimit(Resource::RLIMIT_NOFILE)
        && let Err(errno) = setrlimit(Resource::RLIMIT_NOFILE, most, most)
        && now < most
    {
        tracing::warn!("cannot raise the limit of {now} descriptors (ulimit -n): {errno}");
    }
    if let Some(limit) =
        limit(Resource::RLIMIT_FSIZE).filter(|&limit| limit < LogPage::FILE_LEN as u64)
    {
        let effect = match ClientPage::FILE_LEN as u64 {
            needed if limit < needed => format!("no socket can be made below {}", ByteSize(needed)),
            _ => "queues stay smaller than that, and senders wait sooner".to_owned(),
        };
        tracing::warn!("files are limited to {} (ulimit -f): {effect}", ByteSize(limit));
    }
    if let Some(limit) = limit(Resource::RLIMIT_AS) {
        let [limit, socket, connection] =
            [limit, (ClientPage::MAPPED + DaemonPage::MAPPED) as u64, LogPage::MAPPED as u64]
                .map(ByteSize);
        tracing::warn!(
            "the address space is limited to {limit} (ulimit -v): each socket takes {socket} of it, \
             and each connection {connection}"
        );
    }
}

/// What to look at when a thread cannot be started.
pub(super) const THREAD_ADVICE: &str = "see ulimit -u, -v and -d, and the cgroup's pids.max";

fn limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(now, _)| now).filter(|&now| now != RLIM_INFINITY)
}
