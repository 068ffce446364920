//! The engine's state, as `rds-info` shows it.

mod waits;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rds_ipc::control::{
    CertificateReport, ConnectionDetails, ConnectionReport, ConnectionState, ConnectionTls,
    DaemonDetails, DaemonReport, DaemonTls, Detailed, DetailedReport, DropRecord, FailedPeer,
    GroupReport, ListenerReport, QueuedMessage, Queues, SocketDetails, SocketReport, SocketWait,
};
use rds_ipc::shm::address;
use rds_ipc::shm::service::RegionTable;
use rds_proto::Time;
use rds_proto::connection::{Entry, History, State};
use rds_transport_tls::Certificate;
use waits::Holdups;

use super::black_hole;
use crate::datapath::heuristics::placement;
use crate::datapath::{Context, Tables};
use crate::links::Links;
use crate::peers::{Peers, Place, Queue};
use crate::sockets::{Socket, Sockets};
use crate::table::ConnId;

/// How many of the ports that a connection waits for are listed.
const WAITING_PORTS: usize = 16;

/// Turns the engine's monotonic times into dates.
#[derive(Clone, Copy)]
struct Calendar {
    now: Time,
    wall: SystemTime,
}

impl Calendar {
    /// Dates are counted from the start, so that one drop has the same date in every report, unless
    /// the host's date has been changed since.
    fn new((started, started_at): (Time, SystemTime), cx: &Context) -> Self {
        let (steady, wall) = (started_at + (cx.now - started), cx.clock.wall());
        let difference = wall.duration_since(steady).unwrap_or_else(|early| early.duration());
        Self { now: cx.now, wall: if difference > Duration::from_secs(1) { wall } else { steady } }
    }

    fn date(self, at: Time) -> String {
        date(self.wall.checked_sub(self.now - at).unwrap_or(self.wall))
    }

