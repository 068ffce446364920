//! A queue of records for one producer and one consumer, which grows without moving anything.
//!
//! ```text
//! space:   | order 0: 4 KiB | order 1: 8 KiB | order 2: 16 KiB | ...
//! record:  | u32 length | body | padding to 8 |        a length of !0 skips to the ring's end
//! ```
//!
//! Positions count bytes, and wrap at 2^32. The producer writes in one ring at a time. When that is
//! full it moves to a larger one, and notes the position in [`RingStarts`]; the consumer finishes
//! the smaller rings first. An empty ring restarts at its first byte, which keeps it in the cache.
//!
//! The cursors belong to the caller. The producer publishes its [`Head`] with a release, which the
//! consumer acquires; the consumer publishes its tail likewise. Whatever the memory and the
//! cursors hold, no access leaves the space.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use super::atomic::{AtomicU32, Ordering::Relaxed};
use super::copy::copy_bytes;
use super::prefetch;

const SMALLEST: usize = 4096;
const ORDERS: usize = 16;
const SKIP: u32 = u32::MAX;
/// A consumer fetches this far ahead. It learns where a record is only from the one before, and the
/// processor's own prefetching stops at each page.
const READ_AHEAD: usize = 1024;

/// The position at which the producer entered each ring.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct RingStarts([AtomicU32; ORDERS]);

/// The producer's cursor: a position, the ring in use, and 24 bits for its owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    const TRIMMING: u64 = 1 << 40;
    const TRIM_COUNT: u64 = 1 << 41;
    pub(crate) const PINNED: u64 = 1 << 63;

    /// The end of the last record.
    #[inline]
    pub fn position(self) -> u32 {
        self.0 as u32
    }

    /// The ring in use.
    #[inline]
    pub fn order(self) -> u8 {
        (self.0 >> 32) as u8
    }

    /// Bytes between `tail` and here.
    #[inline]
    pub fn queued(self, tail: u32) -> u32 {
        self.position().wrapping_sub(tail)
    }

    #[inline]
    fn moved(self, order: u8, position: u32) -> Self {
        Self(self.0 & !0xff_ffff_ffff | u64::from(order) << 32 | u64::from(position))
    }

    /// Marks an empty queue whose pages the consumer is freeing. The producer must wait.
    pub fn trimming(self) -> Self {
        Self(self.0 | Self::TRIMMING)
    }

    /// Whether it has the mark of [`Head::trimming`].
    #[inline]
    pub fn is_trimming(self) -> bool {
        self.0 & Self::TRIMMING != 0
    }

    /// Whether the producer is writing a record that it could not write again. The consumer must
    /// then leave the pages alone.
    #[inline]
    pub fn is_pinned(self) -> bool {
        self.0 & Self::PINNED != 0
    }
}

/// The cursors or the memory cannot have come from a working producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Corrupt(pub &'static str);

/// A view of a queue's memory.
#[derive(Clone, Copy, Debug)]
pub struct Ring<'a> {
    base: NonNull<u8>,
    starts: &'a RingStarts,
    max_order: u8,
    /// How many of the rings a producer may write: all, or none in a read-only mapping.
    writable_orders: u8,
}

/// A record's body. The other side may be hostile and change it at any time.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    body: NonNull<u8>,
    len: usize,
    /// The tail that consumes it.
    pub next: u32,
    memory: std::marker::PhantomData<&'a [u8]>,
}

/// Room for one record, which exists once the head from [`Space::finish`] is published.
#[derive(Debug)]
pub struct Space<'a> {
    record: NonNull<u8>,
    capacity: usize,
    start: Head,
    memory: std::marker::PhantomData<&'a mut [u8]>,
}

#[inline]
const fn footprint(body: usize) -> usize {
    (4 + body + 7) & !7
}

impl<'a> Ring<'a> {
    /// Where a ring lies in the space.
    #[inline]
    pub const fn span(order: u8) -> Range<usize> {
        let size = SMALLEST << order;
        size - SMALLEST..2 * size - SMALLEST
    }

    /// # Safety
    /// `base` is 8-aligned, and valid for `'a` up to the end of the span of `max_order`, which is
    /// below 16. There is one producer at a time.
    #[inline]
    pub unsafe fn new(base: NonNull<u8>, starts: &'a RingStarts, max_order: u8) -> Self {
        Self { base, starts, max_order, writable_orders: max_order + 1 }
    }

    /// Unless `writable`, the ring never stores to its memory, and so has no room for a producer.
    #[inline]
    pub(crate) fn writable_if(self, writable: bool) -> Self {
        Self { writable_orders: if writable { self.writable_orders } else { 0 }, ..self }
    }

    #[inline]
    fn start(&self, order: u8) -> &AtomicU32 {
        &self.starts.0[usize::from(order) % ORDERS]
    }

