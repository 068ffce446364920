//! Short messages under one header, in both directions.

use arbitrary::{Result, Unstructured};
use rds_proto::wire::Header;
use rds_proto::wire::bundle::Bundle;

use crate::observer::{Observer, payload};

/// The extension that marks a bundle.
pub const MARK: u8 = 0x55;

/// A frame with a few short messages, and how many. Now and then the last is cut short.
pub fn frame(header: Header, script: &mut Unstructured<'_>) -> Result<(Vec<u8>, u64)> {
    let (mut packed, mut count) = (Vec::new(), 0);
    for len in script.arbitrary::<[Option<u8>; 4]>()?.into_iter().flatten() {
        packed.extend([0, len].iter().chain(payload(len.into())));
        count += 1;
    }
    packed.truncate(packed.len().saturating_sub(script.ratio(1, 8)?.into()));
    let header = Header { len: (packed.len() as u32).into(), ..header };
    Ok(([header.bytes(), &packed].concat(), count))
}

/// The bundle that the daemon is writing to a link, if any.
#[derive(Default)]
pub struct Reader(Option<(Header, Vec<u8>)>);

impl Reader {
    /// Call it with each header.
    pub fn begin(&mut self, header: Header) {
        self.0 = header.is_bundle().then(|| (header, Vec::new()));
    }

    /// Takes the next bytes of a payload. Once a bundle is whole, it checks the messages and returns
    /// the sequence of the last.
    pub fn take(&mut self, bytes: &[u8], observer: &mut Observer) -> Option<u64> {
        self.0.as_mut()?.1.extend(bytes);
        let (header, packed) =
            self.0.take_if(|(header, packed)| packed.len() == header.len.get() as usize)?;
        let mut bundle = Bundle::new(&header, &packed).expect("the daemon wrote a bad bundle");
        bundle.by_ref().for_each(|message| observer.check("peer", message));
        assert!(bundle.is_empty(), "the daemon wrote a bundle that is cut short");
        observer.note("peer_got_a_bundle");
        Some(bundle.last_header().sequence.get())
    }
}
