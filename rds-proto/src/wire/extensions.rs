//! The list of extensions at the end of a header: a type and a body each, with no length.

use std::ops::Range;

use super::{Header, Identity, greeting};

pub(super) const PATHS: u8 = 5;
const GENERATION: u8 = 6;
const CAPABILITIES: u8 = 7;
pub(super) const NUMBERED_PATHS: u8 = 8;
pub(super) const RDSD: u8 = 0x52;
pub(crate) const GRANT: u8 = 0x53;
pub(crate) const IDLE_INTERVAL: u8 = 0x54;

/// The extensions that rdsd reads or writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extensions {
    /// Type 5: how many TCP paths the sender offers.
    pub paths: Option<u16>,
    /// Type 6: a kernel's generation number.
    pub generation: Option<u32>,
    /// Type 7: the heartbeat capability of Oracle's kernel.
    pub capabilities: Option<u32>,
    /// Read from a greeting of either form. It is written as type 0x52, which Oracle's kernel must
    /// never be sent.
    pub rdsd: Option<Identity>,
}

/// The type and place of each extension, up to the end, an unknown type or a truncated body.
fn walk(space: [u8; 16]) -> impl Iterator<Item = (u8, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let kind = *space.get(at)?;
        let size = match kind {
            NUMBERED_PATHS => 1,
            PATHS => 2,
            1 | 2 | GENERATION | CAPABILITIES | IDLE_INTERVAL => 4,
            // An RDMA cookie, the size of an RDMA operation, and Oracle's checksum.
            3 | 4 | 9 => 8,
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

    /// Whether it has extension 8: its sender tells TCP paths apart by their source ports.
    pub fn numbers_paths(&self) -> bool {
        self.extension(NUMBERED_PATHS).is_some()
    }

    /// Adds extension 8.
    pub fn set_numbers_paths(&mut self) {
        append(&mut self.extensions, NUMBERED_PATHS, &[0]);
    }
}

impl Extensions {
    /// Reads up to the end, an unknown type or a truncated body.
    pub fn parse(space: &[u8; 16]) -> Self {
        let word = |kind| find(space, kind)?.first_chunk().copied().map(u32::from_be_bytes);
        let paths = find(space, PATHS).and_then(<[u8]>::first_chunk).copied();
        Self {
            paths: paths.map(u16::from_be_bytes),
            generation: word(GENERATION),
            capabilities: word(CAPABILITIES),
            rdsd: greeting::identity(space),
        }
    }

    /// The wire form. An extension that no longer fits is left out.
    pub fn encode(&self) -> [u8; 16] {
        let mut space = [0; 16];
        if let Some(paths) = self.paths {
            append(&mut space, PATHS, &paths.to_be_bytes());
        }
        if let Some(generation) = self.generation {
            append(&mut space, GENERATION, &generation.to_be_bytes());
        }
        if let Some(capabilities) = self.capabilities {
            append(&mut space, CAPABILITIES, &capabilities.to_be_bytes());
        }
        if let Some(identity) = self.rdsd {
            greeting::append_extension(&mut space, identity, Default::default());
        }
        space
    }
}
