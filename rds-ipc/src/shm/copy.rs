//! Copying a message into or out of a ring.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

/// As [`ptr::copy_nonoverlapping`]. A short copy is two moves that overlap, since a call would cost
/// its loop more in saved registers than the copy itself.
///
/// # Safety
/// That of `copy_nonoverlapping`.
#[inline(always)]
pub(super) unsafe fn copy_bytes(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each move lies within the `len` bytes.
    let ends = |width: usize| unsafe {
        ptr::copy_nonoverlapping(from, to, width);
        ptr::copy_nonoverlapping(from.add(len - width), to.add(len - width), width);
    };
    match len {
        33..=64 => ends(32),
        65..=128 => ends(64),
        16..=32 => ends(16),
        // SAFETY: the caller's.
        _ => unsafe { ptr::copy_nonoverlapping(from, to, len) },
    }
}

/// The same for slices.
///
/// # Panics
/// If their lengths differ.
#[inline(always)]
pub fn copy_slice(from: &[u8], to: &mut [u8]) {
    assert!(from.len() == to.len());
    // SAFETY: both have that length, and `to` is borrowed mutably.
    unsafe { copy_bytes(from.as_ptr(), to.as_mut_ptr(), to.len()) }
}

/// Copies as much as fits.
#[inline(always)]
pub(crate) fn copy_to_uninit(from: &[u8], to: &mut [MaybeUninit<u8>]) {
    // SAFETY: both are at least that long, and `to` is borrowed mutably.
    unsafe { copy_bytes(from.as_ptr(), to.as_mut_ptr().cast(), from.len().min(to.len())) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_whole_and_no_further() {
        let from: Vec<u8> = (1..=200).collect();
        for len in 0..from.len() {
            let mut to = [0; 202];
            super::copy_slice(&from[..len], &mut to[1..=len]);
            assert_eq!(to[1..=len], from[..len]);
            assert_eq!((to[0], to[len + 1]), (0, 0));
        }
    }
}
