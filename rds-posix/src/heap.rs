//! The library's allocator. `malloc` would deadlock in a signal handler that interrupted it, and
//! POSIX lets a handler call `socket`, `bind` and `close`.
//!
//! Small blocks come from an arena and return to a lock-free list for their size. The rest are
//! mappings. The arena is mapped at the first allocation, so that a program with no RDS socket pays
//! nothing for it under `ulimit -d` or `mlockall`.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use rustix::mm;

const ARENA_LEN: usize = 4 << 20;
const SMALLEST: usize = 32;
const LARGEST: usize = 8 << 10;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
/// What every block is aligned to, if it is that large.
const ALIGNMENT: usize = 4096;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
static HEAP: AtomicPtr<Heap> = AtomicPtr::new(ptr::null_mut());

struct Allocator;

/// A block's number is its offset in units of [`SMALLEST`], plus one so that zero ends a list.
#[repr(C, align(4096))]
struct Heap {
    arena: UnsafeCell<[u8; ARENA_LEN]>,
    /// For each free block, the next in its list.
    links: [AtomicU32; ARENA_LEN / SMALLEST],
    /// The first block of each list, with a count of changes in the high half against the ABA
    /// problem.
    free: [AtomicU64; CLASSES],
    used: AtomicUsize,
}

// SAFETY: each block of the arena has one owner at a time, handed over through the atomics.
unsafe impl Sync for Heap {}

fn block_size(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(SMALLEST).next_power_of_two()
}

fn with_first(list: u64, block: u32) -> u64 {
    (list >> 32).wrapping_add(1) << 32 | u64::from(block)
}

/// Maps the arena, unless that has been done. `false` if there is no memory for it.
pub fn prepare() -> bool {
    Heap::get().is_some()
}

impl Heap {
    fn get() -> Option<&'static Self> {
        if HEAP.load(Acquire).is_null() {
            let new = map(size_of::<Self>()).cast::<Self>();
            if HEAP.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire).is_err()
                && !new.is_null()
            {
                // SAFETY: it was mapped above, and another thread's is in use instead.
                let _ = unsafe { mm::munmap(new.cast(), size_of::<Self>()) };
            }
        }
        Self::existing()
    }

    fn existing() -> Option<&'static Self> {
        // SAFETY: null, or pages that are never unmapped and whose zeros are an empty heap.
        unsafe { HEAP.load(Acquire).as_ref() }
    }

    /// Where a block is in the arena, if it is from there.
    fn offset_of(&self, block: *mut u8) -> Option<usize> {
        Some(block.addr().wrapping_sub(self.arena.get().addr()))
            .filter(|&offset| offset < ARENA_LEN)
    }

    fn list(&self, size: usize) -> &AtomicU64 {
        &self.free[(size / SMALLEST).ilog2() as usize]
    }

    fn reuse(&self, size: usize) -> Option<usize> {
        let index = |list: u64| (list as u32 as usize).checked_sub(1);
        let pop = |list| Some(with_first(list, self.links[index(list)?].load(Relaxed)));
        Some(index(self.list(size).fetch_update(AcqRel, Acquire, pop).ok()?)? * SMALLEST)
    }

    fn carve(&self, size: usize) -> Option<usize> {
        let start = |used: usize| used.next_multiple_of(size.min(ALIGNMENT));
        let grow = |used| Some(start(used) + size).filter(|&end| end <= ARENA_LEN);
        self.used.fetch_update(Relaxed, Relaxed, grow).ok().map(start)
    }
}

// SAFETY: blocks are disjoint, and at least as large and as aligned as asked.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.align() > ALIGNMENT {
            return ptr::null_mut();
        }
        let size = block_size(layout);
        if size <= LARGEST
            && let Some(heap) = Heap::get()
            && let Some(offset) = heap.reuse(size).or_else(|| heap.carve(size))
        {
            return heap.arena.get().cast::<u8>().wrapping_add(offset);
        }
        map(layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let found = Heap::existing().and_then(|heap| Some((heap, heap.offset_of(block)?)));
        let Some((heap, offset)) = found else {
            // SAFETY: `alloc` mapped it with this length.
            let _ = unsafe { mm::munmap(block.cast(), layout.size()) };
            return;
        };
        let _ = heap.list(block_size(layout)).fetch_update(AcqRel, Acquire, |list| {
            heap.links[offset / SMALLEST].store(list as u32, Relaxed);
            Some(with_first(list, (offset / SMALLEST + 1) as u32))
        });
    }
}

/// Zeroed pages, or null.
pub fn map(len: usize) -> *mut u8 {
    rds_client::ipc::shm::map_anonymous(len).map_or(ptr::null_mut(), |pages| pages.cast())
}

#[cfg(test)]
mod tests {
    /// The test program allocates from this heap too.
    #[test]
    fn blocks_never_overlap_between_threads_or_past_the_arena() {
        let churn = |seed: u8| {
            let mut random = fastrand::Rng::with_seed(seed.into());
            let mut blocks = vec![Vec::new(); 2000];
            for _ in 0..30_000 {
                let index = random.usize(..blocks.len());
                let mark = seed.wrapping_add(index as u8);
                assert!(blocks[index].iter().all(|&byte| byte == mark));
                let most = 1 << random.u32(..15);
                blocks[index] = vec![mark; random.usize(..=most)];
            }
        };
        std::thread::scope(|scope| (1..=4).for_each(|seed| drop(scope.spawn(move || churn(seed)))));
        let used = super::Heap::get().unwrap().used.load(super::Relaxed);
        assert!(used > super::ARENA_LEN - super::LARGEST, "the arena never ran out");
    }
}
