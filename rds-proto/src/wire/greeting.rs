//! How an rdsd shows itself in the probe that opens a link.
//!
//! ```text
//! extensions, hidden form:  for kernels (5) | 0 | 0x52 | abilities | generation | knows
//! extensions, first form:   for kernels | 0x52 | 1 | abilities | lane | 0 | generation | knows
//! padding:                  lane | path | number of paths | 0
//! ```

use super::list::{self, NUMBERED_PATHS, PATHS, RDSD};
use super::{Header, MAX_PATHS};

/// The first byte of extension 0x52.
const VERSION: u8 = 1;
/// Where the hidden form begins. Before it is room for extensions 5 and 8, and the list's end.
const HIDDEN_AT: usize = 6;

const GRANTS: u8 = 1;
const LANES: u8 = 2;
const READS_HIDDEN: u8 = 4;
const TLS: u8 = 8;
const OPERATIONS: u8 = 16;
const BUNDLES: u8 = 32;

/// The two ways to write a greeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// After the end of the list of extensions, where no kernel looks.
    Hidden,
    /// As extension 0x52. The first release knows no other, and Oracle's kernel warns of it.
    Extension,
}

/// How one rdsd introduces itself to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Names the sender's sequence numbers. It changes only when its state is lost.
    pub generation: u32,
    /// The receiver's generation as the sender knows it, or 0. The header's ack refers to it.
    pub knows: u32,
}

/// What an rdsd's greeting says besides its [`Identity`]. The first release offers nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// It gives and takes [grants](crate::grants).
    pub grants: bool,
    /// It takes a TCP link for each lane.
    pub lanes: bool,
    /// It reads a greeting that is hidden from kernels.
    pub reads_hidden: bool,
    /// It has TLS on. If both ends say so on a plain link, they make another.
    pub tls: bool,
    /// It takes and answers [operations](crate::operation).
    pub operations: bool,
    /// It reads [bundles](super::bundle).
    pub bundles: bool,
    /// The lane that this TCP link is for. Zero on RDMA, whose handshake has named it.
    pub lane: u8,
    /// The path that this TCP link is for.
    pub path: u8,
    /// How many paths it wants to use. Unless this is zero, it takes a link for any path.
    pub paths: u8,
}

/// The parts of a greeting that lie among the extensions.
struct Body<'a> {
    abilities: u8,
    /// The hidden form has no room for it.
    lane: Option<u8>,
    generations: &'a [u8],
}

fn body(space: &[u8; 16]) -> Option<Body<'_>> {
    if let Some(&[VERSION..=u8::MAX, abilities, lane, _, ref generations @ ..]) =
        list::find(space, RDSD)
    {
        return Some(Body { abilities, lane: Some(lane), generations });
    }
    match space.split_at(HIDDEN_AT) {
        (
            [0, ..]
            | [PATHS, _, _, 0, ..]
            | [NUMBERED_PATHS, _, 0, ..]
            | [PATHS, _, _, NUMBERED_PATHS, _, 0],
            &[RDSD, abilities, ref generations @ ..],
        ) => Some(Body { abilities, lane: None, generations }),
        _ => None,
    }
}

pub(super) fn identity(space: &[u8; 16]) -> Option<Identity> {
    let both = u64::from_be_bytes(*body(space)?.generations.first_chunk()?);
    Some(Identity { generation: (both >> 32) as u32, knows: both as u32 })
}

pub(super) fn append_extension(space: &mut [u8; 16], identity: Identity, offer: Offer) {
    let start = [VERSION, offer.abilities(), offer.lane, 0];
    let body = [start, identity.generation.to_be_bytes(), identity.knows.to_be_bytes()];
    list::append(space, RDSD, body.as_flattened());
}

impl Offer {
    /// What a frame offers, if it is an rdsd's greeting.
    pub fn read(header: &Header) -> Option<Self> {
        let Body { abilities, lane, .. } =
            body(&header.extensions).filter(|_| header.is_probe())?;
        let [padded_lane, path, paths, _] = header.padding;
        Some(Self {
            grants: abilities & GRANTS != 0,
            lanes: abilities & LANES != 0,
            reads_hidden: abilities & READS_HIDDEN != 0,
            tls: abilities & TLS != 0,
            operations: abilities & OPERATIONS != 0,
            bundles: abilities & BUNDLES != 0,
            lane: lane.unwrap_or(padded_lane),
            path: if paths > 0 { path } else { 0 },
            paths: paths.min(MAX_PATHS),
        })
    }

    /// Makes a probe into a greeting. Its extensions may take 5 bytes, or 3 in [`Form::Extension`].
    pub(crate) fn write(self, probe: &mut Header, identity: Identity, form: Form) {
        probe.padding = [self.lane, self.path, self.paths, 0];
        match form {
            Form::Extension => append_extension(&mut probe.extensions, identity, self),
            Form::Hidden => {
                let both = u64::from(identity.generation) << 32 | u64::from(identity.knows);
                let (start, generations) = probe.extensions[HIDDEN_AT..].split_at_mut(2);
                start.copy_from_slice(&[RDSD, self.abilities()]);
                generations.copy_from_slice(&both.to_be_bytes());
            }
        }
    }

    fn abilities(self) -> u8 {
        (u8::from(self.grants) * GRANTS)
            | (u8::from(self.lanes) * LANES)
            | (u8::from(self.reads_hidden) * READS_HIDDEN)
            | (u8::from(self.tls) * TLS)
            | (u8::from(self.operations) * OPERATIONS)
            | (u8::from(self.bundles) * BUNDLES)
    }
}
