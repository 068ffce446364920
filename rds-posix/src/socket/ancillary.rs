//! Control messages.

use std::{iter, ptr};

use libc::{c_int, cmsghdr};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::Result;
use crate::user::{Buffer, Header, User};

const HEADER_LEN: usize = size_of::<cmsghdr>();

fn aligned(len: usize) -> usize {
    len.next_multiple_of(size_of::<usize>())
}

/// One control message from the program or the kernel.
pub struct Control<'call> {
    pub level: c_int,
    pub kind: c_int,
    pub data: &'call [u8],
}

/// The messages in a buffer, ending with `EINVAL` at one whose length is wrong.
pub fn parse(mut rest: &[u8]) -> impl Iterator<Item = Result<Control<'_>>> {
    iter::from_fn(move || {
        let raw = rest.first_chunk::<HEADER_LEN>()?;
        // SAFETY: there are enough bytes, and any will do for a struct of integers.
        let header = unsafe { ptr::from_ref(raw).cast::<cmsghdr>().read_unaligned() };
        let Some(data) = rest.get(HEADER_LEN..header.cmsg_len) else {
            rest = &[];
            return Some(Err(Errno::INVAL));
        };
        rest = rest.get(aligned(header.cmsg_len)..).unwrap_or_default();
        Some(Ok(Control { level: header.cmsg_level, kind: header.cmsg_type, data }))
    })
}

/// Visits what `SCM_RIGHTS` has just brought in.
#[inline]
pub fn each_passed_descriptor(header: User<Header>, visit: impl Fn(c_int)) {
    let control = header.read().and_then(|header| header.control.slice(header.control_len));
    for message in parse(control.unwrap_or_default()).flatten() {
        if (message.level, message.kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            message.data.as_chunks().0.iter().for_each(|&fd| visit(c_int::from_ne_bytes(fd)));
        }
    }
}

/// Fills the program's control buffer.
pub struct Writer {
    buffer: Buffer,
    /// Bytes taken so far.
    pub used: usize,
    /// Whether something did not fit.
    pub truncated: bool,
}

impl Writer {
    #[inline]
    pub fn new(start: User<u8>, len: usize) -> Self {
        let len = if start.is_null() { 0 } else { len };
        Self { buffer: Buffer { start, len }, used: 0, truncated: false }
    }

    /// Whether a message with `len` bytes of data would fit whole.
    pub fn has_room_for(&self, len: usize) -> bool {
        HEADER_LEN + len <= self.buffer.len - self.used
    }

    /// Adds as much of a message as fits, provided that its header does.
    pub fn put(&mut self, level: c_int, kind: c_int, data: &[u8]) -> Result<()> {
        let room = self.buffer.len - self.used;
        let len = room.min(HEADER_LEN + data.len());
        self.truncated |= len < HEADER_LEN + data.len();
        if len >= HEADER_LEN {
            let start = self.buffer.start.at(self.used);
            start.write_bytes(len.as_bytes())?;
            start.at(size_of::<usize>()).write_bytes([level, kind].as_bytes())?;
            start.at(HEADER_LEN).write_bytes(&data[..len - HEADER_LEN])?;
            self.used += room.min(aligned(len));
        }
        Ok(())
    }
}
