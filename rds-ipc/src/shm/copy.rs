//! Copying a message into or out of a ring.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

/// glibc moves whole cache lines, without reading the destination first, only in copies that fit the
/// second-level cache. Where the queues are out of the cache, that is twice as fast.
const PIECE: usize = 128 << 10;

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
        ..=PIECE => unsafe { ptr::copy_nonoverlapping(from, to, len) },
        // SAFETY: the caller's.
        _ => unsafe { copy_long(from, to, len) },
    }
}

/// # Safety
/// That of [`copy_bytes`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    // On Zen 3 those moves are very slow if the destination is just further into its page.
    let is_aliased = (1..32).contains(&(to.addr().wrapping_sub(from.addr()) % 4096));
    let piece = if is_aliased { len } else { PIECE };
    for at in (0..len).step_by(piece) {
        // SAFETY: each piece lies within the `len` bytes.
        unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), piece.min(len - at)) };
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
    use super::*;

    #[test]
    fn every_length_is_copied_whole_and_no_further() {
        let from: Vec<u8> = (0..3 * PIECE).map(|at| (at % 251 + 1) as u8).collect();
        for len in (0..200).chain([PIECE, PIECE + 1, 2 * PIECE, 3 * PIECE - 1]) {
            let mut to = vec![0; len + 101];
            copy_slice(&from[..len], &mut to[100..][..len]);
            assert!(to[100..][..len] == from[..len], "{len}");
            assert_eq!((to[99], to[len + 100]), (0, 0));
        }
    }
}
