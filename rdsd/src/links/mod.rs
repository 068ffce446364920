//! The table of links: the TCP connections and queue pairs, and the transports that have them.
//!
//! Dialling, accepting, writing and closing take a [`Committed`], as a peer can see them.

mod bounce;
mod failed_peers;
mod inbox;
mod listening;
mod routes;
mod tls;
mod trace;
mod transports;

use std::io::IoSlice;
use std::net::IpAddr;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

pub(crate) use inbox::{Inbox, Pool};
use rds_proto::connection::Connection;
use rds_proto::transport::{Capabilities, Event, LinkId, LinkInfo, TcpStats};
use rds_proto::wire::{HEADER_LEN, MAP_LEN};
use rds_proto::{DropReason, Failure, PathKey, Time, TransportKind};
pub(crate) use routes::Listeners;
use rustc_hash::FxHashMap;
use slotmap::SlotMap;
use trace::Splitter;
pub(crate) use trace::Trace;
pub(crate) use transports::{Backend, Transports};

use crate::config;
use crate::state::Committed;
use crate::table::{ConnId, LinkKey, SocketId, Worklist};

/// A link that wrote fewer bytes than this between two sweeps gives back its buffers.
const IDLE_BYTES: u64 = 4096;

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) kind: TransportKind,
    pub(crate) id: LinkId,
    pub(crate) capabilities: Capabilities,
    pub(crate) conn: ConnId,
    pub(crate) inbox: Inbox,
    /// The socket whose ring has the rest of the inbox's frame, by direct placement.
    pub(crate) placing_in: Option<SocketId>,
    /// The sequence of the last message whose placement was given up.
    pub(crate) evicted: u64,
    /// Frames of the connection's own that are not written yet.
    pub(crate) outbox: Vec<u8>,
    /// A write came up short, and the transport has not offered room since.
    pub(crate) blocked: bool,
    /// Its last read was a long one.
    pub(crate) read_long: bool,
    /// Bytes written in all.
    pub(crate) written: u64,
    /// It came in, and has not sent a whole frame yet.
    pub(crate) in_handshake: bool,
    /// It is a TCP link without TLS, and its first frame has yet to show whether the peer has that.
    pub(crate) may_need_tls: bool,
    /// Where in TCP's stream its opening ends: the first few packets that were written when it came
    /// up. `None` until then.
    pub(crate) opening_end: Option<u64>,
    /// `written` at the last sweep.
    swept: u64,
    /// Whose it is, for traces.
    path: PathKey,
    /// Its last write came up short, perhaps in the middle of a frame.
    cut_short: bool,
    /// Follows its writes while it is traced.
    splitter: Option<Box<Splitter>>,
}

pub(crate) struct Links {
    rows: SlotMap<LinkKey, Link>,
    by_id: FxHashMap<(TransportKind, LinkId), LinkKey>,
    transports: Transports,
    handshakes: u32,
    pool: Pool,
    traces: Vec<Rc<Trace>>,
    pub(crate) listeners: Listeners,
    /// Links that may have bytes to read, or frames waiting in their inbox.
    pub(crate) readable: Worklist<LinkKey>,
    /// An empty list, kept so that [`Self::poll`] need not allocate.
    pub(crate) events: Vec<Event>,
}