    /// The address of a position, and the bytes from there to its ring's end.
    #[inline]
    fn locate(&self, order: u8, start: u32, position: u32) -> (NonNull<u8>, usize) {
        let size = SMALLEST << order;
        let offset = position.wrapping_sub(start) as usize & (size - 8);
        // SAFETY: callers check `order`, and the mask keeps the offset inside that ring.
        (unsafe { self.base.add(Self::span(order).start + offset) }, size - offset)
    }

    /// Finds room for a body of `len` bytes. Before it moves to a larger ring it calls `grow` with
    /// that ring's span, which must provide the pages or refuse.
    #[inline(always)]
    pub fn reserve(
        &self,
        head: Head,
        tail: u32,
        len: usize,
        grow: impl FnOnce(Range<usize>) -> bool,
    ) -> Option<Space<'a>> {
        let (order, position, need) = (head.order(), head.position(), footprint(len));
        if order >= self.writable_orders {
            return None;
        }
        // The usual case: it fits before the ring's end, and the ring's start can stay.
        let (size, queued) = (SMALLEST << order, head.queued(tail) as usize);
        let start = self.start(order).load(Relaxed);
        let (at, to_end) = self.locate(order, start, position);
        let lap = if queued == 0 { SMALLEST } else { 2 * size };
        if need <= to_end && queued + need <= size && (head.queued(start) as usize) < lap {
            return Some(Space::new(at, len, head));
        }
        let (at, head) = self.make_room(head, tail, len, grow)?;
        Some(Space::new(at, len, head))
    }

    /// Restarts, wraps or grows the ring as needed. Returns the record's address and position.
    #[inline(never)]
    fn make_room(
        self,
        head: Head,
        tail: u32,
        len: usize,
        grow: impl FnOnce(Range<usize>) -> bool,
    ) -> Option<(NonNull<u8>, Head)> {
        let (order, position, need) = (head.order(), head.position(), footprint(len));
        let size = SMALLEST << order;
        let queued = head.queued(tail);
        let mut start = self.start(order).load(Relaxed);
        let written = position.wrapping_sub(start);
        // Following the tail by whole laps keeps `written` from wrapping.
        let behind = written.saturating_sub(queued);
        let advance = if queued == 0 { behind } else { behind & !(size as u32 - 1) };
        if advance as usize >= SMALLEST || (queued == 0 && advance as usize + need > size) {
            start = start.wrapping_add(advance);
            self.start(order).store(start, Relaxed);
        }
        let used = queued.min(written) as usize;
        let (at, to_end) = self.locate(order, start, position);
        if need <= to_end && used + need <= size {
            return Some((at, head));
        }
        if need > to_end && used + to_end + need <= size {
            // SAFETY: `at` is 8-aligned with at least 8 bytes to the end, and the consumer is past it.
            unsafe { at.cast::<u32>().write_volatile(SKIP) };
            let lap = position.wrapping_add(to_end as u32);
            return Some((self.locate(order, start, lap).0, head.moved(order, lap)));
        }
        let order = self.enter_larger(head, len, grow)?;
        Some((self.locate(order, position, position).0, head.moved(order, position)))
    }

    #[cold]
    fn enter_larger(
        &self,
        head: Head,
        len: usize,
        grow: impl FnOnce(Range<usize>) -> bool,
    ) -> Option<u8> {
        let order =
            (head.order() + 1..=self.max_order).find(|o| SMALLEST << o >= footprint(len))?;
        if !grow(Self::span(order)) {
            return None;
        }
        let position = head.position();
        (head.order() + 1..=order).for_each(|entered| self.start(entered).store(position, Relaxed));
        Some(order)
    }

    /// The head that puts an empty queue back in its smallest ring. It differs from every recent
    /// head, so a producer that raced with the trim fails to publish.
    pub fn trimmed(&self, head: Head) -> Head {
        if self.writable_orders > 0 {
            self.start(0).store(head.position(), Relaxed);
        }
        let counted = head.0.wrapping_add(Head::TRIM_COUNT);
        Head(counted & !(Head::TRIMMING | Head::PINNED)).moved(0, head.position())
    }

    /// Starts to fetch the first 128 bytes of the record at a position, if that is in the head's ring.
    #[inline(always)]
    pub fn prefetch(&self, head: Head, position: u32) {
        let order = head.order().min(self.max_order);
        let at = self.locate(order, self.start(order).load(Relaxed), position).0.as_ptr();
        prefetch::for_reading(at);
        prefetch::for_reading(at.wrapping_add(64));
    }

    /// The records from `tail` on that lie side by side in the head's ring. It ends at anything
    /// else, which [`Ring::peek`] can tell apart.
    #[inline(always)]
    pub fn adjacent(
        &self,
        head: Head,
        mut tail: u32,
    ) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let order = head.order().min(self.max_order);
        let start = self.start(order).load(Relaxed);
        let (mut at, to_end) = self.locate(order, start, tail);
        let queued = Some(head.queued(tail)).filter(|&queued| queued <= head.queued(start));
        let mut left = to_end.min(queued.unwrap_or(0) as usize) & !7;
        std::iter::from_fn(move || {
            // SAFETY: `at` is 8-aligned, with `left` bytes of the ring from there. It is read once.
            let len = (left > 0).then(|| unsafe { at.cast::<u32>().read_volatile() } as usize)?;
            // Never beyond the head, where the producer is writing.
            prefetch::for_reading(at.as_ptr().wrapping_add(READ_AHEAD.min(left - 1)));
            let size = (len <= left - 4).then(|| footprint(len))?;
            // SAFETY: the record lies within those bytes.
            let (body, after) = unsafe { (at.add(4), at.add(size)) };
            (at, left, tail) = (after, left - size, tail.wrapping_add(size as u32));
            Some(Record { body, len, next: tail, memory: std::marker::PhantomData })
        })
    }

    /// The record at `tail`, unless the queue is empty.
    #[inline(always)]
    pub fn peek(&self, head: Head, tail: u32) -> Result<Option<Record<'a>>, Corrupt> {
        if head.queued(tail) == 0 {
            return Ok(None);
        }
        if head.order() > self.max_order
            || head.queued(tail) as usize > (2 * SMALLEST) << head.order()
        {
            return Err(Corrupt("the head is out of range"));
        }
        match self.adjacent(head, tail).next() {
            Some(record) => Ok(Some(record)),
            None => self.search(head, tail).map(Some),
        }
    }

    /// The record at `tail`, which may be behind a skip or in a smaller ring. The head's order has
    /// been checked.
    #[inline(never)]
    fn search(self, head: Head, mut tail: u32) -> Result<Record<'a>, Corrupt> {
        // A skip is always followed by a record.
        for _ in 0..2 {
            let queued = head.queued(tail);
            let (order, start) = (0..=head.order())
                .rev()
                .map(|order| (order, self.start(order).load(Relaxed)))
                .find(|&(_, start)| queued <= head.queued(start))
                .ok_or(Corrupt("no ring holds the tail"))?;
            let (at, to_end) = self.locate(order, start, tail);
            // SAFETY: `at` is 8-aligned with at least 8 bytes to the end. It is read once.
            let len = unsafe { at.cast::<u32>().read_volatile() };
            if len == SKIP && to_end < queued as usize {
                tail = tail.wrapping_add(to_end as u32);
                continue;
            }
            let len = len as usize;
            if len > to_end - 4 || footprint(len) > queued as usize {
                return Err(Corrupt("a record's length is out of range"));
            }
            let next = tail.wrapping_add(footprint(len) as u32);
            // SAFETY: the length word is inside the ring.
            let body = unsafe { at.add(4) };
            return Ok(Record { body, len, next, memory: std::marker::PhantomData });
        }
        Err(Corrupt("two skips follow each other"))
    }
}

