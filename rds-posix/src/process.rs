//! Whether this process owns the library's memory, or runs in its parent's.
//!
//! A `vfork` child runs in its parent's memory with descriptors of its own, so what it closes and
//! duplicates must not change the registry. A `fork` child has a copy, and must.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use rustix::mm::{self, Advice};

use crate::heap;

/// The owner's process id, on a page that every kind of `fork` clears and `vfork` shares.
static OWNER: AtomicPtr<AtomicI32> = AtomicPtr::new(ptr::null_mut());

fn id() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

fn owner() -> Option<&'static AtomicI32> {
    if OWNER.load(Acquire).is_null() {
        let page = heap::map(size_of::<AtomicI32>());
        // SAFETY: advice about a new page. Before Linux 4.14 it fails, and only the
        // `pthread_atfork` handler records a new owner.
        let _ =
            unsafe { mm::madvise(page.cast(), size_of::<AtomicI32>(), Advice::LinuxWipeOnFork) };
        let _ = OWNER.compare_exchange(ptr::null_mut(), page.cast(), AcqRel, Acquire);
    }
    // SAFETY: null, or a zeroed page that is never unmapped.
    unsafe { OWNER.load(Acquire).as_ref() }
}

/// Makes this process the owner.
pub fn take_over() {
    if let Some(owner) = owner() {
        owner.store(id(), Relaxed);
    }
}

/// Whether the process is in secure-execution mode, as a set-user-ID one is. Whoever shares a
/// socket's memory can crash or subvert its users, so neither the environment nor an inherited
/// descriptor may then choose that memory.
pub fn is_secure_execution() -> bool {
    // SAFETY: it only reads what the kernel passed to the process.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// False in a `vfork` child.
pub fn owns_memory() -> bool {
    let id = id();
    // Zero after `_Fork` or a bare `clone`, which run no `pthread_atfork` handler.
    let other = owner().and_then(|owner| owner.compare_exchange(0, id, Relaxed, Relaxed).err());
    other.is_none_or(|other| other == id)
}
