//! Which protocol version to propose.
//!
//! Linux rejects with code 1 both a wrong version and a request that crosses its own. But a kernel
//! that sends that code speaks 4.1, and one that speaks only 3.1 rejects with no data at all.

use std::collections::BTreeSet;

use rds_proto::ConnKey;
use rds_proto::cm::Version;

/// How many peers can be remembered as needing the older version.
const MAX_FALLBACKS: usize = 4096;

/// The connections whose next request proposes the older version.
#[derive(Default)]
pub struct Versions(BTreeSet<ConnKey>);

impl Versions {
    /// The older version is tried once, so no connection stays on it for longer than one link.
    pub fn propose(&mut self, key: ConnKey) -> Version {
        if self.0.remove(&key) { Version::COMPATIBLE } else { Version::CURRENT }
    }

    /// Notes a consumer's reject that had no data. Only lane 0 falls back: 3.1 had no others.
    pub fn rejected_without_data(&mut self, key: ConnKey, proposed: Version) {
        if proposed == Version::CURRENT && key.tos == 0 {
            if self.0.len() == MAX_FALLBACKS {
                self.0.pop_first();
            }
            self.0.insert(key);
        }
    }
}