    fn record(self, entry: &Entry) -> DropRecord {
        let (reason, detail) = entry.failure.cause();
        DropRecord {
            reason: reason.name().into(),
            code: reason.code(),
            detail: detail.into(),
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
    history.exact_counts().iter().map(|(reason, &count)| (reason.name().into(), count)).collect()
}

/// `started` is when the engine started, on both clocks.
pub(super) fn make(
    tables: &mut Tables,
    cx: &Context,
    started: (Time, SystemTime),
    groups: &[GroupReport],
    with_queues: bool,
) -> DetailedReport {
    let Tables { sockets, peers, links } = tables;
    let calendar = Calendar::new(started, cx);
    let mut report = DetailedReport::default();
    let base = DaemonReport {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        started_at: date(started.1),
    };
    report.daemon = Detailed { base, details: daemon_details(sockets, links, cx) };
    sockets.review_waits(cx.now);
    let holdups = Holdups::find(sockets, peers);
    let socket = |(_, socket)| Detailed {
        base: socket_report(socket),
        details: socket_details(sockets, socket, holdups.of(socket, calendar)),
    };
    report.sockets =
        sockets.iter().filter(|(_, socket)| socket.service.is_none()).map(socket).collect();
    report.sockets.sort_by_key(|socket| (socket.bound, socket.inode));
    let mut conns = peers.select(|_| true);
    conns.sort_unstable_by_key(|&id| peers[id].path_key());
    let connection = |id| Detailed {
        base: connection_report(sockets, peers, links, id, calendar),
        details: connection_details(peers, links, id),
    };
    report.connections = conns.into_iter().map(connection).collect();
    let listeners = links.listeners.iter().map(|(address, listener)| ListenerReport {
        address,
        transport: listener.kind,
        waiting: listener.waiting.clone(),
        failures: counts(&listener.failures),
        last_failure: listener
            .failures
            .cause()
            .map(|entry| DropRecord { down_ms: None, ..calendar.record(entry) }),
    });
    let counters = cx.counters.all().chain(cx.hub.totals().counters());
    report.counters = counters.map(|(name, value)| (name.into(), value)).collect();
    report.listeners = listeners.collect();
    for (local, listener) in links.listeners.iter() {
        let row = |(remote, entry)| FailedPeer::new(local, remote, calendar.record(entry));
        report.failed_peers.extend(listener.failed_peers.iter().map(row));
    }
    report.bonding = groups.to_vec();
    report.queues = with_queues.then(|| queues(sockets, peers));
    report
}

fn daemon_details(sockets: &Sockets, links: &Links, cx: &Context) -> DaemonDetails {
    let mut details = DaemonDetails::default();
    details.problem =
        cx.folder.problem().or_else(|| sockets.problem()).or_else(|| links.listeners.problem());
    details.tls = links.policy().credentials.as_ref().map(|credentials| {
        let mut tls = DaemonTls::default();
        tls.certificate = certificate_report(credentials.certificate());
        let expiries = credentials.expiries(cx.clock.wall()).into_iter();
        tls.expires_at = expiries.map(|(file, at)| (file.to_string(), date(at))).collect();
        tls
    });
    details
}

fn socket_details(sockets: &Sockets, socket: &Socket, waits: Vec<SocketWait>) -> SocketDetails {
    let mut details = SocketDetails::default();
    details.waits = waits;
    details.stalled = socket.stalled.filter(|_| socket.has_unsent()).map(Into::into);
    for &id in &socket.services {
        let (rdma, service) = (details.rdma.get_or_insert_default(), sockets.service(id));
        for region in RegionTable(&sockets[id].client).iter() {
            rdma.regions += 1;
            rdma.region_bytes += u64::from(region.len);
        }
        rdma.bounce_regions += service.bounces.len() as u64;
        rdma.in_flight += service.in_flight.iter().count() as u64;
        rdma.waiting += service.jobs.len() as u64;
        rdma.unresponsive |= service.is_unresponsive();
    }
    details
}

fn certificate_report(certificate: &Certificate) -> CertificateReport {
    let mut report = CertificateReport::default();
    report.subject = certificate.subject.clone();
    report.issuer = certificate.issuer.clone();
    report.serial = certificate.serial.clone();
    report.expires_at = date(certificate.not_after);
    report
}

fn connection_details(peers: &Peers, links: &mut Links, id: ConnId) -> ConnectionDetails {
    let (conn, mut details) = (&peers[id], ConnectionDetails::default());
    details.grants = conn.protocol().has_grants();
    details.paused_port = conn.paused_port();
    details.waiting_bytes = conn.backlogs().queued() as u64;
    details.waiting_ports = conn.backlogs().ports().take(WAITING_PORTS).collect();
    details.path = conn.path_key().path;
    details.dormant = conn.is_unused();
    let row = conn.protocol().primary().and_then(|l| links.find(conn.protocol().transport(), l));
    details.tcp = row.and_then(|row| links.tcp_stats(row));
    details.mtu_black_hole =
        row.zip(details.tcp).is_some_and(|(row, tcp)| black_hole::swallows_ours(&links[row], &tcp));
    let session =
        conn.protocol().primary().and_then(|link| links.session(conn.protocol().transport(), link));
    details.tls = session.map(|session| {
        let mut tls = ConnectionTls::default();
        (tls.version, tls.cipher) = ("TLSv1.3".into(), session.cipher);
        tls.peer = certificate_report(&session.peer);
        tls
    });
    details
}

fn connection_report(
    sockets: &Sockets,
    peers: &Peers,
    links: &mut Links,
    id: ConnId,
    calendar: Calendar,
) -> ConnectionReport {
    let conn = &peers[id];
    let (protocol, history) = (conn.protocol(), conn.protocol().history());
    let (key, kind) = (protocol.key(), protocol.transport());
    let row = protocol.primary().and_then(|link| links.find(kind, link));
    let (info, in_flight) = row.map_or((None, None), |row| (links.info(row), links.in_flight(row)));
    let link = row.map(|row| &links[row]);
    let (header_remaining, payload_remaining) = link.map_or((0, 0), |link| {
        let (header, payload) = link.inbox.missing();
        (header, payload.saturating_sub(placement::placed_bytes(sockets, link)))
    });
    let link_written = link.map_or(0, |link| link.written);
    let outage = history.down_since().map(|since| calendar.now - since);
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
        peer: if conn.is_same_host() { "rdsd".into() } else { protocol.durable().peer.to_string() },
        next_tx: protocol.durable().next_tx,
        next_rx: protocol.durable().next_rx,
        queued_bytes: (conn.log().queued() + conn.backlogs().queued()) as u64,
        sending: link.is_some() && !conn.is_all_written(),
        paused: conn.paused_port().is_some(),
        congested_ports: sockets.maps.ports(key.remote),
        sent_messages: conn.traffic.sent.messages,
        sent_bytes: conn.traffic.sent.bytes,
        received_messages: conn.traffic.received.messages,
        received_bytes: conn.traffic.received.bytes,
        retransmitted_messages: conn.traffic.retransmitted,
        round_trip_us: protocol.round_trip().map(|time| time.as_micros() as u64),
        attempts: protocol.attempts(),
        connected_at: protocol.connected_at().map(|at| calendar.date(at)),
        attempt_at: protocol.dialled_at().map(|at| calendar.date(at)),
        down_ms: outage.or(history.cause().and_then(|cause| cause.down)).map(millis),
        drops: counts(history),
        last_drop: history.cause().map(|entry| calendar.record(entry)),
        history: history.entries().map(|entry| calendar.record(entry)).collect(),
        link: info,
        header_remaining: header_remaining as u32,
        payload_remaining: payload_remaining as u32,
        link_written,
        link_acknowledged: link_written.saturating_sub(in_flight.unwrap_or(0) as u64),
    }
}

fn queues(sockets: &Sockets, peers: &Peers) -> Queues {
    let mut queues = Queues::default();
    let Queues { receive, send, retransmit, truncated } = &mut queues;
    let mut fill = |list: &mut Vec<QueuedMessage>,
                    messages: &mut dyn Iterator<Item = QueuedMessage>| {
        list.extend(messages.take(Queues::LIMIT - list.len()));
        *truncated |= messages.next().is_some();
    };
    for (socket, local) in
        sockets.iter().filter_map(|(_, s)| Some((s, s.address.filter(|_| s.is_open())?)))
    {
        let mut unread = socket.unread().map(|(prefix, len)| {
            let remote = (address::from_bytes(prefix.address), prefix.port.get()).into();
            QueuedMessage { local, remote, tos: 0, sequence: 0, bytes: len as u32 }
        });
        fill(receive, &mut unread);
    }
    for (_, conn) in peers.iter() {
        let (key, mut written) = (conn.key(), conn.protocol().primary().is_some());
        for (Place { queue, at }, segment) in conn.segments() {
            written &= queue == Queue::Log && at != conn.cursor().position();
            let mut messages =
                segment.messages().filter(|_| segment.origin().is_some()).map(|(header, _)| {
                    QueuedMessage {
                        local: (key.local, header.source.get()).into(),
                        remote: (key.remote, header.destination.get()).into(),
                        tos: key.tos,
                        sequence: if queue == Queue::Log { header.sequence.get() } else { 0 },
                        bytes: header.len.get(),
                    }
                });
            fill(if written { retransmit } else { send }, &mut messages);
        }
    }
    queues
}

fn socket_report(socket: &Socket) -> SocketReport {
    let page = &socket.page;
    SocketReport {
        bound: socket.address,
        connected: socket.client.peer.get(),
        tos: socket.tos(),
        send_buffer: page.send_buffer.load(Relaxed) as u32,
        receive_buffer: page.receive_buffer.load(Relaxed) as u32,
        send_queued: socket.send.outstanding(),
        receive_queued: if socket.is_open() { page.unread(socket.read_cursor()).0 } else { 0 },
        congested: socket.congested,
        lingering: !socket.is_open(),
        inode: page.inode.load(Relaxed),
        uid: socket.uid,
        pid: socket.pid(),
        comm: socket.comm(),
    }
}
