//! Zero-copy sends: `vmsplice` puts references to pages in a pipe, and `splice` moves them to a
//! socket.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, vmsplice};
use socket2::Socket;

/// The most slices in one [`SplicePipe::send`].
pub(crate) const MAX_SLICES: usize = 128;
/// The most that Linux grants without privilege, unless it is told otherwise.
const PIPE_SIZE: i32 = 1 << 20;

/// A pipe that is empty between calls, so that all links can share it.
pub(crate) struct SplicePipe {
    write_end: OwnedFd,
    read_end: OwnedFd,
    /// `/dev/null`, which takes what a socket had no room for.
    null: File,
    /// Bytes in the pipe.
    held: usize,
}

impl SplicePipe {
    /// Fails where a sandbox forbids the calls, as those of containers often do.
    pub(crate) fn new() -> io::Result<Self> {
        let (read_end, write_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // A smaller pipe only takes more calls.
        let _ = fcntl(&write_end, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE));
        let null = File::options().write(true).open("/dev/null")?;
        let mut pipe = Self { write_end, read_end, null, held: 0 };
        pipe.fill(&[IoSlice::new(b"trial")])?;
        pipe.discard()?;
        Ok(pipe)
    }

    /// Sends `bytes` until the socket is full, and returns how many it took.
    pub(crate) fn send(&mut self, socket: &Socket, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut copy = [IoSlice::new(&[]); MAX_SLICES];
        let mut rest = &mut copy[..bytes.len()];
        rest.copy_from_slice(bytes);
        let (total, mut sent) = (bytes.iter().map(|slice| slice.len()).sum(), 0);
        // A short count may come from the size of the pipe or from a signal. It goes on until the
        // socket is full, because only then will epoll report room.
        while sent < total {
            match self.splice_once(socket, rest, total - sent) {
                Ok(count) => {
                    IoSlice::advance_slices(&mut rest, count);
                    sent += count;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    self.discard()?;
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
    fn splice_once(
        &mut self,
        socket: &Socket,
        rest: &[IoSlice<'_>],
        len: usize,
    ) -> io::Result<usize> {
        if self.held == 0 && self.fill(rest).is_err() {
            return socket.send_vectored_with_flags(rest, libc::MSG_NOSIGNAL);
        }
        let flags =
            if self.held < len { SpliceFFlags::SPLICE_F_MORE } else { SpliceFFlags::empty() };
        let count = splice(&self.read_end, None, socket, None, self.held, flags)?;
        self.held -= count;
        if count == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(count) }
    }

    /// Whether nothing is left over from another link.
    pub(crate) fn is_empty(&self) -> bool {
        self.held == 0
    }

    fn fill(&mut self, bytes: &[IoSlice<'_>]) -> nix::Result<()> {
        self.held += vmsplice(&self.write_end, bytes, SpliceFFlags::SPLICE_F_NONBLOCK)?;
        Ok(())
    }

    fn discard(&mut self) -> nix::Result<()> {
        while self.held > 0 {
            let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
            self.held -= splice(&self.read_end, None, &self.null, None, self.held, flags)?;
        }
        Ok(())
    }
}
