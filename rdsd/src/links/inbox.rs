//! Bytes that have been read from a link and not yet dealt with.
//!
//! Reads go into large buffers that links take from a pool. A link keeps one only while it has
//! much of a frame in it, so an idle link costs next to nothing.

use rds_proto::wire::{DESCRIPTOR_LEN, HEADER_LEN, Header, MAX_RECEIVED_PAYLOAD, flag};

/// What a read asks for, unless a longer frame has begun.
const READ_SIZE: usize = 256 << 10;
/// The longest message, and the header after it. A buffer grows for an operation that is longer.
const BUFFER: usize = MAX_RECEIVED_PAYLOAD + 2 * HEADER_LEN;
/// Up to this much is copied out, so that the buffer can go back to the pool.
const SMALL: usize = 16 << 10;
const SPARE_BUFFERS: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Pool {
    spare: Vec<Vec<u8>>,
    used: bool,
    /// The buffers have pages to give back.
    dirty: bool,
}

impl Pool {
    /// Frees the buffers' pages if no large read has needed them since the last call. The buffers
    /// stay: freed ones would come back from the heap, to be zeroed in full for every heartbeat.
    pub(crate) fn trim(&mut self) {
        let used = std::mem::take(&mut self.used);
        if std::mem::replace(&mut self.dirty, used) && !used {
            self.spare.iter_mut().for_each(|buffer| discard_pages(buffer));
        }
    }
}

#[allow(unsafe_code)]
fn discard_pages(buffer: &mut [u8]) {
    let page = rustix::param::page_size();
    let skip = buffer.as_ptr().align_offset(page).min(buffer.len());
    let (start, len) = (buffer[skip..].as_mut_ptr(), (buffer.len() - skip) / page * page);
    // SAFETY: these are whole pages inside the buffer, and they read as zeros afterwards.
    let _ = unsafe { rustix::mm::madvise(start.cast(), len, rustix::mm::Advice::LinuxDontNeed) };
}

#[derive(Debug, Default)]
pub(crate) struct Inbox {
    /// A buffer from the pool, or nothing.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// What is left over while there is no buffer.
    small: Vec<u8>,
    /// The next read asks for little, as the frame will probably be placed directly in a ring.
    expects_long: bool,
}

impl Inbox {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        if self.buffer.is_empty() { &self.small } else { &self.buffer[self.start..self.end] }
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        if self.buffer.is_empty() {
            self.small.drain(..count);
        } else {
            self.start += count;
        }
    }

    /// The bytes missing from the first frame's header, and from its payload.
    pub(crate) fn missing(&self) -> (usize, usize) {
        let bytes = self.bytes();
        match Header::peek(bytes) {
            None => (HEADER_LEN - bytes.len(), 0),
            Some(header) => {
                (0, (HEADER_LEN + header.len.get() as usize).saturating_sub(bytes.len()))
            }
        }
    }

    /// Where to read to. Call it only while the first frame is incomplete and of a valid length.
    #[inline]
    pub(crate) fn space(&mut self, pool: &mut Pool) -> &mut [u8] {
        self.make_room(pool);
        let least = if self.expects_long { SMALL } else { READ_SIZE };
        // Stopping just past a long frame leaves only a header to move afterwards.
        let missing = if self.awaits_descriptor() { 0 } else { self.missing().1 };
        let limit = (self.end + missing + HEADER_LEN).max(least);
        if limit > self.buffer.len() {
            self.buffer.resize(limit, 0);
        }
        &mut self.buffer[self.end..limit]
    }

    /// Whether the first frame is an operation, and has not shown where its data can be placed.
    #[inline]
    fn awaits_descriptor(&self) -> bool {
        self.bytes().len() < HEADER_LEN + DESCRIPTOR_LEN
            && Header::peek(self.bytes()).is_some_and(|header| header.has(flag::OPERATION))
    }

    /// Moves the bytes to the start of a buffer.
    #[inline]
    fn make_room(&mut self, pool: &mut Pool) {
        if self.buffer.is_empty() {
            self.buffer = pool.spare.pop().unwrap_or_else(|| vec![0; BUFFER]);
            self.buffer[..self.small.len()].copy_from_slice(&self.small);
            (self.start, self.end) = (0, self.small.len());
            self.small.clear();
        } else if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
    }

    /// Adds bytes that were read to somewhere else: up to the end of a frame and one more header.
    pub(crate) fn extend(&mut self, bytes: &[u8], pool: &mut Pool) {
        self.make_room(pool);
        self.buffer.resize(self.buffer.len().max(self.end + bytes.len()), 0);
        self.buffer[self.end..][..bytes.len()].copy_from_slice(bytes);
        self.filled(bytes.len(), pool);
        self.return_buffer(pool);
    }

    /// Drops all but the first `count` bytes.
    pub(crate) fn keep(&mut self, count: usize) {
        self.small.truncate(count);
        self.end = self.start + count;
    }

    pub(crate) fn expect_long(&mut self) {
        self.expects_long = true;
    }

    #[inline]
    pub(crate) fn filled(&mut self, count: usize, pool: &mut Pool) {
        (self.end, self.expects_long) = (self.end + count, false);
        pool.used |= count > HEADER_LEN;
    }

    /// Gives the buffer back, unless it holds too much.
    #[inline]
    pub(crate) fn return_buffer(&mut self, pool: &mut Pool) {
        if !self.buffer.is_empty() && self.end - self.start <= SMALL {
            self.small.extend_from_slice(&self.buffer[self.start..self.end]);
            let buffer = std::mem::take(&mut self.buffer);
            if pool.spare.len() < SPARE_BUFFERS {
                pool.spare.push(buffer);
            }
        }
    }

    pub(crate) fn trim(&mut self) {
        self.small.shrink_to_fit();
    }
}
