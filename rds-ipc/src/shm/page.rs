//! What every shared file starts with: a magic number, a layout version and a typed page.

#![allow(unsafe_code)]

use super::atomic::{AtomicU64, Ordering};
use super::{Ring, RingStarts};

/// The version of every file in the state folder.
pub const LAYOUT: u32 = 1;

/// The typed start of a mapped file.
///
/// # Safety
/// The type is `repr(C)`, starts with a [`Preamble`], is valid for any bytes, has only fields with
/// interior mutability, and is no larger than `MAPPED`.
pub unsafe trait Page: Sync {
    /// Tells this kind of file from the others.
    const MAGIC: [u8; 8];
    /// Bytes of address space. The file is usually far shorter.
    const MAPPED: usize;
}

/// A [`Page`] that a [`Ring`] follows in the file.
pub trait QueuePage: Page {
    /// Where the ring's space begins.
    const RING_OFFSET: usize;
    /// The largest ring holds `4096 << MAX_ORDER` bytes.
    const MAX_ORDER: u8;
    /// What [`Page::MAPPED`] must be.
    const FILE_LEN: usize = Self::RING_OFFSET + Ring::span(Self::MAX_ORDER).end;
    /// The end of the smallest ring. An idle queue has no pages beyond it.
    const IDLE_LEN: usize = Self::RING_OFFSET + Ring::span(0).end;

    /// The ring's table.
    fn starts(&self) -> &RingStarts;
}

/// The first bytes of every file.
#[derive(Debug)]
#[repr(C)]
pub struct Preamble {
    magic: AtomicU64,
    layout: AtomicU64,
}

impl Preamble {
    /// Marks a file as whole. Until then it counts as never made.
    pub fn seal<P: Page>(&self) {
        self.layout.store(LAYOUT.into(), Ordering::Relaxed);
        self.magic.store(u64::from_le_bytes(P::MAGIC), Ordering::Release);
    }

    /// Whether it still has the magic number of a `P`.
    #[inline]
    pub fn is_sealed<P: Page>(&self) -> bool {
        self.magic.load(Ordering::Acquire) == u64::from_le_bytes(P::MAGIC)
    }

    /// Says what is wrong, unless it is a `P` of this layout.
    pub fn check<P: Page>(&self) -> Result<(), String> {
        if !self.is_sealed::<P>() {
            return Err("its magic number is wrong".into());
        }
        match self.layout.load(Ordering::Relaxed) {
            layout if layout == u64::from(LAYOUT) => Ok(()),
            layout => {
                Err(format!("it has layout version {layout}, and this release knows {LAYOUT}"))
            }
        }
    }
}
