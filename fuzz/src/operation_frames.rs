//! The frames of operations, as a peer reads and makes them. They follow `docs/wire.md`, not the daemon's code.

use std::collections::VecDeque;

use rds_proto::wire::Header;

use crate::observer::Observer;

pub const OPERATION: u8 = 0x20;
pub const DESCRIPTOR: usize = 64;
pub const READ: u8 = 1;
pub const WRITE: u8 = 2;
pub const FETCH_ADD: u8 = 3;
pub const COMPARE_SWAP: u8 = 4;
pub const ANSWER: u8 = 5;
pub const SILENT: u8 = 1;

/// A request of the daemon's.
#[derive(Clone, Copy, Default)]
pub struct Asked {
    pub id: [u8; 8],
    pub ports: (u16, u16),
    pub result_len: usize,
}

/// What the daemon has written of operations on one link.
#[derive(Default)]
pub struct Frames {
    /// The frame whose descriptor is not whole yet.
    current: Option<(Header, Vec<u8>)>,
    pub unanswered: VecDeque<Asked>,
}

impl Frames {
    /// Takes any header that the daemon has written.
    pub fn begin(&mut self, header: Header) {
        assert!(self.current.is_none(), "an operation has no descriptor");
        self.current = header.has(OPERATION).then(|| (header, Vec::new()));
    }

    /// Takes the next bytes of its payload.
    pub fn take(&mut self, bytes: &[u8], observer: &mut Observer) {
        let Some((_, start)) = &mut self.current else { return };
        start.extend(bytes.iter().take(DESCRIPTOR - start.len()));
        let Some((header, start)) = self.current.take_if(|(_, start)| start.len() == DESCRIPTOR)
        else {
            return;
        };
        let (kind, status, following) =
            (start[8], start[10], header.len.get() as usize - DESCRIPTOR);
        let len = u32::from_be_bytes(*start[24..].first_chunk().expect("it is whole")) as usize;
        let fits = match kind {
            ANSWER => following == len && (status == 0 || len == 0),
            WRITE => following >= len,
            _ => (READ..=COMPARE_SWAP).contains(&kind),
        };
        assert!(fits || observer.garbled, "the daemon wrote {start:?} before {following} bytes");
        observer.note(match (kind, status) {
            (ANSWER, 0) if len > 8 => "peer_got_data",
            (ANSWER, 0) => "peer_got_success",
            (ANSWER, _) => "peer_got_refusal",
            _ => "peer_got_request",
        });
        if kind != ANSWER {
            self.unanswered.push_back(Asked {
                id: *start.first_chunk().expect("it is whole"),
                ports: (header.destination.get(), header.source.get()),
                result_len: if kind == WRITE { 0 } else { len },
            });
        }
    }
}

pub fn descriptor(
    id: [u8; 8],
    [kind, flags, status]: [u8; 3],
    key: u32,
    address: u64,
    len: usize,
) -> Vec<u8> {
    let fields = [
        &id[..],
        &[kind, flags, status, 0],
        &key.to_be_bytes(),
        &address.to_be_bytes(),
        &(len as u32).to_be_bytes(),
        &[0; 4],
        &[1; 32],
    ];
    fields.concat()
}
