//! Naming the processes that the daemon could not.
//!
//! A sandbox such as systemd's `ProtectProc` hides other users' processes from the daemon. The
//! library tells it the program's name, but plain-mode clients and earlier libraries do not. Whoever
//! reads the report looks those up with their own permissions.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::DetailedReport;

/// Fills in the blank names of a report's sockets from `/proc`, as far as this process may look.
pub fn name_processes(report: &mut DetailedReport) {
    let daemon = report.daemon.pid;
    let unnamed = report.sockets.iter_mut().filter(|socket| socket.comm.is_empty());
    let mut unnamed = unnamed.filter(|socket| socket.pid != 0 && !socket.lingering).peekable();
    // In another PID namespace than the daemon's, the numbers mean other processes.
    if unnamed.peek().is_none() || name_of(daemon).as_deref() != Some("rdsd") {
        return;
    }
    for socket in unnamed {
        // The process may have ended, and its number gone to another.
        let owner = fs::metadata(format!("/proc/{}", socket.pid)).map(|process| process.uid());
        if owner.is_ok_and(|owner| owner == socket.uid) {
            socket.comm = name_of(socket.pid).unwrap_or_default();
        }
    }
}

fn name_of(pid: u32) -> Option<String> {
    let line = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(line.strip_suffix(b"\n")?).into())
}
