//! A producer and a consumer on one ring.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use rds_loom::ring::{Head, Ring, RingStarts};

use crate::race;

const MAX_ORDER: u8 = 2;
/// Records fill whole blocks, four to the smallest ring.
const BLOCK: usize = 1024;

struct Queue {
    memory: Box<[Cell<u64>]>,
    /// Loom cannot see plain memory, so each access to a block is declared here too.
    blocks: Vec<UnsafeCell<()>>,
    starts: RingStarts,
    head: AtomicU64,
    tail: AtomicU64,
    /// Each belongs to one side.
    pushed: Cell<u8>,
    popped: Cell<u8>,
}

impl Queue {
    fn new() -> Self {
        let (len, starts) = (Ring::span(MAX_ORDER).end, RingStarts::default());
        Self {
            memory: vec![Cell::new(0); len / 8].into(),
            blocks: (0..len / BLOCK).map(|_| UnsafeCell::new(())).collect(),
            starts,
            head: AtomicU64::new(0),
            tail: AtomicU64::new(0),
            pushed: Cell::new(0),
            popped: Cell::new(0),
        }
    }

    fn ring(&self) -> Ring<'_> {
        // SAFETY: the cells cover the span, and each model has one producer.
        unsafe { Ring::new(NonNull::from(&*self.memory).cast(), &self.starts, MAX_ORDER) }
    }

    fn blocks_of(&self, body: &[u8]) -> &[UnsafeCell<()>] {
        let first = (body.as_ptr().addr() - self.memory.as_ptr().addr()) / BLOCK;
        &self.blocks[first..][..body.len().div_ceil(BLOCK)]
    }

    /// Writes the next record, and returns the head that would publish it.
    fn write(&self, head: Head, blocks: usize) -> Head {
        let (tail, len) = (self.tail.load(Acquire) as u32, blocks * BLOCK - 4);
        let mut space = self.ring().reserve(head, tail, len, |_| true).expect("there is room");
        self.blocks_of(space.body()).iter().for_each(|block| block.with_mut(|_| ()));
        space.body().fill(self.pushed.get() + 1);
        space.finish(len)
    }

    /// As the daemon fills a receive ring.
    fn push(&self, blocks: usize) {
        self.head.store(self.write(Head(self.head.load(Relaxed)), blocks).0, Release);
        self.pushed.set(self.pushed.get() + 1);
    }

    fn pop(&self) -> bool {
        let (head, tail) = (Head(self.head.load(Acquire)), self.tail.load(Relaxed) as u32);
        let Some(record) = self.ring().peek(head, tail).unwrap() else { return false };
        // SAFETY: the tail has not passed it. Loom checks that the producer keeps away.
        let body = unsafe { record.bytes() };
        self.blocks_of(body).iter().for_each(|block| block.with(|_| ()));
        self.popped.set(self.popped.get() + 1);
        assert_eq!([body[0], body[body.len() - 1]], [self.popped.get(); 2]);
        self.tail.store(record.next.into(), Release);
        true
    }

    fn pop_thrice(&self) {
        (0..3).for_each(|_| _ = self.pop());
    }

    fn pop_the_rest(&self) {
        while self.pop() {}
        assert_eq!(self.popped, self.pushed);
    }
}

/// According to how far the consumer has got, these wrap, start the ring again, or outgrow it.
#[test]
fn records_arrive_whole_and_in_order_as_the_ring_wraps_and_grows() {
    loom::model(|| {
        let queue = Queue::new();
        queue.push(2);
        let produce = |queue: &Queue| [1, 2, 2].into_iter().for_each(|blocks| queue.push(blocks));
        race(queue, &[Queue::pop_thrice, produce]).pop_the_rest();
    });
}

#[test]
fn a_producer_can_shrink_an_empty_ring_under_its_consumer() {
    loom::model(|| {
        let queue = Queue::new();
        queue.push(6);
        let produce = |queue: &Queue| {
            let head = Head(queue.head.load(Relaxed));
            if head.queued(queue.tail.load(Acquire) as u32) == 0 {
                queue.blocks[4..].iter().for_each(|block| block.with_mut(|_| ()));
                queue.head.store(queue.ring().trimmed(head).0, SeqCst);
            }
            [1, 5].into_iter().for_each(|blocks| queue.push(blocks));
        };
        race(queue, &[Queue::pop_thrice, produce]).pop_the_rest();
    });
}

/// The daemon frees a send ring's pages while the client may be writing to them.
#[test]
fn a_record_that_races_with_a_trim_is_written_again() {
    loom::model(|| {
        let queue = Queue::new();
        queue.push(6);
        queue.pop();
        let client = |queue: &Queue| {
            loop {
                let head = Head(queue.head.load(Acquire));
                if head.is_trimming() {
                    loom::thread::yield_now();
                    continue;
                }
                let next = queue.write(head, 1);
                if queue.head.compare_exchange(head.0, next.0, SeqCst, Relaxed).is_ok() {
                    return queue.pushed.set(2);
                }
            }
        };
        let daemon = |queue: &Queue| {
            let head = Head(queue.head.load(Acquire));
            let claim = || queue.head.compare_exchange(head.0, head.trimming().0, SeqCst, Relaxed);
            if head.queued(queue.tail.load(Relaxed) as u32) == 0 && claim().is_ok() {
                queue.memory[Ring::span(0).end / 8..].iter().for_each(|word| word.set(0));
                queue.head.store(queue.ring().trimmed(head).0, SeqCst);
            }
            queue.pop();
        };
        race(queue, &[daemon, client]).pop_the_rest();
    });
}
