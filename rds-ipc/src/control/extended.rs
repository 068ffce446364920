//! What the protocol has gained since the first release, whose [`Reply`](super::Reply) is
//! exhaustive and so cannot grow. On the socket there is no difference between the two.

use serde::{Deserialize, Serialize};

use super::{DetailedReport, Refusal};

/// A reply that is newer than [`Reply`](super::Reply), or has more fields than it has there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExtendedReply {
    /// The daemon's state.
    Info(Box<DetailedReport>),
    /// It was not done.
    Refused(Refusal),
}
