//! The data path of an established link.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use rds_proto::DropReason::{IbPostRecvFail, IbPostSendFail, IbSendAckFail};
use rds_proto::Failure;
use rds_proto::operation::{Performed, Status};

use crate::framing::{Credits, Framing, Input, Packed, Packer, Unpacker};
use crate::reasons::{self, because};
use crate::transfers::Transfer;
use crate::verbs::completion::Completion;
use crate::verbs::memory::Received;
use crate::verbs::queue_pair::QueuePair;

/// What has arrived and not been read. It outlives the queue pair, and is never more than that
/// had posted.
#[derive(Default)]
pub struct Inbox(VecDeque<(Received, Range<usize>)>);

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Copies what fits, and hands over each buffer that it empties.
    #[inline]
    pub fn read(&mut self, into: &mut [u8], mut emptied: impl FnMut(Received)) -> usize {
        let mut done = 0;
        while let Some((buffer, unread)) = self.0.front_mut() {
            let len = unread.len().min(into.len() - done);
            into[done..done + len].copy_from_slice(&buffer[unread.start..][..len]);
            done += len;
            unread.start += len;
            if unread.start < unread.end {
                break;
            }
            self.0.pop_front().into_iter().for_each(|(buffer, _)| emptied(buffer));
        }
        done
    }
}

/// Framing and credits over a queue pair. After an error it must not be used again.
pub struct Channel {
    packer: Packer,
    unpacker: Unpacker,
    credits: Credits,
    /// iWARP's accepting side must not send before it has received.
    held: bool,
    transfer: Option<Box<Transfer>>,
}

impl Channel {
    pub fn new(framing: Framing, credits: Credits, held: bool) -> Self {
        Self {
            packer: Packer::new(framing),
            unpacker: Unpacker::new(framing),
            credits,
            held,
            transfer: None,
        }
    }

    #[inline]
    pub fn has_room(&self, queue_pair: &QueuePair) -> bool {
        let waits = self.held || self.transfer.as_deref().is_some_and(Transfer::is_posted);
        !waits && self.credits.allow_data() && queue_pair.can_send()
    }

    /// Returns how many bytes it took, and whether that was fewer than all.
    pub fn write(
        &mut self,
        queue_pair: &mut QueuePair,
        bytes: &[IoSlice<'_>],
        performed: &mut VecDeque<Performed>,
    ) -> Result<(usize, bool), Failure> {
        let mut input = Input::new(bytes);
        let offered = input.left();
        while self.has_room(queue_pair) {
            if let Some(transfer) = &mut self.transfer {
                post(queue_pair)?;
                let Some(header) = transfer.advance(&mut input, queue_pair, performed)? else {
                    break;
                };
                self.packer.begin(header);
                self.transfer = None;
            } else if input.left() == 0 && !self.packer.has_empty_frame() {
                break;
            } else if let Some(packed) = self.packer.pack(&mut input, queue_pair.send_buffer()) {
                self.stage(queue_pair, packed);
            } else {
                self.transfer =
                    self.packer.take_operation().map(|header| Transfer::new(header).into());
            }
        }
        post(queue_pair)?;
        Ok((offered - input.left(), input.left() > 0))
    }

    /// Takes the completion of a READ or a WRITE. After a failure, the link fails too.
    #[cold]
    pub fn end_transfer(
        &mut self,
        queue_pair: &mut QueuePair,
        completion: Completion,
    ) -> Result<Option<Performed>, Failure> {
        match &mut self.transfer {
            Some(transfer) if completion.succeeded() => transfer.succeed(queue_pair).map(Some),
            Some(transfer) if completion.was_refused() => {
                Ok(Some(transfer.ended(Status::RemoteError)))
            }
            _ => Ok(None),
        }
    }

    /// Whether it may have something to send that the daemon has written already.
    #[inline]
    pub fn has_unfinished_frame(&self) -> bool {
        self.transfer.is_some() || self.packer.has_empty_frame()
    }

    #[inline]
    fn stage(&mut self, queue_pair: &mut QueuePair, packed: Packed) {
        let solicited = packed.ends_message;
        let len = packed.finish(self.credits.spend(), queue_pair.send_buffer());
        queue_pair.stage_send(len, solicited);
    }

    /// Sends a lone header, for which there must be a slot and a credit.
    pub fn send_empty(&mut self, queue_pair: &mut QueuePair) -> Result<(), Failure> {
        let packed = self.packer.empty();
        self.stage(queue_pair, packed);
        post(queue_pair)
    }

    /// Takes credits at once, even if nobody reads, so that a full inbox never stops sending.
    #[inline]
    pub fn receive(
        &mut self,
        queue_pair: &mut QueuePair,
        mut buffer: Received,
        inbox: &mut Inbox,
    ) -> Result<(), Failure> {
        let arrived = buffer.arrived;
        let unpacked = self.unpacker.unpack(&mut buffer, arrived).map_err(reasons::of_fragment)?;
        self.held = false;
        self.credits.arrived(unpacked.credits);
        if unpacked.stream.is_empty() {
            queue_pair.stage_receive(buffer);
        } else {
            inbox.0.push_back((buffer, unpacked.stream));
        }
        Ok(())
    }

    /// Posts the buffers that are free again, and tells the peer if it needs to know.
    #[inline]
    pub fn replenish(&mut self, queue_pair: &mut QueuePair) -> Result<(), Failure> {
        self.credits.posted(queue_pair.post_receives().map_err(because(IbPostRecvFail))?);
        while !self.held && self.credits.update_is_due() && queue_pair.can_send() {
            self.send_empty(queue_pair)?;
        }
        Ok(())
    }
}

#[inline]
fn post(queue_pair: &mut QueuePair) -> Result<(), Failure> {
    let reason = if queue_pair.only_a_header_is_staged() { IbSendAckFail } else { IbPostSendFail };
    queue_pair.post_sends().map_err(because(reason))
}
