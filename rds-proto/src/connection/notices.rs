//! Telling a sender that its message found no socket. Only two rdsd do this.
//!
//! The sender asks with [`flag::REPORT`]. The answer is an empty message with the ports swapped and
//! [`flag::UNDELIVERED`], which is numbered and retransmitted like any other.

use std::net::SocketAddr;

use super::{Connection, Peer};
use crate::wire::{Header, flag};

/// A message that found no socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Undelivered {
    /// The local socket that sent it.
    pub sender: SocketAddr,
    /// Where it was sent to.
    pub to: SocketAddr,
}

impl Connection {
    /// The header of the next message from the port `source`, still without a destination port or
    /// a length. `report` asks for a notice if it finds no socket.
    #[inline(always)]
    pub fn next_header(&self, source: u16, report: bool) -> Header {
        let flags = if report && self.durable.peer == Peer::Rdsd { flag::REPORT } else { 0 };
        Header { sequence: self.durable.next_tx.into(), flags, ..Header::new(source, 0, 0) }
    }

    /// The notice, still without a sequence, for a message that found no socket here. `None` if
    /// its sender did not ask for one.
    pub fn notice_for(&self, message: &Header) -> Option<Header> {
        let notice = Header::new(message.destination.get(), message.source.get(), 0);
        (self.durable.peer == Peer::Rdsd && message.has(flag::REPORT))
            .then_some(Header { flags: flag::UNDELIVERED, ..notice })
    }

    /// What a frame that is to be delivered says, if it is a notice rather than a message.
    #[inline]
    pub fn read_notice(&self, header: &Header) -> Option<Undelivered> {
        (self.durable.peer == Peer::Rdsd && header.has(flag::UNDELIVERED)).then(|| Undelivered {
            sender: (self.key.local, header.destination.get()).into(),
            to: (self.key.remote, header.source.get()).into(),
        })
    }
}
