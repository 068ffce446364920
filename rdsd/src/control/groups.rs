//! The groups of the process at the other end of a connection.

use std::os::fd::AsRawFd;

use nix::errno::Errno;
use tokio::net::UnixStream;

/// Enough for most users, who then cost one system call.
const USUAL_COUNT: usize = 64;

/// Its effective group and then its supplementary ones, as they were when it connected. A group
/// can only allow something, so it is safe to leave out those that the kernel will not tell.
pub(super) fn of_peer(stream: &UnixStream) -> Vec<u32> {
    let effective = stream.peer_cred().ok().map(|peer| peer.gid());
    let mut others = vec![0; USUAL_COUNT];
    let mut outcome = read_supplementary(stream, &mut others);
    if outcome == Err(Errno::ERANGE) {
        outcome = read_supplementary(stream, &mut others);
    }
    if let Err(error) = outcome {
        tracing::debug!(%error, "cannot read a client's supplementary groups");
        others.clear();
    }
    effective.into_iter().chain(others).collect()
}

/// `SO_PEERGROUPS`, which neither nix nor rustix has. It leaves `groups` as long as the list is,
/// also when it was too short and the error is `ERANGE`.
#[allow(unsafe_code)]
fn read_supplementary(stream: &UnixStream, groups: &mut Vec<libc::gid_t>) -> nix::Result<()> {
    let (fd, mut len) = (stream.as_raw_fd(), size_of_val(&groups[..]) as libc::socklen_t);
    let into = groups.as_mut_ptr().cast();
    // SAFETY: `into` points to `len` writable bytes, and the kernel writes no more than that.
    let status =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, into, &mut len) };
    let outcome = Errno::result(status).map(drop);
    groups.resize(len as usize / size_of::<libc::gid_t>(), 0);
    outcome
}
