//! A peer's side of flow control. The frames follow `docs/wire.md`, not the daemon's code.

use std::collections::BTreeMap;

use rds_proto::grants::{MAX_FRAME, STANDING};
use rds_proto::wire::Header;

use crate::observer::Observer;

const EXTENSION: u8 = 0x53;
pub const ASK: u8 = 1;
pub const GRANT: u8 = 2;
pub const RELEASE: u8 = 3;

pub fn frame(kind: u8, port: u16, first: u32, second: u32) -> Header {
    let mut header = Header::new(0, 0, 0);
    let body =
        [&[EXTENSION, kind][..], &port.to_be_bytes(), &first.to_be_bytes(), &second.to_be_bytes()];
    header.extensions[..12].copy_from_slice(&body.concat());
    header
}

/// What the daemon has asked for and granted on one link.
#[derive(Default)]
pub struct Grants {
    /// The need and the wish of each port's unanswered ask.
    pub asks: BTreeMap<u16, (u32, u32)>,
    room: BTreeMap<u16, usize>,
}

impl Grants {
    /// Takes any header that the daemon has written.
    pub fn read(&mut self, header: &Header, observer: &mut Observer) {
        let [EXTENSION, kind, high, low, ref words @ ..] = header.extensions else { return };
        if !header.is_bare() {
            return;
        }
        let (port, words) = (u16::from_be_bytes([high, low]), words.as_chunks().0);
        let [first, second] = [words[0], words[1]].map(u32::from_be_bytes);
        match kind {
            ASK => {
                assert!(first as usize <= MAX_FRAME, "the daemon needs {first} bytes at once");
                self.asks.insert(port, (first, second));
                observer.note("peer_got_ask");
            }
            GRANT => {
                *self.room(port) += first as usize;
                observer.note("peer_got_grant");
            }
            RELEASE => observer.note("peer_got_release"),
            _ => panic!("the daemon wrote a frame of flow control of kind {kind}"),
        }
    }

    /// The bytes of frames that the peer may still send to a port.
    pub fn room(&mut self, port: u16) -> &mut usize {
        self.room.entry(port).or_insert(STANDING)
    }
}
