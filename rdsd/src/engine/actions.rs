//! Carrying out what a connection's state machine asks for.

use std::time::Duration;

use rds_ipc::control::EventKind;
use rds_proto::connection::Action;
use rds_proto::transport::LinkId;
use rds_proto::{ConnKey, DropReason, Failure, TransportKind};

use super::inbound::Progress;
use super::{Engine, Inbox, Link};

/// How long a connection that only ever sent garbage stays visible.
const EVIDENCE: Duration = Duration::from_secs(60);

impl Engine {
    /// To be called after telling a connection anything.
    #[inline]
    pub(super) fn settle(&mut self, index: usize) {
        self.pending.add(index);
        self.run_actions(index);
    }

    /// The connection may be gone afterwards.
    #[inline]
    pub(super) fn run_actions(&mut self, index: usize) {
        while let Some(action) =
            self.conns.get_mut(index).and_then(|conn| conn.protocol.poll_action())
        {
            // What the action rests on is stored before the peer can see any effect of it.
            self.batch.conns.add(index);
            self.commit();
            self.carry_out(index, action);
        }
    }

    fn carry_out(&mut self, index: usize, action: Action) {
        let (key, kind) =
            (self.conns[index].protocol.key(), self.conns[index].protocol.transport());
        let link = |id| self.by_link.get(&(kind, id)).copied();
        match action {
            Action::Dial => {
                let result =
                    self.dial(key, kind).inspect(|&id| self.insert_link(kind, id, index, false));
                self.conns[index].protocol.handle_dialled(result, self.now);
            }
            Action::Accept(id) => {
                if let Err(failure) = self.transports.get(kind).accept(id) {
                    self.conns[index].protocol.handle_link_failed(id, failure, self.now);
                }
            }
            Action::Greet(id, header) => {
                let Some(link) = link(id) else { return };
                self.links[link].outbox.extend(header.bytes());
                self.flush_outbox(link);
            }
            Action::Up { after, .. } => {
                let conn = &mut self.conns[index];
                conn.writer.rewind(conn.log.start());
                conn.writer.owe_map = true;
                self.report_up(index, after);
            }
            Action::HalfClose(id) => {
                link(id).inspect(|&link| self.links[link].outbox.clear());
                self.transports.get(kind).half_close(id);
            }
            Action::Finish(id) => self.finish_link(index, kind, id),
            Action::Close(id) => self.close_link(kind, id),
            Action::Measure(id) => {
                self.measure(index, id);
                self.batch.conns.add(index);
                self.commit();
            }
            Action::Report { failure, was_up } => {
                if was_up {
                    self.conns[index].log.write_off_loan();
                    self.tell_other_lanes(index, failure.reason);
                }
                self.report_failure(index, failure, was_up);
            }
            Action::Forget => self.forget(index),
        }
    }

    /// A connection from an earlier daemon may be one that this configuration rules out. It keeps
    /// its messages, and says why it does not connect.
    fn dial(&mut self, key: ConnKey, kind: TransportKind) -> Result<LinkId, Failure> {
        let allowed = self.key_for(key.local, key.remote, key.tos);
        match (allowed, self.transports.find(kind)) {
            (Ok(allowed), Some(transport)) if allowed == key => transport.connect(key),
            (Err(refusal), _) => Err(DropReason::ConnConnectFail.with(refusal)),
            _ => {
                Err(DropReason::ConnConnectFail
                    .with(format_args!("{kind} has no lane {}", key.tos)))
            }
        }
    }

    pub(super) fn insert_link(
        &mut self,
        kind: TransportKind,
        id: LinkId,
        conn: usize,
        incoming: bool,
    ) {
        let (inbox, outbox) = (Inbox::default(), Vec::new());
        let link = Link {
            kind,
            id,
            conn,
            inbox,
            lands_at: None,
            evicted: 0,
            outbox,
            blocked: false,
            unproven: incoming,
            written: 0,
            swept: 0,
        };
        self.handshakes += u32::from(incoming);
        self.by_link.insert((kind, id), self.links.insert(link));
    }