impl<'a> Space<'a> {
    #[inline]
    fn new(record: NonNull<u8>, capacity: usize, start: Head) -> Self {
        Self { record, capacity, start, memory: std::marker::PhantomData }
    }

    /// The body, which starts 4 bytes past a multiple of 8.
    #[inline]
    pub fn body(&mut self) -> &mut [u8] {
        // SAFETY: `reserve` found this much room, which the consumer does not touch yet.
        unsafe { slice::from_raw_parts_mut(self.record.as_ptr().add(4), self.capacity) }
    }

    /// Starts to fetch the 128 bytes at an offset from the record, for a later write.
    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        let at = self.record.as_ptr().wrapping_add(offset);
        prefetch::for_writing(at);
        prefetch::for_writing(at.wrapping_add(64));
    }

    /// Ends the record after `len` bytes of body, and gives the head that publishes it.
    #[inline(always)]
    pub fn finish(self, len: usize) -> Head {
        assert!(len <= self.capacity);
        // SAFETY: the record is 8-aligned and has room for its length word.
        unsafe { self.record.cast::<u32>().write_volatile(len as u32) };
        let end = self.start.position().wrapping_add(footprint(len) as u32);
        self.start.moved(self.start.order(), end)
    }
}

impl<'a> Record<'a> {
    /// Bytes in the body.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Copies the part of the body that starts at `offset` and fills `into`.
    #[inline(always)]
    pub fn copy_to(&self, offset: usize, into: &mut [u8]) {
        assert!(offset + into.len() <= self.len);
        // SAFETY: the range is inside the body. A hostile writer can only garble the copy.
        unsafe { copy_bytes(self.body.as_ptr().add(offset), into.as_mut_ptr(), into.len()) }
    }

