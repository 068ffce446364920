//! Keeps a flapping peer or a looping client from flooding the log.

use std::time::Duration;

use rds_proto::Time;

/// Lets a burst of lines through, and then one each period.
#[derive(Debug, Default)]
pub(crate) struct Throttle {
    /// When the lines so far would have been over, had they come one each period.
    clear_at: Time,
    suppressed: u64,
}

impl Throttle {
    const BURST: u32 = 10;
    const PERIOD: Duration = Duration::from_secs(2);

    /// `None` if the line must be skipped. Otherwise how many were skipped before it, if any.
    pub(crate) fn admit(&mut self, now: Time) -> Option<Option<u64>> {
        self.admit_with_burst(now, Self::BURST)
    }

    /// The same, with a burst of another length.
    pub(crate) fn admit_with_burst(&mut self, now: Time, burst: u32) -> Option<Option<u64>> {
        if !self.has_room(now, burst) {
            self.suppressed += 1;
            return None;
        }
        self.clear_at = self.clear_at.max(now) + Self::PERIOD;
        Some(Some(std::mem::take(&mut self.suppressed)).filter(|&count| count > 0))
    }

    /// Whether a line would be let through.
    pub(crate) fn has_room(&self, now: Time, burst: u32) -> bool {
        self.clear_at - now < Self::PERIOD * burst
    }

    /// How many lines were skipped since the last that was let through.
    pub(crate) fn suppressed(&self) -> u64 {
        self.suppressed
    }

    /// Whether it is as good as new.
    pub(crate) fn is_idle(&self, now: Time) -> bool {
        self.clear_at <= now && self.suppressed == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let (mut throttle, start) = (Throttle::default(), Time::default());
        assert_eq!((0..100).filter_map(|_| throttle.admit(start)).count(), 10);
        assert_eq!(throttle.admit(start + Duration::from_secs(3)), Some(Some(90)));
    }
}