    /// Delivers all that a link's TCP has acknowledged, and then closes it.
    fn finish_link(&mut self, index: usize, kind: TransportKind, id: LinkId) {
        self.transports.get(kind).seal(id);
        while let Some(&link) = self.by_link.get(&(kind, id)) {
            match self.read_link(link, true) {
                Progress::More => {}
                Progress::Deferred => self.run_actions(index),
                Progress::Failed(failure) if failure.reason == DropReason::TcpBadFrame => {
                    self.conns[index].protocol.handle_link_failed(id, failure, self.now);
                    break;
                }
                _ => break,
            }
        }
        self.close_link(kind, id);
        self.conns[index].protocol.handle_finished(id, self.now);
    }

    fn close_link(&mut self, kind: TransportKind, id: LinkId) {
        self.transports.get(kind).close(id);
        if let Some(index) = self.by_link.remove(&(kind, id)) {
            let link = self.links.remove(index);
            link.lands_at.inspect(|&socket| self.sockets[socket].landing = None);
            self.handshakes -= u32::from(link.unproven);
            self.readable.remove(index);
        }
    }

    fn forget(&mut self, index: usize) {
        let conn = &mut self.conns[index];
        if conn.protocol.is_wanted() || conn.protocol.links().next().is_some() {
            return;
        }
        if conn.protocol.history().counts().keys().any(|&reason| !is_routine(reason)) {
            conn.expires = Some(self.now + EVIDENCE);
        } else {
            self.remove_connection(index);
        }
    }

    fn report_up(&mut self, index: usize, after: Option<Duration>) {
        let conn = &mut self.conns[index];
        let (ConnKey { local, remote, tos }, transport) =
            (conn.protocol.key(), conn.protocol.transport());
        let down_ms = after.map(|after| after.as_millis() as u64);
        self.counters.conn_up += 1;
        if std::mem::take(&mut conn.logged) {
            let peer = conn.protocol.durable().peer;
            tracing::info!(%local, %remote, tos, %transport, %peer, down_ms, "connection up");
        }
        self.hub.publish(EventKind::Up { local, remote, tos, transport, down_ms });
    }

    fn report_failure(&mut self, index: usize, failure: Failure, was_up: bool) {
        let conn = &mut self.conns[index];
        let ConnKey { local, remote, tos } = conn.protocol.key();
        let (reason, code, detail) = (failure.reason.name(), failure.reason.code(), failure.detail);
        // Of a run of attempts that fail alike, the 1st, 2nd, 4th, 8th and so on are logged.
        let alike = conn
            .protocol
            .history()
            .entries()
            .rev()
            .find(|entry| entry.failure.reason == failure.reason);
        let attempts = alike.map_or(1, |entry| entry.count);
        let throttle =
            if conn.protocol.is_wanted() { &mut conn.throttle } else { &mut self.throttle };
        if let Some(suppressed) =
            attempts.is_power_of_two().then(|| throttle.admit(self.now)).flatten()
        {
            conn.logged = true;
            if was_up {
                tracing::warn!(%local, %remote, tos, reason, code, detail, suppressed, "connection dropped");
            } else {
                tracing::info!(%local, %remote, tos, reason, code, detail, attempts, suppressed, "attempt failed");
            }
        }
        let reason = reason.to_owned();
        self.hub.publish(if was_up {
            self.counters.conn_reset += 1;
            EventKind::Drop { local, remote, tos, reason, code, detail }
        } else {
            self.counters.conn_attempts_failed += 1;
            EventKind::ConnectFailed { local, remote: Some(remote), tos, reason, code, detail }
        });
    }
}

/// What dialling back a port scanner gives.
fn is_routine(reason: DropReason) -> bool {
    matches!(
        reason,
        DropReason::ConnConnectFail
            | DropReason::ReconnectTimeout
            | DropReason::TcpStateClose
            | DropReason::TcpSendFail
    )
}
