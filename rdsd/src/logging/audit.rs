//! The audit log: who bound a reserved port, changed a setting, or reset or traced a connection,
//! and who was denied that. Its records go with the others, whatever `log.level` is.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rds_proto::Time;
use strum::Display;

use crate::config::PortRules;
use crate::throttle::Throttle;

/// Marks the records that no level hides.
pub(super) const TARGET: &str = "rdsd::audit";
/// Records of one user, action and outcome before the rate is limited. A service may bind many
/// ports as it starts.
const BURST: u32 = 100;
/// A record has at most this many characters of a request, which any client can make long.
const MAX_REQUEST: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Action {
    Bind,
    Set,
    Reload,
    Reset,
    Trace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Outcome {
    Allowed,
    /// The user may not do that.
    Denied,
    /// The user may, but the request could not be carried out.
    Failed,
    /// A socket keeps a port that the rules would now deny it.
    Kept,
}

/// Who asked.
#[derive(Debug)]
pub(crate) struct Actor {
    pub(crate) uid: u32,
    pub(crate) pid: u32,
    /// Empty if unknown.
    pub(crate) command: String,
}

#[derive(Debug)]
pub(crate) struct Record {
    pub(crate) action: Action,
    pub(crate) outcome: Outcome,
    /// `None` for a signal.
    pub(crate) actor: Option<Actor>,
    /// What was asked for. It may be the client's own text.
    pub(crate) request: String,
    /// What came of it, or why nothing did.
    pub(crate) detail: String,
}

/// Writes the records, at a limited rate.
#[derive(Debug, Default)]
pub(crate) struct Audit {
    /// One for each user and kind of record, so that a flood crowds out nothing but itself.
    throttles: BTreeMap<(u32, Action, Outcome), Throttle>,
}

impl Audit {
    /// `names` has the only users' names that cost no look-up, which could block.
    pub(crate) fn write(&mut self, record: &Record, names: &PortRules, now: Time) {
        let Record { action, outcome, actor, request, detail } = record;
        // What takes privilege is never left out.
        let is_limited = *action == Action::Bind || *outcome == Outcome::Denied;
        let mut suppressed = None;
        if let Some(actor) = actor.as_ref().filter(|_| is_limited) {
            let throttle = self.throttles.entry((actor.uid, *action, *outcome)).or_default();
            let Some(skipped) = throttle.admit_with_burst(now, BURST) else { return };
            suppressed = skipped;
        }
        let (uid, pid) = actor.as_ref().map(|actor| (actor.uid, actor.pid)).unzip();
        let user = uid.and_then(|uid| if uid == 0 { Some("root") } else { names.user_name(uid) });
        let command = actor.as_ref().and_then(|actor| unless_empty(&actor.command));
        let request = shorten(request);
        let (request, detail) = (unless_empty(&request), unless_empty(detail));
        macro_rules! write_with {
            ($level:ident) => {
                tracing::$level!(
                    target: TARGET,
                    %action, %outcome,
                    uid, user, pid, command, request, detail, suppressed, "audit"
                )
            };
        }
        if *outcome == Outcome::Allowed { write_with!(info) } else { write_with!(warn) }
    }

    /// Reports what was left out of floods that have ended, and forgets users who are quiet.
    pub(crate) fn sweep(&mut self, now: Time) {
        self.throttles.retain(|&key, throttle| {
            if throttle.suppressed() > 0
                && throttle.has_room(now, BURST)
                && let Some(Some(suppressed)) = throttle.admit_with_burst(now, BURST)
            {
                summarise(key, suppressed);
            }
            !throttle.is_idle(now)
        });
    }

    /// Reports all that was left out, before the daemon exits.
    pub(crate) fn finish(&mut self) {
        for (key, throttle) in std::mem::take(&mut self.throttles) {
            if throttle.suppressed() > 0 {
                summarise(key, throttle.suppressed());
            }
        }
    }
}

fn summarise((uid, action, outcome): (u32, Action, Outcome), suppressed: u64) {
    tracing::warn!(target: TARGET, %action, %outcome, uid, suppressed, "audit summary");
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn shorten(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(MAX_REQUEST) {
        Some((end, _)) => format!("{}... ({} bytes)", &text[..end], text.len()).into(),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_user_is_forgotten_only_when_quiet_and_with_nothing_to_report() {
        let (mut audit, start) = (Audit::default(), Time::default());
        for uid in [1; 150].into_iter().chain([2]) {
            let record = Record {
                action: Action::Set,
                outcome: Outcome::Denied,
                actor: Some(Actor { uid, pid: 0, command: String::new() }),
                request: String::new(),
                detail: String::new(),
            };
            audit.write(&record, &PortRules::default(), start);
        }
        let mut unreported_after = |seconds| {
            audit.sweep(start + Duration::from_secs(seconds));
            audit.throttles.values().map(Throttle::suppressed).collect::<Vec<_>>()
        };
        assert_eq!(unreported_after(0), [50, 0]);
        assert_eq!(unreported_after(2), [0]);
        assert_eq!(unreported_after(300), [0; 0]);
    }
}
