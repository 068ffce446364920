//! Giving a socket pages instead of copies of them, by way of a pipe.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, vmsplice};
use socket2::Socket;

/// The most slices in one [`Conduit::send`].
pub(crate) const MAX_SLICES: usize = 128;
/// The most that Linux grants without privilege, unless it is told otherwise.
const PIPE_SIZE: i32 = 1 << 20;

/// A pipe that is empty between calls, so that all links can share it.
pub(crate) struct Conduit {
    inlet: OwnedFd,
    outlet: OwnedFd,
    /// Takes what a socket had no room for.
    drain: File,
    /// Bytes in the pipe.
    held: usize,
}

impl Conduit {
    /// Fails where a sandbox forbids the calls, as those of containers often do.
    pub(crate) fn new() -> io::Result<Self> {
        let (outlet, inlet) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // A smaller pipe only takes more calls.
        let _ = fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE));
        let drain = File::options().write(true).open("/dev/null")?;
        let mut conduit = Self { inlet, outlet, drain, held: 0 };
        conduit.fill(&[IoSlice::new(b"trial")])?;
        conduit.empty()?;
        Ok(conduit)
    }

    /// Sends `bytes` until the socket is full, and returns how many it took.
    pub(crate) fn send(&mut self, socket: &Socket, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut copy = [IoSlice::new(&[]); MAX_SLICES];
        let mut rest = &mut copy[..bytes.len()];
        rest.copy_from_slice(bytes);
        let (total, mut sent) = (bytes.iter().map(|slice| slice.len()).sum(), 0);
        // A pipe takes part and a signal cuts a call short. Only a full socket announces room.
        while sent < total {
            match self.pass_on(socket, rest, total - sent) {
                Ok(count) => {
                    IoSlice::advance_slices(&mut rest, count);
                    sent += count;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    self.empty()?;
                    return if error.kind() == io::ErrorKind::WouldBlock {
                        Ok(sent)
                    } else {
                        Err(error)
                    };
                }
            }
        }
        Ok(sent)
    }

    /// One send of `rest`, which has `len` bytes and begins with those in the pipe.
    fn pass_on(&mut self, socket: &Socket, rest: &[IoSlice<'_>], len: usize) -> io::Result<usize> {
        if self.held == 0 && self.fill(rest).is_err() {
            return socket.send_vectored_with_flags(rest, libc::MSG_NOSIGNAL);
        }
        let flags =
            if self.held < len { SpliceFFlags::SPLICE_F_MORE } else { SpliceFFlags::empty() };
        let count = splice(&self.outlet, None, socket, None, self.held, flags)?;
        self.held -= count;
        if count == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(count) }
    }

    /// Whether nothing is left over from another link.
    pub(crate) fn is_empty(&self) -> bool {
        self.held == 0
    }

    fn fill(&mut self, bytes: &[IoSlice<'_>]) -> nix::Result<()> {
        self.held += vmsplice(&self.inlet, bytes, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        Ok(())
    }

    fn empty(&mut self) -> nix::Result<()> {
        while self.held > 0 {
            let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
            self.held -= splice(&self.outlet, None, &self.drain, None, self.held, flags)?;
        }
        Ok(())
    }
}
