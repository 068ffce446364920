//! The list of extensions at the end of a header: a type and a body each, with no length.

use std::ops::Range;

use super::Header;

const RDMA: u8 = 2;
const RDMA_DEST: u8 = 3;
pub(super) const PATHS: u8 = 5;
pub(super) const GENERATION: u8 = 6;
pub(super) const CAPABILITIES: u8 = 7;
pub(super) const NUMBERED_PATHS: u8 = 8;
pub(super) const RDSD: u8 = 0x52;
pub(crate) const GRANT: u8 = 0x53;
pub(crate) const IDLE_INTERVAL: u8 = 0x54;
pub(super) const BUNDLE: u8 = 0x55;
pub(crate) const DIAL_REQUEST: u8 = 0x56;

/// The type and place of each extension, up to the end, an unknown type or a truncated body.
fn walk(space: [u8; 16]) -> impl Iterator<Item = (u8, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let kind = *space.get(at)?;
        let size = match kind {
            BUNDLE => 0,
            NUMBERED_PATHS => 1,
            PATHS | DIAL_REQUEST => 2,
            1 | RDMA | GENERATION | CAPABILITIES | IDLE_INTERVAL => 4,
            // The last two are Oracle's: the size of an RDMA operation, and a checksum.
            RDMA_DEST | 4 | 9 => 8,
            GRANT => 11,
            RDSD => 12,
            _ => return None,
        };
        let body = at + 1..at + 1 + size;
        at = body.end;
        (body.end <= space.len()).then_some((kind, body))
    })
}

/// Where the list ends.
fn end(space: &[u8; 16]) -> usize {
    walk(*space).last().map_or(0, |(_, body)| body.end)
}

pub(super) fn find(space: &[u8; 16], kind: u8) -> Option<&[u8]> {
    walk(*space).find(|(found, _)| *found == kind).map(|(_, body)| &space[body])
}

/// Adds an extension to the list, if it fits.
pub(super) fn append(space: &mut [u8; 16], kind: u8, body: &[u8]) {
    let at = end(space);
    if let Some([first, rest @ ..]) = space.get_mut(at..=at + body.len()) {
        *first = kind;
        rest.copy_from_slice(body);
    }
}

impl Header {
    /// The body of its extension of this type.
    pub(crate) fn extension(&self, kind: u8) -> Option<&[u8]> {
        find(&self.extensions, kind)
    }

    /// Makes this its only extension.
    pub(crate) fn set_extension(&mut self, kind: u8, body: &[u8]) {
        self.extensions = [0; 16];
        append(&mut self.extensions, kind, body);
    }

    /// Whether its list of extensions is empty.
    #[inline]
    pub fn has_no_extensions(&self) -> bool {
        self.extensions[0] == 0
    }

    /// Extension 3: the key and the offset of a cookie that goes with the message.
    pub fn cookie(&self) -> Option<(u32, u32)> {
        let both = u64::from_be_bytes(*self.extension(RDMA_DEST)?.first_chunk()?);
        Some(((both >> 32) as u32, both as u32))
    }

    /// Adds extension 3.
    pub fn set_cookie(&mut self, key: u32, offset: u32) {
        let body = [key, offset].map(u32::to_be_bytes);
        append(&mut self.extensions, RDMA_DEST, body.as_flattened());
    }

    /// Extension 2: the key of the read or write that a kernel made before it sent the message.
    pub fn used_key(&self) -> Option<u32> {
        self.extension(RDMA)?.first_chunk().copied().map(u32::from_be_bytes)
    }

    /// Adds extension 2.
    pub fn set_used_key(&mut self, key: u32) {
        append(&mut self.extensions, RDMA, &key.to_be_bytes());
    }

    /// Whether it has extension 8: its sender tells TCP paths apart by their source ports.
    pub fn numbers_paths(&self) -> bool {
        self.extension(NUMBERED_PATHS).is_some()
    }

    /// Adds extension 8.
    pub fn set_numbers_paths(&mut self) {
        append(&mut self.extensions, NUMBERED_PATHS, &[0]);
    }
}
