//! The frames of flow control. Each is a bare header with one extension.

use crate::wire::{GRANT, Header};

/// A request for room at one port, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    /// What the messages that are waiting need. It is granted whole, when their turn comes.
    pub need: u32,
    /// What the sender would like besides. A request that needs nothing is answered at once.
    pub wish: u32,
}

/// The port is always that of the socket that receives the messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Ask(u16, Ask),
    Grant(u16, u32),
    Release(u16),
}

impl Frame {
    pub(crate) fn read(header: &Header) -> Option<Self> {
        let (&[kind, high, low], words) = header.extension(GRANT)?.split_first_chunk()?;
        let (port, words) = (u16::from_be_bytes([high, low]), words.as_chunks().0);
        let [first, second] = [words[0], words[1]].map(u32::from_be_bytes);
        match kind {
            1 => Some(Self::Ask(port, Ask { need: first, wish: second })),
            2 => Some(Self::Grant(port, first)),
            3 => Some(Self::Release(port)),
            _ => None,
        }
    }

    pub(crate) fn write(self, header: &mut Header) {
        let (kind, port, first, second) = match self {
            Self::Ask(port, Ask { need, wish }) => (1, port, need, wish),
            Self::Grant(port, bytes) => (2, port, bytes, 0),
            Self::Release(port) => (3, port, 0, 0),
        };
        let mut body = [kind; 11];
        body[1..3].copy_from_slice(&port.to_be_bytes());
        body[3..7].copy_from_slice(&first.to_be_bytes());
        body[7..].copy_from_slice(&second.to_be_bytes());
        header.set_extension(GRANT, &body);
    }
}
