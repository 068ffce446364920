//! The bytes in which two copies of a region differ.
//!
//! A kernel works on a bounce region, and the application on its own memory. Each side compares its
//! copy with a **shadow** of how it last saw it, and passes on only the bytes that have changed, so
//! that neither undoes what the other has written.
//!
//! ```text
//! patch:  first group: u32 | groups: u32 | a u64 for each group: which of its 64 bytes changed | those bytes
//! ```

use std::ops::Range;

use zerocopy::native_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

const GROUP: usize = u64::BITS as usize;

/// The patch that makes `shadow` into `now`, which is as long. `None` if they are the same.
pub fn between(shadow: &[u8], now: &[u8]) -> Option<Vec<u8>> {
    if shadow == now {
        return None;
    }
    let groups = || shadow.chunks(GROUP).zip(now.chunks(GROUP));
    let first = groups().position(|(old, new)| old != new)?;
    let count = (groups().rposition(|(old, new)| old != new)? + 1).checked_sub(first)?;
    let (mut patch, mut changed) = ([first as u32, count as u32].as_bytes().to_vec(), Vec::new());
    for (old, new) in groups().skip(first).take(count) {
        let mut mask = 0u64;
        for (bit, (&old, &new)) in old.iter().zip(new).enumerate() {
            if old != new {
                mask |= 1 << bit;
                changed.push(new);
            }
        }
        patch.extend(mask.as_bytes());
    }
    patch.extend(changed);
    Some(patch)
}

/// A patch that is known to fit its region.
#[derive(Clone, Copy, Debug)]
pub struct Patch<'a> {
    first: usize,
    masks: &'a [U64],
    /// The new bytes of each of the [runs](Patch::runs), one after another.
    pub bytes: &'a [u8],
}

impl<'a> Patch<'a> {
    /// `None` unless it is a patch for a region of `len` bytes.
    pub fn parse(patch: &'a [u8], len: usize) -> Option<Self> {
        let ([first, count], rest) = <[U32; 2]>::read_from_prefix(patch).ok()?;
        let (masks, bytes) =
            <[U64]>::ref_from_prefix_with_elems(rest, count.get() as usize).ok()?;
        let patch = Self { first: first.get() as usize, masks, bytes };
        let (total, end) = patch.runs().fold((0, 0), |(sum, _), run| (sum + run.len(), run.end));
        (total == bytes.len() && end <= len).then_some(patch)
    }

    /// The ranges that it changes, in order.
    pub fn runs(self) -> impl Iterator<Item = Range<usize>> + 'a {
        self.masks.iter().zip(self.first..).flat_map(|(mask, group)| {
            let mut mask = mask.get();
            std::iter::from_fn(move || {
                let start = (mask != 0).then(|| mask.trailing_zeros())?;
                let end = start + (mask >> start).trailing_ones();
                mask &= u64::MAX.checked_shl(end).unwrap_or(0);
                Some(group * GROUP + start as usize..group * GROUP + end as usize)
            })
        })
    }

    /// Each run's position and its new bytes.
    pub fn changes(self) -> impl Iterator<Item = (usize, &'a [u8])> {
        let mut rest = self.bytes;
        self.runs().map_while(move |run| Some((run.start, rest.split_off(..run.len())?)))
    }

    /// Makes the changes in a copy of the region.
    pub fn apply(self, copy: &mut [u8]) {
        self.changes().for_each(|(at, bytes)| copy[at..][..bytes.len()].copy_from_slice(bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_changes_the_bytes_that_differ_and_no_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let shadow: Vec<u8> = (0..rng.usize(1..700)).map(|_| rng.u8(..200)).collect();
            let (mut now, start) = (shadow.clone(), rng.usize(..shadow.len()));
            let rarity = rng.u8(1..40);
            for byte in now[start..].iter_mut().take(rng.usize(..300)) {
                *byte += u8::from(rng.u8(..rarity) == 0);
            }
            let patch = between(&shadow, &now);
            assert_eq!(patch.is_none(), shadow == now);
            let mut other = vec![255; now.len()];
            patch.inspect(|patch| Patch::parse(patch, now.len()).unwrap().apply(&mut other));
            let expected =
                shadow.iter().zip(&now).map(|(old, &new)| if *old == new { 255 } else { new });
            assert_eq!(other, expected.collect::<Vec<_>>());
        }
    }

    #[test]
    fn one_that_is_cut_short_or_for_a_longer_region_is_refused() {
        let patch = between(&[0; 100], &[1; 100]).unwrap();
        assert!(Patch::parse(&patch, 100).is_some() && Patch::parse(&patch, 99).is_none());
        assert!((0..patch.len()).all(|len| Patch::parse(&patch[..len], 100).is_none()));
    }
}
