//! Flow control between two rdsd: room at a port is granted before it is used.
//!
//! A receiver that had to stop reading its link, to protect one port, would also stop reading the
//! acknowledgements and the other ports' messages. So a sender gives a message its sequence only
//! once it has **room** for it, counted in bytes of frames for each destination port.
//!
//! ```text
//! sender: Windows                              receiver: a Ledger for each port
//!   starts with STANDING
//!   runs low, or has a message waiting  -- Ask -->   waits its turn, if the port is full
//!                                     <-- Grant --
//!   has hardly used it                -- Release ->  the room is free for others
//! ```
//!
//! Grants end with the link that carried them.

mod frame;
mod ledger;
#[cfg(test)]
mod tests;
mod windows;

pub use frame::Ask;
pub(crate) use frame::Frame;
pub use ledger::{Ledger, Level};
pub(crate) use windows::Windows;

use crate::wire::{HEADER_LEN, MAX_OPERATION_PAYLOAD, MAX_PAYLOAD};

/// The room that a sender has at each port without asking: one message of 64 KiB.
pub const STANDING: usize = (64 << 10) + HEADER_LEN;
/// The most that a request for messages needs: the frame of the longest one.
pub const MAX_NEED: usize = MAX_PAYLOAD + HEADER_LEN;
/// The most that any request can need: the frame of the longest operation.
pub const MAX_FRAME: usize = MAX_OPERATION_PAYLOAD + HEADER_LEN;

/// What the driver must act on. Events come in the order of their causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The peer wants room at a local port. Give it to the port's [`Ledger`].
    Asked(u16, Ask),
    /// The peer has given back what it was granted at a local port.
    Released(u16),
    /// The link is gone, and with it all that the peer had asked for or been granted.
    Void,
    /// A port of the peer's may have room now.
    Granted(u16),
    /// A new link is up, so each port that has messages waiting must be asked again.
    Renewed,
}
