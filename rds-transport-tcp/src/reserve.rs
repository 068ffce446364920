//! Descriptors held back for links, so that a connection that drops can come up again while the
//! rest of the process takes every descriptor that is free.

use std::io;

use nix::sys::eventfd::{EfdFlags, EventFd};

/// Held at all times: a peer may dial again before its old link has closed here.
const STANDING: usize = 4;

/// Placeholders, each of which is closed to make way for a socket.
pub(crate) struct DescriptorReserve(Vec<EventFd>);

fn placeholder() -> Option<EventFd> {
    EventFd::from_flags(EfdFlags::EFD_CLOEXEC).ok()
}

impl DescriptorReserve {
    pub(crate) fn new() -> Self {
        Self(std::iter::from_fn(placeholder).take(STANDING).collect())
    }

    /// Calls `open`, and again with a placeholder closed if there was no descriptor for it.
    pub(crate) fn open<T>(&mut self, mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        match open() {
            Err(error) if is_shortage(&error) && self.0.pop().is_some() => {
                open().inspect_err(|_| self.0.extend(placeholder()))
            }
            opened => opened,
        }
    }

    /// Closes a link. During a shortage its descriptor is kept for the link that replaces it,
    /// however many drop at once.
    pub(crate) fn close<T>(&mut self, link: T) {
        let short = placeholder().is_none();
        drop(link);
        if short {
            self.0.extend(placeholder());
        } else {
            self.0.truncate(STANDING);
            let missing = STANDING - self.0.len();
            self.0.extend(std::iter::from_fn(placeholder).take(missing));
        }
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
