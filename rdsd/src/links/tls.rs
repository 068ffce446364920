//! Which links have TLS, and which may do without.

use std::net::IpAddr;

use rds_proto::transport::LinkId;
use rds_proto::wire::{HEADER_LEN, Header, Offer};
use rds_proto::{DropReason, Failure, Reason, TransportKind};
use rds_transport_tls::{Policy, SessionInfo, starts_like_tls};

use super::Links;
use crate::table::LinkKey;

impl Links {
    pub(crate) fn policy(&self) -> &Policy {
        self.transports.policy()
    }

    pub(crate) fn set_policy(&mut self, policy: Policy) {
        self.transports.set_policy(policy);
    }

    pub(crate) fn is_plain(&mut self, kind: TransportKind, id: LinkId) -> bool {
        self.transports.tls(kind).is_none_or(|tls| tls.is_plain(id))
    }

    pub(crate) fn session(&mut self, kind: TransportKind, id: LinkId) -> Option<SessionInfo> {
        self.transports.tls(kind)?.session(id)
    }

    /// Refuses a peer that needs TLS on a transport that has none. One that has sees to it itself.
    pub(crate) fn check_protection(
        &mut self,
        kind: TransportKind,
        peer: IpAddr,
    ) -> Result<(), Failure> {
        if self.policy().allows_plain(peer) || self.transports.tls(kind).is_some() {
            return Ok(());
        }
        let detail = format_args!("{kind} has no TLS, and {peer} is not in tls.plaintext_peers");
        Err(Reason::TlsPlainRefused.with(detail))
    }

    /// Looks at the first `bytes` of a plain link, and says why it cannot be used, if it cannot:
    /// the peer insists on TLS, or both ends have it. No message has been sent on it yet.
    #[cold]
    pub(crate) fn needs_tls(
        &mut self,
        key: LinkKey,
        peer: IpAddr,
        bytes: &[u8],
    ) -> Option<Failure> {
        let has_tls = self.policy().credentials.is_some();
        if !starts_like_tls(*bytes.first()?) {
            let is_offered = Offer::read(Header::peek(bytes)?).is_some_and(|offer| offer.tls);
            if !(has_tls && is_offered) {
                self.rows[key].may_need_tls = false;
                return None;
            }
        } else if !has_tls {
            return Some(
                Reason::TlsRequired.with(format_args!("{peer} speaks TLS, which is off here")),
            );
        }
        self.transports.tls(self.rows[key].kind)?.note_capable(peer);
        Some(DropReason::Reconfigured.with("the peer has TLS too, so the next link uses it"))
    }

    /// The same, for a link that has failed. A peer says that it has TLS and closes at once, so
    /// the close can be seen before the bytes that explain it.
    #[cold]
    pub(crate) fn needed_tls(&mut self, key: LinkKey, peer: IpAddr) -> Option<Failure> {
        if !self.rows[key].may_need_tls {
            return None;
        }
        // If this fails, the inbox has all that there was.
        let _ = self.fill_inbox(key);
        let (inbox, pool) = self.inbox(key);
        let first: Vec<_> = inbox.bytes().iter().copied().take(HEADER_LEN).collect();
        inbox.return_buffer(pool);
        self.needs_tls(key, peer, &first)
    }
}
