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

    /// Calls `open`, in the place of a closed link if one was kept. A standing placeholder is
    /// closed only if there is no other descriptor.
    pub(crate) fn open<T>(&mut self, mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        if self.0.len() <= STANDING {
            match open() {
                Err(error) if is_shortage(&error) && !self.0.is_empty() => {}
                opened => return opened,
            }
        }
        self.0.pop();
        open().inspect_err(|_| self.0.extend(placeholder()))
    }

    /// Closes a link. During a shortage its descriptor is kept for the link that replaces it,
    /// however many drop at once.
    pub(crate) fn close<T>(&mut self, link: T) {
        // One free descriptor may be another reserve's, which has let go of it for a moment.
        let short = [placeholder(), placeholder()].iter().any(Option::is_none);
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
