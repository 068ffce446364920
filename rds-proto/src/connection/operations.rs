//! Which peers can take part in [operations](crate::operation).

use super::{Connection, Peer};
use crate::TransportKind;
use crate::wire::{Header, flag};

impl Connection {
    /// Whether it is up, with an rdsd that takes requests and answers.
    #[inline]
    pub fn has_operations(&self) -> bool {
        self.transport == TransportKind::Loop || self.session.is_some() && self.offer.operations
    }

    /// Whether it is up with a kernel over verbs. The transport then carries out the requests that
    /// are written to the link.
    #[inline]
    pub fn reaches_kernel_memory(&self) -> bool {
        self.transport == TransportKind::Ib
            && self.durable.peer == Peer::Kernel
            && self.session.is_some()
    }

    /// Whether the peer's last greeting had a new generation. It then cannot tell a request that is
    /// sent again from one that it has not carried out.
    pub fn peer_has_new_state(&self) -> bool {
        self.peer_has_new_state
    }

    /// Whether a frame from the peer is a request or an answer.
    #[inline]
    pub fn is_operation(&self, header: &Header) -> bool {
        header.has(flag::OPERATION) && self.durable.peer == Peer::Rdsd
    }
}
