//! Adding what TCP knows to a failure, and telling an MTU black hole from a silent peer.
//!
//! When large packets stop in the middle of a link's life, TCP sends nothing else, and so sees the
//! same as in a partition. The next link tells the two apart. Its handshake and greeting are small
//! packets, and large ones follow at once: the congestion map, and all that was not acknowledged.

use rds_proto::connection::{Connection, Entry, Peer};
use rds_proto::transport::{BlackHole, LinkId, TcpStats};
use rds_proto::wire::MAP_LEN;
use rds_proto::{DropReason, Failure, Reason};

use crate::datapath::{Context, Tables};
use crate::links::{Link, Links};
use crate::peers::Peers;
use crate::state::Txn;
use crate::table::ConnId;

/// Whether the path of a link loses the large packets that this host sends.
pub(super) fn swallows_ours(link: &Link, stats: &TcpStats) -> bool {
    link.opening_end.is_some_and(|end| stats.is_stuck_before(end))
}

/// The same for the peer's. An rdsd sends its map right after its greeting, so this is a peer whose
/// TCP answers and whose map is missing. A daemon that was stopped between the two looks like that
/// too, unless packets from beyond the map's start have come, or the link before also fell silent.
fn swallows_theirs(protocol: &Connection, stats: &TcpStats, cx: &Context) -> bool {
    let sends_map = protocol.durable().peer == Peer::Rdsd && !protocol.is_branch();
    let lacks_map = (1..MAP_LEN as u64).contains(&stats.received_bytes);
    let is_answered = stats.timeouts == 0 && stats.acknowledged_bytes >= MAP_LEN as u64;
    let was_brief_silence = |drop: &Entry| {
        drop.failure.reason == DropReason::HbTimeout
            && drop.down.is_some_and(|down| down < cx.config.reconnect.timeout)
    };
    // The latest drop is the one in question.
    let previous = protocol.history().entries().rev().filter(|entry| entry.was_up).nth(1);
    let is_confirmed = stats.out_of_order_packets > 0 || previous.is_some_and(was_brief_silence);
    sends_map && lacks_map && is_answered && is_confirmed
}

/// Keeps what TCP knows of a link that is about to be closed while its connection is down. The
/// attempt's failure is reported only after that.
pub(super) fn before_close(tables: &mut Tables, cx: &Context, id: ConnId, link: LinkId) {
    let conn = &mut tables.peers[id];
    if conn.protocol().primary().is_none() && conn.carrier != Some(link) {
        let row = tables.links.find(conn.protocol().transport(), link);
        let stats = row.and_then(|row| tables.links.tcp_stats(row));
        conn.closed_link = stats.map(|stats| Box::new((cx.now, stats)));
    }
}

/// Returns a failure that has just been recorded, with what TCP adds, and corrects the record.
pub(super) fn explain(
    peers: &mut Peers,
    links: &mut Links,
    txn: &mut Txn,
    cx: &Context,
    id: ConnId,
    (failure, was_up): (Failure, bool),
) -> Failure {
    let closed = peers[id].closed_link.take().filter(|closed| closed.0 == cx.now);
    let (protocol, (reason, detail)) = (peers[id].protocol(), failure.cause());
    let evidence = match (was_up, peers[id].carrier) {
        _ if !may_be_the_paths_doing(reason) => None,
        (true, Some(link)) => examine_carrier(links, protocol, link, reason, cx),
        (true, None) => None,
        (false, _) => closed.map(|closed| (closed.1, closed.1.black_hole_in_handshake())),
    };
    let explained = match evidence {
        Some((stats, Some(hole))) => hole.failure(detail, &stats),
        Some((stats, None)) => reason.with(format_args!("{detail}; {stats}")),
        None => return failure,
    };
    peers.edit(id, txn).protocol.amend_failure(&failure, explained.clone());
    explained
}

/// What TCP knows of the link that carried a connection, and any sign of a black hole.
fn examine_carrier(
    links: &mut Links,
    protocol: &Connection,
    link: LinkId,
    reason: Reason,
    cx: &Context,
) -> Option<(TcpStats, Option<BlackHole>)> {
    let row = links.find(protocol.transport(), link)?;
    let stats = links.tcp_stats(row)?;
    let inbound = reason == Reason::HbTimeout && swallows_theirs(protocol, &stats, cx);
    let outbound = swallows_ours(&links[row], &stats).then_some(BlackHole::Outbound);
    Some((stats, outbound.or(inbound.then_some(BlackHole::Inbound))))
}

/// Silence, or the other end giving up, as it does when it is the first to notice the silence.
fn may_be_the_paths_doing(reason: Reason) -> bool {
    use Reason::{
        DialBackFailed, HbTimeout, ReconnectTimeout, TcpReplaced, TcpSendFail, TcpStateClose,
    };
    let is_silence = matches!(reason, HbTimeout | ReconnectTimeout | DialBackFailed);
    is_silence || matches!(reason, TcpStateClose | TcpSendFail | TcpReplaced)
}
