//! Descriptors held back, so that state files can be made and opened when clients have taken all
//! the others. A state file needs one only for a moment, as its mapping does without.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Deref;

use nix::sys::eventfd::{EfdFlags, EventFd};

/// The most that are open at once: a log and its copy, and before Linux 5.14 one to reserve pages.
const COUNT: usize = 3;

/// Each placeholder is an open file of its own, so closing it helps with the system's limit as
/// well as with the process's.
#[derive(Debug, Default)]
pub(super) struct DescriptorReserve(RefCell<Vec<EventFd>>);

impl DescriptorReserve {
    /// Takes as many as are missing, if it can.
    pub(super) fn refill(&self) {
        let mut held = self.0.borrow_mut();
        while held.len() < COUNT
            && let Ok(placeholder) = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)
        {
            held.push(placeholder);
        }
    }

    /// Calls `open`, and again with a placeholder closed if there was no descriptor for it.
    pub(super) fn open(&self, open: impl Fn() -> io::Result<File>) -> io::Result<BriefFile<'_>> {
        let refill = RefillOnDrop(self);
        loop {
            match open() {
                Err(error) if is_shortage(&error) && self.0.borrow_mut().pop().is_some() => {}
                opened => return opened.map(|file| BriefFile { file, _refill: refill }),
            }
        }
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// An open file whose descriptor goes back to the reserve, if that lacks one.
pub(super) struct BriefFile<'a> {
    file: File,
    /// Declared last, so that it is dropped after the file has closed.
    _refill: RefillOnDrop<'a>,
}

impl Deref for BriefFile<'_> {
    type Target = File;

    fn deref(&self) -> &File {
        &self.file
    }
}

struct RefillOnDrop<'a>(&'a DescriptorReserve);

impl Drop for RefillOnDrop<'_> {
    fn drop(&mut self) {
        self.0.refill();
    }
}
