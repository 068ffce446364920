//! The frame that opens a link, and which of its two forms the peer gets.
//!
//! Oracle's kernel warns of the first release's form, and the first release takes the hidden form
//! for a kernel's probe. But every rdsd that dials greets at once, and so does the first release
//! when it is dialled. So where the form matters and is in doubt, this end listens first.

use std::time::Duration;

use super::{Action, Connection, HELLO_SEQUENCE, Link, Peer, Role};
use crate::transport::LinkId;
use crate::wire::{Form, Header, Identity, Offer, PING_PORT, PROBE_PORT, flag};
use crate::{Failure, Time};

/// How long this end listens before it greets all the same.
const LISTEN_FIRST: Duration = Duration::from_millis(500);

impl Connection {
    /// Whether greetings say that this end has TLS on.
    pub fn set_offers_tls(&mut self, offers: bool) {
        self.offers_tls = offers;
    }

    /// A plain link is given up, because its first bytes show that the peer has TLS on. It is
    /// greeted first, so that the peer learns whether this end has.
    pub fn handle_link_needs_tls(&mut self, id: LinkId, failure: Failure, now: Time) {
        if let Some(index) = self.index(id).filter(|&index| self.links[index].greeted.is_none()) {
            self.greet(index, Form::Hidden);
        }
        self.handle_link_failed(id, failure, now);
    }

    /// A link is established, and waits for a first frame.
    pub(super) fn start_greeting(&mut self, index: usize, now: Time) {
        let in_doubt = match self.durable.peer {
            Peer::Unknown => !self.links[index].dialled,
            // A kernel may have taken the first release's place.
            Peer::Rdsd => !self.features.reads_hidden,
            Peer::Kernel => false,
        };
        if !(in_doubt && self.path == 0 && self.may_meet_tcp_kernel()) {
            self.greet(index, self.expected_form());
        }
        self.assign(index, Role::Greeting, now);
    }

    /// How long a link that has not been greeted may stay silent.
    pub(super) fn listening_time(&self) -> Duration {
        LISTEN_FIRST.min(self.settings.attempt_timeout / 4)
    }

    /// The form for the peer that was last there. On RDMA the handshake has shown an rdsd.
    pub(super) fn expected_form(&self) -> Form {
        let is_rdsd = self.durable.peer == Peer::Rdsd || self.is_tcp_lane();
        match self.transport.is_rdma() || is_rdsd && !self.features.reads_hidden {
            true => Form::Extension,
            false => Form::Hidden,
        }
    }

    /// Greets a link on which this end has listened first.
    pub(super) fn greet_in_answer(&mut self, index: usize, first_frame: &Header) {
        if self.links[index].awaits_own_greeting() {
            let first_release = Offer::read(first_frame).is_some_and(|offer| !offer.reads_hidden);
            self.greet(index, if first_release { Form::Extension } else { Form::Hidden });
        }
    }

    /// To a kernel a greeting is a probe: the first one resets the sequence that the kernel
    /// expects, and later ones are duplicates that leave it alone.
    pub(super) fn greet(&mut self, index: usize, form: Form) {
        let durable = self.durable;
        let identity = Identity { generation: durable.generation, knows: durable.peer_generation };
        let ack = if durable.peer == Peer::Rdsd { durable.next_rx.saturating_sub(1) } else { 0 };
        let mut hello = self.offering_paths(Header {
            sequence: HELLO_SEQUENCE.into(),
            ack: ack.into(),
            flags: if durable.synchronised { flag::RETRANSMITTED } else { 0 },
            ..Header::new(PROBE_PORT, PING_PORT, 0)
        });
        let (lane, path) = self.branch_in_greeting();
        let paths = if self.transport.is_rdma() { 0 } else { self.wanted_paths };
        let tls = self.offers_tls;
        Offer {
            grants: true,
            lanes: true,
            reads_hidden: true,
            operations: true,
            bundles: true,
            tls,
            lane,
            path,
            paths,
        }
        .write(&mut hello, identity, form);
        self.links[index].greeted = Some(form);
        self.actions.push_back(Action::Greet(self.links[index].id, hello));
    }

    /// Resets the sequence that a kernel expects, on RDMA. Messages follow once it is acknowledged.
    pub(super) fn kernel_hello(&self) -> Header {
        let sequence = HELLO_SEQUENCE.into();
        Header { sequence, flags: flag::ACK_REQUIRED, ..Header::new(PROBE_PORT, PING_PORT, 0) }
    }
}

impl Link {
    pub(super) fn awaits_own_greeting(&self) -> bool {
        self.role == Role::Greeting && self.greeted.is_none()
    }
}
