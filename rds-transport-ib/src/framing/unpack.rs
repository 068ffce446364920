//! From SENDs back to a stream, without copying.

use std::ops::Range;

use rds_proto::wire::{HEADER_LEN, Header, HeaderError};

use super::{Framing, KERNEL_PAYLOAD};

/// A SEND that does not continue the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadFragment {
    #[error("a SEND of {0} bytes is shorter than a header")]
    NoHeader(usize),
    #[error("wrong checksum in header [{0:?}]")]
    Checksum(Header),
    #[error("{1} in header [{0:?}]")]
    Header(Header, HeaderError),
    #[error("header [{found:?}] came where [{expected:?}] was due")]
    Stranger { expected: Header, found: Header },
    #[error("header [{header:?}] came with {found} payload bytes instead of {expected}")]
    Length { header: Header, expected: usize, found: usize },
}

/// What one SEND brought.
#[derive(Debug, PartialEq, Eq)]
pub struct Unpacked {
    /// The bytes of its buffer that continue the stream, if any.
    pub stream: Range<usize>,
    pub credits: u8,
}

/// A kernel's message, of which some fragments are still to come.
struct Unfinished {
    header: Header,
    left: usize,
    newest_ack: u64,
}

pub struct Unpacker {
    framing: Framing,
    serial: u64,
    message: Option<Unfinished>,
}

impl Unpacker {
    pub fn new(framing: Framing) -> Self {
        Self { framing, serial: 0, message: None }
    }

    /// Checks the `arrived` bytes at the start of `buffer`, which is [`super::buffer_len`] long.
    #[inline]
    pub fn unpack(&mut self, buffer: &mut [u8], arrived: usize) -> Result<Unpacked, BadFragment> {
        let place = Header::peek_mut(&mut buffer[..arrived]);
        let place = place.ok_or(BadFragment::NoHeader(arrived))?;
        let header = *place;
        if !header.checksum_holds() {
            return Err(BadFragment::Checksum(header));
        }
        let payload = arrived - HEADER_LEN;
        let stream = match self.framing {
            Framing::Packed { .. } => self.packed(header, payload)?,
            Framing::Kernel => {
                (place.credits, place.checksum) = (0, 0.into());
                self.fragment(header, payload, buffer)?
            }
        };
        Ok(Unpacked { stream, credits: header.credits })
    }

    #[inline]
    fn packed(&mut self, header: Header, payload: usize) -> Result<Range<usize>, BadFragment> {
        self.serial += 1;
        let len = header.len.get();
        if header.sequence != self.serial {
            let expected = Header { sequence: self.serial.into(), ..Header::new(0, 0, len) };
            Err(BadFragment::Stranger { expected, found: header })
        } else if len as usize != payload {
            Err(BadFragment::Length { header, expected: len as usize, found: payload })
        } else {
            Ok(HEADER_LEN..HEADER_LEN + payload)
        }
    }

    fn fragment(
        &mut self,
        header: Header,
        payload: usize,
        buffer: &mut [u8],
    ) -> Result<Range<usize>, BadFragment> {
        let (mut message, start) = match self.message.take() {
            None => {
                let left = header.check().map_err(|error| BadFragment::Header(header, error))?;
                (Unfinished { header, left, newest_ack: 0 }, 0)
            }
            Some(message) => (message, HEADER_LEN),
        };
        message.newest_ack = message.newest_ack.max(header.ack.get());
        if start > 0 && header.is_bare() {
            self.message = Some(message);
            return Ok(0..0);
        }
        let identity =
            |header: &Header| (header.sequence, header.len, header.source, header.destination);
        if identity(&header) != identity(&message.header) {
            return Err(BadFragment::Stranger { expected: message.header, found: header });
        }
        // Like Linux, this overlooks bytes beyond those that are due.
        let expected = message.left.min(KERNEL_PAYLOAD);
        if payload < expected {
            return Err(BadFragment::Length { header, expected, found: payload });
        }
        message.left -= expected;
        let mut end = HEADER_LEN + expected;
        if message.left > 0 {
            self.message = Some(message);
        } else if message.newest_ack > message.header.ack.get() {
            // An acknowledgement from the middle of the message, which the kernel will not repeat.
            let ack = Header { ack: message.newest_ack.into(), ..Header::new(0, 0, 0) };
            buffer[end..end + HEADER_LEN].copy_from_slice(ack.bytes());
            end += HEADER_LEN;
        }
        Ok(start..end)
    }
}