    /// The body in place.
    ///
    /// # Safety
    /// The producer is trusted, and the record is not consumed while the slice lives.
    #[inline]
    pub unsafe fn bytes(&self) -> &'a [u8] {
        // SAFETY: `peek` checked the range, and the caller rules out writes.
        unsafe { slice::from_raw_parts(self.body.as_ptr(), self.len) }
    }

    /// The body in place, for changing.
    ///
    /// # Safety
    /// The mapping is writable, and nothing else refers to the body while the slice lives.
    #[inline]
    pub unsafe fn bytes_mut(&self) -> &'a mut [u8] {
        // SAFETY: `peek` checked the range, and the caller rules out other access.
        unsafe { slice::from_raw_parts_mut(self.body.as_ptr(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const MAX_ORDER: u8 = 4;

    fn with_ring(test: impl FnOnce(Ring<'_>, NonNull<u64>)) {
        let mut memory = vec![0u64; Ring::span(MAX_ORDER).end / 8];
        let (base, starts) = (NonNull::new(memory.as_mut_ptr()).unwrap(), RingStarts::default());
        // SAFETY: the vector covers the span and outlives the ring.
        test(unsafe { Ring::new(base.cast(), &starts, MAX_ORDER) }, base);
    }

    #[test]
    fn behaves_like_a_queue_through_growth_trims_and_wrapping() {
        let mut side_by_side = 0;
        for seed in 0..200 {
            with_ring(|ring, _| {
                let mut rng = fastrand::Rng::with_seed(seed);
                let mut tail = u32::MAX - 7 - 8 * rng.u32(..20_000);
                let mut head = ring.trimmed(Head(tail.into()));
                let mut model = VecDeque::new();
                let (largest, eagerness) = (1 << rng.usize(1..15), rng.u8(100..160));
                for _ in 0..2_000 {
                    if rng.u8(..) < eagerness {
                        let body = vec![rng.u8(..); rng.usize(..largest)];
                        let spare = rng.usize(..20);
                        let Some(mut space) =
                            ring.reserve(head, tail, body.len() + spare, |_| true)
                        else {
                            assert!(head.queued(tail) > 1 << 14, "seed {seed}: refused too soon");
                            continue;
                        };
                        space.body()[..body.len()].copy_from_slice(&body);
                        head = space.finish(body.len());
                        model.push_back(body);
                    } else if let Some(record) = ring.peek(head, tail).unwrap() {
                        let mut at = tail;
                        for adjacent in ring.adjacent(head, tail).take(3) {
                            let due = ring.peek(head, at).unwrap().unwrap();
                            assert_eq!((adjacent.body, adjacent.len), (due.body, due.len));
                            assert_eq!(adjacent.next, due.next);
                            at = due.next;
                        }
                        side_by_side += usize::from(at != tail);
                        let mut body = vec![0; record.size()];
                        record.copy_to(0, &mut body);
                        assert_eq!(Some(body), model.pop_front(), "seed {seed}");
                        tail = record.next;
                    } else {
                        assert!(model.is_empty(), "seed {seed}");
                        head = if rng.bool() { ring.trimmed(head) } else { head };
                    }
                }
            });
        }
        assert!(side_by_side > 100_000, "{side_by_side}");
    }

    #[test]
    fn a_queue_that_never_empties_outlasts_the_positions() {
        with_ring(|ring, _| {
            let (mut head, mut tail) = (Head::default(), 0);
            for n in 0..300_000usize {
                let len = 15_000 + n % 100;
                head = ring.reserve(head, tail, len, |_| true).unwrap().finish(len);
                if n > 0 {
                    let record = ring.peek(head, tail).unwrap().unwrap();
                    assert_eq!(record.size(), 15_000 + (n - 1) % 100);
                    tail = record.next;
                }
            }
        });
    }

    #[test]
    fn scribbled_memory_yields_records_inside_the_space_or_an_error() {
        with_ring(|ring, base| {
            let mut rng = fastrand::Rng::with_seed(1);
            let (words, mut found) = (Ring::span(MAX_ORDER).end / 8, 0);
            for _ in 0..200_000 {
                let word = if rng.bool() { u64::MAX } else { rng.u64(..) >> rng.u32(..64) };
                // SAFETY: inside the vector.
                unsafe { base.add(rng.usize(..words)).write(word) };
                ring.start(rng.u8(..8)).store(rng.u32(..1 << 16), Relaxed);
                let head = Head(rng.u64(..1 << 17) | rng.u64(..8) << 32);
                let tail = rng.u32(..1 << 17);
                let peeked = ring.peek(head, tail).ok().flatten();
                for record in ring.adjacent(head, tail).take(3).chain(peeked) {
                    let offset = record.body.addr().get() - base.addr().get();
                    assert!(offset + record.size() <= words * 8);
                }
                found += usize::from(peeked.is_some());
            }
            assert!(found > 100);
        });
    }
}
