//! `socket`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{SOCK_CLOEXEC, SOCK_NONBLOCK, c_int};
use rds_client::ControlError;
use rds_client::control::{Channel, RefusalCode};
use rds_client::ipc::{Endpoint, path};
use rustix::io::{Errno, FdFlags};

use crate::errno::errno_of;
use crate::{Result, process, registry};

/// How long a process that has had a socket waits for the daemon to come back.
const RESTART_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether the daemon answered the latest request for a socket.
static ANSWERED: AtomicBool = AtomicBool::new(false);
/// Whether the present run of failures has been explained.
static EXPLAINED: AtomicBool = AtomicBool::new(false);

/// The arguments of `socket` and `socketpair`.
pub fn check_kind(kind: c_int, protocol: c_int) -> Result<()> {
    match kind & !(SOCK_CLOEXEC | SOCK_NONBLOCK) {
        libc::SOCK_SEQPACKET if protocol == 0 => Ok(()),
        // The types that Linux knows end with `SOCK_PACKET`.
        0..=10 => Err(Errno::SOCKTNOSUPPORT),
        _ => Err(Errno::INVAL),
    }
}

pub fn socket(kind: c_int, protocol: c_int) -> Result<c_int> {
    check_kind(kind, protocol)?;
    let (endpoint, fd) = open().map_err(|error| explain(&error))?;
    EXPLAINED.store(false, Relaxed);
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
        std::thread::sleep(Duration::from_millis(10));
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

/// Says on standard error what the errno cannot, once for a run of failures.
fn explain(error: &ControlError) -> Errno {
    let errno = match (error, errno_of(error)) {
        (_, errno @ (Errno::MFILE | Errno::NFILE)) => return errno,
        (ControlError::Refused(refusal), _) if refusal.code == RefusalCode::Limit => Errno::NOBUFS,
        (_, Errno::NOMEM) => Errno::NOMEM,
        _ => Errno::AFNOSUPPORT,
    };
    if !EXPLAINED.swap(true, Relaxed) {
        let reason = error.to_string().replace(char::is_control, "\u{fffd}");
        // SAFETY: at worst standard error is closed, and the write fails.
        let stderr = unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) };
        let _ = rustix::io::write(stderr, format!("librds_preload: {reason}\n").as_bytes());
    }
    errno
}
