//! The period in which a certificate or a revocation list holds.

use time::{Duration, OffsetDateTime};

/// How far a peer's clock may be behind this one.
const CLOCK_SKEW: Duration = Duration::HOUR;

#[derive(Clone, Copy)]
pub(super) struct Validity {
    pub from: OffsetDateTime,
    pub until: OffsetDateTime,
}

impl Validity {
    /// From a little before now until `days` from now.
    pub fn days(days: u16) -> Self {
        let now = OffsetDateTime::now_utc();
        Self { from: now - CLOCK_SKEW, until: now + Duration::days(days.into()) }
    }

    pub fn ending_by(self, limit: OffsetDateTime) -> Self {
        Self { until: self.until.min(limit), ..self }
    }
}

/// A time in UTC as RFC 3339 has it. `humantime` would panic on one before 1970.
pub(super) fn timestamp(at: OffsetDateTime) -> String {
    format!("{}T{:02}:{:02}:{:02}Z", at.date(), at.hour(), at.minute(), at.second())
}
