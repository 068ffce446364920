//! Ending the links whose peers were valid once, and are not now.

use std::time::{Duration, SystemTime};

use rds_proto::transport::Transport;
use rds_proto::{DropReason, Time};

use super::TlsTransport;
use crate::link::{Phase, Stream};
use crate::{Credentials, FileKind};

/// Expiry follows the date, which can be set, so it is looked at often rather than scheduled.
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);

impl<T: Transport + ?Sized> TlsTransport<T> {
    pub(super) fn review_expiry(&mut self, now: Time) {
        let date = SystemTime::now();
        self.review_at = None;
        for link in self.links.values_mut() {
            match link.session().map(|session| session.check_expiry(date)) {
                Some(Ok(())) => self.review_at = Some(now + EXPIRY_PERIOD),
                Some(Err(failure)) => link.cut(failure, &mut self.queued),
                None => {}
            }
        }
    }

    /// The policy had `old` until now.
    pub(super) fn review_credentials(&mut self, old: &Credentials) {
        let new = self.policy.credentials.as_ref();
        let changes = new.map(|new| new.changes_since(old));
        if changes.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        // A handshake that has begun would be judged by the old CAs. Its peer tries again.
        for (id, _) in self.arrivals.remove_all(|arrival| arrival.session.is_some()) {
            self.inner.close(id);
        }
        let reconnect = |why: &str| Err(DropReason::Reconfigured.with(why));
        let is_renewed = changes.is_some_and(|changes| changes.contains(&FileKind::Certificate));
        for link in self.links.values_mut() {
            let verdict = match (&mut link.stream, new) {
                (Stream::Plain { .. }, _) => Ok(()),
                (_, None) => reconnect("TLS was turned off"),
                (Stream::Mute, _) => Ok(()),
                _ if link.phase == Phase::Dialling => reconnect("the TLS files changed"),
                // The peer would hold the old certificate against this host when that expires.
                (Stream::Tls(session), Some(new)) => {
                    session.judge_again(new).and(match is_renewed {
                        true => reconnect("this host has a new certificate"),
                        false => Ok(()),
                    })
                }
            };
            if let Err(failure) = verdict {
                link.cut(failure, &mut self.queued);
            }
        }
    }
}
