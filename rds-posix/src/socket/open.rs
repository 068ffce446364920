//! `socket`.

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{SOCK_CLOEXEC, SOCK_NONBLOCK, c_int};
use rds_client::ControlError;
use rds_client::control::{Channel, RefusalCode};
use rds_client::ipc::{Endpoint, path};
use rustix::io::{Errno, FdFlags};
use rustix::time::Timespec;

use crate::{Result, cause, errno, heap, process, registry};

/// How long a process that has had a socket waits for the daemon to come back.
const RESTART_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// Whether the daemon answered the latest request for a socket.
static ANSWERED: AtomicBool = AtomicBool::new(false);

/// The arguments of `socket` and `socketpair`.
pub fn check_kind(kind: c_int, protocol: c_int) -> Result<()> {
    let errno = match kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK) {
        libc::SOCK_SEQPACKET if protocol == 0 => return Ok(()),
        // The types that Linux knows end with `SOCK_PACKET`.
        0..=10 => Errno::SOCKTNOSUPPORT,
        _ => Errno::INVAL,
    };
    Err(cause::because(errno, "an RDS socket has the type SOCK_SEQPACKET and the protocol 0"))
}

/// `unavailable` is the errno for when no daemon serves the request.
pub fn socket(kind: c_int, protocol: c_int, unavailable: Errno) -> Result<c_int> {
    check_kind(kind, protocol)?;
    if !heap::prepare() {
        let why = "cannot map its 4.5 MiB heap; see ulimit -v, ulimit -d and ulimit -l";
        return Err(cause::explain(Errno::NOMEM, why));
    }
    let (endpoint, fd) = open().map_err(|error| explain(&error, unavailable))?;
    cause::note_success();
    let fd = lowest(fd);
    if kind & SOCK_NONBLOCK != 0 {
        rustix::io::ioctl_fionbio(&fd, true)?;
    }
    if kind & SOCK_CLOEXEC == 0 {
        rustix::io::fcntl_setfd(&fd, FdFlags::empty())?;
    }
    registry::register(fd.as_raw_fd(), endpoint)?;
    Ok(fd.into_raw_fd())
}

fn open() -> Result<(Endpoint, OwnedFd), ControlError> {
    let timeout = if ANSWERED.load(Relaxed) { RESTART_TIMEOUT } else { Duration::ZERO };
    let start = Instant::now();
    loop {
        let result = find_daemon().and_then(Endpoint::open);
        let outage = result.as_ref().is_err_and(ControlError::is_outage);
        if !outage || start.elapsed() >= timeout {
            ANSWERED.store(!outage, Relaxed);
            return result;
        }
        let _ = rustix::thread::nanosleep(&RETRY_PERIOD);
    }
}

fn find_daemon() -> Result<Channel, ControlError> {
    if process::is_secure_execution() {
        Channel::connect(path::SYSTEM.as_ref())
    } else {
        Channel::find()
    }
}

/// Moves the socket to the lowest free number, as POSIX requires. The connection to the daemon had
/// that number when the socket arrived.
fn lowest(fd: OwnedFd) -> OwnedFd {
    let copy = rustix::io::fcntl_dupfd_cloexec(fd.as_fd(), 0).ok();
    copy.filter(|copy| copy.as_raw_fd() < fd.as_raw_fd()).unwrap_or(fd)
}

/// The errno of a `socket` that has failed.
fn explain(error: &ControlError, unavailable: Errno) -> Errno {
    if let Some(shortage) = errno::descriptor_shortage(error) {
        return shortage;
    }
    let errno = match error {
        ControlError::Refused(refusal) if refusal.code == RefusalCode::Limit => Errno::NOBUFS,
        _ if error.errno() == libc::ENOMEM => Errno::NOMEM,
        _ => unavailable,
    };
    cause::explain(errno, &error.to_string())
}
