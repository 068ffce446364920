//! Each thread's latest failure, in words. Nothing here allocates or has a destructor.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fmt::{self, Display, Write};

use rds_client::{RecvError, SendError};
use rds_posix::cause::{self, Cause};
use rds_posix::errno;
use rustix::io::Errno;

const CAPACITY: usize = 512;

thread_local! {
    /// The latest cause that this thread has met, and the errno that it explains.
    static MET: Cell<Option<(Errno, Kept)>> = const { Cell::new(None) };
    /// The words of [`Kept::Other`].
    static WORDS: Cell<Text> = const { Cell::new(Text::EMPTY) };
    /// A failure that is later than [`SHOWN`], and is put into words only if the program asks.
    static UNSHOWN: Cell<Option<Failure>> = const { Cell::new(None) };
    static SHOWN: Cell<Text> = const { Cell::new(Text::EMPTY) };
}

/// A [`Cause`] that borrows nothing.
#[derive(Clone, Copy)]
enum Kept {
    Send(SendError),
    Receive(RecvError),
    Other,
}

#[derive(Clone, Copy)]
struct Failure {
    function: &'static str,
    errno: Errno,
    cause: Option<Kept>,
}

/// Has causes come here from now on, and none go to standard error.
pub fn watch() {
    cause::observe(|errno, cause| {
        let kept = match cause {
            Cause::Send(error) => Kept::Send(error),
            Cause::Receive(error) => Kept::Receive(error),
            Cause::Other(words) => {
                WORDS.set(Text::of(words));
                Kept::Other
            }
        };
        MET.set(Some((errno, kept)));
    });
}

/// Notes that `function` is failing. A cause with another errno is one that some call got over.
#[cold]
pub fn record(function: &'static str, errno: Errno) {
    let cause = MET.take().filter(|&(explained, _)| explained == errno).map(|(_, cause)| cause);
    UNSHOWN.set(Some(Failure { function, errno, cause }));
    if matches!(cause, Some(Kept::Other)) {
        // The next cause overwrites the words, even if its call succeeds.
        text();
    }
}

/// The latest failure, as a C string that belongs to this thread.
pub fn text() -> *const c_char {
    if let Some(failure) = UNSHOWN.take() {
        let before = errno::get();
        SHOWN.set(Text::of(&failure));
        errno::set(before);
    }
    SHOWN.with(|shown| shown.as_ptr().cast())
}

impl Display for Failure {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(to, "{}: ", self.function)?;
        match self.cause {
            Some(Kept::Send(error)) => error.fmt(to),
            Some(Kept::Receive(error)) => error.fmt(to),
            Some(Kept::Other) => to.write_str(WORDS.get().as_str()),
            None => to.write_str(Text::of_errno(self.errno).as_str()),
        }
    }
}

/// A C string of one line, cut short at a character if it does not fit.
#[derive(Clone, Copy)]
#[repr(C)]
struct Text {
    bytes: [u8; CAPACITY],
    len: usize,
}

impl Text {
    const EMPTY: Self = Self { bytes: [0; CAPACITY], len: 0 };

    fn of(words: &dyn Display) -> Self {
        let mut text = Self::EMPTY;
        let _ = write!(text, "{words}");
        text
    }

    fn of_errno(errno: Errno) -> Self {
        let mut text = Self::EMPTY;
        // SAFETY: it writes at most that many bytes, so the last stays zero.
        unsafe {
            libc::strerror_r(errno.raw_os_error(), text.bytes.as_mut_ptr().cast(), CAPACITY - 1)
        };
        text.len = CStr::from_bytes_until_nul(&text.bytes).map_or(0, CStr::count_bytes);
        text
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len]).unwrap_or("an error; see errno")
    }
}

impl Write for Text {
    fn write_str(&mut self, words: &str) -> fmt::Result {
        for character in words.chars().map(cause::printable) {
            if self.len + character.len_utf8() >= CAPACITY {
                return Err(fmt::Error);
            }
            self.len += character.encode_utf8(&mut self.bytes[self.len..]).len();
        }
        Ok(())
    }
}
