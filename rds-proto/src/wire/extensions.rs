//! The extensions of probes and heartbeats, as values.

use super::greeting::{self, Identity};
use super::list::{CAPABILITIES, GENERATION, PATHS, append, find};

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
