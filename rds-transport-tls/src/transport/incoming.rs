//! Deciding whether an incoming link is TLS or plain, and whether the transport's user hears of it.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use rds_proto::transport::{Event, LinkId, Transport};
use rds_proto::{ConnKey, DropReason, Failure, Reason, Time};

use super::TlsTransport;
use crate::arrivals::{Arrival, SLICE};
use crate::link::{Link, Phase, Stream};
use crate::record;
use crate::session::{Session, Wire};

/// A hello is sent at once, but a kernel may send nothing. So a link that may be plain is taken to
/// be, if it stays silent this long.
const HELLO_WAIT: Duration = Duration::from_millis(250);

impl<T: Transport + ?Sized> TlsTransport<T> {
    /// A link has come in while TLS is on.
    pub(super) fn receive(&mut self, id: LinkId, key: ConnKey, now: Time) {
        if !self.policy.allows(key.remote) {
            let failure =
                DropReason::PeerRefused.with(format_args!("{} is not allowed", key.remote));
            return self.offer(id, key, Stream::Mute, Some(failure));
        }
        if let Err(failure) = self.inner.accept(id) {
            return self.refuse(id, key, failure);
        }
        if self.arrivals.len() >= self.policy.max_handshakes
            && let Some((oldest, arrival)) = self.arrivals.remove_oldest()
        {
            let limit = self.policy.max_handshakes;
            self.stop_waiting(oldest, arrival, &format!("before {limit} other handshakes began"));
        }
        let (may_be_plain, timeout) =
            (self.policy.allows_plain(key.remote), self.policy.handshake_timeout);
        let deadline = now + if may_be_plain { HELLO_WAIT.min(timeout / 4) } else { timeout };
        let familiar = may_be_plain || self.capable.contains(&key.remote);
        self.arrivals.insert(id, Arrival { key, familiar, deadline, session: None, failure: None });
    }

    pub(super) fn serve_arrivals(&mut self, now: Time) {
        // A kernel does not send again what TCP has acknowledged, so its links cannot wait.
        while let Some(local) = self.unlistened.pop() {
            for (id, arrival) in self.arrivals.remove_all(|arrival| arrival.key.local == local) {
                self.stop_waiting(id, arrival, "before this host stopped listening");
            }
        }
        if !self.arrivals.start_slice(now) {
            return;
        }
        let started = Instant::now();
        while started.elapsed() < SLICE
            && let Some((id, arrival)) = self.arrivals.remove_next(now)
        {
            match self.advance(id, arrival, now) {
                Some(arrival) if arrival.deadline <= now => {
                    let timeout = humantime::format_duration(self.policy.handshake_timeout);
                    self.stop_waiting(id, arrival, &format!("within {timeout}"));
                }
                Some(arrival) => self.arrivals.insert(id, arrival),
                None => {}
            }
        }
    }

    /// Reads what a link has. Gives the link back if it has to wait for more.
    fn advance(&mut self, id: LinkId, mut arrival: Arrival, now: Time) -> Option<Arrival> {
        if arrival.session.is_none() {
            let mut first = [0];
            match (self.inner.read(id, &mut first), self.policy.credentials.clone()) {
                (Ok(0), _) => return Some(arrival),
                (Ok(_), Some(credentials)) if first == [record::HANDSHAKE] => {
                    let session = Session::server(credentials, arrival.key.remote);
                    arrival.session = Some(
                        session.map_err(|failure| self.refuse(id, arrival.key, failure)).ok()?,
                    );
                    if self.policy.allows_plain(arrival.key.remote) {
                        arrival.deadline = now + self.policy.handshake_timeout;
                    }
                }
                (Ok(_), _) => self.take_plain(id, &mut arrival, Some(first[0]), "does not use TLS"),
                (Err(failure), _) => {
                    arrival.failure = Some(failure);
                    self.take_plain(
                        id,
                        &mut arrival,
                        None,
                        "connected and closed without a TLS hello",
                    );
                }
            }
        }
        let mut wire = Wire { transport: &mut self.inner, link: id, buffer: &mut self.buffer };
        match arrival.session.as_mut()?.shake_hands(&mut wire) {
            Ok(false) => return Some(arrival),
            Ok(true) => {
                self.note_authenticated(arrival.key.remote, now);
                self.arrivals.refund();
                self.offer(id, arrival.key, Stream::Tls(arrival.session?), arrival.failure);
            }
            Err(failure) => self.refuse(id, arrival.key, failure),
        }
        None
    }

    fn stop_waiting(&mut self, id: LinkId, mut arrival: Arrival, when: &str) {
        if arrival.session.is_none() && self.policy.allows_plain(arrival.key.remote) {
            return self.take_plain(id, &mut arrival, None, "sent no TLS hello");
        }
        let detail = format_args!("{} did not finish a TLS handshake {when}", arrival.key.remote);
        self.refuse(id, arrival.key, Reason::TlsHandshake.with(detail));
    }

    /// Offers or refuses a link that is not TLS. `sign` says how that showed.
    fn take_plain(&mut self, id: LinkId, arrival: &mut Arrival, first: Option<u8>, sign: &str) {
        let (key, failure) = (arrival.key, arrival.failure.take());
        let is_protected = self.links.values().any(|link| {
            (link.key.local, link.key.remote) == (key.local, key.remote)
                && link.session().is_some()
                && !link.has_failed()
        });
        if self.policy.allows_plain(key.remote) && !is_protected {
            self.arrivals.refund();
            return self.offer(id, key, Stream::Plain { first }, failure);
        }
        let why = if is_protected {
            "has a link with TLS already"
        } else {
            "is not in tls.plaintext_peers"
        };
        let refusal =
            Reason::TlsPlainRefused.with(format_args!("{} {sign}, and {why}", key.remote));
        // An empty link from a higher address asks to be dialled back. The peer may well speak TLS,
        // and not know that this host does. If it does not, being dialled tells both ends so.
        if first.is_none() && key.is_lower() && !is_protected {
            self.offer(id, key, Stream::Mute, failure.or(Some(refusal.clone())));
            return self.report(key, refusal);
        }
        // If this fails, the peer has gone, and has nothing to learn.
        let _ = self.inner.write(id, &[IoSlice::new(&record::TLS_REQUIRED)]);
        self.refuse(id, key, refusal);
    }

    fn offer(&mut self, id: LinkId, key: ConnKey, stream: Stream, failure: Option<Failure>) {
        let mut link = Link::new(id, key, stream, Phase::Offered);
        failure.map(|failure| link.fail(failure, &mut self.queued));
        self.links.insert(id, link);
        self.queued.push(Event::Incoming { link: id, key });
    }

    fn refuse(&mut self, id: LinkId, key: ConnKey, failure: Failure) {
        let failure = self.explain(id, failure);
        self.inner.close(id);
        self.report(key, failure);
    }

    /// Names an MTU black hole, if that is why a handshake stalled or its peer gave up.
    fn explain(&self, id: LinkId, failure: Failure) -> Failure {
        let (reason, detail) = failure.cause();
        let is_unexplained = matches!(reason, Reason::TlsHandshake | Reason::TcpStateClose);
        let stats = is_unexplained.then(|| self.inner.tcp_stats(id)).flatten();
        let named = stats.and_then(|s| Some(s.black_hole_in_handshake()?.failure(detail, &s)));
        named.unwrap_or(failure)
    }

    fn report(&mut self, key: ConnKey, failure: Failure) {
        self.queued.push(Event::ListenerFailed {
            local: key.local,
            remote: Some(key.remote),
            failure,
        });
    }
}
