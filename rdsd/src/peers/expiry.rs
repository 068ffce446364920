//! What a connection knows of its messages' deadlines.

use std::num::NonZeroU64;

use rds_proto::Time;

use crate::state::Terms;

/// When a connection's messages must be looked at for their deadlines.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Expiry {
    /// No message that can still be held back has an earlier deadline.
    pub(crate) earliest: Option<NonZeroU64>,
    /// Messages were past their deadline on the present link. They expire if that drops.
    pub(crate) overdue: bool,
    /// When to wake for `earliest`.
    pub(crate) due: Option<Time>,
    /// The next search of all the queues is not before this.
    pub(crate) search_after: Time,
}

impl Expiry {
    #[inline]
    pub(crate) fn note(&mut self, terms: Terms) {
        if let Some(deadline) = terms.deadline {
            self.earliest = Some(self.earliest.map_or(deadline, |other| other.min(deadline)));
        }
    }
}
