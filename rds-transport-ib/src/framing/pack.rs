//! From the daemon's stream to SENDs.

use std::io::IoSlice;

use rds_proto::wire::{HEADER_LEN, Header, flag};

use super::{Framing, KERNEL_PAYLOAD};

/// The unread part of one write.
pub struct Input<'a> {
    current: &'a [u8],
    rest: &'a [IoSlice<'a>],
    len: usize,
}

impl<'a> Input<'a> {
    #[inline]
    pub fn new(slices: &'a [IoSlice<'a>]) -> Self {
        Self { current: &[], rest: slices, len: slices.iter().map(|slice| slice.len()).sum() }
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.len
    }

    /// Fills as much of `into` as it can, and returns how much that was.
    #[inline]
    pub fn take(&mut self, into: &mut [u8]) -> usize {
        let wanted = into.len().min(self.len);
        let mut done = 0;
        while done < wanted {
            if self.current.is_empty() {
                (self.current, self.rest) = (&self.rest[0], &self.rest[1..]);
            }
            let (now, later) = self.current.split_at(self.current.len().min(wanted - done));
            into[done..done + now.len()].copy_from_slice(now);
            self.current = later;
            done += now.len();
        }
        self.len -= wanted;
        wanted
    }
}

/// A SEND whose payload is in its buffer, after room for the header.
pub struct Packed {
    pub header: Header,
    pub payload: usize,
    /// Whether the receiver can do something with it, and so should wake.
    pub ends_message: bool,
}

pub struct Packer {
    framing: Framing,
    serial: u64,
    /// The frame being cut up, and how much of its payload is still to be sent.
    frame: Option<(Header, usize)>,
    /// The start of a header or fragment that a write ended in. A kernel takes only whole ones.
    partial: Vec<u8>,
    ack: u64,
    /// See [`Packer::take_operation`].
    operation: Option<Header>,
}

impl Packer {
    pub fn new(framing: Framing) -> Self {
        Self { framing, serial: 0, frame: None, partial: Vec::new(), ack: 0, operation: None }
    }

    /// Fills `buffer` with the next SEND, or takes all of `input` and waits for more. With a kernel
    /// it also stops after the header of an operation.
    #[inline]
    pub fn pack(&mut self, input: &mut Input<'_>, buffer: &mut [u8]) -> Option<Packed> {
        match self.framing {
            Framing::Kernel => self.fragment(input, buffer),
            Framing::Packed { size } => {
                let payload = input.take(&mut buffer[HEADER_LEN..size as usize]);
                Some(self.own_header(payload))
            }
        }
    }

    /// The header at which [`Packer::pack`] has stopped, if any. The caller takes the frame's
    /// descriptor and data from the input, and then calls [`Packer::begin`].
    #[inline]
    pub fn take_operation(&mut self) -> Option<Header> {
        self.operation.take()
    }

    /// Starts a frame for a kernel, whose payload is next in the input.
    pub fn begin(&mut self, mut header: Header) {
        // Of the headers that Linux takes in one go, only the last one's ack counts.
        if header.ack == 0 {
            header.ack = self.ack.into();
        }
        self.ack = header.ack.get();
        self.frame = Some((header, header.len.get() as usize));
    }

    /// Whether it has a SEND to make without any input.
    #[inline]
    pub fn has_empty_frame(&self) -> bool {
        matches!(self.frame, Some((_, 0)))
    }

    /// A SEND that adds nothing to the stream. It may come in the middle of a message.
    pub fn empty(&mut self) -> Packed {
        self.own_header(0)
    }

    #[inline]
    fn own_header(&mut self, payload: usize) -> Packed {
        let mut header = Header::new(0, 0, payload as u32);
        match self.framing {
            Framing::Kernel => header.ack = self.ack.into(),
            Framing::Packed { .. } => {
                self.serial += 1;
                header.sequence = self.serial.into();
            }
        }
        Packed { header, payload, ends_message: true }
    }

    fn fragment(&mut self, input: &mut Input<'_>, buffer: &mut [u8]) -> Option<Packed> {
        let (head, body) = buffer.split_at_mut(HEADER_LEN);
        if self.frame.is_none() {
            self.fill(input, head)?;
            match *Header::peek(head)? {
                header if header.has(flag::OPERATION) => self.operation = Some(header),
                header => self.begin(header),
            }
        }
        let (header, left) = self.frame?;
        let payload = left.min(KERNEL_PAYLOAD);
        self.fill(input, &mut body[..payload])?;
        self.frame = (left > payload).then_some((header, left - payload));
        Some(Packed { header, payload, ends_message: self.frame.is_none() })
    }

    /// Fills all of `into`, or keeps what there is for next time.
    fn fill(&mut self, input: &mut Input<'_>, into: &mut [u8]) -> Option<()> {
        let kept = self.partial.len();
        let have = kept + input.take(&mut into[kept..]);
        if have < into.len() {
            self.partial.extend_from_slice(&into[kept..have]);
            return None;
        }
        into[..kept].copy_from_slice(&self.partial);
        self.partial.clear();
        Some(())
    }
}

impl Packed {
    /// Writes the header before the payload, and returns the length of the SEND.
    #[inline]
    pub fn finish(mut self, credits: u8, buffer: &mut [u8]) -> usize {
        self.header.credits = credits;
        self.header.seal();
        buffer[..HEADER_LEN].copy_from_slice(self.header.bytes());
        HEADER_LEN + self.payload
    }
}