impl Links {
    pub(crate) fn new(transports: Transports) -> Self {
        Self {
            rows: SlotMap::default(),
            by_id: FxHashMap::default(),
            transports,
            handshakes: 0,
            pool: Pool::default(),
            traces: Vec::new(),
            listeners: Listeners::default(),
            readable: Worklist::default(),
            events: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    #[inline]
    pub(crate) fn get(&self, key: LinkKey) -> Option<&Link> {
        self.rows.get(key)
    }

    /// The row of a transport's link, unless that has been closed.
    #[inline]
    pub(crate) fn find(&self, kind: TransportKind, id: LinkId) -> Option<LinkKey> {
        self.by_id.get(&(kind, id)).copied()
    }

    /// How many incoming links have not sent a whole frame yet.
    pub(crate) fn handshakes(&self) -> u32 {
        self.handshakes
    }

    #[inline]
    pub(crate) fn finish_handshake(&mut self, key: LinkKey) {
        self.handshakes -= u32::from(std::mem::take(&mut self.rows[key].in_handshake));
    }

    pub(crate) fn insert_incoming(
        &mut self,
        kind: TransportKind,
        id: LinkId,
        owner: (ConnId, PathKey),
    ) {
        self.insert(kind, id, owner, true);
    }

    fn insert(
        &mut self,
        kind: TransportKind,
        id: LinkId,
        (conn, path): (ConnId, PathKey),
        incoming: bool,
    ) {
        let (is_plain, mut capabilities) =
            (self.is_plain(kind, id), self.transports.get(kind).capabilities());
        capabilities.zero_copy &= is_plain;
        let key = self.rows.insert(Link {
            kind,
            id,
            capabilities,
            conn,
            inbox: Inbox::default(),
            placing_in: None,
            evicted: 0,
            outbox: Vec::new(),
            blocked: false,
            read_long: false,
            written: 0,
            in_handshake: incoming,
            may_need_tls: is_plain && kind == TransportKind::Tcp,
            opening_end: None,
            swept: 0,
            path,
            cut_short: false,
            splitter: None,
        });
        self.handshakes += u32::from(incoming);
        self.by_id.insert((kind, id), key);
    }

    /// Makes a link for a connection. One from an earlier daemon may be ruled out by `allowed` or
    /// by the listeners. It then keeps its messages, and the failure says why it does not connect.
    pub(crate) fn dial(
        &mut self,
        _: &Committed<'_>,
        conn: ConnId,
        protocol: &Connection,
        allowed: &config::Peers,
    ) -> Result<LinkId, Failure> {
        let (key, kind) = (protocol.key(), protocol.transport());
        let routed = self.listeners.key_for(key.local, key.remote, key.tos, allowed);
        let routed = routed.map_err(|refusal| DropReason::ConnConnectFail.with(refusal))?;
        self.check_protection(kind, key.remote)?;
        let Some(transport) = self.transports.find(kind).filter(|_| routed == key) else {
            let why = format_args!("{kind} has no lane {}", key.tos);
            return Err(DropReason::ConnConnectFail.with(why));
        };
        let dialled = match protocol.path_to_dial() {
            Some(path) => transport.connect_path(key, path),
            None => transport.connect(key),
        };
        dialled.inspect(|&id| self.insert(kind, id, (conn, protocol.path_key()), false))
    }

    /// The path that the port of an incoming link names, which need not have a row.
    pub(crate) fn path_of(&mut self, kind: TransportKind, id: LinkId) -> u8 {
        self.transports.get(kind).path_of(id)
    }

    pub(crate) fn accept(
        &mut self,
        _: &Committed<'_>,
        kind: TransportKind,
        id: LinkId,
    ) -> Result<(), Failure> {
        self.transports.get(kind).accept(id)
    }

    /// Gives an incoming TCP link to the connection of the branch that its greeting has named.
    pub(crate) fn move_to_branch(&mut self, key: LinkKey, conn: ConnId, path: PathKey) {
        let link = &mut self.rows[key];
        (link.conn, link.path) = (conn, path);
        self.transports.get(link.kind).set_tos(link.id, path.conn.tos);
    }

    /// Turns away an incoming link that has no row.
    pub(crate) fn reject(&mut self, kind: TransportKind, id: LinkId) {
        self.transports.get(kind).close(id);
    }

    pub(crate) fn half_close(&mut self, _: &Committed<'_>, kind: TransportKind, id: LinkId) {
        self.find(kind, id).inspect(|&key| self.rows[key].outbox.clear());
        self.transports.get(kind).half_close(id);
    }

    /// Stops TCP from acknowledging more. What has arrived can still be read.
    pub(crate) fn seal(&mut self, kind: TransportKind, id: LinkId) {
        self.transports.get(kind).seal(id);
    }

    /// Returns the row that the link had.
    pub(crate) fn close(
        &mut self,
        _: &Committed<'_>,
        kind: TransportKind,
        id: LinkId,
    ) -> Option<Link> {
        self.transports.get(kind).close(id);
        let key = self.by_id.remove(&(kind, id))?;
        self.finish_handshake(key);
        self.readable.remove(key);
        self.rows.remove(key)
    }

    /// One write, of slices that each end where a frame does. After a short one the link is `blocked`.
    #[inline]
    pub(crate) fn write(
        &mut self,
        _: &Committed<'_>,
        key: LinkKey,
        slices: &[IoSlice<'_>],
        zero_copy: bool,
    ) -> Result<usize, Failure> {
        let link = &mut self.rows[key];
        let transport = self.transports.get(link.kind);
        let written = match zero_copy {
            true => transport.lend(link.id, slices)?,
            false => transport.write(link.id, slices)?,
        };
        if !self.traces.is_empty() {
            self.trace_written(key, slices, written);
        }
        let link = &mut self.rows[key];
        link.written += written as u64;
        link.blocked = written < slices.iter().map(|slice| slice.len()).sum();
        link.cut_short = link.blocked;
        Ok(written)
    }

    /// Writes a link's own frames when it is not, or not yet, the primary one.
    pub(crate) fn flush_outbox(
        &mut self,
        committed: &Committed<'_>,
        key: LinkKey,
    ) -> Result<(), Failure> {
        let link = &mut self.rows[key];
        if link.outbox.is_empty() || link.blocked {
            return Ok(());
        }
        let mut outbox = std::mem::take(&mut link.outbox);
        let written = self.write(committed, key, &[IoSlice::new(&outbox)], false);
        let result = written.map(|written| drop(outbox.drain(..written)));
        self.rows[key].outbox = outbox;
        result
    }

    /// One read into the inbox, whose first frame must be incomplete. Returns the bytes read, and
    /// the bytes asked for.
    #[inline]
    pub(crate) fn fill_inbox(&mut self, key: LinkKey) -> Result<(usize, usize), Failure> {
        let link = &mut self.rows[key];
        let space = link.inbox.space(&mut self.pool);
        let asked = space.len();
        let count = self.transports.get(link.kind).read(link.id, space)?;
        if count > 0 {
            link.inbox.filled(count, &mut self.pool);
        }
        Ok((count, asked))
    }

    /// One read that passes the inbox by.
    pub(crate) fn read_into(&mut self, key: LinkKey, space: &mut [u8]) -> Result<usize, Failure> {
        let link = &self.rows[key];
        self.transports.get(link.kind).read(link.id, space)
    }

    /// A link's inbox, and the pool that its buffer comes from.
    #[inline]
    pub(crate) fn inbox(&mut self, key: LinkKey) -> (&mut Inbox, &mut Pool) {
        (&mut self.rows[key].inbox, &mut self.pool)
    }

    /// Bytes written that the peer's TCP has not acknowledged.
    pub(crate) fn in_flight(&mut self, key: LinkKey) -> Option<usize> {
        self.transports.get(self.rows[key].kind).in_flight(self.rows[key].id)
    }

    pub(crate) fn tcp_stats(&mut self, key: LinkKey) -> Option<TcpStats> {
        self.transports.get(self.rows[key].kind).tcp_stats(self.rows[key].id)
    }

    /// Sets `opening_end`, after the first write of a link that has come up.
    #[cold]
    pub(crate) fn end_opening(&mut self, key: LinkKey) {
        let stats = self.tcp_stats(key).unwrap_or_default();
        // With jumbo frames the map is shorter than a segment, and may pass where messages do not.
        let longest = (HEADER_LEN + MAP_LEN) as u64 + 2 * u64::from(stats.mss);
        let end = stats.acknowledged_bytes + stats.unacknowledged_bytes.min(longest);
        self.rows[key].opening_end = Some(end);
    }

    pub(crate) fn info(&mut self, key: LinkKey) -> Option<LinkInfo> {
        self.transports.get(self.rows[key].kind).info(self.rows[key].id)
    }

    /// Appends what has happened in a transport, if it is in use.
    #[inline]
    pub(crate) fn poll(&mut self, kind: TransportKind, now: Time, events: &mut Vec<Event>) {
        if let Some(transport) = self.transports.find(kind) {
            transport.poll(now, events);
        }
    }

    /// Arranges for the transports to signal their next events. `false` if there is work already.
    pub(crate) fn prepare_to_sleep(&mut self) -> bool {
        self.transports.iter_mut().all(|transport| transport.prepare_to_sleep())
    }

    pub(crate) fn deadline(&mut self) -> Option<Time> {
        let transports = self.transports.iter_mut().filter_map(|transport| transport.deadline());
        transports.chain(self.listeners.retry.deadline()).min()
    }

    /// Stops taking links on an address. Its entry and its connections are the caller's business.
    pub(crate) fn unlisten(&mut self, address: IpAddr) {
        let kind = self.listeners.get(address).map(|listener| listener.kind);
        if let Some(transport) = kind.and_then(|kind| self.transports.find(kind)) {
            transport.unlisten(address);
        }
    }

    /// Gives back the buffers of links that have been idle since the last call.
    pub(crate) fn trim(&mut self) {
        for link in self.rows.values_mut() {
            if link.written - std::mem::replace(&mut link.swept, link.written) < IDLE_BYTES {
                link.inbox.trim();
                link.outbox.shrink_to(HEADER_LEN);
            }
        }
        self.pool.trim();
    }
}

impl Index<LinkKey> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, key: LinkKey) -> &Link {
        &self.rows[key]
    }
}

impl IndexMut<LinkKey> for Links {
    #[inline(always)]
    fn index_mut(&mut self, key: LinkKey) -> &mut Link {
        &mut self.rows[key]
    }
}
