//! Starting to fetch a cache line ahead of its use. Any address will do, as these never fault.

#![allow(unsafe_code)]

/// For a later load.
#[inline(always)]
pub fn for_reading<T>(_at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_at.cast());
    }
}

/// For a later store.
#[inline(always)]
pub fn for_writing<T>(_at: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction never faults, and does nothing where it is not implemented.
    unsafe {
        std::arch::asm!("prefetchw [{0}]", in(reg) _at, options(nostack, readonly, preserves_flags));
    }
}
