//! The engine's state, as `rds-info` shows it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rds_ipc::control::{
    ConnectionReport, ConnectionState, DaemonReport, DropRecord, ListenerReport, QueuedMessage,
    Queues, Report, SocketReport,
};
use rds_ipc::shm::address;
use rds_proto::Time;
use rds_proto::connection::{Entry, History, State};

use super::landing::Landing;
use super::{Engine, Socket};

/// Turns the engine's monotonic times into dates.
#[derive(Clone, Copy)]
struct Clock {
    now: Time,
    wall: SystemTime,
}

impl Clock {
    fn date(self, at: Time) -> String {
        date(self.wall.checked_sub(self.now - at).unwrap_or(self.wall))
    }

    fn record(self, entry: &Entry) -> DropRecord {
        DropRecord {
            reason: entry.failure.reason.name().into(),
            code: entry.failure.reason.code(),
            detail: entry.failure.detail.clone(),
            at: self.date(entry.at),
            was_up: entry.was_up,
            count: entry.count,
            down_ms: entry.down.map(millis),
        }
    }
}

fn date(at: SystemTime) -> String {
    humantime::format_rfc3339_millis(at.max(SystemTime::UNIX_EPOCH)).to_string()
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

fn counts(history: &History) -> BTreeMap<String, u64> {
    history.counts().iter().map(|(reason, &count)| (reason.name().into(), count)).collect()
}

impl Engine {
    /// Everything that there is to show. Sockets that have been closed unnoticed are not in it.
    pub fn report(&mut self, with_queues: bool) -> Report {
        self.reap_closed();
        self.serve_sockets();
        self.serve_connections();
        // From the start time, so that one drop has the same date in every report.
        let steady = self.started_at + (self.now - Time::default());
        let wall = SystemTime::now();
        let stepped = wall.duration_since(steady).unwrap_or_else(|early| early.duration())
            > Duration::from_secs(1);
        let clock = Clock { now: self.now, wall: if stepped { wall } else { steady } };

        let mut sockets: Vec<_> =
            self.sockets.iter().map(|(_, socket)| socket_report(socket)).collect();
        sockets.sort_by_key(|socket| (socket.bound, socket.inode));
        let mut keys: Vec<_> = self.by_key.iter().map(|(&key, &index)| (key, index)).collect();
        keys.sort_unstable();
        let listeners = self.listeners.iter().map(|(&address, listener)| ListenerReport {
            address,
            transport: listener.kind,
            waiting: listener.waiting.clone(),
            failures: counts(&listener.failures),
            last_failure: listener
                .failures
                .cause()
                .map(|entry| DropRecord { down_ms: None, ..clock.record(entry) }),
        });
        let counters = self.counters.all().chain(self.hub.totals().counters());
        Report {
            daemon: DaemonReport {
                version: env!("CARGO_PKG_VERSION").into(),
                pid: std::process::id(),
                started_at: date(self.started_at),
            },
            counters: counters.map(|(name, value)| (name.into(), value)).collect(),
            listeners: listeners.collect(),
            bonding: self.groups.clone(),
            sockets,
            queues: with_queues.then(|| self.queues()),
            connections: keys
                .into_iter()
                .map(|(_, index)| self.connection_report(index, clock))
                .collect(),
        }
    }

    fn connection_report(&mut self, index: usize, clock: Clock) -> ConnectionReport {
        let conn = &self.conns[index];
        let (protocol, history) = (&conn.protocol, conn.protocol.history());
        let (key, kind) = (protocol.key(), protocol.transport());
        let link = protocol
            .primary()
            .and_then(|id| self.by_link.get(&(kind, id)))
            .map(|&link| &self.links[link]);
        let transport = link.and_then(|link| Some((link.id, self.transports.find(kind)?)));
        let (info, in_flight) =
            transport.map_or((None, None), |(id, t)| (t.info(id), t.in_flight(id)));
        let (header_remaining, payload_remaining) =
            link.map_or((0, 0), |link| link.inbox.missing());
        let landing = link.and_then(|link| self.sockets[link.lands_at?].landing.as_ref());
        let payload_remaining =
            payload_remaining.saturating_sub(landing.map_or(0, Landing::landed));
        let link_written = link.map_or(0, |link| link.written);
        let outage = history.down_since().map(|since| self.now - since);
        ConnectionReport {
            local: key.local,
            remote: key.remote,
            tos: key.tos,
            transport: kind,
            state: match protocol.state() {
                State::Up => ConnectionState::Up,
                State::Connecting => ConnectionState::Connecting,
                State::Down => ConnectionState::Down,
            },
            peer: if kind == rds_proto::TransportKind::Loop {
                "rdsd".into()
            } else {
                protocol.durable().peer.to_string()
            },
            next_tx: protocol.durable().next_tx,
            next_rx: protocol.durable().next_rx,
            queued_bytes: conn.log.queued() as u64,
            sending: link.is_some() && conn.writer.cursor != conn.log.end(),
            paused: self.paused.contains(index),
            congested_ports: self.congestion.ports(key.remote),
            sent_messages: conn.sent.messages,
            sent_bytes: conn.sent.bytes,
            received_messages: conn.received.messages,
            received_bytes: conn.received.bytes,
            retransmitted_messages: conn.retransmitted,
            round_trip_us: protocol.round_trip().map(|time| time.as_micros() as u64),
            attempts: protocol.attempts(),
            connected_at: protocol.connected_at().map(|at| clock.date(at)),
            attempt_at: protocol.dialled_at().map(|at| clock.date(at)),
            down_ms: outage.or(history.cause().and_then(|cause| cause.down)).map(millis),
            drops: counts(history),
            last_drop: history.cause().map(|entry| clock.record(entry)),
            history: history.entries().map(|entry| clock.record(entry)).collect(),
            link: info,
            header_remaining: header_remaining as u32,
            payload_remaining: payload_remaining as u32,
            link_written,
            link_acknowledged: link_written.saturating_sub(in_flight.unwrap_or(0) as u64),
        }
    }

    fn queues(&self) -> Queues {
        let mut queues = Queues::default();
        let Queues { receive, send, retransmit, truncated } = &mut queues;
        let mut fill = |list: &mut Vec<QueuedMessage>,
                        messages: &mut dyn Iterator<Item = QueuedMessage>| {
            list.extend(messages.take(Queues::LIMIT - list.len()));
            *truncated |= messages.next().is_some();
        };
        for (socket, local) in
            self.sockets.iter().filter_map(|(_, s)| Some((s, s.address.filter(|_| s.is_open())?)))
        {
            let mut unread = socket.unread().map(|(prefix, len)| {
                let remote = (address::from_bytes(prefix.address), prefix.port.get()).into();
                QueuedMessage { local, remote, tos: 0, sequence: 0, bytes: len as u32 }
            });
            fill(receive, &mut unread);
        }
        for (_, conn) in &self.conns {
            let (key, mut written) = (conn.protocol.key(), conn.protocol.primary().is_some());
            for (at, run) in conn.log.runs() {
                written &= at != conn.writer.cursor;
                let mut messages =
                    run.messages().filter(|_| run.origin().is_some()).map(|(header, _)| {
                        QueuedMessage {
                            local: (key.local, header.source.get()).into(),
                            remote: (key.remote, header.destination.get()).into(),
                            tos: key.tos,
                            sequence: header.sequence.get(),
                            bytes: header.len.get(),
                        }
                    });
                fill(if written { retransmit } else { send }, &mut messages);
            }
        }
        queues
    }
}

fn socket_report(socket: &Socket) -> SocketReport {
    let page = &socket.page;
    let comm = page.comm.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
    let comm = comm.as_flattened().split(|&byte| byte == 0).next().unwrap_or_default();
    SocketReport {
        bound: socket.address,
        connected: socket.client.peer.get(),
        tos: socket.client.tos.load(Relaxed) as u8,
        send_buffer: page.send_buffer.load(Relaxed) as u32,
        receive_buffer: page.receive_buffer.load(Relaxed) as u32,
        send_queued: socket.outstanding(),
        receive_queued: if socket.is_open() { page.unread(socket.read_cursor()).0 } else { 0 },
        congested: socket.congested,
        lingering: !socket.is_open(),
        inode: page.inode.load(Relaxed),
        uid: socket.uid,
        pid: page.pid.load(Relaxed),
        comm: String::from_utf8_lossy(comm).into(),
    }
}
