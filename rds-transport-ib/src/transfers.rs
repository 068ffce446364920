//! Turning an operation's frame into what a kernel expects: a READ or a WRITE, and then the message.
//!
//! The link's stream waits while the device works. So a read is always fenced, and the message of an
//! operation that fails is never sent.

use std::collections::VecDeque;

use rds_proto::DropReason::IbPostSendFail;
use rds_proto::Failure;
use rds_proto::operation::{Descriptor, Kind, Performed, Status};
use rds_proto::wire::{DESCRIPTOR_LEN, Header, flag};
use zerocopy::{FromZeros, IntoBytes};

use crate::framing::Input;
use crate::reasons::because;
use crate::verbs::queue_pair::QueuePair;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// With this many bytes of the descriptor taken.
    Descriptor(usize),
    /// With this many bytes of the data in the staging buffer.
    Data(usize),
    Posted,
    /// With this many bytes to leave out. Then the message follows, or if not, only its ack.
    Skipping {
        left: usize,
        sends_message: bool,
    },
}

/// An operation that is on its way through a link.
#[derive(Debug)]
pub struct Transfer {
    header: Header,
    request: Descriptor,
    step: Step,
}

impl Transfer {
    pub fn new(header: Header) -> Self {
        Self { header, request: Descriptor::new_zeroed(), step: Step::Descriptor(0) }
    }

    pub fn is_posted(&self) -> bool {
        self.step == Step::Posted
    }

    fn message_len(&self) -> usize {
        (self.header.len.get() as usize).saturating_sub(DESCRIPTOR_LEN + self.request.data_len())
    }

    /// Goes as far as the input and the device allow. At the end it gives the header to send. The queue
    /// pair must have a free slot, and nothing staged.
    pub fn advance(
        &mut self,
        input: &mut Input<'_>,
        queue_pair: &mut QueuePair,
        performed: &mut VecDeque<Performed>,
    ) -> Result<Option<Header>, Failure> {
        if let Step::Descriptor(taken) = &mut self.step {
            *taken += input.take(&mut self.request.as_mut_bytes()[*taken..]);
            if *taken == DESCRIPTOR_LEN {
                self.begin(queue_pair, performed);
            }
        }
        if let Step::Data(taken) = &mut self.step {
            let (request, len) = (&self.request, self.request.len.get() as usize);
            let staging = queue_pair.staging(len).map_err(because(IbPostSendFail))?;
            *taken += input.take(&mut staging[*taken..request.data_len()]);
            if *taken == request.data_len() {
                let (writes, remote) = (*taken > 0, (request.key.get(), request.address.get()));
                queue_pair.post_transfer(writes, remote, len).map_err(because(IbPostSendFail))?;
                self.step = Step::Posted;
            }
        }
        let Step::Skipping { left, sends_message } = &mut self.step else { return Ok(None) };
        while let taken @ 1.. = input.take(&mut [0; 4096][..4096.min(*left)]) {
            *left -= taken;
        }
        Ok(match (*left, *sends_message) {
            (0, true) => Some(self.message_header()),
            (0, false) => Some(Header { ack: self.header.ack, ..Header::new(0, 0, 0) }),
            _ => None,
        })
    }

    fn begin(&mut self, queue_pair: &mut QueuePair, performed: &mut VecDeque<Performed>) {
        let (data_len, len) = (self.request.data_len(), self.request.len.get() as usize);
        let status = match self.request.kind() {
            _ if self.request.flags & Descriptor::PERFORMED != 0 => {
                return self.step = Step::Skipping { left: data_len, sends_message: true };
            }
            Some(Kind::Read | Kind::Write) if queue_pair.staging(len).is_ok() => {
                return self.step = Step::Data(0);
            }
            Some(Kind::Read | Kind::Write) => Status::OtherError,
            // Linux's regions allow no atomics, so one would only break the connection.
            _ => Status::RemoteError,
        };
        self.step = Step::Skipping { left: data_len + self.message_len(), sends_message: false };
        performed.push_back(self.ended(status));
    }

    fn message_header(&self) -> Header {
        let (flags, len) = (self.header.flags & !flag::OPERATION, self.message_len() as u32);
        let mut header = Header { flags, len: len.into(), ..self.header };
        header.set_used_key(self.request.key.get());
        header
    }

    pub fn ended(&self, status: Status) -> Performed {
        Performed { header: self.header, request: self.request, status, data: Vec::new() }
    }

    /// The device has finished.
    pub fn succeed(&mut self, queue_pair: &mut QueuePair) -> Result<Performed, Failure> {
        self.step = Step::Skipping { left: 0, sends_message: self.request.has_message() };
        let data =
            queue_pair.staging(self.request.result_len()).map_err(because(IbPostSendFail))?;
        Ok(Performed { data: data.to_vec(), ..self.ended(Status::Success) })
    }
}
