//! Requests in a log that a transport carries out on a kernel's memory.

use rds_ipc::shm::QueueFile;
use rds_proto::operation::Descriptor;
use rds_proto::wire::HEADER_LEN;
use zerocopy::FromBytes;

use super::segment::SegmentHeader;
use super::{Log, Segment};

impl Segment<'_> {
    /// Whether it has had [`Log::mark_performed`].
    pub(crate) fn is_performed(&self) -> bool {
        let found =
            self.frames.get(HEADER_LEN..).and_then(|rest| Descriptor::ref_from_prefix(rest).ok());
        found.is_some_and(|(request, _)| request.flags & Descriptor::PERFORMED != 0)
    }
}

impl Log {
    /// Leaves only the message of the request at a position to be sent again after a drop. It is true
    /// whether or not the next commit happens, so it needs no journal.
    pub(crate) fn mark_performed(&mut self, at: u32) {
        assert!(!self.is_being_read());
        let Ok(Some(record)) = self.file.ring().peek(self.head, at) else { return };
        // SAFETY: `&mut self` rules out every other reference into the committed segments.
        if let Ok((segment, rest)) = SegmentHeader::mut_from_prefix(unsafe { record.bytes_mut() })
            && let Some(payload) = rest.get_mut(segment.gap() + HEADER_LEN..)
            && let Ok((request, _)) = Descriptor::mut_from_prefix(payload)
        {
            request.flags |= Descriptor::PERFORMED;
        }
    }
}
